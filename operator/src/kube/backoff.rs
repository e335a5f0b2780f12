//! Exponential backoff with jitter, kept separately for each object that fails.

use std::{
    collections::HashMap,
    hash::Hash,
    time::{Duration, Instant},
};

/// It is short, because the commonest failure is a conflict that the next attempt does not meet.
const FIRST_DELAY: Duration = Duration::from_millis(250);
/// It is short too, because it is how long an object may wait after its fault has been put right. Most faults are waits,
/// such as a claim's for a pool that is starting, and nothing tells the reconciler when those end.
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// An object that has neither failed nor succeeded for this long has been deleted.
const FORGET_AFTER: Duration = Duration::from_mins(10);

/// An object's run of failures.
struct Streak {
    /// The last delay, before jitter.
    delay: Duration,
    failed_at: Instant,
}

pub struct Backoff<Key> {
    streaks: HashMap<Key, Streak>,
}

impl<Key: Eq + Hash> Backoff<Key> {
    pub fn new() -> Self {
        Self { streaks: HashMap::new() }
    }

    /// Counts a failure, and returns how long to wait. Jitter takes off up to a quarter, so that objects that failed
    /// together do not all come back together.
    pub fn fail(&mut self, key: Key, now: Instant) -> Duration {
        self.streaks.retain(|_, streak| now.duration_since(streak.failed_at) < FORGET_AFTER);
        let delay = self.streaks.get(&key).map_or(FIRST_DELAY, |streak| LONGEST_DELAY.min(streak.delay * 2));
        self.streaks.insert(key, Streak { delay, failed_at: now });
        delay.mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    pub fn reset(&mut self, key: &Key) {
        self.streaks.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_about(delay: Duration, seconds: f64) {
        assert!((seconds * 0.75..=seconds).contains(&delay.as_secs_f64()), "{delay:?}");
    }

    #[test]
    fn each_objects_delay_doubles_to_a_limit_and_starts_again_after_a_success() {
        let now = Instant::now();
        let mut backoff = Backoff::new();
        for seconds in [0.25, 0.5, 1.0, 2.0, 4.0, 5.0, 5.0] {
            assert_about(backoff.fail("a", now), seconds);
        }
        assert_about(backoff.fail("b", now), 0.25);

        backoff.reset(&"a");
        assert_about(backoff.fail("a", now), 0.25);
        assert_about(backoff.fail("b", now), 0.5);
    }

    #[test]
    fn an_object_that_was_deleted_while_failing_is_forgotten() {
        let now = Instant::now();
        let mut backoff = Backoff::new();
        backoff.fail("deleted", now);
        backoff.fail("other", now + FORGET_AFTER);
        assert_eq!(Vec::from_iter(backoff.streaks.into_keys()), ["other"]);
    }
}
