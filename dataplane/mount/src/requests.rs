//! The life of the kernel's requests: each runs as a task, so that a slow one holds up no other.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use fuser::Request;
use millrace_client::fs::{Context, FileSystem};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::RwLock};
use tokio_util::sync::CancellationToken;

/// Set in the number of a request that the kernel is sending again.
const RESENT: u64 = 1 << 63;
/// How far request numbers may run ahead of the watermark file.
pub const WATERMARK_STEP: u64 = 4096;

static REQUESTS: Counter<1> = Counter::new("fuse_requests", "Requests from the kernel", ["operation"]);

/// One mount that this process is serving.
pub struct Served {
    pub(crate) fs: Arc<FileSystem>,
    pub(crate) group: Option<u32>,
    /// Requests that are waiting for a lock, and can be interrupted.
    waiting: Mutex<HashMap<u64, CancellationToken>>,
    runtime: Handle,
    /// Read-locked by each request in progress.
    gate: RwLock<()>,
    /// Where to note how far request numbers have got, on kernels that cannot resend.
    watermark: Option<(PathBuf, AtomicU64)>,
}

fn origin(unique: u64) -> u64 {
    unique & !RESENT
}

impl Served {
    pub(crate) fn new(fs: Arc<FileSystem>, group: Option<u32>, watermark: Option<PathBuf>) -> Arc<Self> {
        let watermark = watermark.map(|path| (path, AtomicU64::new(0)));
        Arc::new(Self {
            fs,
            group,

            waiting: Mutex::default(),
            runtime: Handle::current(),
            gate: RwLock::new(()),
            watermark,
        })
    }

    /// Runs `work`, which must answer the request and then return its context.
    pub(crate) fn spawn<F>(
        self: &Arc<Self>,
        operation: &'static str,
        request: &Request,
        work: impl FnOnce(Arc<Self>, Context) -> F,
    ) where
        F: Future<Output = Context> + Send + 'static,
    {
        REQUESTS.with([operation]).inc();
        let unique = request.request_id().0;
        if let Some((path, noted)) = &self.watermark
            && noted.fetch_max(unique / WATERMARK_STEP, Ordering::Relaxed) < unique / WATERMARK_STEP
        {
            let _ = std::fs::write(path.with_extension("new"), unique.to_string())
                .and_then(|()| std::fs::rename(path.with_extension("new"), path));
        }
        let (served, work) =
            (self.clone(), work(self.clone(), Context::new(origin(unique), unique & RESENT != 0)));
        self.runtime.spawn(async move {
            // A wait for a lock has no end in sight, and is safe to cut short.
            let _in_progress = if operation == "lock" { None } else { Some(served.gate.read().await) };
            work.await;
        });
    }

    /// A wait can outlast any range of request numbers, so it is noted by its own.
    fn wait_marker(&self, unique: u64) -> Option<PathBuf> {
        self.watermark.as_ref().map(|(path, _)| path.with_extension(unique.to_string()))
    }

    pub(crate) fn begin_wait(&self, unique: u64) -> CancellationToken {
        let _ = self.wait_marker(unique).map(std::fs::File::create);
        self.waiting.lock().entry(origin(unique)).or_default().clone()
    }

    pub(crate) fn end_wait(&self, unique: u64) {
        if self.waiting.lock().remove(&origin(unique)).is_some() {
            let _ = self.wait_marker(unique).map(std::fs::remove_file);
        }
    }

    pub(crate) fn interrupt(&self, unique: u64) {
        self.waiting.lock().get(&origin(unique)).inspect(|cancel| cancel.cancel());
    }

    /// Finishes the requests in progress, leaves all later ones unanswered for a successor, and flushes.
    pub async fn quiesce(&self) -> millrace_client::error::Result<()> {
        std::mem::forget(self.gate.write().await);
        self.fs.flush_all().await
    }
}
