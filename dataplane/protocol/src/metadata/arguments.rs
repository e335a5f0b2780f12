//! Groups of arguments that a client packs into a mutation and the owner unpacks. None is sent as it is.

use millrace_core::ids::InodeId;

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct DirectoryName<'a> {
    pub parent: InodeId,
    pub name: &'a [u8],
}

/// The type, permissions and owner that a new inode is asked to have.
#[derive(Clone, Copy)]
pub struct NewInode {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// The arguments of `fallocate`.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub offset: u64,
    pub len: u64,
    pub punch: bool,
    pub keep_size: bool,
}
