//! Which opens go through the kernel's page cache.

use millrace_client::fs::Opened;

use super::Volume;
use crate::kernel::{abi, abi::capability};

/// The first reader of a file this large is taken to be streaming it.
const STREAMED_BYTES: u64 = 32 << 20;

pub fn is_writable(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_RDONLY
}

/// The page cache costs a stream more than all the rest of its way, and earns nothing unless a page is read
/// twice.
fn is_stream(flags: i32, opened: &Opened) -> bool {
    match flags & libc::O_ACCMODE {
        // Only a write through the cache makes the kernel clear these bits.
        libc::O_WRONLY => opened.attr.mode & (libc::S_ISUID | libc::S_ISGID) == 0,
        // Already past the cache, and the kernel would end its asynchronous reads at a size that it never checks.
        libc::O_RDONLY if flags & libc::O_DIRECT != 0 => false,
        libc::O_RDONLY => opened.attr.size >= STREAMED_BYTES && opened.is_alone && !opened.unchanged,
        _ => false,
    }
}

impl Volume {
    /// Tells the file system how a new handle will be used, and returns what to tell the kernel.
    pub(super) fn opened(&self, flags: i32, mut opened: Opened) -> abi::OpenOut {
        // An append's offset is not the kernel's to know, so its bytes must not enter the page cache.
        let is_append = flags & libc::O_APPEND != 0 && is_writable(flags);
        // From Linux 6.6, mappings stay right for a file that bypasses the cache.
        let can_stream = self.server.offer.has(capability::DIRECT_IO_ALLOW_MMAP);
        let is_direct = is_append || (can_stream && is_stream(flags, &opened));
        if is_direct {
            self.fs.check_each_read(opened.handle);
        }
        if flags & libc::O_ACCMODE != libc::O_WRONLY {
            self.fs.note_readable(&mut opened);
        }
        if flags & libc::O_DIRECT != 0 && is_writable(flags) {
            self.fs.note_direct(opened.handle);
        }
        let direct = if is_direct { abi::OPEN_DIRECT_IO } else { 0 };
        let keep = if opened.unchanged { abi::OPEN_KEEP_CACHE } else { 0 };
        abi::OpenOut { handle: opened.handle, flags: direct | keep, ..Default::default() }
    }
}
