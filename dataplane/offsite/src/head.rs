//! A backup's head, which leads to all the rest. It is a stored format.

use std::collections::BTreeMap;

use millrace_core::ids::{PoolId, VolumeId};
use serde::{Deserialize, Serialize};

use crate::rows::{NodeId, PackId, Span};

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub provenance: Provenance,
    /// When it was written, in seconds since the Unix epoch.
    pub written_s: u64,
    /// Until when Object Lock keeps it, and its packs.
    pub locked_until_s: u64,
    pub totals: Totals,
    /// The table, oldest segment first. A later segment's row replaces an earlier one's.
    pub segments: Vec<Segment>,
    pub packs: BTreeMap<PackId, Pack>,
}

/// What a backup is of.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub pool: PoolId,
    /// The snapshot, or the Dataset's volume.
    pub volume: VolumeId,
    /// The volume that the snapshot is of, or the Dataset's. Backups are pruned only in favour of the same one's.
    pub original: VolumeId,
    /// The snapshot's or the Dataset's name, for people.
    pub name: String,
    /// The moment that it is of, in seconds since the Unix epoch.
    pub time_s: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub inodes: u64,
    /// The sizes of the files, less their holes.
    pub bytes: u64,
    /// What its run put in packs.
    pub sent_bytes: u64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Pack {
    /// Its size before encryption.
    pub len: u32,
    /// How much of it the table uses. Ranges can overlap, so this can be more than its size.
    pub used_bytes: u64,
    pub locked_until_s: u64,
    /// A checksum of its ETag when it was last known to be whole. It has none until it has been listed.
    pub tag: Option<u32>,
}

/// Rows in the order of their keys.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Segment {
    pub pages: Vec<Page>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Page {
    pub first_node: NodeId,
    pub last_node: NodeId,
    pub span: Span,
}

impl Segment {
    pub fn bytes(&self) -> u64 {
        self.pages.iter().map(|page| u64::from(page.span.len)).sum()
    }
}

/// A backup, as commands show it and as a Job reports it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub name: String,
    pub source: String,
    /// The moment that it is of, in seconds since the Unix epoch.
    pub time: u64,
    pub inodes: u64,
    pub bytes: u64,
    pub sent_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked_until: Option<u64>,
}

impl Head {
    pub fn summary(&self, name: &str) -> Summary {
        Summary {
            name: name.into(),
            source: self.provenance.name.clone(),
            time: self.provenance.time_s,
            inodes: self.totals.inodes,
            bytes: self.totals.bytes,
            sent_bytes: self.totals.sent_bytes,
            locked_until: Some(self.locked_until_s).filter(|until_s| *until_s > 0),
        }
    }
}
