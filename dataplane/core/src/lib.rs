//! What every part of the data plane agrees on: ids, how a blob is cut into shards, how shards are
//! checksummed and coded, and where they go. Nothing here does I/O.
//!
//! A [`blob`] is cut into stripes by its [`layout`], and the [`codec`] adds their parity. The [`pool_map`] says which
//! targets have each stripe, and [`placement`] plans changes to the map.
//!
//! # Invariants
//!
//! - Most of this crate is a stored format: the [`record`] envelope, the bytes of [`ids`], the [`checksum`]s, the
//!   coding matrix, the archive's [`frames`], and the rule that gives a shard its position in a group.
//! - Where a shard is follows from its blob's record and the map alone.
//! - Ids are never reused, and targets and groups are never removed from the map.
//!
//! # Trade-offs
//!
//! A blob's record names groups and not drives, so replacing a drive changes the map and no record. In return, a
//! group's shards move all together, and drives are balanced by their numbers of groups and not by their bytes.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod blob;
pub mod budget;
pub mod buffer;
pub mod bundle;
pub mod checksum;
pub mod clock;
pub mod codec;
pub mod crowd;
pub mod endpoint;
pub mod frames;
pub mod grouping;
pub mod ids;
pub mod layout;
pub mod placement;
pub mod pool_map;
pub mod ranges;
pub mod record;
pub mod shared;
pub mod size;
pub mod sizes;
pub mod slab;
pub mod table;

mod idle;
