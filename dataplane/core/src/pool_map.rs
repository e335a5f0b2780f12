//! Which drives the pool has, and which of them hold a stripe together.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{
    ids::{DriveId, GroupId, PoolId, TargetId},
    layout::Protection,
};

/// Each target is in at least this many groups of a layout, so that it shares stripes with many others.
pub(crate) const GROUPS_PER_TARGET: u64 = 8;

/// The format of a pool's metadata and of its drives' own files. A build that reads format 1 cannot decode a map
/// that names one, and so never starts on a pool that has been upgraded.
pub const FORMAT: u32 = 2;

/// The part of a drive that clients cannot fill, so that a full pool can still be repaired.
pub fn reserve_bytes(capacity_bytes: u64) -> u64 {
    (capacity_bytes / 100).clamp(8 << 20, 64 << 30)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub id: TargetId,
    pub drive: DriveId,
    /// Where the drive was last served from.
    pub node: String,
    pub path: String,
    pub domain: String,
    pub capacity_bytes: u64,
    /// Asked to hand all its shards to other drives.
    pub draining: bool,
}

/// In order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    /// The holder is gone.
    Rebuild,
    /// The holder has come to share a failure domain with another member.
    Spread,
    Drain,
    Balance,
}

/// One place in a group on its way to another target, which copies the shards and then takes the place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub position: u8,
    pub to: TargetId,
    pub purpose: Purpose,
    /// The group's generation when the move began, which tells it from a cancelled one like it.
    pub began: u32,
}

/// As many targets as a stripe has shards, each in a different failure domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub protection: Protection,
    pub targets: Vec<TargetId>,
    /// Rises with every change. A blob is committed only to the generation that it was written to.
    pub generation: u32,
    pub moves: Vec<Move>,
}

impl Group {
    /// A group takes no new blobs during a move, so that the list of those to copy is final.
    pub fn is_open(&self) -> bool {
        self.moves.is_empty()
    }

    /// The place that a target has, or is about to.
    pub fn position_of(&self, target: TargetId) -> Option<usize> {
        let arriving = || self.moves.iter().find(|step| step.to == target).map(|step| step.position.into());
        self.targets.iter().position(|&member| member == target).or_else(arriving)
    }

    /// Gives the place to its new holder, unless the move has been cancelled.
    pub fn finish(&mut self, step: Move) {
        if self.moves.contains(&step) {
            self.moves.retain(|other| *other != step);
            self.targets[usize::from(step.position)] = step.to;
            self.generation += 1;
        }
    }
}

/// Targets and groups are only ever added, and an id is a position in its list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolMap {
    pub pool: PoolId,
    pub targets: Vec<Target>,
    pub groups: Vec<Group>,
    /// Blobs of incarnations before this one may be unknown only because metadata was restored, so
    /// their shards are never taken for orphans.
    pub sweeps_from: u32,
    /// Rises as drives start, and with each regular backup. Drives keep it, to know an old copy of metadata,
    /// by which every later blob would be an orphan.
    #[serde(default)]
    pub epoch: u64,
    /// Zero in a map of format 1.
    #[serde(default, skip_serializing_if = "crate::record::is_default")]
    pub format: u32,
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
        Self {
            pool,
            targets: Vec::new(),
            groups: Vec::new(),
            sweeps_from: pool.incarnation,
            epoch: 0,
            format: FORMAT,
        }
    }

    /// Changes whenever any group does.
    pub fn fence(&self) -> u64 {
        self.groups.iter().map(|group| u64::from(group.generation)).sum()
    }

    /// Orders the maps of one pool by where shards are.
    pub fn edition(&self) -> (u32, u64) {
        (self.pool.incarnation, self.epoch + self.fence() + (self.groups.len() + self.targets.len()) as u64)
    }

    /// Whether this is from an older copy of the metadata that `other` came from.
    pub fn predates(&self, other: &Self) -> bool {
        self.pool.uuid == other.pool.uuid
            && (self.pool.incarnation, self.epoch) < (other.pool.incarnation, other.epoch)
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
        let draining = self.target(id).is_some_and(|known| known.draining);
        let target = Target {
            id,
            drive,
            node: node.into(),
            path: path.into(),
            domain: domain.into(),
            capacity_bytes,
            draining,
        };
        match self.targets.get_mut(index) {
            Some(known) => *known = target,
            None => self.targets.push(target),
        }
        id
    }

    /// For each target, the groups of a protection that it will be in once all moves are done.
    pub fn memberships(&self, protection: Protection) -> Vec<u64> {
        let mut counts = vec![0; self.targets.len()];
        for group in self.groups_of(protection) {
            for (position, holder) in (0..).zip(&group.targets) {
                let arriving = group.moves.iter().find(|step| step.position == position);
                counts[arriving.map_or(*holder, |step| step.to).0 as usize] += 1;
            }
        }
        counts
    }

    /// The emptiest for their size sort first. The checksum breaks ties differently for each group.
    pub(crate) fn load(&self, target: TargetId, memberships: u64, group: GroupId) -> (u128, u32) {
        let capacity_bytes = self.targets[target.0 as usize].capacity_bytes.max(1);
        let shuffle = crate::checksum::crc32c(&(group.0.wrapping_mul(0x9e37_79b9) ^ target.0).to_be_bytes());
        ((u128::from(memberships) << 64) / u128::from(capacity_bytes), shuffle)
    }

    /// A group that is not added yet, of the targets of lowest rank, each in a domain of its own.
    pub(crate) fn draft<R: Ord>(
        &self,
        protection: Protection,
        memberships: &[u64],
        rank: impl Fn(&Target) -> Option<R>,
    ) -> Result<Group, TooFewDomains> {
        let id = GroupId(self.groups.len() as u32);
        let load = |target: &Target| self.load(target.id, memberships[target.id.0 as usize], id);
        let mut candidates: Vec<_> =
            self.targets.iter().filter_map(|target| Some(((rank(target)?, load(target)), target))).collect();
        candidates.sort_by(|a, b| a.0.cmp(&b.0));
        let mut used = BTreeSet::new();
        let chosen = candidates.into_iter().filter(|(_, target)| used.insert(&target.domain));
        let targets: Vec<_> = chosen.take(protection.width().into()).map(|(_, target)| target.id).collect();
        if targets.len() < protection.width().into() {
            return Err(TooFewDomains { protection, domains: targets.len() });
        }
        Ok(Group { id, protection, targets, generation: 0, moves: Vec::new() })
    }

    /// Adds groups of this protection until every usable target has its share of them.
    pub fn cover(
        &mut self,
        protection: Protection,
        is_usable: impl Fn(TargetId) -> bool,
    ) -> Result<(), TooFewDomains> {
        let mut memberships = self.memberships(protection);
        let takes = |target: &Target| is_usable(target.id) && !target.draining;
        self.draft(protection, &memberships, |target| takes(target).then_some(()))?;
        while let Some(needy) = self
            .targets
            .iter()
            .find(|target| takes(target) && memberships[target.id.0 as usize] < GROUPS_PER_TARGET)
        {
            let group = self
                .draft(protection, &memberships, |target| takes(target).then_some(target.id != needy.id))?;
            group.targets.iter().for_each(|target| memberships[target.0 as usize] += 1);
            self.groups.push(group);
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
pub(crate) mod tests {
    use super::*;

    pub fn map_of(nodes: u32, drives: u32) -> PoolMap {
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
            map.cover(protection, |_| true).unwrap();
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
        assert_eq!(map_of(5, 2).cover(protection, |_| true), Err(TooFewDomains { protection, domains: 5 }));
        let mut map = map_of(6, 1);
        map.cover(protection, |_| true).unwrap();
        assert_eq!([1, 2, 3].map(|lost| map.can_lose(&[protection], |id| id.0 >= lost).unwrap()), [1, 0, -1]);
        map.admit(map.targets[0].drive, ("1", ""), "1", 1 << 40);
        assert_eq!(map.can_lose(&[protection], |_| true), Some(1));
    }
}
