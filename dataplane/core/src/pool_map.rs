//! Which drives the pool has, and which of them hold a stripe together.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{
    ids::{DriveId, GroupId, PoolId, TargetId},
    layout::Protection,
};

/// Each target is in at least this many groups of a layout, so that it shares stripes with many others.
const GROUPS_PER_TARGET: u64 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub id: TargetId,
    pub drive: DriveId,
    /// Where the drive was last served from.
    pub node: String,
    pub path: String,
    pub domain: String,
    pub capacity_bytes: u64,
}

/// As many targets as a stripe has shards, each in a different failure domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub protection: Protection,
    pub targets: Vec<TargetId>,
}

/// Targets and groups are only ever added, and an id is a position in its list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolMap {
    pub pool: PoolId,
    pub targets: Vec<Target>,
    pub groups: Vec<Group>,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error(
    "protection {protection} needs drives in {} failure domains, and the pool has {domains}: add drives or choose a narrower protection",
    protection.width()
)]
pub struct TooFewDomains {
    pub protection: Protection,
    pub domains: usize,
}

impl PoolMap {
    pub fn new(pool: PoolId) -> Self {
        Self { pool, targets: Vec::new(), groups: Vec::new() }
    }

    pub fn target(&self, id: TargetId) -> Option<&Target> {
        self.targets.get(id.0 as usize)
    }

    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(id.0 as usize)
    }

    pub fn groups_of(&self, protection: Protection) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(move |group| group.protection == protection)
    }

    pub fn protections(&self) -> BTreeSet<Protection> {
        self.groups.iter().map(|group| group.protection).collect()
    }

    /// Adds a drive, or records where a known one now is.
    pub fn admit(
        &mut self,
        drive: DriveId,
        (node, path): (&str, &str),
        domain: &str,
        capacity_bytes: u64,
    ) -> TargetId {
        let index =
            self.targets.iter().position(|target| target.drive == drive).unwrap_or(self.targets.len());
        let id = TargetId(index as u32);
        let target =
            Target { id, drive, node: node.into(), path: path.into(), domain: domain.into(), capacity_bytes };
        match self.targets.get_mut(index) {
            Some(known) => *known = target,
            None => self.targets.push(target),
        }
        id
    }

    /// Adds groups of this protection until every target has its share of them.
    pub fn cover(&mut self, protection: Protection) -> Result<(), TooFewDomains> {
        let domains = self.targets.iter().map(|target| &target.domain).collect::<BTreeSet<_>>().len();
        if domains < protection.width().into() {
            return Err(TooFewDomains { protection, domains });
        }
        let mut memberships = vec![0; self.targets.len()];
        for target in self.groups_of(protection).flat_map(|group| &group.targets) {
            memberships[target.0 as usize] += 1;
        }
        while let Some(needy) = memberships.iter().position(|&count| count < GROUPS_PER_TARGET) {
            let id = GroupId(self.groups.len() as u32);
            // The emptiest for their size go first. The checksum breaks ties differently each time.
            let mut candidates: Vec<&Target> = self.targets.iter().collect();
            candidates.sort_by_cached_key(|target| {
                let index = target.id.0 as usize;
                let load = (u128::from(memberships[index]) << 64) / u128::from(target.capacity_bytes.max(1));
                let shuffle =
                    crate::checksum::crc32c(&(id.0.wrapping_mul(0x9e37_79b9) ^ target.id.0).to_be_bytes());
                (index != needy, load, shuffle)
            });
            let mut used = BTreeSet::new();
            let chosen = candidates.into_iter().filter(|target| used.insert(&target.domain));
            let targets: Vec<TargetId> =
                chosen.take(protection.width().into()).map(|target| target.id).collect();
            targets.iter().for_each(|target| memberships[target.0 as usize] += 1);
            self.groups.push(Group { id, protection, targets });
        }
        Ok(())
    }

    /// How many more failure domains can go before some stripe is unreadable; negative if one already
    /// may be. `None` if no group has one of the protections. A drive that has moved into the domain of another member
    /// of its group counts against the group.
    pub fn can_lose(&self, protections: &[Protection], is_whole: impl Fn(TargetId) -> bool) -> Option<i32> {
        let margin = |group: &Group| {
            let mut per_domain: HashMap<&str, i32> = HashMap::new();
            for target in group.targets.iter().filter(|id| is_whole(**id)).filter_map(|id| self.target(*id)) {
                *per_domain.entry(&target.domain).or_default() += 1;
            }
            let mut counts: Vec<i32> = per_domain.into_values().collect();
            counts.sort_unstable_by(|a, b| b.cmp(a));
            let mut spare = counts.iter().sum::<i32>() - i32::from(group.protection.data());
            if spare < 0 {
                return spare;
            }
            let affordable = |count: &&i32| {
                spare -= **count;
                spare >= 0
            };
            counts.iter().take_while(affordable).count() as i32
        };
        self.groups.iter().filter(|group| protections.contains(&group.protection)).map(margin).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map_of(nodes: u32, drives: u32) -> PoolMap {
        let mut map = PoolMap::new(PoolId::generate());
        for n in 0..nodes * drives {
            let node = (n % nodes).to_string();
            map.admit(DriveId(uuid::Uuid::from_u128(n.into())), (&node, ""), &node, 1 << 40);
        }
        map
    }

    #[test]
    fn groups_span_domains_and_share_the_load() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let protection = Protection::new(rng.u8(1..9), rng.u8(0..4)).unwrap();
            let mut map = map_of(u32::from(protection.width()) + rng.u32(0..6), rng.u32(1..5));
            map.cover(protection).unwrap();
            for group in &map.groups {
                let domains: BTreeSet<_> =
                    group.targets.iter().map(|id| &map.target(*id).unwrap().domain).collect();
                assert_eq!(domains.len(), usize::from(protection.width()), "seed {seed}");
            }
            for target in &map.targets {
                let count = map.groups.iter().filter(|group| group.targets.contains(&target.id)).count();
                assert!((8..=12).contains(&count), "seed {seed}: {count}");
            }
            assert_eq!(map.can_lose(&[protection], |_| true), Some(protection.parity().into()));
        }
    }

    #[test]
    fn can_lose_counts_down_and_sees_moved_drives() {
        let protection = Protection::new(4, 2).unwrap();
        assert_eq!(map_of(5, 2).cover(protection), Err(TooFewDomains { protection, domains: 5 }));
        let mut map = map_of(6, 1);
        map.cover(protection).unwrap();
        assert_eq!([1, 2, 3].map(|lost| map.can_lose(&[protection], |id| id.0 >= lost).unwrap()), [1, 0, -1]);
        map.admit(map.targets[0].drive, ("1", ""), "1", 1 << 40);
        assert_eq!(map.can_lose(&[protection], |_| true), Some(1));
    }
}
