//! The client: it cuts files into stripes, talks to targets and metadata servers, and implements a file system's
//! logic with no kernel involved.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`pool`] | a process's connection to a pool: its view of the drives, and its requests to them |
//! | [`blob`] | writing, reading and rebuilding the stripes of blobs |
//! | `session` | calls to a volume's owner, with each mutation applied once |
//! | [`local_tier`] | files that are durable on the node's own disk, and not yet in the pool |
//! | [`fs`] | a volume as a file system |
//! | `drain` | copying the local tier's files into the pool, through a file system of its own |
//!
//! # Invariants
//!
//! - Stored bytes are returned only if their checksum matches, whether they come from a drive, the archive or a spool.
//! - A blob is written once, and no file refers to it until one commit maps it in.
//! - A write that was accepted is either committed, or reported as lost through the handles that could have made it.
//!
//! # Trade-offs
//!
//! The client computes parity and sends every shard itself. That costs its node processor time and bandwidth, and
//! spares the data a second hop between storage nodes. Trouble that may pass is waited out, up to the I/O timeout, so
//! a program sees a pause rather than an error.
//!
//! The simulation runs this crate, so time and chance come only from sources that its seed controls.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod blob;
pub mod error;
pub mod fs;
pub mod local_tier;
pub mod persist;
pub mod pool;

mod drain;
mod parts;
mod pending;
mod session;
