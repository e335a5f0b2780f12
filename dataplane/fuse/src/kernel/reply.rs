//! Encoding answers and notifications.

use std::{io::IoSlice, os::fd::AsFd, time::Duration};

use bytes::Bytes;
use millrace_handover::invalidate::OutHeader;
use millrace_protocol::inode::{MAX_NAME_BYTES, Time};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use super::{
    abi,
    abi::{Attr, Dirent, EntryOut, StatxTime},
};

/// What programs that size their buffers by `st_blksize` should use.
pub const PREFERRED_IO_BYTES: u32 = 1 << 17;
const STATFS_BLOCK_BYTES: u32 = 4096;
/// One write takes at most 1,024 vectors.
const MAX_PARTS: usize = 256;

pub type Outcome = Result<Reply, Errno>;

#[derive(Default)]
pub struct Reply {
    head: Vec<u8>,
    parts: Vec<Bytes>,
}

fn validity(time: Duration) -> abi::Validity {
    abi::Validity { seconds: time.as_secs(), nanos: time.subsec_nanos(), ..Default::default() }
}

/// Inode numbers are never reused, so they need no generation.
fn entry_out(attr: Attr, time: Duration) -> EntryOut {
    EntryOut {
        node: attr.inode,
        generation: 0,
        entry_seconds: time.as_secs(),
        attr_seconds: time.as_secs(),
        entry_nanos: time.subsec_nanos(),
        attr_nanos: time.subsec_nanos(),
        attr,
    }
}

impl Reply {
    pub fn of(value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        Self::default().and(value)
    }

    pub fn and(mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.head.extend_from_slice(value.as_bytes());
        self
    }

    pub fn data(parts: Vec<Bytes>) -> Self {
        let parts = if parts.len() < MAX_PARTS { parts } else { vec![parts.concat().into()] };
        Self { head: Vec::new(), parts }
    }

    /// The size of a write, or of an extended attribute.
    pub fn count(count: usize) -> Self {
        Self::of(&[count as u32, 0])
    }

    /// The kernel may keep it for `time`, here and below.
    pub fn entry(attr: Attr, time: Duration) -> Self {
        Self::of(&entry_out(attr, time))
    }

    pub fn attr(attr: Attr, time: Duration) -> Self {
        Self::of(&validity(time)).and(&attr)
    }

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

    pub fn statfs(total_bytes: u64, free_bytes: u64, used_files: u64, free_files: u64) -> Self {
        let free_blocks = free_bytes / u64::from(STATFS_BLOCK_BYTES);
        Self::of(&abi::StatfsOut {
            blocks: total_bytes.div_ceil(STATFS_BLOCK_BYTES.into()),
            free_blocks,
            available_blocks: free_blocks,
            files: used_files + free_files,
            free_files,
            block_bytes: STATFS_BLOCK_BYTES,
            name_bytes: MAX_NAME_BYTES as u32,
            fragment_bytes: STATFS_BLOCK_BYTES,
            ..Default::default()
        })
    }

    /// Adds an entry to a listing, unless that would make it larger than `room`. With `plus`, the entry has its
    /// attributes, which the kernel may keep for that long. `offset` is where the listing goes on after it.
    pub fn list(&mut self, room: u32, attr: Attr, name: &[u8], offset: u64, plus: Option<Duration>) -> bool {
        let before = self.head.len();
        if let Some(time) = plus {
            self.head.extend_from_slice(entry_out(attr, time).as_bytes());
        }
        let kind = (attr.mode & libc::S_IFMT) >> 12;
        let entry = Dirent { inode: attr.inode, offset, name_bytes: name.len() as u32, kind };
        self.head.extend_from_slice(entry.as_bytes());
        self.head.extend_from_slice(name);
        let end = self.head.len().next_multiple_of(size_of::<u64>());
        let fits = end <= room as usize;
        self.head.resize(if fits { end } else { before }, 0);
        fits
    }

    fn write(&self, device: impl AsFd, error: i32, unique: u64) -> Result<(), Errno> {
        let len = size_of::<OutHeader>() + self.head.len() + self.parts.iter().map(Bytes::len).sum::<usize>();
        let header = OutHeader { len: len as u32, error, unique };
        let mut slices = vec![IoSlice::new(header.as_bytes()), IoSlice::new(&self.head)];
        slices.extend(self.parts.iter().map(|part| IoSlice::new(part)));
        rustix::io::writev(device, &slices).map(drop)
    }

    /// Sends it unasked.
    pub fn notify(&self, device: impl AsFd, code: i32) -> Result<(), Errno> {
        self.write(device, code, 0)
    }
}

/// Fails with ENOENT if the kernel is not waiting for that answer.
pub fn send(device: impl AsFd, unique: u64, outcome: &Outcome) -> Result<(), Errno> {
    match outcome {
        Ok(reply) => reply.write(device, 0, unique),
        Err(error) => Reply::default().write(device, -error.raw_os_error(), unique),
    }
}
