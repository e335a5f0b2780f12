//! The structures in the kernel's requests.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{IO_LOCK_OWNER, IO_WRITE_BACK};

/// `fuse_in_header`, which begins every request.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InHeader {
    pub len: u32,
    pub opcode: u32,
    /// The request's number, which its answer must give.
    pub unique: u64,
    pub inode: u64,
    pub uid: u32,
    pub gid: u32,
    /// The id of the calling thread.
    pub pid: u32,
    pub _padding: u32,
}

/// The start of `fuse_init_in`. With INIT_EXT, a second word of flags follows.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InitIn {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
}

/// `fuse_setattr_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SetattrIn {
    pub valid: u32,
    pub _padding: u32,
    pub handle: u64,
    pub size: u64,
    pub _lock_owner: u64,
    pub atime: i64,
    pub mtime: i64,
    pub _ctime: i64,
    pub atime_nanos: u32,
    pub mtime_nanos: u32,
    pub _ctime_nanos: u32,
    pub mode: u32,
    pub _unused4: u32,
    pub uid: u32,
    pub gid: u32,
    pub _unused5: u32,
}

/// `fuse_mknod_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct MknodIn {
    pub mode: u32,
    pub device: u32,
    pub umask: u32,
    pub _padding: u32,
}

/// `fuse_create_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CreateIn {
    pub flags: i32,
    pub mode: u32,
    pub umask: u32,
    pub _open_flags: u32,
}

/// `fuse_read_in` and `fuse_write_in`, which are laid out alike.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct IoIn {
    pub handle: u64,
    pub offset: u64,
    pub len: u32,
    /// The `IO_*` bits.
    pub io_flags: u32,
    pub _lock_owner: u64,
    /// The open file's `O_*` flags.
    pub flags: i32,
    pub _padding: u32,
}

impl IoIn {
    /// Whether it is the kernel's write-back of pages that were changed through a mapping.
    pub fn is_write_back(&self) -> bool {
        self.io_flags & IO_WRITE_BACK != 0
    }

    pub fn uses_page_cache(&self) -> bool {
        self.io_flags & IO_LOCK_OWNER == 0
    }

    /// The `O_*` flags that a write is made with. A write-back borrows any handle, so it has none of that handle's.
    pub fn write_flags(&self) -> i32 {
        if self.is_write_back() { 0 } else { self.flags }
    }
}

/// `fuse_flush_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlushIn {
    pub handle: u64,
    pub _unused: u64,
    pub lock_owner: u64,
}

/// `fuse_file_lock`, which is also the answer to GETLK.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FileLock {
    pub start: u64,
    pub end: u64,
    pub kind: i32,
    pub pid: u32,
}

/// `fuse_lk_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct LockIn {
    pub handle: u64,
    pub owner: u64,
    pub lock: FileLock,
    pub flags: u32,
    pub _padding: u32,
}

/// `fuse_fallocate_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FallocateIn {
    pub handle: u64,
    pub offset: u64,
    pub len: u64,
    pub mode: i32,
    pub _padding: u32,
}

/// `fuse_ioctl_in`. The argument's bytes follow it, if the number says that they go to the file system.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct IoctlIn {
    pub handle: u64,
    pub flags: u32,
    pub number: u32,
    pub _address: u64,
    pub _in_bytes: u32,
    pub _out_bytes: u32,
}

/// `fuse_lseek_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SeekIn {
    pub handle: u64,
    pub offset: u64,
    pub whence: i32,
    pub _padding: u32,
}

/// `fuse_copy_file_range_in`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CopyIn {
    pub source_handle: u64,
    pub source_offset: u64,
    pub _inode: u64,
    pub handle: u64,
    pub offset: u64,
    pub len: u64,
    pub _flags: u64,
}

const _: () = assert!(size_of::<SetattrIn>() == 88);
