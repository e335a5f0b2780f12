//! Which opens go through the kernel's page cache.

use fuser::FopenFlags;
use millrace_client::fs::Opened;

use crate::requests::Served;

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

pub fn open_flags(served: &Served, flags: i32, opened: &Opened) -> FopenFlags {
    // An append's offset is not the kernel's to know, so its bytes must not enter the page cache.
    let is_append = flags & libc::O_APPEND != 0 && is_writable(flags);
    let is_direct = is_append || (served.can_stream.get() == Some(&true) && is_stream(flags, opened));
    if is_direct {
        served.fs.check_each_read(opened.handle);
    }
    let mut reply = FopenFlags::empty();
    reply.set(FopenFlags::FOPEN_DIRECT_IO, is_direct);
    reply.set(FopenFlags::FOPEN_KEEP_CACHE, opened.unchanged);
    reply
}
