//! Keeping a mount to its share of the volume's limits, and of its team's. A request waits until earlier ones have been paid for.

use std::{
    sync::{Arc, Once, Weak},
    time::Duration,
};

use millrace_protocol::{
    metadata::{Call, Request},
    volume::Rates,
};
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

    fn set_rate(&mut self, per_second: Option<u64>) {
        // What was used without a limit is no debt.
        if self.per_second.is_none() {
            self.balance = 0.0;
            self.filled = Instant::now();
        }
        self.per_second = per_second;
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
    /// Starts the task that renews the share.
    renewing: Once,
}

impl Throttle {
    pub(super) fn new() -> Self {
        let bucket =
            |()| Bucket { per_second: None, balance: 0.0, filled: Instant::now(), used: 0, was_short: false };
        Self { buckets: [(); 2].map(bucket).into(), queue: Default::default(), renewing: Once::new() }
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

/// The lower of two rates in each respect.
fn tighter(a: Rates, b: Rates) -> Rates {
    let least = |a: Option<u64>, b| a.into_iter().chain(b).min();
    Rates {
        bytes_per_second: least(a.bytes_per_second, b.bytes_per_second),
        requests_per_second: least(a.requests_per_second, b.requests_per_second),
    }
}

impl FileSystem {
    /// The mount's throttle, or `None` while neither the volume nor the team has limits.
    pub fn throttle(&self) -> Option<&Throttle> {
        let terms = self.terms();
        (terms.limits != Rates::default() || terms.is_team_limited).then_some(&self.throttle)
    }

    /// Has the share renewed from now on, once there are limits.
    pub(super) fn start_throttle(self: &Arc<Self>) {
        if let Some(throttle) = self.throttle() {
            throttle.renewing.call_once(|| drop(tokio::spawn(run(Arc::downgrade(self)))));
        }
    }

    pub(super) async fn renew_share(&self) -> Result<()> {
        let [bytes_per_second, requests_per_second] =
            self.throttle.buckets.lock().each_mut().map(Bucket::demand);
        let demand = Rates { bytes_per_second, requests_per_second };
        let terms = self.terms();
        let session = self.session.read().clone();

        let mut share = Rates::default();
        if terms.limits != Rates::default() {
            share = session.call(&mut Context::default(), Call::Demand(session.tenure, demand)).await?;
        }
        let team = self.audience.lock().team.clone();
        if let Some(team) = team.filter(|_| terms.is_team_limited) {
            // What the volume's limits keep this mount from using is left to the team's other mounts.
            let demand = tighter(demand, share);
            let mount = session.volume.id.0.rotate_right(24) ^ session.tenure.session.0;
            share =
                tighter(share, self.pool.metadata.call(Request::TeamDemand { team, mount, demand }).await?);
        }

        let [bytes, requests] = &mut *self.throttle.buckets.lock();
        bytes.set_rate(share.bytes_per_second);
        requests.set_rate(share.requests_per_second);
        Ok(())
    }
}

/// Renews the mount's share for as long as the mount lasts. While the owner is out of reach, the last share stays in
/// force.
async fn run(fs: Weak<FileSystem>) {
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
