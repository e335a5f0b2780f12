//! Limiting the rate of staging and scrubbing.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A limit on the rate of some work, and a callback for its progress. The default has neither.
///
/// Time that is spent idle earns no credit, so there are no bursts.
#[derive(Default)]
pub struct Pace {
    bytes_per_second: Option<u64>,
    on_bytes: Option<Box<dyn Fn(u64) + Send + Sync>>,
    /// When the bytes that have been asked for so far will all be due.
    booked_until: Mutex<Option<Instant>>,
}

impl Pace {
    pub fn new(bytes_per_second: Option<u64>, on_bytes: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { bytes_per_second, on_bytes: Some(Box::new(on_bytes)), booked_until: Mutex::default() }
    }

    /// Waits until this many more bytes are due, and reports them.
    pub(super) async fn wait(&self, bytes: u64) {
        if let Some(rate) = self.bytes_per_second {
            tokio::time::sleep_until(self.book(bytes, rate)).await;
        }
        if let Some(on_bytes) = &self.on_bytes {
            on_bytes(bytes);
        }
    }

    fn book(&self, bytes: u64, rate: u64) -> Instant {
        let mut booked_until = self.booked_until.lock();
        let now = Instant::now();
        let start = booked_until.map_or(now, |booked| booked.max(now));
        let due = start + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        *booked_until = Some(due);
        due
    }
}
