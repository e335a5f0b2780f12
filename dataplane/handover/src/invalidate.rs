//! Telling the kernel that what it has cached is stale: a file's pages, its size, its attributes, or a name. The CSI
//! plugin sends the notifications that can wait on the daemon's behalf, and needs nothing else of the FUSE protocol.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use millrace_core::{ids::InodeId, ranges::Ranges};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use crate::messages::{Stale, StaleName};

const NOTIFY_INVALIDATE: i32 = 2;
const NOTIFY_INVALIDATE_ENTRY: i32 = 3;
const NOTIFY_STORE: i32 = 4;
/// Has a name looked up again, but leaves it in place. Kernels before 6.2 ignore the flag.
const EXPIRE_ONLY: u32 = 1;

/// `fuse_out_header`, which begins every answer and notification.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub struct OutHeader {
    pub len: u32,
    /// An answer's negated errno, or a notification's code.
    pub error: i32,
    /// The number of the request that is answered, or zero in a notification.
    pub unique: u64,
}

/// `fuse_notify_inval_inode_out`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct InvalidateOut {
    inode: u64,
    offset: i64,
    /// Zero means all the rest of the file.
    len: i64,
}

/// `fuse_notify_inval_entry_out`. The name follows it, and then a zero.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct InvalidateEntryOut {
    parent: u64,
    name_bytes: u32,
    flags: u32,
}

/// `fuse_notify_store_out`. The bytes to store follow it.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct StoreOut {
    inode: u64,
    offset: u64,
    len: u32,
    _padding: u32,
}

/// Encodes a notification, which the caller will follow with `trailing_bytes` more bytes.
fn notification(code: i32, body: &[u8], trailing_bytes: usize) -> Vec<u8> {
    let len = size_of::<OutHeader>() + body.len() + trailing_bytes;
    let header = OutHeader { len: len as u32, error: code, unique: 0 };
    [header.as_bytes(), body].concat()
}

/// Has the kernel drop something. It may block until the connection's server has answered other requests.
pub fn invalidate(device: impl AsFd, stale: &Stale) -> io::Result<()> {
    match stale {
        Stale::Pages { inode, ranges, least_size } => drop_pages(device, *inode, ranges, *least_size),
        Stale::Names(names) => names.iter().try_for_each(|name| forget_name(&device, name)),
    }
}

/// Has the kernel ask again for an inode's attributes, and returns whether it had the inode. It touches no page, and so
/// never blocks.
pub fn forget_attributes(device: impl AsFd, inode: InodeId) -> io::Result<bool> {
    let body = InvalidateOut { inode: inode.0, offset: -1, len: 0 };
    match rustix::io::write(&device, &notification(NOTIFY_INVALIDATE, body.as_bytes(), 0)) {
        Ok(_) => Ok(true),
        Err(Errno::NOENT) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Has the kernel look a name up again. It blocks while the name's directory is locked.
///
/// A name that exists is dropped, not just expired: a lookup that checks it holds no lock, and its answer could come
/// afterwards and renew it. A missing name is never renewed, and may by now be one that this kernel has made.
fn forget_name(device: impl AsFd, StaleName { parent, name, is_missing }: &StaleName) -> io::Result<()> {
    let flags = if *is_missing { EXPIRE_ONLY } else { 0 };
    let head = InvalidateEntryOut { parent: parent.0, name_bytes: name.len() as u32, flags };
    let body = [head.as_bytes(), name, &[0]].concat();
    match rustix::io::write(&device, &notification(NOTIFY_INVALIDATE_ENTRY, &body, 0)) {
        // The kernel has forgotten the name, or the whole mount.
        Ok(_) | Err(Errno::NOENT | Errno::NODEV) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Has the kernel write back and drop a file's cached pages, and then raise its size to `least_size`. It blocks until
/// the connection's server has answered the reads and writes of those pages, and of the file's last page.
fn drop_pages(device: impl AsFd, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
    for range in ranges.iter() {
        let Ok(offset) = i64::try_from(range.start) else { break };
        let len = i64::try_from(range.end).map_or(0, |end| end - offset);
        let body = InvalidateOut { inode: inode.0, offset, len };
        match rustix::io::write(&device, &notification(NOTIFY_INVALIDATE, body.as_bytes(), 0)) {
            Ok(_) => {}
            // The kernel has forgotten the file, or the whole mount.
            Err(Errno::NOENT | Errno::NODEV) => {}
            Err(error) => return Err(error.into()),
        }
    }
    raise_size(device, inode, least_size)
}

/// Tells the kernel that a file has grown. It does nothing if the kernel has that size or a larger one, and blocks
/// while the last page is being read or written.
///
/// FUSE has no notification for that alone. A store into the page cache raises the size, but it must have a byte, and
/// that byte could replace one that a mapping has just written. The kernel raises the size before it copies, so the
/// store here offers a byte that cannot be read: the call fails with EFAULT, and no page changes.
fn raise_size(device: impl AsFd, inode: InodeId, size: u64) -> io::Result<()> {
    let Some(offset) = size.checked_sub(1) else { return Ok(()) };
    let store = StoreOut { inode: inode.0, offset, len: 1, _padding: 0 };
    let head = notification(NOTIFY_STORE, store.as_bytes(), 1);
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
        Some(libc::EFAULT) => Ok(()),
        // The kernel has forgotten the file, or the whole mount.
        Some(libc::ENOENT | libc::ENODEV) => Ok(()),
        _ => Err(error),
    }
}
