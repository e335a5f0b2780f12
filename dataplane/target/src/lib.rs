//! The storage side of the data path: finding and enrolling drives, keeping shards on them, and serving those shards.
//! A target knows nothing of files, groups or the metadata. It stores what it is given, durably.
//!
//! [`select`] finds devices, [`probe`] says what is on them, and [`enrol`] makes them drives. A [`drive::Drive`] keeps
//! shards on a [`backend::Backend`], which is a [`folder::Folder`] outside the simulation, and puts small ones in its
//! shard log first. [`server`] answers clients.
//!
//! # Invariants
//!
//! - A write is acknowledged only once its bytes and its file's name are durable. A failed flush fails the drive.
//! - A client cannot overwrite a shard with other bytes, and no request deletes one. Only the drive's own node can.
//! - Only a blank device or folder is formatted, and only the pool's own file systems are mounted.
//!
//! # Trade-offs
//!
//! The drive's file system is the only stored index, so a drive has no database to corrupt, and deleting a blob is an
//! `unlink`. A file costs an inode and two flushes, which is too much for a small shard. The log spares it those, at the
//! price of being read whole when the drive is opened.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod backend;
pub mod drive;
pub mod enrol;
pub mod folder;
pub mod log_folder;
pub mod probe;
pub mod select;
pub mod server;
pub mod smart;
pub mod unsettled;

mod direct_io;
mod failure;
mod file_filter;
mod flush;
mod label;
mod log;
mod queue;
mod remote;
mod ring;
mod shard_file;
mod slot;
mod slot_table;
mod sysfs;

/// Fails if this process may not use io_uring.
pub fn try_io_uring() -> std::io::Result<()> {
    io_uring::IoUring::new(1)?;
    Ok(())
}
