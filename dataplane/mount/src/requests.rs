//! The life of the kernel's requests. Each begins on the thread that read it, and becomes a task when it
//! first has to wait, so that a slow one holds up no other.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use fuser::Request;
use futures::FutureExt;
use millrace_client::fs::{Context, FileSystem};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::RwLock};
use tokio_util::sync::CancellationToken;

use crate::{
    meter::{Class, Meter, Subject},
    watermark::Watermark,
};

/// Set in the number of a request that the kernel is sending again.
const RESENT: u64 = 1 << 63;
const FLUSH_AFTER: Duration = Duration::from_secs(2);

pub(crate) static REQUESTS: Counter<1> =
    Counter::new("fuse_requests", "Requests from the kernel", ["operation"]);

/// One mount that this process is serving.
pub struct Served {
    pub(crate) fs: Arc<FileSystem>,
    pub(crate) group: Option<u32>,
    /// Whether the kernel keeps mappings right for a file that bypasses its page cache, as Linux 6.6 does.
    pub(crate) can_stream: OnceLock<bool>,
    /// Requests that are waiting for a lock, and can be interrupted.
    waiting: Mutex<HashMap<u64, CancellationToken>>,
    runtime: Handle,
    /// Read-locked by each request in progress.
    gate: RwLock<()>,
    watermark: Option<Watermark>,
    meter: Arc<Meter>,
}

fn origin(unique: u64) -> u64 {
    unique & !RESENT
}

/// `None` for a wait for a lock, which is not the storage's doing.
fn class(operation: &str) -> Option<Class> {
    Some(match operation {
        "lock" => return None,
        "read" => Class::Read,
        "write" => Class::Write,
        "fsync" | "flush" => Class::Sync,
        "open" => Class::Open,
        "create" => Class::Create,
        _ => Class::Other,
    })
}

impl Served {
    pub(crate) fn new(
        fs: Arc<FileSystem>,
        group: Option<u32>,
        watermark: Option<Watermark>,
        subject: &Subject,
    ) -> Arc<Self> {
        Arc::new(Self {
            fs,
            group,
            can_stream: OnceLock::new(),
            waiting: Mutex::default(),
            runtime: Handle::current(),
            gate: RwLock::new(()),
            watermark,
            meter: Meter::new(subject, "volume"),
        })
    }

    /// Runs `work`, which must answer the request and then return its context.
    pub(crate) fn spawn<F>(
        self: &Arc<Self>,
        (operation, bytes): (&'static str, u32),
        request: &Request,
        work: impl FnOnce(Arc<Self>, Context) -> F,
    ) where
        F: Future<Output = Context> + Send + 'static,
    {
        REQUESTS.with([operation]).inc();
        let unique = self.note(request);
        let (served, work) =
            (self.clone(), work(self.clone(), Context::new(origin(unique), unique & RESENT != 0)));
        let mut task = Box::pin(async move {
            let _timer = class(operation).map(|class| served.meter.begin(class));
            // Before the gate, so that a restart does not wait for the limits.
            served.admit(operation, bytes).await;
            // A wait for a lock has no end in sight, and is safe to cut short.
            let _in_progress = if operation == "lock" { None } else { Some(served.gate.read().await) };
            work.await;
        });
        let _runtime = self.runtime.enter();
        if task.as_mut().now_or_never().is_none() {
            self.runtime.spawn(task);
        }
    }

    /// Does `work` unless it would wait, which it may do only before it has any effect.
    pub(crate) fn at_once<T>(
        &self,
        operation: &'static str,
        request: &Request,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (_in_progress, _runtime) =
            (self.gate.try_read().ok().filter(|_| self.fs.throttle().is_none())?, self.runtime.enter());
        self.note(request);
        let timer = self.meter.begin(class(operation)?);
        let Some(outcome) = work.now_or_never() else {
            timer.discard();
            return None;
        };
        REQUESTS.with([operation]).inc();
        Some(outcome)
    }

    /// What the kernel asks on its own account, such as lookups, is free.
    async fn admit(&self, operation: &str, bytes: u32) {
        if let Some(throttle) = self.fs.throttle()
            && matches!(
                operation,
                "read"
                    | "write"
                    | "open"
                    | "create"
                    | "remove"
                    | "rename"
                    | "link"
                    | "setattr"
                    | "setxattr"
                    | "fallocate"
                    | "copy"
                    | "readdir"
            )
            && throttle.admit(bytes).now_or_never().is_none()
        {
            let began = Instant::now();
            throttle.admit(bytes).await;
            self.meter.throttled.inc_by(began.elapsed().as_secs_f64());
        }
    }

    pub(crate) fn moved(&self, class: Class, asked: u32, bytes: usize) {
        self.meter.moved(class, bytes);
        self.fs.throttle().inspect(|throttle| throttle.refund(asked - bytes as u32));
    }

    fn note(&self, request: &Request) -> u64 {
        let unique = request.request_id().0;
        self.watermark.iter().for_each(|watermark| watermark.note(unique));
        unique
    }

    pub(crate) fn begin_wait(&self, unique: u64) -> CancellationToken {
        self.watermark.iter().for_each(|watermark| watermark.begin_wait(unique));
        self.waiting.lock().entry(origin(unique)).or_default().clone()
    }

    pub(crate) fn end_wait(&self, unique: u64) {
        if self.waiting.lock().remove(&origin(unique)).is_some() {
            self.watermark.iter().for_each(|watermark| watermark.end_wait(unique));
        }
    }

    pub(crate) fn interrupt(&self, unique: u64) {
        self.waiting.lock().get(&origin(unique)).inspect(|cancel| cancel.cancel());
    }

    /// Finishes the requests in progress, leaves all later ones unanswered for a successor, and flushes.
    pub async fn quiesce(&self) -> millrace_client::error::Result<()> {
        let mut closing = std::pin::pin!(self.gate.write().map(std::mem::forget));
        let mut early = Ok(());
        // A request can wait an hour for another node's local tier, and this process may be killed first.
        if tokio::time::timeout(FLUSH_AFTER, &mut closing).await.is_err() {
            (early, ()) = tokio::join!(self.fs.flush_all(), closing);
        }
        early.and(self.fs.flush_all().await)
    }
}
