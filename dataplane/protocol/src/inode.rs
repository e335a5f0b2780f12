//! Files and directories as they are stored, and as clients see them.

use millrace_core::ids::{BlobId, InodeId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::acl::HasAcls;

pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;
pub const MAX_LINKS: u32 = 65_000;
/// Cookies below this are the start of a listing, `.` and `..`.
pub const FIRST_COOKIE: u64 = 3;

/// Any bytes but `/` and NUL: not necessarily UTF-8.
pub type Name = ByteBuf;

/// A name's place in its directory. It depends on nothing else, so a listing can go on from any offset
/// with no state, whatever changes or restarts meanwhile.
pub fn cookie(name: &[u8]) -> u64 {
    let hash = *blake3::hash(name).as_bytes().first_chunk().expect("a hash has 32 bytes");
    (u64::from_be_bytes(hash) >> 1).max(FIRST_COOKIE)
}

/// Seconds since the Unix epoch, and nanoseconds after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

impl Time {
    pub fn now() -> Self {
        let age = millrace_core::clock::since_epoch();
        Self(age.as_secs() as i64, age.subsec_nanos())
    }
}

/// Overrides of the volume's striping. New files and directories inherit their parent's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Striping(pub Option<u8>, pub Option<u32>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    pub id: InodeId,
    /// The type and permission bits, as in `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub device: u32,
    /// For a directory, how many entries it has.
    pub size: u64,
    /// The size, less holes.
    pub stored_bytes: u64,
    pub extents: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    /// Rises whenever the file's bytes or size change.
    pub data_version: u64,
    pub striping: Striping,
    #[serde(default, rename = "hold")]
    pub ownership: LocalOwnership,
    /// Format 1 did not record it.
    #[serde(default)]
    pub born: Option<Time>,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub acls: HasAcls,
}

/// That a file's bytes are in one node's local tier, and not yet in the pool. The metadata crate's
/// `namespace::local_ownership` has the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalOwnership {
    /// Names the node's spool. Zero if no node has local ownership.
    pub token: u64,
    /// How much of the spool is durable, and so is the file.
    pub synced: u64,
}

impl LocalOwnership {
    pub fn exists(self) -> bool {
        self.token != 0
    }
}

impl Attr {
    pub fn new(id: InodeId, mode: u32, uid: u32, gid: u32, now: Time) -> Self {
        Self {
            id,
            mode,
            uid,
            gid,
            links: if mode & libc::S_IFMT == libc::S_IFDIR { 2 } else { 1 },
            device: 0,
            size: 0,
            stored_bytes: 0,
            extents: 0,
            accessed: now,
            modified: now,
            changed: now,
            data_version: 0,
            striping: Striping::default(),
            ownership: LocalOwnership::default(),
            born: Some(now),
            acls: HasAcls::default(),
        }
    }

    pub fn format(&self) -> u32 {
        self.mode & libc::S_IFMT
    }

    pub fn is_directory(&self) -> bool {
        self.format() == libc::S_IFDIR
    }

    pub fn is_file(&self) -> bool {
        self.format() == libc::S_IFREG
    }

    /// The mode after a change of owner or an unprivileged write. A set-group-id bit stays if the group may not execute
    /// the file, and a directory keeps both bits.
    pub fn mode_without_set_id(&self) -> u32 {
        let group_bit = if self.mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
        if self.is_directory() { self.mode } else { self.mode & !(libc::S_ISUID | group_bit) }
    }

    /// Whether a change of owner or an unprivileged write would change the mode.
    pub fn has_set_id(&self) -> bool {
        self.mode_without_set_id() != self.mode
    }

    /// Notes a write. One that was buffered can be older than the last change to the inode.
    pub fn touch(&mut self, written: Time) {
        self.modified = written;
        self.changed = self.changed.max(written);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    pub inode: InodeId,
    /// The type bits of the mode.
    pub format: u32,
}

/// `len` bytes of a file, from `offset`, are at `blob_offset` in a blob. A file's extents never overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub blob: BlobId,
    pub blob_offset: u64,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    /// The part that lies between two offsets of the file.
    pub fn clip(&self, start: u64, end: u64) -> Option<Self> {
        let start = start.max(self.offset);
        let end = end.min(self.end());
        (start < end).then(|| Self {
            offset: start,
            len: end - start,
            blob_offset: self.blob_offset + (start - self.offset),
            ..*self
        })
    }
}
