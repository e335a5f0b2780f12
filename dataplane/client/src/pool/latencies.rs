//! How much longer a team's requests take than they do in a quiet pool.
//!
//! Requests are compared only with others of their *class*, such as reads of about one size. Single answers vary too
//! much, so they are averaged in *blocks*. A class's *baseline* is its quickest block of the last few periods.

use std::time::Duration;

use tokio::time::Instant;

pub const CLASSES: usize = 8;
/// A block has at least this many answers, and lasts at least this long.
pub const BLOCK_ANSWERS: u32 = 8;
pub const BLOCK_TIME: Duration = Duration::from_millis(10);
/// A class that has ended no block for this long is not in use.
const CURRENT_FOR: Duration = Duration::from_secs(2);
const BASELINE_PERIODS: usize = 3;

#[derive(Clone, Copy)]
struct Block {
    began: Instant,
    ended: Instant,
    answers: u32,
    total_s: f64,
}

#[derive(Clone, Copy, Default)]
struct Class {
    open: Option<Block>,
    latest: Option<Block>,
    /// The least mean in each period, with the current one first.
    quickest_s: [Option<f64>; BASELINE_PERIODS],
}

#[derive(Default)]
pub struct Latencies {
    classes: [Class; CLASSES],
    period: u64,
    slowdown: f64,
}

impl Latencies {
    /// How many times as long as their baselines the latest requests took. It is zero until that is known.
    pub fn slowdown(&self) -> f64 {
        self.slowdown
    }

    /// Drops the answers that are not yet in a block, so that they are not mixed with those of a quieter time.
    pub fn begin_blocks(&mut self) {
        for class in &mut self.classes {
            class.open = None;
        }
    }

    /// Notes an answer to a request that was `sent` then. Returns whether it ends a block.
    pub fn note(&mut self, class: usize, sent: Instant, now: Instant, period: impl FnOnce() -> u64) -> bool {
        let open = &mut self.classes[class].open;
        let block = open.get_or_insert(Block { began: now, ended: now, answers: 0, total_s: 0.0 });
        block.ended = now;
        block.answers += 1;
        block.total_s += (now - sent).as_secs_f64();
        let Some(block) =
            open.take_if(|block| block.answers >= BLOCK_ANSWERS && now - block.began >= BLOCK_TIME)
        else {
            return false;
        };

        self.enter(period());
        let class = &mut self.classes[class];
        let mean_s = block.total_s / f64::from(block.answers);
        class.quickest_s[0] = Some(class.quickest_s[0].map_or(mean_s, |quickest| quickest.min(mean_s)));
        class.latest = Some(block);
        self.slowdown = self.weigh(now);
        true
    }

    fn enter(&mut self, period: u64) {
        let passed = period.abs_diff(std::mem::replace(&mut self.period, period));
        for _ in 0..passed.min(BASELINE_PERIODS as u64) {
            for class in &mut self.classes {
                class.quickest_s.rotate_right(1);
                class.quickest_s[0] = None;
            }
        }
    }

    /// Each class counts by how many of its requests are in flight, on average.
    fn weigh(&self, now: Instant) -> f64 {
        let mut in_flight = 0.0;
        let mut in_flight_at_baseline = 0.0;
        for class in &self.classes {
            if let Some(block) = class.latest.filter(|block| now - block.ended < CURRENT_FOR)
                && let Some(baseline_s) = class.quickest_s.into_iter().flatten().reduce(f64::min)
            {
                let lasted_s = (block.ended - block.began).as_secs_f64();
                in_flight += block.total_s / lasted_s;
                in_flight_at_baseline += baseline_s * f64::from(block.answers) / lasted_s;
            }
        }
        in_flight / in_flight_at_baseline.max(f64::MIN_POSITIVE)
    }
}
