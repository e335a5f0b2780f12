//! Waiting out passing trouble, up to a deadline.

use std::time::Duration;

use tokio::time::Instant;

pub struct Backoff {
    deadline: Instant,
    delay: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { deadline: Instant::now() + patience, delay: Duration::from_millis(5) }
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
