//! Which drives the pool has, and which of them store a stripe together.
//!
//! Every process has the whole map, which grows with the number of drives and not with the data. A drive saves it as
//! one record. The engine has a record for each target and each group, so that a change costs only what it changes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    ids::{DriveId, GroupId, PoolId, TargetId},
    layout::Protection,
    table::Table,
};

/// The format of a pool's metadata and of its drives' own files. A build that reads format 1 cannot decode a map
/// that names one, and so never starts on a pool that has been upgraded.
pub const FORMAT: u32 = 2;

/// A map's place among the maps of its pool. A later map has a greater edition, and the fields count in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edition {
    incarnation: u32,
    changes: u64,
}

/// The part of a drive that clients cannot fill, so that a full pool can still be repaired.
pub fn reserve_bytes(capacity_bytes: u64) -> u64 {
    (capacity_bytes / 100).clamp(8 << 20, 64 << 30)
}

/// A drive, as the pool knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub id: TargetId,
    pub drive: DriveId,
    /// The node that last served the drive.
    pub node: String,
    pub path: String,
    pub domain: String,
    pub capacity_bytes: u64,
    /// Whether the drive has been asked to hand all its shards to other drives.
    pub draining: bool,
}

/// Why a move is made, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    /// The target is gone.
    Rebuild,
    /// The target has come to share a failure domain with another in its group.
    Spread,
    Drain,
    Balance,
}

/// One position in a group on its way to another target, which copies the shards and then takes the position.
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
    /// A number that rises with every change. A blob is committed only to the generation that it was written to.
    pub generation: u32,
    pub moves: Vec<Move>,
}

impl Group {
    /// Whether the group takes new blobs. It takes none during a move, so that the list of those to copy is final.
    pub fn is_open(&self) -> bool {
        self.moves.is_empty()
    }

    /// The moves of one position that are under way.
    pub(crate) fn moves_of(&self, position: usize) -> impl Iterator<Item = &Move> {
        self.moves.iter().filter(move |step| usize::from(step.position) == position)
    }

    /// The position that a target has, or is being given.
    pub fn position_of(&self, target: TargetId) -> Option<usize> {
        let arriving = || self.moves.iter().find(|step| step.to == target).map(|step| step.position.into());
        self.targets.iter().position(|&member| member == target).or_else(arriving)
    }

    /// Gives the position to its new target, unless the move has been cancelled.
    pub fn finish(&mut self, step: Move) {
        if self.moves.contains(&step) {
            self.moves.retain(|other| *other != step);
            self.targets[usize::from(step.position)] = step.to;
            self.generation += 1;
        }
    }
}

/// The pool's targets and groups. They are only ever added, and an id is an index into its list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolMap {
    pub pool: PoolId,
    pub targets: Table<Target>,
    pub groups: Table<Group>,
    /// The first incarnation whose blobs may be orphans. Earlier ones may be unknown only because metadata was
    /// restored.
    pub sweeps_from: u32,
    /// A number that rises with each regular backup. Drives keep it, to know an old copy of
    /// metadata, by which every later blob would be an orphan.
    #[serde(default)]
    pub epoch: u64,
    /// The pool's [`FORMAT`], or zero in a map of format 1.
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

/// How busy a target is for its size. The emptiest sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Load {
    /// A fixed-point number, with 64 bits after the point.
    groups_per_byte: u128,
    /// Breaks ties, differently for each group.
    shuffle: u32,
}

impl Load {
    pub fn is_level_with(self, other: Self) -> bool {
        self.groups_per_byte == other.groups_per_byte
    }
}

impl PoolMap {
    pub fn new(pool: PoolId) -> Self {
        Self {
            pool,
            targets: Table::default(),
            groups: Table::default(),
            sweeps_from: pool.incarnation,
            epoch: 0,
            format: FORMAT,
        }
    }

    /// How many times groups have changed, in all.
    pub fn generations(&self) -> u64 {
        self.groups.iter().map(|group| u64::from(group.generation)).sum()
    }

    /// A key that orders the maps of one pool by where shards are.
    pub fn edition(&self) -> Edition {
        let changes = self.epoch + self.generations() + (self.groups.len() + self.targets.len()) as u64;
        Edition { incarnation: self.pool.incarnation, changes }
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
            for (position, current) in (0..).zip(&group.targets) {
                let arriving = group.moves.iter().find(|step| step.position == position);
                counts[arriving.map_or(*current, |step| step.to).0 as usize] += 1;
            }
        }
        counts
    }

    /// The load that a target would have in so many groups, when it is weighed for a position in `group`.
    pub(crate) fn load(&self, target: TargetId, memberships: u64, group: GroupId) -> Load {
        let capacity_bytes = self.targets[target.0 as usize].capacity_bytes.max(1);
        // A checksum is linear, and alone it would keep the same targets side by side.
        let mixed = (u64::from(group.0) << 32 | u64::from(target.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let shuffle = crate::checksum::crc32c(&mixed.to_be_bytes());
        Load { groups_per_byte: (u128::from(memberships) << 64) / u128::from(capacity_bytes), shuffle }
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

    /// How many more failure domains can go before some stripe is unreadable; negative if one already
    /// may be. `None` if no group has one of the protections. A drive that has moved into the domain of another
    /// of its group counts against the group.
    pub fn can_lose(&self, protections: &[Protection], is_whole: impl Fn(TargetId) -> bool) -> Option<i32> {
        let groups = self.groups.iter().filter(|group| protections.contains(&group.protection));
        groups.map(|group| self.margin(group, &is_whole)).min()
    }

    /// [`Self::can_lose`] for one group, supposing that the domains with most of its drives go first.
    fn margin(&self, group: &Group, is_whole: impl Fn(TargetId) -> bool) -> i32 {
        let whole = group.targets.iter().filter(|id| is_whole(**id)).filter_map(|id| self.target(*id));
        let mut domains: Vec<&str> = whole.map(|target| &*target.domain).collect();
        domains.sort_unstable();
        let mut counts: Vec<i32> = domains.chunk_by(|a, b| a == b).map(|same| same.len() as i32).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));

        let mut spare = counts.iter().sum::<i32>() - i32::from(group.protection.data());
        if spare < 0 {
            return spare;
        }
        let mut domains = 0;
        for count in counts {
            if count > spare {
                break;
            }
            spare -= count;
            domains += 1;
        }
        domains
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
            for group in map.groups.iter() {
                let domains: BTreeSet<_> =
                    group.targets.iter().map(|id| &map.target(*id).unwrap().domain).collect();
                assert_eq!(domains.len(), usize::from(protection.width()), "seed {seed}");
            }
            for target in map.targets.iter() {
                let count = map.groups.iter().filter(|group| group.targets.contains(&target.id)).count();
                let least = crate::grouping::groups_per_target(map.targets.len(), protection) as usize;
                assert!((8.max(least - 1)..=least + 4).contains(&count), "seed {seed}: {count}");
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
