//! Rate shares: dividing a volume's or a team's limits among its mounts, by what each last asked for.

use std::{collections::BTreeMap, time::Duration};

use millrace_protocol::volume::Rates;
use tokio::time::Instant;

/// How long a demand counts. Mounts ask twice a second, and no share is kept for one that has died.
const HEEDED_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct RateShares {
    /// By any number that tells the mounts apart.
    demands: BTreeMap<u64, Demand>,
}

struct Demand {
    rates: Rates,
    heard: Instant,
}

/// One mount's part of a limit, given what it and the others want.
///
/// Those who want less than an equal part get that, and the rest divide what is left. A quiet mount is given only
/// an equal part to start with, or all could start at once at the whole limit.
fn share(limit: u64, own: u64, mut others: Vec<u64>, mounts: usize) -> u64 {
    others.sort_unstable();
    let mut left = limit;
    let mut takers = others.len() as u64 + 1;
    for wanted in others {
        if wanted < left / takers {
            left -= wanted;
            takers -= 1;
        }
    }
    let ceiling = own.saturating_mul(2).max(limit / mounts as u64);
    (left / takers).min(ceiling).max(1)
}

impl RateShares {
    /// Whether no mount has asked lately.
    pub fn is_unused(&self) -> bool {
        self.demands.values().all(|demand| demand.heard.elapsed() >= HEEDED_FOR)
    }

    /// A mount's share. `known_mounts` is how many there are at least, whether or not they have asked.
    pub fn allot(&mut self, limits: Rates, mount: u64, demand: Rates, known_mounts: usize) -> Rates {
        self.demands.retain(|other, demand| *other != mount && demand.heard.elapsed() < HEEDED_FOR);
        let mounts = known_mounts.max(self.demands.len() + 1);
        let part = |of: fn(&Rates) -> Option<u64>| {
            let wanted = |rates: &Rates| of(rates).unwrap_or(u64::MAX);
            let limit = of(&limits)?;
            let others = self.demands.values().map(|other| wanted(&other.rates)).collect();
            Some(share(limit, wanted(&demand), others, mounts))
        };
        let allowed = Rates {
            bytes_per_second: part(|rates| rates.bytes_per_second),
            requests_per_second: part(|rates| rates.requests_per_second),
        };
        self.demands.insert(mount, Demand { rates: demand, heard: Instant::now() });
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_demands_use_all_of_a_limit_and_no_more() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let limit = rng.u64(10_000..1 << 40);
            let mounts = rng.usize(1..40);
            let demand = |rng: &mut fastrand::Rng| [0, rng.u64(..limit / 10), u64::MAX][rng.usize(..3)];
            let demands: Vec<u64> = (0..mounts).map(|_| demand(&mut rng)).collect();
            let taken = |at: usize| {
                demands[at].min(share(
                    limit,
                    demands[at],
                    [&demands[..at], &demands[at + 1..]].concat(),
                    mounts,
                ))
            };
            let used: u64 = (0..mounts).map(taken).sum();
            let wanted = demands.iter().fold(0, |sum: u64, one| sum.saturating_add(*one));
            assert!(used <= limit && used + mounts as u64 >= limit.min(wanted), "seed {seed}");
        }
        assert_eq!(share(1000, 0, vec![0; 9], 10), 100);
    }
}
