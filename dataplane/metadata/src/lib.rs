//! Metadata: what the pool consists of, and what is in each volume.
//!
//! All state lives in a [`millrace_engine::Engine`], which does the replication, and `keys` lists every key. The
//! [`catalog`] has what is pool-wide, which any server changes by compare-and-swap. Each volume's `namespace` is
//! run by one `owner` at a time, which orders its operations in memory and commits many in one fenced batch. The
//! [`server`] sends each request to one or the other. Each node's [`mirror`] follows the keys that describe the pool, so
//! that nothing has to poll them.
//!
//! Three rules apply throughout. An answer rests only on committed state. A mutation applies once, however often it
//! is sent. A blob is deleted only by a recorded order, and only once the backups no longer name it.
//!
//! Having one owner for each volume means that file operations need no locks or retries, and that many share the
//! cost of a commit. The price is that one volume's metadata is served by one task, and waits while a dead owner's
//! lease runs out.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod catalog;
pub mod membership;
pub mod mirror;
pub mod server;

mod keys;
mod layers;
mod locked_revisions;
mod namespace;
mod owner;
mod rate_shares;
mod records;
mod team_shares;
