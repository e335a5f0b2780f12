//! Metadata: what the pool consists of, and what is in each volume.
//!
//! All state lives in an [`engine::Engine`], which does the replication. The [`catalog`] holds what is
//! pool-wide and changes by compare-and-swap. Each volume's namespace is run by one owner at a time,
//! which orders its operations in memory and commits many in one fenced batch.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod catalog;
pub mod membership;
pub mod server;

mod keys;
mod namespace;
mod owner;
mod records;
