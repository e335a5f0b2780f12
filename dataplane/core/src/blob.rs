//! A blob: a run of bytes, written once, and the record that says how to read it.

use serde::{Deserialize, Serialize};

use crate::{
    ids::{BlobId, GroupId, ShardId, TargetId},
    layout::{Layout, is_valid_cell_size},
    pool_map::{Group, PoolMap},
};

/// A writer starts a new blob at either of these sizes.
pub const MAX_BLOB_BYTES: u64 = 256 << 20;
pub const MAX_STRIPES: u32 = 128;

/// How parity and checksums were computed. A reader that meets an unknown one fails to decode the
/// record, so it can never misread the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    /// Reed-Solomon as in [`crate::codec`], CRC32C as in [`crate::checksum`], and no transform.
    #[serde(rename = "rs1")]
    ReedSolomonV1,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    /// Stripes rotate over these groups.
    #[serde(rename = "g")]
    Groups(Vec<GroupId>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub id: BlobId,
    pub len: u64,
    pub encoding: Encoding,
    pub layout: Layout,
    pub location: Location,
    /// Stripes that the writer gave up on and stored as other blobs. No extent refers to them.
    pub abandoned: Vec<u32>,
}

impl Blob {
    pub fn groups(&self) -> &[GroupId] {
        let Location::Groups(groups) = &self.location;
        groups
    }

    /// Whether the record is safe to compute with, and names only groups of its own layout.
    pub fn fits(&self, map: &PoolMap) -> bool {
        let known = |id: &GroupId| map.group(*id).is_some_and(|g| g.protection == self.layout.protection);
        is_valid_cell_size(self.layout.cell_bytes)
            && (1..=MAX_BLOB_BYTES).contains(&self.len)
            && (1..=64).contains(&self.groups().len())
            && self.stripe_count() <= MAX_STRIPES
            && self.abandoned.len() <= MAX_STRIPES as usize
            && self.groups().iter().all(known)
    }

    pub fn stripe_count(&self) -> u32 {
        self.len.div_ceil(self.layout.stripe_bytes()) as u32
    }

    pub fn shard(&self, stripe: u32, index: u8) -> ShardId {
        ShardId { blob: self.id, stripe, index }
    }

    pub fn shard_len(&self, stripe: u32, index: u8) -> u32 {
        let start = u64::from(stripe) * self.layout.stripe_bytes();
        self.layout.shard_len(self.len.saturating_sub(start), index)
    }

    pub fn group<'a>(&self, map: &'a PoolMap, stripe: u32) -> Option<&'a Group> {
        map.group(self.groups()[(stripe as usize).checked_rem(self.groups().len())?])
    }

    /// Roles rotate by blob and by stripe, so that small reads and parity spread over all of a group.
    pub fn target(&self, map: &PoolMap, stripe: u32, index: u8) -> Option<TargetId> {
        let targets = &self.group(map, stripe)?.targets;
        let visit = u64::from(stripe) / self.groups().len() as u64;
        let turn = self.id.spread().wrapping_add(visit).checked_rem(targets.len() as u64)?;
        Some(targets[(turn as usize + usize::from(index)) % targets.len()])
    }

    /// Every target that holds a shard of this blob.
    pub fn targets(&self, map: &PoolMap) -> Vec<TargetId> {
        let mut targets: Vec<TargetId> = (0..self.stripe_count())
            .flat_map(|stripe| (0..self.layout.protection.width()).map(move |index| (stripe, index)))
            .filter(|&(stripe, index)| self.shard_len(stripe, index) > 0)
            .filter_map(|(stripe, index)| self.target(map, stripe, index))
            .collect();
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}
