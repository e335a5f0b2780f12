//! Groups of arguments of mutations.

use millrace_core::ids::InodeId;
use serde::{Deserialize, Serialize};

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct DirectoryName<'a> {
    pub parent: InodeId,
    pub name: &'a [u8],
}

/// The type, permissions and owner that a new inode is asked to have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NewInode {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The caller's. It counts unless the directory has a default ACL.
    pub umask: u32,
}

impl NewInode {
    /// An inode of root's, with exactly this mode.
    pub const fn with_mode(mode: u32) -> Self {
        Self { mode, uid: 0, gid: 0, umask: 0 }
    }
}

/// The arguments of `fallocate`.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub offset: u64,
    pub len: u64,
    pub punch: bool,
    pub keep_size: bool,
}
