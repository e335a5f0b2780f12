//! Waiting out passing trouble, up to a deadline.

use std::time::Duration;

use millrace_protocol::error::Error as MetadataError;
use tokio::time::Instant;

const FIRST_DELAY: Duration = Duration::from_millis(5);
const LONGEST_DELAY: Duration = Duration::from_millis(500);

/// Paces the attempts at one operation, until its I/O timeout. Each delay is twice the last, less a random part, so
/// that clients which failed together do not return together.
pub struct Backoff {
    deadline: Instant,
    delay: Duration,
}

impl Backoff {
    pub fn new(io_timeout: Duration) -> Self {
        Self { deadline: Instant::now() + io_timeout, delay: FIRST_DELAY }
    }

    /// Sleeps before the next attempt, or returns false if the deadline has passed.
    pub async fn wait(&mut self) -> bool {
        if Instant::now() >= self.deadline {
            return false;
        }
        tokio::time::sleep(self.delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.delay = (self.delay * 2).min(LONGEST_DELAY);
        true
    }
}

/// Paces the attempts at a call that is refused until a node's local tier has drained a file.
pub struct DrainWait {
    io_timeout: Duration,
    began: Instant,
    /// When the file was last said to be draining.
    last_progress: Instant,
}

impl DrainWait {
    const LONGEST: Duration = Duration::from_hours(1);

    /// `io_timeout` bounds the wait for a node that has gone silent. A node that is draining gets up to an hour.
    pub fn new(io_timeout: Duration) -> Self {
        Self { io_timeout, began: Instant::now(), last_progress: Instant::now() }
    }

    /// Whether to make the call again, given its error if it had one. It sleeps first if the file is locally owned.
    pub async fn after(&mut self, error: Option<&MetadataError>) -> bool {
        let Some(MetadataError::LocallyOwned { is_draining, .. }) = error else { return false };
        if *is_draining {
            self.last_progress = Instant::now();
        }
        let waited = self.began.elapsed();
        let delay = (waited / 4).clamp(Duration::from_millis(10), LONGEST_DELAY);
        tokio::time::sleep(delay).await;
        self.last_progress.elapsed() < self.io_timeout && waited < Self::LONGEST
    }
}
