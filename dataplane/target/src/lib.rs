//! The storage side of the data path: finding and claiming drives, keeping shards on them, and serving
//! those shards. A target knows nothing of files or stripes; it stores what it is given, durably.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod backend;
pub mod drive;
pub mod enrol;
pub mod folder;
pub mod select;
pub mod server;
pub mod smart;

mod direct_io;
mod flush;
mod label;
pub mod probe;
mod remote;
mod ring;

/// Whether this process may use io_uring.
pub fn try_io_uring() -> std::io::Result<()> {
    io_uring::IoUring::new(1).map(drop)
}
