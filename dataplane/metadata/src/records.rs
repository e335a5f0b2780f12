//! Stored records that never leave a metadata server. [`crate::keys`] says where each is kept.

use std::collections::BTreeSet;

use millrace_core::{
    blob::Blob,
    clock::unix_seconds,
    ids::{InodeId, TargetId},
    record,
};
use millrace_protocol::{
    error::Result,
    inode::{Attr, Extent},
    metadata::{Reply, Tenure},
    volume::Usage,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// What an inode records for the local tier and the archive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tiering {
    /// The node that has local ownership of the file. It is empty if none has.
    #[serde(rename = "holder")]
    pub node: String,
    /// The part of the file's `stored_bytes` that has yet to drain from that node.
    pub reserved_bytes: u64,
    /// About when it was last open, in seconds since the Unix epoch. Kept only in a volume that is archived.
    pub used_s: u64,
}

/// An inode as it is stored: the attributes that clients see, and what only the owner needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub attr: Attr,
    /// A directory's parent. Other inodes can have several, and record none.
    pub parent: Option<InodeId>,
    /// A symbolic link's target.
    pub target: Option<ByteBuf>,
    /// How many extended attributes the inode has.
    pub xattrs: u32,
    /// The part of an accepted edit that did not fit its batch. See `namespace::extents`.
    pub pending: Vec<Replacement>,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub tiering: Tiering,
}

impl Inode {
    /// For how many seconds it has been neither open nor changed.
    pub fn idle_s(&self) -> u64 {
        let changed_s = self.attr.changed.0.max(0) as u64;
        unix_seconds().saturating_sub(self.tiering.used_s.max(changed_s))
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

/// A volume's usage, and the counters from which it numbers things.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub usage: Usage,
    pub last_inode: u64,
    /// Session ids and writer ids are both numbered from this counter.
    pub last_writer: u64,
    /// How much the volume has given up of the blobs that it inherited.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub abandoned_bytes: u64,
}

/// A client's session with a volume.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Session {
    pub tenure: Tenure,
    pub client: String,
}

/// The last mutation made through a request slot, and its result.
#[derive(Serialize, Deserialize)]
pub(crate) struct RequestSlot {
    pub sequence: u64,
    pub origin: Option<u64>,
    /// The result, from [`RequestSlot::encode`].
    #[serde(with = "serde_bytes")]
    pub reply: Vec<u8>,
}

impl RequestSlot {
    /// Encodes a result as a message, so that it can be read whatever fields a later version gives to replies.
    /// Attributes are the commonest result and are a stored record anyway, so they go by position, in under half the
    /// bytes.
    pub fn encode(reply: &Result<Reply>) -> Vec<u8> {
        match reply {
            Ok(Reply::Attr(_)) => record::stored(reply),
            _ => record::message(reply),
        }
    }

    pub fn reply(&self) -> Result<Reply> {
        record::decode(&self.reply)?
    }
}

/// A blob that a volume has given up, or that a commit discarded.
#[derive(Serialize, Deserialize)]
pub(crate) struct Garbage {
    pub blob: Blob,
    /// Targets that may have it besides those that the map gives it.
    #[serde(rename = "holders")]
    pub targets: BTreeSet<TargetId>,
}
