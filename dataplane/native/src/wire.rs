//! What a caller and the client daemon say to each other. Both are on one machine, so numbers are in its byte order.
//!
//! A pod keeps its copy of this code while the daemon is upgraded. A later protocol must therefore take new `ioctl`
//! numbers. A caller whose numbers are unknown reads and writes through the kernel.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most that one request moves.
pub const MAX_PIECE_BYTES: usize = 4 << 20;
/// The most requests that may be unanswered on a channel. The daemon closes one that has more.
pub const MAX_IN_FLIGHT: usize = 1024;
pub const MAX_WINDOW_BYTES: usize = 1 << 30;
/// Begins a [`Ticket`], in case another file system answers the same `ioctl`.
pub const MAGIC: u64 = u64::from_le_bytes(*b"millrace");

/// Asks for a [`Ticket`].
pub const GET_TICKET: u32 = ioctl_number(2, 1, size_of::<Ticket>());
/// Makes a channel. The argument is the caller's descriptor of the window: a `memfd` that allows seals, and has no hole.
/// The daemon seals it, so the caller must have mapped it already.
pub const ATTACH: u32 = ioctl_number(1, 2, size_of::<i32>());

/// The kernel copies `len` bytes to the daemon if `direction` is 1, and from it if that is 2.
const fn ioctl_number(direction: u32, number: u32, len: usize) -> u32 {
    direction << 30 | (len as u32) << 16 | 0x9d << 8 | number
}

/// The right to use an open file on any channel of its mount, until the file is closed.
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Ticket {
    pub magic: u64,
    /// Differs for each process that has served the mount.
    pub server: u64,
    pub handle: u64,
    /// Only those who have the file open can learn it. It is zero if the file must be used through the kernel.
    pub secret: u64,
    /// How large a window one call needs, to fill the node's links.
    pub window_bytes: u32,
    /// How many threads must copy, to keep up with them.
    pub copy_threads: u32,
}

/// The values of [`Request::operation`].
pub mod operation {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
}

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Request {
    pub operation: u32,
    /// Comes back in the reply. Replies come in any order.
    pub tag: u32,
    /// Where the bytes are in the window's data.
    pub start: u32,
    pub len: u32,
    /// Where they are in the file.
    pub offset: u64,
    pub handle: u64,
    pub secret: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Reply {
    pub tag: u32,
    /// The bytes that were moved, a negated `errno`, or [`NO_TICKET`].
    pub result: i32,
}

/// The ticket is not valid, or is no longer. The request has had no effect, and may be sent again with a new ticket.
pub const NO_TICKET: i32 = i32::MIN;
