//! Ownership of the objects that the verbs libraries make. `sideway` would do this, but has no shared receive
//! queue, READ depth or traffic class.
#![allow(unsafe_code)]

use std::{ffi::c_int, fmt::Display, io, os::fd::BorrowedFd, ptr::NonNull};

use crate::Error;

fn failed(what: &str, reason: impl Display) -> Error {
    Error::Connection(format!("RDMA: cannot {what}: {reason}"))
}

/// Turns a call's return code into a result. Some calls return the error number, and others -1 with it in `errno`.
pub fn check(what: &str, code: c_int) -> Result<(), Error> {
    match code {
        0 => Ok(()),
        ..0 => Err(failed(what, io::Error::last_os_error())),
        _ => Err(failed(what, io::Error::from_raw_os_error(code))),
    }
}

/// An object and the call that destroys it.
pub struct Owned<T>(NonNull<T>, unsafe fn(*mut T));

// SAFETY: both libraries are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `made` must be null, or a new object that `destroy` ends. Whatever it was made from must outlive this.
    pub unsafe fn new(what: &str, made: *mut T, destroy: unsafe fn(*mut T)) -> Result<Self, Error> {
        NonNull::new(made)
            .map(|made| Self(made, destroy))
            .ok_or_else(|| failed(what, io::Error::last_os_error()))
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { (self.1)(self.raw()) }
    }
}

/// # Safety
/// `descriptor` must be open.
pub unsafe fn set_nonblocking(descriptor: c_int) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(descriptor) }, true)?)
}
