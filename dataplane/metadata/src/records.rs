//! Stored records that never leave a metadata server. [`crate::keys`] says where each is kept.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{
    blob::Blob,
    clock::unix_seconds,
    ids::{InodeId, TargetId},
    record,
};
use millrace_protocol::{
    acl::{Acl, HasAcls},
    error::Result,
    folder::{FolderQuota, FolderSize},
    inode::{Attr, Extent, Time},
    metadata::{Reply, Tenure},
    volume::Usage,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::membership::MembershipId;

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
    #[serde(default)]
    pub tiering: Tiering,
    #[serde(default)]
    pub index: NameIndex,
    /// The folders that have its names. It counts towards the size of the first. See `namespace::folder_sizes`.
    #[serde(default)]
    pub folders: Vec<InodeId>,
    #[serde(default, skip_serializing_if = "record::is_default")]
    pub rules: Rules,
}

/// What few inodes have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rules {
    pub access_acl: Option<Acl>,
    pub default_acl: Option<Acl>,
    pub quota: FolderQuota,
}

impl Rules {
    pub fn acls(&self) -> HasAcls {
        HasAcls { access: self.access_acl.is_some(), default: self.default_acl.is_some() }
    }
}

/// Whether a directory's entries are also stored in the order of their names. See `namespace::name_index`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NameIndex {
    #[default]
    #[serde(rename = "a")]
    Absent,
    /// Changes are made to it, and it lacks some of the older entries.
    #[serde(rename = "b")]
    Building,
    #[serde(rename = "w")]
    Whole,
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
            index: NameIndex::Absent,
            folders: Vec::new(),
            rules: Rules::default(),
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
///
/// Each part of a split volume has one too. Its usage is [`PART_ZERO`] plus what the part has added, which may be less
/// than nothing, and its quota is how far it may go without asking the others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub usage: Usage,
    pub last_inode: u64,
    /// Session ids and writer ids are both numbered from this counter.
    pub last_writer: u64,
    /// How much the volume has given up of the blobs that it inherited.
    #[serde(default)]
    pub abandoned_bytes: u64,
    /// In a part's: what it has done to each wide folder, and that the folder's inode does not show.
    #[serde(default)]
    pub folders: BTreeMap<InodeId, FolderChanges>,
    #[serde(default)]
    pub sizes: SizeTotals,
}

/// What totals have of folders' sizes. See `namespace::folder_sizes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SizeTotals {
    /// The latest changes.
    pub recent: SizeChanges,
    /// The number of the next key to which those will be moved.
    pub next_key: u64,
    /// How many folders have a quota.
    pub quotas: i64,
    /// In the volume's own totals only.
    pub census: Census,
}

pub(crate) type SizeChanges = BTreeMap<InodeId, FolderSize>;

/// Adds a change, and drops the folder's entry if that comes to nothing.
pub(crate) fn add_change(changes: &mut SizeChanges, folder: InodeId, change: FolderSize) {
    let sum = changes.remove(&folder).unwrap_or_default() + change;
    if sum != FolderSize::default() {
        changes.insert(folder, sum);
    }
}

/// How far the files that version 0.1.0 made have been counted into their folders' sizes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Census {
    #[default]
    #[serde(rename = "n")]
    NotBegun,
    /// What follows the volume's prefix in the next key to look at.
    #[serde(rename = "a")]
    At(ByteBuf),
    #[serde(rename = "d")]
    Done,
}

pub(crate) const PART_ZERO: u64 = 1 << 62;

impl Totals {
    /// The totals of a whole volume, given its parts'.
    pub fn with_parts<'a>(mut self, parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let add = |sum: u64, part: u64| sum.wrapping_add(part).wrapping_sub(PART_ZERO);
        for part in parts {
            self.usage.stored_bytes = add(self.usage.stored_bytes, part.usage.stored_bytes);
            self.usage.inodes = add(self.usage.inodes, part.usage.inodes);
            self.last_inode = self.last_inode.max(part.last_inode);
            self.abandoned_bytes += part.abandoned_bytes;
            self.sizes.next_key = self.sizes.next_key.max(part.sizes.next_key);
            self.sizes.quotas += part.sizes.quotas;
            for (&folder, &change) in &part.sizes.recent {
                add_change(&mut self.sizes.recent, folder, change);
            }
        }
        self
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FolderChanges {
    pub entries: i64,
    pub subfolders: i64,
    pub latest: Time,
}

/// A client's session with a volume.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Session {
    pub tenure: Tenure,
    pub client: String,
    /// That of the call which gave the session its tenure.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub nonce: u64,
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

/// The value of a volume's owner key.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OwnerRecord {
    #[serde(rename = "member")]
    pub node: MembershipId,
    /// Rises with each takeover, so that even the same node's earlier batches are fenced.
    #[serde(rename = "epoch")]
    pub owner_epoch: u64,
}
