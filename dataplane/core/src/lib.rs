//! What every part of the data plane agrees on: ids, how a blob is cut into shards, how shards are
//! checksummed and coded, and where they go. Nothing here does I/O.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod blob;
pub mod buffer;
pub mod checksum;
pub mod clock;
pub mod codec;
pub mod endpoint;
pub mod frames;
pub mod ids;
pub mod layout;
pub mod placement;
pub mod pool_map;
pub mod ranges;
pub mod record;
pub mod size;
