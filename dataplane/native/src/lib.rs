//! The caller's side of the *native* path, on which a file's bytes pass FUSE by.
//!
//! A file is opened through its mount as usual, so the kernel checks the permissions. An `ioctl` then gets a *ticket* for
//! the open file. Reads and writes go over a *channel*: a *window* of shared memory, which has the bytes, and
//! [`rings`] of requests and replies. Those and [`wire`] are the protocol, which the client daemon links too.
//!
//! # Invariants
//!
//! - Whatever cannot go over a channel goes through `pread` or `pwrite`, so every call works on any file system.
//! - A call outlives its channel. After a restart of the daemon, it sends what was unanswered again on a new one.
//! - A channel serves one call at a time, and never a forked child.
//!
//! # Trade-offs
//!
//! The caller's buffer is not itself shared, so this process copies each byte once. In return any buffer will do, and a
//! forked child has its own copy of each.

pub mod channel;
pub mod rings;
pub mod sizes;
pub mod wire;

mod file;
mod process;
mod transfer;

pub use self::{
    file::File,
    transfer::{Read, open_all, read, write},
};
