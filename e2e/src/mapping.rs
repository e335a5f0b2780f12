//! A shared memory map of a file.
#![allow(unsafe_code)]

use std::{fs::File, os::fd::AsRawFd};

pub struct Mapping(*mut libc::c_void, usize);

impl Mapping {
    pub fn new(file: &File, writable: bool) -> Self {
        Self::with_len(file, file.metadata().unwrap().len() as usize, writable)
    }

    /// It may reach past the file's end.
    pub fn with_len(file: &File, len: usize, writable: bool) -> Self {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), len, protection, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        assert_ne!(start, libc::MAP_FAILED);
        Self(start, len)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped until `self` drops.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), self.1) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range was mapped in `new`, and no borrow of it is left.
        unsafe { libc::munmap(self.0, self.1) };
    }
}
