//! Keeping the bytes in flight to what the pool is taking now.
//!
//! The budgets are sized for the node's links, and a pool that many nodes share may give one of them far less. Its
//! requests would then wait in line until they were hedged or timed out. So most of each budget is *withheld* at first. As
//! in TCP's slow start, more is allowed with each quick answer while the budgets are in use, and less with each slow one.

use std::time::Duration;

use millrace_core::budget::Budget;
use parking_lot::Mutex;
use tokio::sync::watch;

/// What is always allowed, if the budgets are that large.
const LEAST_BYTES: usize = 128 << 20;
const QUICK: Duration = Duration::from_millis(50);
const SLOW: Duration = Duration::from_millis(200);
/// Budget is withheld and released in steps of this size.
const STEP_BYTES: usize = 8 << 20;

pub struct Pace {
    budgets: Vec<Budget>,
    budget_bytes: usize,
    state: Mutex<State>,
    withheld_steps: watch::Sender<usize>,
}

struct State {
    allowed_bytes: usize,
    /// Whether a budget has been half used since the last [`Pace::relax`].
    was_pressed: bool,
}

impl Pace {
    /// Governs budgets that each have `budget_bytes`, and are unused.
    pub fn new(budgets: Vec<Budget>, budget_bytes: usize) -> Self {
        let allowed_bytes = LEAST_BYTES.min(budget_bytes);
        let steps = (budget_bytes - allowed_bytes) / STEP_BYTES;
        let withheld_steps = watch::Sender::new(steps);
        for budget in budgets.iter().filter(|_| steps > 0) {
            let budget = budget.clone();
            let mut wanted = withheld_steps.subscribe();
            let mut withheld = Vec::from_iter((0..steps).filter_map(|_| budget.try_take(STEP_BYTES)));
            tokio::spawn(async move {
                loop {
                    let steps = *wanted.borrow_and_update();
                    withheld.truncate(steps);
                    tokio::select! {
                        biased;
                        changed = wanted.changed() => if changed.is_err() { return },
                        step = budget.take(STEP_BYTES), if withheld.len() < steps => withheld.push(step),
                    }
                }
            });
        }
        Self {
            budgets,
            budget_bytes,
            state: State { allowed_bytes, was_pressed: false }.into(),
            withheld_steps,
        }
    }

    /// How much of each budget may be used now.
    pub fn allowed_bytes(&self) -> usize {
        self.state.lock().allowed_bytes
    }

    /// Notes how long a target took to move so many bytes, or to fail.
    pub fn note_answer(&self, bytes: usize, took: Duration) {
        if self.budget_bytes <= LEAST_BYTES {
            return;
        }
        let mut state = self.state.lock();
        let allowed = state.allowed_bytes;
        let is_pressed = self.budgets.iter().any(|budget| budget.free_bytes() < allowed / 2);
        state.was_pressed |= is_pressed;
        if took > SLOW {
            self.allow(&mut state, allowed.saturating_sub(bytes));
        } else if took < QUICK && is_pressed {
            self.allow(&mut state, allowed + bytes);
        }
    }

    /// Starts again from the least, unless the budgets have been in use since the last call. It is for a timer to call.
    pub fn relax(&self) {
        let mut state = self.state.lock();
        if !std::mem::take(&mut state.was_pressed) {
            self.allow(&mut state, 0);
        }
    }

    fn allow(&self, state: &mut State, bytes: usize) {
        state.allowed_bytes = bytes.max(LEAST_BYTES).min(self.budget_bytes);
        let steps = (self.budget_bytes - state.allowed_bytes) / STEP_BYTES;
        self.withheld_steps.send_if_modified(|withheld| std::mem::replace(withheld, steps) != steps);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Keeps a budget of 4 GiB full for `seconds`, against a pool that serves calls in order at a rate. Returns the
    /// longest that a call took, and what was allowed at the end.
    async fn saturate(pace: &Arc<Pace>, mib_per_second: u32, seconds: f64) -> (Duration, usize) {
        let began = tokio::time::Instant::now();
        let mut free_at = began;
        let mut longest = Duration::ZERO;
        while began.elapsed().as_secs_f64() < seconds {
            let share = pace.budgets[0].take(MIB).await;
            let sent = tokio::time::Instant::now();
            free_at = free_at.max(sent) + Duration::from_secs(1) / mib_per_second;
            longest = longest.max(free_at - sent);
            let pace = pace.clone();
            tokio::spawn(async move {
                tokio::time::sleep_until(free_at).await;
                pace.note_answer(MIB, sent.elapsed());
                drop(share);
            });
        }
        let allowed = pace.allowed_bytes();
        tokio::time::sleep_until(free_at + SLOW).await;
        (longest, allowed)
    }

    #[tokio::test(start_paused = true)]
    async fn a_fast_pool_gets_the_whole_budget_and_a_slow_one_no_long_line() {
        let pace = Arc::new(Pace::new(vec![Budget::new(4096 * MIB)], 4096 * MIB));
        let (longest, allowed) = saturate(&pace, 200, 10.0).await;
        assert!(longest < Duration::from_secs(1) && allowed <= 2 * LEAST_BYTES, "{longest:?} {allowed}");
        assert_eq!(saturate(&pace, 400_000, 0.05).await.1, 4096 * MIB);
        assert!(saturate(&pace, 4000, 3.0).await.1 < 1024 * MIB);

        pace.relax();
        pace.relax();
        tokio::time::sleep(SLOW).await;
        assert_eq!(pace.budgets[0].free_bytes(), LEAST_BYTES);

        // Requests that are stuck, with more than is now allowed, do not keep the rest from being allowed again.
        saturate(&pace, 400_000, 0.05).await;
        let _stuck = pace.budgets[0].take(1024 * MIB).await;
        pace.relax();
        pace.relax();
        tokio::time::sleep(SLOW).await;
        pace.note_answer(4096 * MIB, Duration::ZERO);
        tokio::time::sleep(SLOW).await;
        assert_eq!(pace.budgets[0].free_bytes(), 3072 * MIB);
    }
}
