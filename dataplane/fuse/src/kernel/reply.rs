//! Encoding answers and notifications.

use std::{io::IoSlice, os::fd::AsFd, time::Duration};

use bytes::Bytes;
use millrace_handover::invalidate::OutHeader;
use millrace_protocol::inode::{MAX_NAME_BYTES, Time};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    abi,
    abi::{Attr, Dirent, EntryOut, StatxTime},
};

/// What programs that size their buffers by `st_blksize` should use.
pub const PREFERRED_IO_BYTES: u32 = 1 << 17;
const STATFS_BLOCK_BYTES: u32 = 4096;
/// Data in this many parts or more is joined, since one write takes at most 1,024 vectors.
const MAX_PARTS: usize = 256;

/// The answer to a request.
pub type Outcome = Result<Reply, Errno>;

/// The body of a successful answer, or of a notification.
pub struct Reply {
    /// Encoded structures.
    head: Vec<u8>,
    /// A file's data, which follows them and is not copied.
    parts: Vec<Bytes>,
}

/// One entry of the reply to READDIRPLUS.
pub struct Listed<'a> {
    pub name: &'a [u8],
    pub attr: Attr,
}

/// What `statfs` reports.
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub used_inodes: u64,
    pub free_inodes: u64,
}

fn validity(time: Duration) -> abi::Validity {
    abi::Validity { seconds: time.as_secs(), nanos: time.subsec_nanos(), ..Default::default() }
}

/// For how long the kernel may keep a name, and the attributes of its inode.
#[derive(Clone, Copy, Default)]
pub struct CacheTimes {
    pub name: Duration,
    pub attr: Duration,
}

impl From<Duration> for CacheTimes {
    fn from(time: Duration) -> Self {
        Self { name: time, attr: time }
    }
}

/// Inode numbers are never reused, so they need no generation.
fn entry_out(attr: Attr, times: impl Into<CacheTimes>) -> EntryOut {
    let times = times.into();
    EntryOut {
        inode: attr.inode,
        generation: 0,
        entry_seconds: times.name.as_secs(),
        attr_seconds: times.attr.as_secs(),
        entry_nanos: times.name.subsec_nanos(),
        attr_nanos: times.attr.subsec_nanos(),
        attr,
    }
}

impl Reply {
    pub fn empty() -> Self {
        Self { head: Vec::new(), parts: Vec::new() }
    }

    pub fn of(value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        Self::empty().and(value)
    }

    /// Appends another structure.
    pub fn and(mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.head.extend_from_slice(value.as_bytes());
        self
    }

    /// The bytes that were read.
    pub fn data(parts: Vec<Bytes>) -> Self {
        let parts = if parts.len() < MAX_PARTS { parts } else { vec![parts.concat().into()] };
        Self { head: Vec::new(), parts }
    }

    /// The size of a write, or of an extended attribute.
    pub fn count(count: usize) -> Self {
        Self::of(&[count as u32, 0])
    }

    /// The inode that a name leads to.
    pub fn entry(attr: Attr, times: impl Into<CacheTimes>) -> Self {
        Self::of(&entry_out(attr, times))
    }

    /// That a name is missing, which the kernel may keep for `time`.
    pub fn missing(time: Duration) -> Self {
        Self::entry(Attr::default(), time)
    }

    /// An inode's attributes, which the kernel may keep for `time`.
    pub fn attr(attr: Attr, time: Duration) -> Self {
        Self::of(&validity(time)).and(&attr)
    }

    /// An inode's attributes and, if it is known, its time of birth. The kernel may keep them for `time`.
    pub fn statx(attr: Attr, born: Option<Time>, time: Duration) -> Self {
        let at = |seconds, nanos| StatxTime { seconds, nanos, ..Default::default() };
        Self::of(&abi::StatxOut {
            validity: validity(time),
            mask: libc::STATX_BASIC_STATS | born.map_or(0, |_| libc::STATX_BTIME),
            block_bytes: attr.block_bytes,
            links: attr.links,
            uid: attr.uid,
            gid: attr.gid,
            mode: attr.mode as u16,
            inode: attr.inode,
            size: attr.size,
            blocks: attr.blocks,
            atime: at(attr.atime, attr.atime_nanos),
            btime: born.map(|Time(seconds, nanos)| at(seconds, nanos)).unwrap_or_default(),
            ctime: at(attr.ctime, attr.ctime_nanos),
            mtime: at(attr.mtime, attr.mtime_nanos),
            device_major: libc::major(attr.device.into()),
            device_minor: libc::minor(attr.device.into()),
            ..Default::default()
        })
    }

    pub fn statfs(space: Space) -> Self {
        let Space { total_bytes, free_bytes, used_inodes, free_inodes } = space;
        let free_blocks = free_bytes / u64::from(STATFS_BLOCK_BYTES);
        Self::of(&abi::StatfsOut {
            blocks: total_bytes.div_ceil(STATFS_BLOCK_BYTES.into()),
            free_blocks,
            available_blocks: free_blocks,
            files: used_inodes + free_inodes,
            free_files: free_inodes,
            block_bytes: STATFS_BLOCK_BYTES,
            name_bytes: MAX_NAME_BYTES as u32,
            fragment_bytes: STATFS_BLOCK_BYTES,
            ..Default::default()
        })
    }

    /// How many bytes of a file it carries.
    pub fn data_bytes(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    /// Reads back a reply that begins with an entry. It is `None` for an entry that says that the name is missing.
    pub fn as_entry(&self) -> Option<Attr> {
        let (entry, _) = EntryOut::read_from_prefix(&self.head).ok()?;
        (entry.inode != 0).then_some(entry.attr)
    }

    /// Reads back the reply to READDIRPLUS.
    pub fn as_listing_with_attrs(&self) -> impl Iterator<Item = Listed<'_>> {
        let mut rest = &self.head[..];
        std::iter::from_fn(move || {
            let (entry, after_entry) = EntryOut::read_from_prefix(rest).ok()?;
            let (dirent, after_dirent) = Dirent::read_from_prefix(after_entry).ok()?;
            let name = after_dirent.get(..dirent.name_bytes as usize)?;
            rest = after_dirent.get(name.len().next_multiple_of(size_of::<u64>())..)?;
            Some(Listed { name, attr: entry.attr })
        })
    }

    fn write(&self, device: impl AsFd, error: i32, unique: u64) -> Result<(), Errno> {
        let len = size_of::<OutHeader>() + self.head.len() + self.data_bytes();
        let header = OutHeader { len: len as u32, error, unique };
        let mut slices = vec![IoSlice::new(header.as_bytes()), IoSlice::new(&self.head)];
        slices.extend(self.parts.iter().map(|part| IoSlice::new(part)));
        rustix::io::writev(device, &slices)?;
        Ok(())
    }

    /// Sends this as the body of a notification.
    pub fn notify(&self, device: impl AsFd, code: i32) -> Result<(), Errno> {
        self.write(device, code, 0)
    }
}

/// The reply to READDIR or READDIRPLUS, while it is being built.
pub struct Listing {
    bytes: Vec<u8>,
    max_bytes: usize,
    /// Set for READDIRPLUS: each entry has its attributes, and the kernel may keep them for this long.
    attr_time: Option<Duration>,
}

impl Listing {
    pub fn new(max_bytes: u32, attr_time: Option<Duration>) -> Self {
        Self { bytes: Vec::new(), max_bytes: max_bytes as usize, attr_time }
    }

    /// Adds an entry if it fits, and returns whether it did. `offset` is where a listing goes on after this entry.
    #[must_use]
    pub fn try_add(&mut self, attr: Attr, name: &[u8], offset: u64) -> bool {
        let time = self.attr_time.unwrap_or_default();
        self.try_add_for(attr, name, offset, || time.into())
    }

    /// Does what `try_add` does, with times of the entry's own. They are asked for only if the kernel will get them.
    #[must_use]
    pub fn try_add_for(
        &mut self,
        attr: Attr,
        name: &[u8],
        offset: u64,
        times: impl FnOnce() -> CacheTimes,
    ) -> bool {
        self.try_add_entry(attr, name, offset, || entry_out(attr, times()))
    }

    /// Adds an entry whose attributes the kernel must look up if it wants them.
    #[must_use]
    pub fn try_add_name(&mut self, inode: u64, mode: u32, name: &[u8], offset: u64) -> bool {
        let attr = Attr { inode, mode, ..Attr::default() };
        self.try_add_entry(attr, name, offset, || entry_out(Attr::default(), Duration::ZERO))
    }

    fn try_add_entry(
        &mut self,
        attr: Attr,
        name: &[u8],
        offset: u64,
        entry: impl FnOnce() -> EntryOut,
    ) -> bool {
        let attr_bytes = self.attr_time.map_or(0, |_| size_of::<EntryOut>());
        let end = self.bytes.len() + attr_bytes + size_of::<Dirent>() + name.len();
        let padded = end.next_multiple_of(size_of::<u64>());
        if padded > self.max_bytes {
            return false;
        }

        if self.attr_time.is_some() {
            self.bytes.extend_from_slice(entry().as_bytes());
        }
        // A `DT_*` value is a mode's type bits, shifted down.
        let kind = (attr.mode & libc::S_IFMT) >> 12;
        let entry = Dirent { inode: attr.inode, offset, name_bytes: name.len() as u32, kind };
        self.bytes.extend_from_slice(entry.as_bytes());
        self.bytes.extend_from_slice(name);

        self.bytes.resize(padded, 0);
        true
    }
}

impl From<Listing> for Reply {
    fn from(listing: Listing) -> Self {
        Self { head: listing.bytes, parts: Vec::new() }
    }
}

/// Answers the request `unique`. It fails with ENOENT if the kernel is not waiting for that answer.
pub fn send(device: impl AsFd, unique: u64, outcome: &Outcome) -> Result<(), Errno> {
    match outcome {
        Ok(reply) => reply.write(device, 0, unique),
        Err(error) => Reply::empty().write(device, -error.raw_os_error(), unique),
    }
}
