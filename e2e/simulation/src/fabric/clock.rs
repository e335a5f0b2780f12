//! Simulated time that is finer than Tokio's timers, which count milliseconds, and queues for what is busy.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::{Notify, oneshot},
    time::Instant,
};

/// The clock moves by no more than this at once, so that Tokio's own timers are not late.
const LONGEST_STEP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Clock {
    alarms: Mutex<BTreeMap<Instant, Vec<oneshot::Sender<()>>>>,
    /// Notified when no task can run.
    idle: Notify,
}

impl Clock {
    /// A runtime whose clock moves to the next alarm whenever all of its tasks wait.
    pub fn runtime(self: &Arc<Self>) -> Runtime {
        let clock = self.clone();
        let on_idle = move || {
            if !clock.alarms.lock().is_empty() {
                clock.idle.notify_one();
            }
        };
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .on_thread_park(on_idle)
            .build()
            .unwrap();
        runtime.spawn(self.clone().run());
        runtime
    }

    async fn run(self: Arc<Self>) {
        loop {
            self.idle.notified().await;
            let Some(next) = self.alarms.lock().keys().next().copied() else { continue };
            tokio::time::advance((next - Instant::now()).min(LONGEST_STEP)).await;
            let mut alarms = self.alarms.lock();
            while let Some(due) = alarms.first_entry().filter(|alarm| *alarm.key() <= Instant::now()) {
                due.remove();
            }
        }
    }

    pub async fn until(&self, instant: Instant) {
        if instant > Instant::now() {
            let (alarm, dropped) = oneshot::channel();
            self.alarms.lock().entry(instant).or_default().push(alarm);
            let _ = dropped.await;
        }
    }

    pub async fn wait(&self, time: Duration) {
        self.until(Instant::now() + time).await;
    }
}

/// Some threads, or one direction of a link, or a drive's channels. Jobs are served in order, each by the first that is
/// free.
pub struct Servers {
    clock: Arc<Clock>,
    free_at: Mutex<BinaryHeap<Reverse<Instant>>>,
}

impl Servers {
    pub fn new(clock: &Arc<Clock>, count: usize) -> Self {
        Self { clock: clock.clone(), free_at: BinaryHeap::from(vec![Reverse(Instant::now()); count]).into() }
    }

    pub async fn serve(&self, time: Duration) {
        let end = {
            let mut free_at = self.free_at.lock();
            let mut first = free_at.peek_mut().unwrap();
            first.0 = first.0.max(Instant::now()) + time;
            first.0
        };
        self.clock.until(end).await;
    }
}

/// The time that `bytes` take at so many a second.
pub fn at_rate(bytes: usize, per_second: f64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / per_second)
}
