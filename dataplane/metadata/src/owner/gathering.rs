//! Deciding whether a small batch waits a moment for more mutations.
//!
//! A few clients that each wait for their last answer fall into two groups, which take turns: one group's mutations
//! arrive just after the other's commit has begun. Every mutation then waits for two commits, and the engine does
//! twice the work. So the owner expects as many mutations as its last commit answered or kept waiting, and a batch
//! with fewer waits for the rest, for about as long as a commit takes. A lone client is all that is expected, and so
//! does not wait.
//!
//! Those who are expected may not come, and a timer can be a millisecond late. Waiting is therefore paid for from a
//! budget. A wait that fills the batch earns the commit that it saved, and every commit earns a little, so waiting in
//! vain takes only a few percent of the time that commits take.

use std::time::Duration;

use tokio::time::Instant;

/// A batch with this many mutations shares its commit well enough.
const ENOUGH: usize = 16;
/// However long commits take, a batch waits no longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(4);
/// Clients that have been silent for this long are no longer expected.
const EXPECTED_FOR: Duration = Duration::from_millis(10);
/// Each commit earns one part in this many of its time.
const ALLOWANCE_PARTS: u32 = 32;
/// The most that can be saved up.
const MAX_CREDIT: Duration = Duration::from_millis(8);

pub(super) struct Gathering {
    expected: usize,
    last_commit: Instant,
    /// A moving average of how long a commit takes, with none counted as longer than `LONGEST_WAIT`.
    commit_time: Duration,
    earned: Duration,
    spent: Duration,
}

impl Gathering {
    pub fn new() -> Self {
        Self {
            expected: 0,
            last_commit: Instant::now(),
            commit_time: Duration::ZERO,
            earned: Duration::ZERO,
            spent: Duration::ZERO,
        }
    }

    /// Whether a batch on which this many callers wait lacks some that are expected.
    pub fn is_short(&self, callers: usize) -> bool {
        callers < self.expected
    }

    /// For how long a batch on which this many callers wait may wait for more, if at all.
    pub fn patience(&self, callers: usize) -> Option<Duration> {
        let is_likely = callers > 0 && self.is_short(callers) && self.last_commit.elapsed() < EXPECTED_FOR;
        (is_likely && self.earned > self.spent).then_some(self.commit_time)
    }

    /// Accounts for a wait, after which the batch had this many callers.
    pub fn note_wait(&mut self, waited: Duration, callers: usize) {
        // The time may have gone on slow calls, which must not stop all waiting for long.
        self.spent += waited.min(2 * LONGEST_WAIT);
        if !self.is_short(callers) {
            self.earn(self.commit_time);
        }
    }

    /// Accounts for a commit. `mutations` are those that were in it and those that arrived meanwhile.
    pub fn note_commit(&mut self, took: Duration, mutations: usize) {
        self.expected = mutations.min(ENOUGH);
        self.last_commit = Instant::now();
        self.commit_time = (3 * self.commit_time + took.min(LONGEST_WAIT)) / 4;
        self.earn(self.commit_time / ALLOWANCE_PARTS);
    }

    fn earn(&mut self, time: Duration) {
        self.earned = (self.earned + time).min(self.spent + MAX_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMIT: Duration = Duration::from_millis(1);

    #[tokio::test(start_paused = true)]
    async fn only_clients_that_were_just_heard_from_are_waited_for() {
        let mut gathering = Gathering::new();
        gathering.note_commit(COMMIT, 1);
        assert_eq!(gathering.patience(1), None);

        gathering.note_commit(Duration::from_secs(3), 4);
        assert!(gathering.patience(3).is_some_and(|patience| patience <= LONGEST_WAIT));
        assert_eq!(gathering.patience(4), None);
        tokio::time::advance(EXPECTED_FOR).await;
        assert_eq!(gathering.patience(3), None);
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_goes_on_while_it_pays_and_is_rare_while_it_does_not() {
        let mut gathering = Gathering::new();
        let mut waits_in_1000 = |waited: Duration, callers: usize| {
            let mut waits = 0;
            for _ in 0..1000 {
                gathering.note_commit(COMMIT, 4);
                if gathering.patience(1).is_some() {
                    gathering.note_wait(waited, callers);
                    waits += 1;
                }
            }
            waits
        };
        assert_eq!(waits_in_1000(COMMIT / 5, 4), 1000);
        assert!(waits_in_1000(2 * COMMIT, 3) <= 21);
        assert!(waits_in_1000(COMMIT / 5, 4) > 900);
    }
}
