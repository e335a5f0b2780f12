//! How long a rebuild takes, and the chance of loss that follows, from the moves that the manager chose.

use std::{collections::BTreeMap, time::Duration};

use millrace_core::{ids::TargetId, layout::Protection, pool_map::PoolMap};

const YEAR: Duration = Duration::from_hours(24 * 365);

/// What a rebuild asked of the pool's drives. A share is a part of the lost drive's bytes.
pub struct Duties {
    pub protection: Protection,
    pub drives: usize,
    pub groups: usize,
    /// The groups that the lost drive was in.
    pub lost_groups: usize,
    /// How many drives read or wrote.
    pub helpers: usize,
    /// The most that any drive read and wrote together, or that its node fetched.
    pub largest_share: f64,
}

fn choose(from: usize, count: usize) -> f64 {
    (0..count).map(|taken| (from - taken) as f64 / (taken + 1) as f64).product()
}

impl Duties {
    pub fn between(before: &PoolMap, after: &PoolMap, lost: TargetId, protection: Protection) -> Self {
        let data = f64::from(protection.data());
        let mut on_drive = BTreeMap::<TargetId, f64>::new();
        let mut fetched = BTreeMap::<TargetId, f64>::new();
        let mut lost_groups = 0;
        for (old, new) in before.groups.iter().zip(after.groups.iter()) {
            let Some(position) = old.targets.iter().position(|target| *target == lost) else { continue };
            lost_groups += 1;
            *on_drive.entry(new.targets[position]).or_default() += 1.0;
            *fetched.entry(new.targets[position]).or_default() += data;
            // Stripes rotate through a group, so its other drives are read alike.
            for survivor in old.targets.iter().filter(|target| **target != lost) {
                *on_drive.entry(*survivor).or_default() += data / (old.targets.len() - 1) as f64;
            }
        }
        let largest = on_drive.values().chain(fetched.values()).copied().fold(0.0, f64::max);
        Self {
            protection,
            drives: before.targets.len(),
            groups: before.groups.len(),
            lost_groups,
            helpers: on_drive.len(),
            largest_share: largest / lost_groups as f64,
        }
    }

    /// The busiest drive sets the time.
    pub fn time(&self, lost_bytes: f64, bytes_per_second: f64) -> Duration {
        Duration::from_secs_f64(lost_bytes * self.largest_share / bytes_per_second)
    }

    /// The chance in a year that, while one drive is out for `exposure`, as many more of a group fail as it has parity.
    /// Drives fail independently, each with the chance `yearly_failures` in a year.
    pub fn yearly_loss(&self, exposure: Duration, yearly_failures: f64) -> f64 {
        let width = usize::from(self.protection.width());
        let parity = usize::from(self.protection.parity());
        let fatal_sets =
            (self.lost_groups as f64 * choose(width - 1, parity)).min(choose(self.drives - 1, parity));
        let meanwhile = yearly_failures * exposure.div_duration_f64(YEAR);
        self.drives as f64 * yearly_failures * fatal_sets * meanwhile.powi(parity as i32)
    }

    /// The chance that drives which fail at one instant, one more than the parity, are all in some group.
    pub fn loss_at_once(&self) -> f64 {
        let count = usize::from(self.protection.parity()) + 1;
        let expected =
            self.groups as f64 * choose(self.protection.width().into(), count) / choose(self.drives, count);
        1.0 - (-expected).exp()
    }
}
