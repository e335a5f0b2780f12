//! Stored records that never leave a metadata server.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Extent},
    metadata::Tenure,
    volume::Usage,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tiering {
    /// The node that has the hold.
    pub holder: String,
    /// The part of `stored_bytes` that has yet to arrive from there.
    pub reserved_bytes: u64,
    /// About when it was last open, in seconds since the Unix epoch. Kept only in a volume that is archived.
    pub used_s: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub attr: Attr,
    /// Only for a directory.
    pub parent: Option<InodeId>,
    /// Only for a symbolic link.
    pub target: Option<ByteBuf>,
    pub xattrs: u32,
    /// The part of an accepted edit that did not fit its batch. See `namespace::extents`.
    pub pending: Vec<Replacement>,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub tiering: Tiering,
}

impl Inode {
    /// For how many seconds it has been neither open nor changed.
    pub fn idle_s(&self) -> u64 {
        millrace_core::clock::unix_seconds()
            .saturating_sub(self.tiering.used_s.max(self.attr.changed.0.max(0) as u64))
    }

    pub fn new(attr: Attr, parent: InodeId) -> Self {
        Self {
            attr,
            parent: attr.is_directory().then_some(parent),
            target: None,
            xattrs: 0,
            pending: Vec::new(),
            tiering: Tiering::default(),
        }
    }
}

/// Unmaps a range of a file, and then maps an extent within it, if there is one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Replacement {
    pub start: u64,
    pub end: u64,
    pub with: Option<Extent>,
}

impl Replacement {
    pub fn hole(start: u64, end: u64) -> Self {
        Self { start, end, with: None }
    }
}

impl From<Extent> for Replacement {
    fn from(extent: Extent) -> Self {
        Self { start: extent.offset, end: extent.end(), with: Some(extent) }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub usage: Usage,
    pub last_inode: u64,
    /// Sessions and leases are numbered from this one counter.
    pub last_writer: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub tenure: Tenure,
    pub client: String,
}
