//! What each pod asks of a mount, and how long it waits.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant, UNIX_EPOCH},
};

use millrace_handover::pod_mounts::Subject;
use millrace_telemetry::metrics::{Buckets, Counter, Gauge, Histogram, Level, Scoped, Sum, Total};
use parking_lot::Mutex;

static STARTED: Gauge<4> = Gauge::new(
    "mount_start_time_seconds",
    "Since when a mount has been counted; its kind is volume, or dataset for one that is not warm",
    ["volume", "workload_namespace", "workload_pod", "kind"],
);
static SECONDS: Histogram<4> = Histogram::seconds(
    "mount_request_seconds",
    "How long a mount's requests took: read, write, sync, open, create or other",
    ["volume", "workload_namespace", "workload_pod", "operation"],
);
static BYTES: Histogram<4> = Histogram::bytes(
    "mount_request_bytes",
    "The sizes of a mount's reads and writes, whose sum is its throughput",
    ["volume", "workload_namespace", "workload_pod", "operation"],
);
static WAITING: Total<3> = Total::new(
    "mount_waiting_seconds",
    "Time in which a mount had any request unanswered",
    ["volume", "workload_namespace", "workload_pod"],
);
static THROTTLED: Total<3> = Total::new(
    "mount_throttled_seconds",
    "Time that a mount's requests waited for the volume's limits",
    ["volume", "workload_namespace", "workload_pod"],
);
static OLDEST: Gauge<3> = Gauge::new(
    "mount_oldest_request_seconds",
    "The age of a mount's oldest unanswered request",
    ["volume", "workload_namespace", "workload_pod"],
);
pub(crate) static REQUESTS: Counter<1> =
    Counter::new("fuse_requests", "Requests from the kernel", ["operation"]);
pub(crate) static ERRORS: Counter<0> =
    Counter::new("fuse_io_errors", "Requests that were answered with EIO", []);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    Read,
    Write,
    Sync,
    Open,
    Create,
    Other,
}

struct Unanswered {
    last: u64,
    began: BTreeMap<u64, Instant>,
    /// Up to when the waiting has been counted.
    counted: Instant,
}

pub(crate) struct Meter {
    seconds: [Scoped<Buckets>; 6],
    bytes: [Scoped<Buckets>; 2],
    waiting: Scoped<Sum>,
    pub throttled: Scoped<Sum>,
    oldest: Scoped<Level>,
    _started: Scoped<Level>,
    unanswered: Mutex<Unanswered>,
}

/// A request, which counts as answered when this is dropped.
pub(crate) struct Timer(Arc<Meter>, Class, u64);

impl Meter {
    pub fn new(Subject { volume, namespace, pod, .. }: &Subject, kind: &str) -> Arc<Self> {
        let labels = [&**volume, namespace, pod];
        let and = |last| [&**volume, namespace, pod, last];
        let _started = STARTED.scoped(and(kind));
        _started.set(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
        ERRORS.with([]).inc_by(0);
        let meter = Arc::new(Self {
            seconds: ["read", "write", "sync", "open", "create", "other"]
                .map(|class| SECONDS.scoped(and(class))),
            bytes: ["read", "write"].map(|class| BYTES.scoped(and(class))),
            waiting: WAITING.scoped(labels),
            throttled: THROTTLED.scoped(labels),
            oldest: OLDEST.scoped(labels),
            _started,
            unanswered: Unanswered { last: 0, began: BTreeMap::new(), counted: Instant::now() }.into(),
        });
        tokio::spawn(watch(Arc::downgrade(&meter)));
        meter
    }

    fn change<T>(&self, change: impl FnOnce(&mut Unanswered, Instant) -> T) -> T {
        let mut unanswered = self.unanswered.lock();
        let now = Instant::now();
        let since = std::mem::replace(&mut unanswered.counted, now);
        if !unanswered.began.is_empty() {
            self.waiting.inc_by((now - since).as_secs_f64());
        }
        change(&mut unanswered, now)
    }

    pub fn begin(self: &Arc<Self>, class: Class) -> Timer {
        self.change(|unanswered, now| {
            unanswered.last += 1;
            unanswered.began.insert(unanswered.last, now);
            Timer(self.clone(), class, unanswered.last)
        })
    }

    /// For a read or a write.
    pub fn moved(&self, class: Class, bytes: usize) {
        self.bytes[class as usize].observe(bytes as f64);
    }
}

impl Timer {
    /// For an attempt that will be made again.
    pub fn discard(self) {
        self.0.change(|unanswered, _| unanswered.began.remove(&self.2));
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let took = self.0.change(|unanswered, now| Some(now - unanswered.began.remove(&self.2)?));
        took.inspect(|took| self.0.seconds[self.1 as usize].observe(took.as_secs_f64()));
    }
}

/// A request that hangs must show before it ends.
async fn watch(meter: Weak<Meter>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let Some(meter) = meter.upgrade() else { return };
        let age = meter.change(|unanswered, now| Some(now - *unanswered.began.first_key_value()?.1));
        meter.oldest.set(age.unwrap_or_default().as_secs_f64());
    }
}
