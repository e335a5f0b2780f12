//! Telling the kernel that a file's cached pages are stale, and that the file has grown. The CSI plugin sends these
//! two FUSE notifications on the daemon's behalf, and needs nothing else of the protocol.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use millrace_core::{ids::InodeId, ranges::Ranges};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const NOTIFY_INVALIDATE: i32 = 2;

const NOTIFY_STORE: i32 = 4;

/// What begins every answer and notification, as `include/uapi/linux/fuse.h` lays it out.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    pub error: i32,
    pub unique: u64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct InvalidateOut {
    pub node: u64,
    pub offset: i64,
    pub len: i64,
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct StoreOut {
    pub node: u64,
    pub offset: u64,
    pub len: u32,
    pub _padding: u32,
}

/// Has the kernel write back and drop a file's cached pages, and then raise its size to `least_size`. It blocks until
/// the connection's server has answered the reads and writes of those pages, and of the last one.
pub fn invalidate(device: impl AsFd, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
    for range in ranges.iter() {
        let Ok(offset) = i64::try_from(range.start) else { break };
        // A length of zero means all the rest.
        let len = i64::try_from(range.end).map_or(0, |end| end - offset);
        let body = InvalidateOut { node: inode.0, offset, len };
        let message_bytes = size_of::<OutHeader>() + size_of::<InvalidateOut>();
        let header = OutHeader { len: message_bytes as u32, error: NOTIFY_INVALIDATE, unique: 0 };
        match rustix::io::write(&device, &[header.as_bytes(), body.as_bytes()].concat()) {
            // The kernel has forgotten the file, or the whole mount.
            Ok(_) | Err(Errno::NOENT | Errno::NODEV) => {}
            Err(error) => return Err(error.into()),
        }
    }
    raise_size(device, inode.0, least_size)
}

/// Tells the kernel that a file has grown. It does nothing if the kernel has that size or a larger one, and blocks
/// while the last page is being read or written.
///
/// FUSE has no notification for that alone. A store into the page cache raises the size, but it must have a byte, and
/// that byte could replace one that a mapping has just written. The kernel raises the size before it copies, so the
/// store here offers a byte that cannot be read: the call fails with EFAULT, and no page changes.
fn raise_size(device: impl AsFd, node: u64, size: u64) -> io::Result<()> {
    let Some(offset) = size.checked_sub(1) else { return Ok(()) };
    let store = StoreOut { node, offset, len: 1, ..Default::default() };
    let len = size_of::<OutHeader>() + size_of::<StoreOut>() + 1;
    let header = OutHeader { len: len as u32, error: NOTIFY_STORE, unique: 0 };
    let head = [header.as_bytes(), store.as_bytes()].concat();
    let vectors = [
        libc::iovec { iov_base: head.as_ptr().cast_mut().cast(), iov_len: head.len() },
        libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 },
    ];
    // SAFETY: the descriptor is open, and only the kernel reads through the vectors, checking each address.
    if unsafe { libc::writev(device.as_fd().as_raw_fd(), vectors.as_ptr(), 2) } >= 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        // With the last two, the kernel has forgotten the file, or the whole mount.
        Some(libc::EFAULT | libc::ENOENT | libc::ENODEV) => Ok(()),
        _ => Err(error),
    }
}
