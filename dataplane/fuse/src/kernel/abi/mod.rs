//! The kernel's structures and numbers, as `include/uapi/linux/fuse.h` lays them out.
//!
//! Each structure names its original. A field whose name begins with an underscore is one that Millrace does not use.

mod replies;
mod requests;

pub use self::{replies::*, requests::*};

pub const MAJOR_VERSION: u32 = 7;
pub const MINOR_VERSION: u32 = 40;
/// The root directory's inode number.
pub const ROOT: u64 = 1;
/// Set in the number of a request that the kernel is sending again.
pub const RESENT: u64 = 1 << 63;
/// The unit of [`Attr::blocks`].
pub const STAT_BLOCK_BYTES: u64 = 512;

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
    pub const IOCTL: u32 = 39;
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
    /// The kernel leaves the umask to the server, which ignores it beneath a default ACL.
    pub const DONT_MASK: u64 = 1 << 6;
    pub const FLOCK_LOCKS: u64 = 1 << 10;
    pub const AUTO_INVAL_DATA: u64 = 1 << 12;
    pub const DO_READDIRPLUS: u64 = 1 << 13;
    pub const READDIRPLUS_AUTO: u64 = 1 << 14;
    pub const ASYNC_DIO: u64 = 1 << 15;
    pub const PARALLEL_DIROPS: u64 = 1 << 18;
    pub const POSIX_ACL: u64 = 1 << 20;
    pub const MAX_PAGES: u64 = 1 << 22;
    pub const CACHE_SYMLINKS: u64 = 1 << 23;
    pub const HANDLE_KILLPRIV_V2: u64 = 1 << 28;
    pub const SETXATTR_EXT: u64 = 1 << 29;
    pub const INIT_EXT: u64 = 1 << 30;
    pub const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
    pub const HAS_RESEND: u64 = 1 << 39;
    /// Lets the mount be id-mapped, as for a pod with `hostUsers: false`. Only a request that makes an inode then names
    /// its caller's user and group.
    pub const ALLOW_IDMAP: u64 = 1 << 40;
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
    /// `FATTR_KILL_SUIDGID`.
    pub const CLEAR_SET_ID: u32 = 1 << 11;
}

// The bits of `OpenOut::flags`.
pub const OPEN_DIRECT_IO: u32 = 1 << 0;
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const OPEN_CACHE_DIR: u32 = 1 << 3;

// The bits of `IoIn::io_flags`.
pub const IO_WRITE_BACK: u32 = 1 << 0;
/// The kernel names a lock owner exactly when the bytes pass its page cache by.
pub const IO_LOCK_OWNER: u32 = 1 << 1;
/// `FUSE_WRITE_KILL_SUIDGID`: the writer lacks the privilege to keep set-id bits.
pub const IO_CLEAR_SET_ID: u32 = 1 << 2;

/// `FUSE_SETXATTR_ACL_KILL_SGID`: the caller is outside the group of the inode whose ACL it sets.
pub const XATTR_CLEAR_SET_GROUP: u32 = 1 << 0;

// The bits of `IoctlIn::flags`.
pub const IOCTL_DIRECTORY: u32 = 1 << 4;

// The bits of `LockIn::flags`.
pub const LOCK_FLOCK: u32 = 1 << 0;

// The codes of notifications. Those that drop cached pages are in `millrace_handover::invalidate`.
pub const NOTIFY_RETRIEVE: i32 = 5;
pub const NOTIFY_RESEND: i32 = 7;
