//! The changes that a client can make to a volume.

use millrace_core::ids::{InodeId, VolumeId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    bundle::Bundle,
    commit::Commit,
    lock::{Lock, MappedPages},
};
use crate::inode::{LocalOwnership, Name, Time};

/// A change that applies whole or not at all, and only once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mutation {
    /// Any kind of inode, as the type bits of `mode` say.
    Create {
        parent: InodeId,
        name: Name,
        mode: u32,
        uid: u32,
        gid: u32,
        device: u32,
        target: Option<ByteBuf>,
    },
    /// A regular file that has no name until it is linked.
    CreateNameless {
        parent: InodeId,
        permissions: u32,
        uid: u32,
        gid: u32,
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
