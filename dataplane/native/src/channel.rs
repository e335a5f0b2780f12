//! The caller's end of a channel.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr::{self, NonNull},
    time::Duration,
};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::{
    file::File,
    rings::{RINGS_BYTES, Rings},
    wire::{self, Reply, Request},
};

/// How long a wait for replies lasts, before the caller looks for signals, and for a daemon that has crashed.
const PATIENCE: Duration = Duration::from_millis(500);

/// Shared memory. It is this process's, and counts towards its pod's limit.
pub struct Window {
    start: NonNull<u8>,
    /// The room for data, which follows the rings.
    pub len: usize,
}

// SAFETY: it is plain memory, and those who borrow parts of it promise that they do not overlap.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

impl Window {
    pub fn new(len: usize) -> io::Result<(Self, OwnedFd)> {
        let whole = RINGS_BYTES + len;
        let memory = memfd_create("millrace-window", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fallocate(&memory, FallocateFlags::empty(), 0, whole as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
        // SAFETY: the kernel chooses an address that nothing uses, and the advice changes no contents.
        unsafe {
            let mapped = libc::mmap(ptr::null_mut(), whole, access, flags, memory.as_raw_fd(), 0);
            let start = NonNull::new(mapped.cast()).filter(|_| mapped != libc::MAP_FAILED);
            let window = Self { start: start.ok_or_else(io::Error::last_os_error)?, len };
            libc::madvise(mapped, whole, libc::MADV_DONTFORK);
            Ok((window, memory))
        }
    }

    pub fn rings(&self) -> &Rings {
        // SAFETY: the mapping begins with room for them, and any bytes are valid rings.
        unsafe { self.start.cast().as_ref() }
    }

    /// # Safety
    /// No request that is unanswered, and no other borrower, may be using the range.
    #[expect(clippy::mut_from_ref, reason = "threads fill parts of it at once")]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [u8] {
        assert!(start + len <= self.len);
        // SAFETY: the range is mapped, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(RINGS_BYTES + start), len) }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.rings().close();
        // SAFETY: `new` made the mapping, and nothing borrows it.
        unsafe { libc::munmap(self.start.as_ptr().cast(), RINGS_BYTES + self.len) };
    }
}

/// The daemon has ended the channel, and will accept none of its requests.
#[derive(Debug)]
pub struct Closed;

pub struct Channel {
    pub(crate) device: u64,
    /// See [`wire::Ticket::server`].
    pub(crate) server: u64,
    pub window: Window,
    sent: u32,
    received: u32,
}

impl Channel {
    /// Makes a channel to the daemon that serves the file's mount. `memory` is the window's.
    pub fn attach(file: &File, window: Window, memory: &impl AsRawFd) -> io::Result<Self> {
        let server = file.renew_ticket().ok_or(io::ErrorKind::Unsupported)?.server;
        file.ioctl(wire::ATTACH, &mut memory.as_raw_fd())?;
        Ok(Self { device: file.device, server, window, sent: 0, received: 0 })
    }

    /// With these, at most [`wire::MAX_IN_FLIGHT`] requests may be unanswered.
    pub fn send(&mut self, requests: impl IntoIterator<Item = Request>) {
        let rings = self.window.rings();
        for request in requests {
            rings.put_request(self.sent, request);
            self.sent = self.sent.wrapping_add(1);
        }
        rings.submitted.publish(self.sent);
    }

    /// Waits a while for replies, and returns up to `most` of them.
    pub fn receive(&mut self, most: usize) -> Result<Vec<Reply>, Closed> {
        let rings = self.window.rings();
        if rings.answered.get() == self.received && !rings.is_closed() {
            rings.answered.wait(self.received, PATIENCE);
        }
        let count = rings.answered.get().wrapping_sub(self.received).min(most as u32);
        if rings.is_closed() {
            return Err(Closed);
        }
        let first = self.received;
        self.received = first.wrapping_add(count);
        Ok((0..count).map(|number| rings.reply(first.wrapping_add(number))).collect())
    }
}
