//! The structures in answers and notifications.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `fuse_init_out`.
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

/// `fuse_attr`.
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

/// `fuse_entry_out`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct EntryOut {
    pub inode: u64,
    pub generation: u64,
    pub entry_seconds: u64,
    pub attr_seconds: u64,
    pub entry_nanos: u32,
    pub attr_nanos: u32,
    pub attr: Attr,
}

/// How long attributes may be kept: the start of `fuse_attr_out` and of `fuse_statx_out`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Validity {
    pub seconds: u64,
    pub nanos: u32,
    pub _flags: u32,
}

/// `fuse_sx_time`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct StatxTime {
    pub seconds: i64,
    pub nanos: u32,
    pub _reserved: u32,
}

/// `fuse_statx_out`.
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

/// `fuse_statfs_out`.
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

/// `fuse_open_out`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct OpenOut {
    pub handle: u64,
    pub flags: u32,
    pub _backing_id: u32,
}

/// `fuse_dirent`. The name follows it, padded to a multiple of 8 bytes.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Dirent {
    pub inode: u64,
    pub offset: u64,
    pub name_bytes: u32,
    pub kind: u32,
}

/// `fuse_notify_retrieve_out`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RetrieveOut {
    pub unique: u64,
    pub inode: u64,
    pub _offset: u64,
    pub _len: u64,
}

const _: () = {
    assert!(size_of::<InitOut>() == 64);
    assert!(size_of::<EntryOut>() == 128);
    assert!(size_of::<StatxOut>() == 288);
    assert!(size_of::<StatfsOut>() == 80);
};

/// `fuse_ioctl_out`. The argument's bytes follow it, if the number says that they go to the caller.
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
pub struct IoctlOut {
    pub _result: i32,
    pub _retry: [u32; 3],
}
