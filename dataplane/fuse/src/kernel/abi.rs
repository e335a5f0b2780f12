//! The kernel's structures and numbers, as `include/uapi/linux/fuse.h` lays them out.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR_VERSION: u32 = 7;
pub const MINOR_VERSION: u32 = 40;
pub const ROOT: u64 = 1;
/// Set in the number of a request that the kernel is sending again.
pub const RESENT: u64 = 1 << 63;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const FLUSH: u32 = 25;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const NOTIFY_REPLY: u32 = 41;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const COPY_FILE_RANGE: u32 = 47;
    pub const TMPFILE: u32 = 51;
    pub const STATX: u32 = 52;
}

/// What the two sides agree on in INIT.
pub mod capability {
    pub const ASYNC_READ: u64 = 1 << 0;
    pub const POSIX_LOCKS: u64 = 1 << 1;
    pub const EXPORT_SUPPORT: u64 = 1 << 4;
    pub const BIG_WRITES: u64 = 1 << 5;
    pub const FLOCK_LOCKS: u64 = 1 << 10;
    pub const AUTO_INVAL_DATA: u64 = 1 << 12;
    pub const DO_READDIRPLUS: u64 = 1 << 13;
    pub const READDIRPLUS_AUTO: u64 = 1 << 14;
    pub const ASYNC_DIO: u64 = 1 << 15;
    pub const PARALLEL_DIROPS: u64 = 1 << 18;
    pub const MAX_PAGES: u64 = 1 << 22;
    pub const CACHE_SYMLINKS: u64 = 1 << 23;
    pub const INIT_EXT: u64 = 1 << 30;
    pub const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
    pub const HAS_RESEND: u64 = 1 << 39;
}

/// The bits of [`SetattrIn::valid`].
pub mod set {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

pub const OPEN_DIRECT_IO: u32 = 1 << 0;
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const IO_WRITE_BACK: u32 = 1 << 0;
/// The kernel names a lock owner exactly when the bytes pass its page cache by.
pub const IO_LOCK_OWNER: u32 = 1 << 1;
pub const LOCK_FLOCK: u32 = 1 << 0;

pub const NOTIFY_RETRIEVE: i32 = 5;
pub const NOTIFY_RESEND: i32 = 7;

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InHeader {
    pub len: u32,
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
    pub _padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InitIn {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct InitOut {
    pub major: u32,
    pub minor: u32,
    pub max_readahead: u32,
    pub flags: u32,
    pub max_background: u16,
    pub congestion_threshold: u16,
    pub max_write: u32,
    pub time_granularity: u32,
    pub max_pages: u16,
    pub _map_alignment: u16,
    pub flags2: u32,
    pub _unused: [u32; 7],
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Attr {
    pub inode: u64,
    pub size: u64,
    pub blocks: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    pub atime_nanos: u32,
    pub mtime_nanos: u32,
    pub ctime_nanos: u32,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    pub block_bytes: u32,
    pub _flags: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct EntryOut {
    pub node: u64,
    pub generation: u64,
    pub entry_seconds: u64,
    pub attr_seconds: u64,
    pub entry_nanos: u32,
    pub attr_nanos: u32,
    pub attr: Attr,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Validity {
    pub seconds: u64,
    pub nanos: u32,
    pub _flags: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct StatxTime {
    pub seconds: i64,
    pub nanos: u32,
    pub _reserved: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct StatxOut {
    pub validity: Validity,
    pub _spare: [u64; 2],
    pub mask: u32,
    pub block_bytes: u32,
    pub _attributes: u64,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
    pub _spare0: u16,
    pub inode: u64,
    pub size: u64,
    pub blocks: u64,
    pub _attributes_mask: u64,
    pub atime: StatxTime,
    pub btime: StatxTime,
    pub ctime: StatxTime,
    pub mtime: StatxTime,
    pub device_major: u32,
    pub device_minor: u32,
    pub _spare2: [u64; 15],
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct StatfsOut {
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
    pub block_bytes: u32,
    pub name_bytes: u32,
    pub fragment_bytes: u32,
    pub _spare: [u32; 7],
}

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

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct MknodIn {
    pub mode: u32,
    pub device: u32,
    pub _umask: u32,
    pub _padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CreateIn {
    pub flags: i32,
    pub mode: u32,
    pub _umask: u32,
    pub _open_flags: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct OpenOut {
    pub handle: u64,
    pub flags: u32,
    pub _backing_id: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct IoIn {
    pub handle: u64,
    pub offset: u64,
    pub len: u32,
    pub io_flags: u32,
    pub _lock_owner: u64,
    pub flags: i32,
    pub _padding: u32,
}

impl IoIn {
    pub fn is_write_back(&self) -> bool {
        self.io_flags & IO_WRITE_BACK != 0
    }
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlushIn {
    pub handle: u64,
    pub _unused: u64,
    pub lock_owner: u64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FileLock {
    pub start: u64,
    pub end: u64,
    pub kind: i32,
    pub pid: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct LockIn {
    pub handle: u64,
    pub owner: u64,
    pub lock: FileLock,
    pub flags: u32,
    pub _padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FallocateIn {
    pub handle: u64,
    pub offset: u64,
    pub len: u64,
    pub mode: i32,
    pub _padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SeekIn {
    pub handle: u64,
    pub offset: u64,
    pub whence: i32,
    pub _padding: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CopyIn {
    pub source_handle: u64,
    pub source_offset: u64,
    pub _node: u64,
    pub handle: u64,
    pub offset: u64,
    pub len: u64,
    pub _flags: u64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Dirent {
    pub inode: u64,
    pub offset: u64,
    pub name_bytes: u32,
    pub kind: u32,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RetrieveOut {
    pub unique: u64,
    pub node: u64,
    pub _offset: u64,
    pub _len: u64,
}

const _: () = {
    assert!(size_of::<InitOut>() == 64);
    assert!(size_of::<EntryOut>() == 128);
    assert!(size_of::<StatxOut>() == 288);
    assert!(size_of::<StatfsOut>() == 80);
    assert!(size_of::<SetattrIn>() == 88);
};
