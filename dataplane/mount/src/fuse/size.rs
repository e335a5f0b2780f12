//! Telling the kernel that a file has grown.
//!
//! FUSE has no notification for that alone. A store into the page cache raises the size, but it must have a byte, and
//! that byte could replace one that a mapping has just written. The kernel raises the size before it copies, so the
//! store here offers a byte that cannot be read: the call fails with EFAULT, and no page changes.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use zerocopy::IntoBytes;

use super::abi::{NOTIFY_STORE, OutHeader, StoreOut};

/// Does nothing if the kernel has that size or a larger one. It blocks while the last page is being read or written.
pub fn raise(device: impl AsFd, node: u64, size: u64) -> io::Result<()> {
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
