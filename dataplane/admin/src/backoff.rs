//! Waiting out passing trouble, up to a deadline.

use std::time::Duration;

use millrace_protocol::error::Error as MetadataError;
use tokio::time::Instant;

pub struct Backoff {
    deadline: Instant,
    delay: Duration,
}

impl Backoff {
    pub fn new(io_timeout: Duration) -> Self {
        Self { deadline: Instant::now() + io_timeout, delay: Duration::from_millis(5) }
    }

    /// Sleeps before the next attempt, or returns false if the deadline has passed.
    pub async fn wait(&mut self) -> bool {
        if Instant::now() >= self.deadline {
            return false;
        }
        tokio::time::sleep(self.delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.delay = (self.delay * 2).min(Duration::from_millis(500));
        true
    }
}

/// Waits for a node's local tier to drain a file.
pub struct DrainWait {
    io_timeout: Duration,
    began: Instant,
    heard: Instant,
}

impl DrainWait {
    const LONGEST: Duration = Duration::from_hours(1);

    /// `io_timeout` is for a node that has gone silent.
    pub fn new(io_timeout: Duration) -> Self {
        Self { io_timeout, began: Instant::now(), heard: Instant::now() }
    }

    /// Whether the call that had this outcome is to be made again.
    pub async fn after(&mut self, error: Option<&MetadataError>) -> bool {
        let Some(MetadataError::LocallyOwned { is_draining, .. }) = error else { return false };
        if *is_draining {
            self.heard = Instant::now();
        }
        let waited = self.began.elapsed();
        tokio::time::sleep((waited / 4).clamp(Duration::from_millis(10), Duration::from_millis(500))).await;
        self.heard.elapsed() < self.io_timeout && waited < Self::LONGEST
    }
}
