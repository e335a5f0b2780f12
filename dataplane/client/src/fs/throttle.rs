//! Keeping a mount to its share of the volume's limits. A request waits until earlier ones have been paid for.

use std::{sync::Weak, time::Duration};

use millrace_protocol::{metadata::Call, volume::Rates};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Context, FileSystem};
use crate::error::Result;

const INTERVAL: Duration = Duration::from_millis(500);
/// How much unused time can be saved up.
const BURST_S: f64 = 0.25;

/// A token bucket, whose balance may go below zero.
struct Bucket {
    per_second: Option<u64>,
    balance: f64,
    filled: Instant,
    /// Since the last demand.
    used: u64,
    was_short: bool,
}

impl Bucket {
    /// Refills the bucket, and returns how many seconds it needs to be out of debt.
    fn debt_s(&mut self) -> f64 {
        let Some(rate) = self.per_second.map(|rate| rate as f64) else { return 0.0 };
        let elapsed = std::mem::replace(&mut self.filled, Instant::now()).elapsed();
        self.balance = (self.balance + rate * elapsed.as_secs_f64()).min(rate * BURST_S);
        self.was_short |= self.balance < 0.0;
        (-self.balance / rate).max(0.0)
    }

    fn charge(&mut self, amount: u64) {
        self.balance -= amount as f64;
        self.used += amount;
    }

    /// The rate that was used since the last demand, or `None` if more was wanted.
    fn demand(&mut self) -> Option<u64> {
        let rate = (std::mem::take(&mut self.used) as f64 / INTERVAL.as_secs_f64()) as u64;
        (!std::mem::take(&mut self.was_short)).then_some(rate)
    }
}

/// A mount's limits on bytes and requests.
pub struct Throttle {
    /// For bytes, and for requests.
    buckets: Mutex<[Bucket; 2]>,
    queue: tokio::sync::Mutex<()>,
}

impl Throttle {
    pub(super) fn new() -> Self {
        let bucket =
            |()| Bucket { per_second: None, balance: 0.0, filled: Instant::now(), used: 0, was_short: false };
        Self { buckets: [(); 2].map(bucket).into(), queue: Default::default() }
    }

    /// Counts one request for so many bytes, in its turn.
    pub async fn admit(&self, bytes: u32) {
        let _turn = self.queue.lock().await;
        loop {
            let debt_s = self.buckets.lock().iter_mut().map(Bucket::debt_s).fold(0.0, f64::max);
            if debt_s == 0.0 {
                let [byte_bucket, request_bucket] = &mut *self.buckets.lock();
                byte_bucket.charge(bytes.into());
                request_bucket.charge(1);
                return;
            }
            // The share may rise meanwhile.
            tokio::time::sleep(Duration::from_secs_f64(debt_s.min(0.05))).await;
        }
    }

    /// Gives back bytes that were not moved, for a read that met the end of its file.
    pub fn refund(&self, bytes: u32) {
        let bucket = &mut self.buckets.lock()[0];
        bucket.balance += f64::from(bytes);
        bucket.used = bucket.used.saturating_sub(bytes.into());
    }
}

impl FileSystem {
    /// The mount's throttle, or `None` if the volume has no limits.
    pub fn throttle(&self) -> Option<&Throttle> {
        self.throttle.as_ref()
    }

    pub(super) async fn renew_share(&self) -> Result<()> {
        let Some(throttle) = &self.throttle else { return Ok(()) };
        let session = self.session().await?;
        let [bytes_per_second, requests_per_second] = throttle.buckets.lock().each_mut().map(Bucket::demand);
        let demand = Call::Demand(session.tenure, Rates { bytes_per_second, requests_per_second });
        let share: Rates = session.call(&mut Context::default(), demand).await?;
        let [bytes, requests] = &mut *throttle.buckets.lock();
        bytes.per_second = share.bytes_per_second;
        requests.per_second = share.requests_per_second;
        Ok(())
    }
}

/// Renews the mount's share for as long as the mount lasts. While the owner is out of reach, the last share stays in
/// force.
pub async fn run(fs: Weak<FileSystem>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(fs) = fs.upgrade() else { return };
        let _ = fs.renew_share().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_tighter_limit_sets_the_pace_and_is_the_one_to_ask_more_of() {
        for (bytes, seconds, demands) in [(100, 9..=10, [true, false]), (10_000, 98..=100, [false, true])] {
            let throttle = Throttle::new();
            let began = Instant::now();
            for (bucket, rate) in throttle.buckets.lock().iter_mut().zip([100_000, 100]) {
                bucket.per_second = Some(rate);
            }
            for request in 0..1000 {
                throttle.admit(bytes + 7).await;
                throttle.refund(7);
                if request == 9 {
                    for bucket in throttle.buckets.lock().iter_mut() {
                        bucket.was_short = false;
                    }
                }
            }
            assert!(seconds.contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
            assert_eq!(throttle.buckets.lock().each_mut().map(|bucket| bucket.demand().is_some()), demands);
        }
    }
}
