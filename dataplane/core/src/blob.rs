//! A blob: a run of bytes, written once, and the record that says how to read it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    ids::{BlobId, GroupId, ShardId, TargetId},
    layout::{Layout, is_valid_cell_size},
    pool_map::{Group, PoolMap},
};

/// The size at which a writer starts a new blob. A blob costs the engine the same whatever its size.
pub const MAX_BLOB_BYTES: u64 = 1 << 30;
/// The number of stripes at which a writer starts a new blob, whatever its size.
pub const MAX_STRIPES: u32 = 256;

/// How parity and checksums were computed. A reader that meets an unknown one fails to decode the
/// record, so it can never misread the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    /// Reed-Solomon as in [`crate::codec`], CRC32C as in [`crate::checksum`], and no transform.
    #[serde(rename = "rs1")]
    ReedSolomonV1,
}

/// Where a blob's bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    /// Stripes rotate over these groups.
    #[serde(rename = "g")]
    Groups(Vec<GroupId>),
    /// One object of the pool's archive, as in [`crate::frames`]. It has no stripes.
    #[serde(rename = "a")]
    Archive,
}

/// A blob's record. With the pool map, it is all that a reader needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub id: BlobId,
    pub len: u64,
    pub encoding: Encoding,
    pub layout: Layout,
    pub location: Location,
    /// Stripes that the writer gave up on and stored as other blobs. No extent refers to them.
    pub abandoned: Vec<u32>,
    /// Whether the catalog lists the blob by bands of groups, and not under each group. The volume's owner decides.
    #[serde(default, skip_serializing_if = "crate::record::is_default")]
    pub is_banded: bool,
}

impl Blob {
    pub fn groups(&self) -> &[GroupId] {
        match &self.location {
            Location::Groups(groups) => groups,
            Location::Archive => &[],
        }
    }

    pub fn is_archived(&self) -> bool {
        self.location == Location::Archive
    }

    /// Whether the record is safe to compute with, and names only groups of its own layout.
    pub fn fits(&self, map: &PoolMap) -> bool {
        let known =
            |id: &GroupId| map.group(*id).is_some_and(|group| group.protection == self.layout.protection);
        is_valid_cell_size(self.layout.cell_bytes)
            && (1..=MAX_BLOB_BYTES).contains(&self.len)
            && (self.is_archived() || (1..=64).contains(&self.groups().len()))
            && self.stripe_count() <= MAX_STRIPES
            && self.abandoned.len() <= MAX_STRIPES as usize
            && self.groups().iter().all(known)
    }

    pub fn stripe_count(&self) -> u32 {
        if self.is_archived() { 0 } else { self.len.div_ceil(self.layout.stripe_bytes()) as u32 }
    }

    pub fn shard(&self, stripe: u32, index: u8) -> ShardId {
        ShardId { blob: self.id, stripe, index }
    }

    /// The length of a shard. It is zero for one that is not stored.
    pub fn shard_len(&self, stripe: u32, index: u8) -> u32 {
        let start = u64::from(stripe) * self.layout.stripe_bytes();
        self.layout.shard_len(self.len.saturating_sub(start), index)
    }

    /// The group that has a stripe, or `None` if the blob is archived or the map lacks the group.
    pub fn group<'a>(&self, map: &'a PoolMap, stripe: u32) -> Option<&'a Group> {
        map.group(self.groups()[(stripe as usize).checked_rem(self.groups().len())?])
    }

    /// A shard's position in its group. It rotates by blob and by stripe, so that small reads and parity spread over
    /// all of the group. This is part of the stored formats.
    fn position(&self, stripe: u32, index: u8) -> usize {
        let visit = u64::from(stripe) / self.groups().len().max(1) as u64;
        let width = self.layout.protection.width();
        let turn = self.id.spread().wrapping_add(visit) % u64::from(width);
        (turn as usize + usize::from(index)) % usize::from(width)
    }

    /// The target that has a shard. During a move, this is still the old one.
    pub fn target(&self, map: &PoolMap, stripe: u32, index: u8) -> Option<TargetId> {
        self.group(map, stripe)?.targets.get(self.position(stripe, index)).copied()
    }

    /// Every shard that a reader may need.
    pub fn shards(&self) -> impl Iterator<Item = ShardId> {
        let stripes = (0..self.stripe_count()).filter(|stripe| !self.abandoned.contains(stripe));
        let all = stripes.flat_map(move |stripe| {
            (0..self.layout.protection.width()).map(move |index| self.shard(stripe, index))
        });
        all.filter(|shard| self.shard_len(shard.stripe, shard.index) > 0)
    }

    /// The shards that a target has, or is being given.
    pub fn shards_on(&self, map: &PoolMap, target: TargetId) -> Vec<ShardId> {
        let position_in = |stripe| self.group(map, stripe).and_then(|group| group.position_of(target));
        self.shards()
            .filter(|shard| position_in(shard.stripe) == Some(self.position(shard.stripe, shard.index)))
            .collect()
    }

    /// Every target that may have a file of this blob.
    pub fn targets(&self, map: &PoolMap) -> BTreeSet<TargetId> {
        let mut targets = BTreeSet::new();
        for stripe in 0..self.stripe_count() {
            let Some(group) = self.group(map, stripe) else { continue };
            let stored =
                (0..self.layout.protection.width()).filter(|&index| self.shard_len(stripe, index) > 0);
            for position in stored.map(|index| self.position(stripe, index)) {
                targets.extend(group.targets.get(position));
                targets.extend(group.moves_of(position).map(|step| step.to));
            }
        }
        targets
    }

    /// The generations of the blob's groups, on which its commit is fenced.
    pub fn generations(&self, map: &PoolMap) -> Vec<u32> {
        self.groups().iter().filter_map(|id| Some(map.group(*id)?.generation)).collect()
    }
}
