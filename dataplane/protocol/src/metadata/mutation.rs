//! The changes that a client can make to a volume.

use millrace_core::ids::{InodeId, VolumeId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    arguments::NewInode,
    bundle::Bundle,
    commit::{Commit, Piece, Written},
    lock::{Lock, MappedPages},
};
use crate::inode::{Attr, LocalOwnership, Name, Time};

/// A change that applies whole or not at all, and only once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mutation {
    /// Any kind of inode, as the type bits of its mode say.
    Create {
        parent: InodeId,
        name: Name,
        mode: u32,
        uid: u32,
        gid: u32,
        device: u32,
        target: Option<ByteBuf>,
        /// As in [`NewInode`]. A mount that awaits its upgrade from version 0.1.0 sends none.
        #[serde(default)]
        umask: u32,
    },
    /// A regular file that has no name until it is linked.
    CreateNameless {
        parent: InodeId,
        new: NewInode,
    },
    Link {
        inode: InodeId,
        parent: InodeId,
        name: Name,
    },
    Remove {
        parent: InodeId,
        name: Name,
        directory: bool,
    },
    Rename {
        parent: InodeId,
        name: Name,
        new_parent: InodeId,
        new_name: Name,
        mode: RenameMode,
    },
    SetAttr(InodeId, Changes),
    Commit(Commit),
    /// Extends the file to cover the range unless `keep_size`, and makes the range a hole if `punch`.
    Allocate {
        inode: InodeId,
        offset: u64,
        len: u64,
        punch: bool,
        keep_size: bool,
    },
    /// Shares blobs between two files. It may copy less than `len`.
    Copy {
        source: InodeId,
        source_offset: u64,
        inode: InodeId,
        offset: u64,
        len: u64,
    },
    /// Shares a range of another volume's file. Fails with EXDEV if its bytes must be copied instead.
    Borrow {
        source: FileVersion,
        source_offset: u64,
        inode: InodeId,
        offset: u64,
        len: u64,
    },
    #[serde(rename = "Hold")]
    Own(InodeId, OwnershipStep),
    /// `value: None` removes. `must_exist` is XATTR_REPLACE if true, and XATTR_CREATE if false.
    SetXattr {
        inode: InodeId,
        name: Name,
        value: Option<ByteBuf>,
        must_exist: Option<bool>,
    },
    /// Sets or, with no value, removes an access list. `clears_set_group` is for a caller outside the inode's group.
    SetAccessAcl {
        inode: InodeId,
        value: Option<ByteBuf>,
        clears_set_group: bool,
    },
    /// Counts some more of the files that version 0.1.0 made into their folders' sizes. The answer is
    /// whether all have now been counted.
    CountFolders,
    /// Fails with EAGAIN if another's lock is in the way.
    SetLock {
        inode: InodeId,
        lock: Lock,
        #[serde(default)]
        pages: MappedPages,
        /// Whether a descriptor of the lock's handle is being closed.
        #[serde(default)]
        is_closing: bool,
    },
    /// Drops the locks that were taken through a handle.
    DropLocks {
        inode: InodeId,
        handle: u64,
    },
    /// Answers with the session's delegation of a relaxed volume, if the session then has one.
    Delegation(DelegationStep),
    /// Changes nothing, but ensures that the request slot's last mutation, if not applied yet, never will be.
    Barrier,
    CommitBundle(Bundle),
}

impl Mutation {
    /// Whether the mutation changes what a snapshot or a clone would copy.
    pub fn changes_files(&self) -> bool {
        !matches!(self, Self::SetLock { .. } | Self::DropLocks { .. } | Self::Barrier)
    }
}

/// A step in a session's delegation of a relaxed volume. The metadata crate's `namespace::delegation` has the rules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DelegationStep {
    /// Asks for the delegation, for a change log that goes on from the sequence number `applied`.
    Take {
        applied: u64,
    },
    Apply(LogBatch),
    /// Ends the delegation. All of its log must have been applied.
    GiveBack,
}

/// Consecutive changes of a change log. A prefix of them is applied, all at once, and the blobs that this prefix does
/// not use are deleted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogBatch {
    /// The sequence number of the change before these. Nothing is applied unless that was the last to be applied.
    pub follows: u64,
    pub changes: Vec<LoggedChange>,
    pub blobs: Vec<Written>,
}

/// A change that has already returned to its program, at `time`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoggedChange {
    /// A change of names or attributes. `created` is the number that the program was given for a new inode.
    Mutate { time: Time, mutation: Box<Mutation>, created: Option<InodeId> },
    /// Pieces of the batch's blobs that carry a file on from its end.
    Extend { time: Time, inode: InodeId, pieces: Vec<Piece> },
}

/// A file of the pool, with one content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileVersion {
    pub volume: VolumeId,
    pub inode: InodeId,
    pub data_version: u64,
}

/// A step in a node's local ownership of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OwnershipStep {
    /// Fails with EAGAIN unless the file is empty, and of this version.
    #[serde(rename = "Take")]
    Acquire { token: u64, data_version: u64, node: String },
    /// Ensures that an `Acquire` for this version, if not applied yet, never will be.
    Confirm { data_version: u64 },
    /// Makes more of the spool count. Fails with ESTALE if the local ownership has ended.
    Sync {
        #[serde(rename = "hold")]
        ownership: LocalOwnership,
        size: u64,
        stored_bytes: u64,
    },
    /// Fails with EAGAIN unless this is the local ownership as it stands.
    Release(LocalOwnership),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SetTime {
    Now,
    To(Time),
}

/// The attributes to set. Those that are `None` stay as they are.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub permissions: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<SetTime>,
    pub modified: Option<SetTime>,
    /// Whether to clear the set-id bits, as a change of owner does.
    #[serde(default)]
    pub clears_set_id: bool,
}

impl Changes {
    /// Makes all of the changes but that of the size.
    pub fn apply_to(self, attr: &mut Attr, now: Time) {
        let resolve = |time| match time {
            SetTime::To(time) => time,
            SetTime::Now => now,
        };
        if self.clears_set_id {
            attr.mode = attr.mode_without_set_id();
        }
        attr.mode = self.permissions.map_or(attr.mode, |bits| attr.format() | (bits & 0o7777));
        attr.uid = self.uid.unwrap_or(attr.uid);
        attr.gid = self.gid.unwrap_or(attr.gid);
        attr.accessed = self.accessed.map_or(attr.accessed, resolve);
        attr.modified = self.modified.map_or(attr.modified, resolve);
        attr.changed = now;
    }
}
