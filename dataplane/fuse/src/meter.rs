//! The metrics of what each pod asks of a mount, and how long it waits. A pod's series go when its meter is dropped.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant, UNIX_EPOCH},
};

use millrace_handover::pod_mounts::Subject;
use millrace_telemetry::metrics::{Buckets, Counter, Gauge, Histogram, Level, Scoped, Sum, Total};
use parking_lot::Mutex;

use crate::recorder::{MountKind, Places, Recorder};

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
pub static IO_ERRORS: Counter<0> = Counter::new("fuse_io_errors", "Requests that were answered with EIO", []);

/// How often the gauges that change with time alone are brought up to date.
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// The kinds of request that are timed apart.
#[derive(Clone, Copy)]
pub enum Class {
    Read,
    Write,
    Sync,
    Open,
    Create,
    Other,
}

impl Class {
    /// In the order of their discriminants.
    const ALL: [Self; 6] = [Self::Read, Self::Write, Self::Sync, Self::Open, Self::Create, Self::Other];

    fn label(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Sync => "sync",
            Self::Open => "open",
            Self::Create => "create",
            Self::Other => "other",
        }
    }
}

/// The series of one pod's mount.
pub struct Meter {
    /// The detail that is too much for metrics.
    pub recorder: Arc<Recorder>,
    /// By class.
    seconds: [Scoped<Buckets>; Class::ALL.len()],
    read_bytes: Scoped<Buckets>,
    written_bytes: Scoped<Buckets>,
    waiting: Scoped<Sum>,
    throttled: Scoped<Sum>,
    oldest: Scoped<Level>,
    _started: Scoped<Level>,
    timers: Mutex<Timers>,
}

/// The mount's unanswered requests.
struct Timers {
    last_id: u64,
    /// When each running timer began, by its id, so the oldest is first.
    running: BTreeMap<u64, Instant>,
    /// Up to when the mount's waiting has been counted.
    counted_until: Instant,
}

impl Meter {
    /// `places` are those of the pod's connection.
    pub fn new(subject: &Subject, kind: MountKind, places: Arc<Places>) -> Arc<Self> {
        let Subject { volume, namespace, pod, .. } = subject;
        let labels = [volume.as_str(), namespace, pod];
        let labels_and = |last| [volume.as_str(), namespace, pod, last];

        let started = STARTED.scoped(labels_and(match kind {
            MountKind::Volume => "volume",
            MountKind::Dataset => "dataset",
        }));
        started.set(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
        // The series must exist before the first error, for that to show as an increase.
        IO_ERRORS.with([]).inc_by(0);

        let meter = Arc::new(Self {
            recorder: Recorder::new(subject, kind, places),
            seconds: Class::ALL.map(|class| SECONDS.scoped(labels_and(class.label()))),
            read_bytes: BYTES.scoped(labels_and(Class::Read.label())),
            written_bytes: BYTES.scoped(labels_and(Class::Write.label())),
            waiting: WAITING.scoped(labels),
            throttled: THROTTLED.scoped(labels),
            oldest: OLDEST.scoped(labels),
            _started: started,
            timers: Mutex::new(Timers {
                last_id: 0,
                running: BTreeMap::new(),
                counted_until: Instant::now(),
            }),
        });
        tokio::spawn(keep_up_to_date(Arc::downgrade(&meter)));
        meter
    }

    /// Starts timing a request.
    pub fn begin(self: &Arc<Self>, class: Class) -> Timer {
        self.with_timers(|timers, now| {
            timers.last_id += 1;
            timers.running.insert(timers.last_id, now);
            Timer { meter: self.clone(), class, id: timers.last_id }
        })
    }

    pub fn count_read(&self, bytes: usize) {
        self.read_bytes.observe(bytes as f64);
    }

    pub fn count_written(&self, bytes: usize) {
        self.written_bytes.observe(bytes as f64);
    }

    pub fn count_throttled(&self, waited: Duration) {
        self.throttled.inc_by(waited.as_secs_f64());
        self.recorder.note_throttled(waited);
    }

    /// Counts the mount's waiting up to now, and then calls `work` with the timers and that instant.
    fn with_timers<T>(&self, work: impl FnOnce(&mut Timers, Instant) -> T) -> T {
        let mut timers = self.timers.lock();
        let now = Instant::now();
        let since = std::mem::replace(&mut timers.counted_until, now);
        if !timers.running.is_empty() {
            self.waiting.inc_by((now - since).as_secs_f64());
            self.recorder.note_waiting(now, now - since);
        }
        work(&mut timers, now)
    }
}

/// Times one request, which counts as answered when this is dropped.
pub struct Timer {
    meter: Arc<Meter>,
    class: Class,
    id: u64,
}

impl Timer {
    /// Stops without counting the request, for an attempt that will be made again.
    pub fn discard(self) {
        self.stop();
    }

    /// Returns how long the timer ran, unless it had been stopped already.
    fn stop(&self) -> Option<Duration> {
        self.meter.with_timers(|timers, now| timers.running.remove(&self.id).map(|began| now - began))
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(took) = self.stop() {
            self.meter.seconds[self.class as usize].observe(took.as_secs_f64());
        }
    }
}

/// Updates the meter's waiting time and its oldest request, since a request that hangs must show before it ends.
async fn keep_up_to_date(meter: Weak<Meter>) {
    loop {
        tokio::time::sleep(UPDATE_INTERVAL).await;
        let Some(meter) = meter.upgrade() else { return };
        let age = meter.with_timers(|timers, now| timers.running.values().next().map(|began| now - *began));
        meter.oldest.set(age.unwrap_or_default().as_secs_f64());
    }
}
