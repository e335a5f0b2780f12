//! The storage daemon. A [`node::StorageNode`] serves its drives' shards and the metadata, maintains those drives,
//! keeps backups of the metadata on them, and stands for election as the pool's manager.
//!
//! # Invariants
//!
//! - Only a drive's own node deletes or overwrites on that drive. The manager only edits the metadata, so a paused or
//!   deposed manager cannot harm a drive.
//! - A blob that merely has no record is set aside, and is deleted only after a grace period and a later backup.
//! - A node serves only the pool that it started on. If the metadata is emptied, restored or put back to an old copy,
//!   the node stops, and waits with its drives untouched.
//!
//! These modules delete data. Each opens with what must be true before it does.
//!
//! | Module | Deletes |
//! |---|---|
//! | `maintenance::garbage` | the shards of blobs that nothing refers to |
//! | `maintenance::sweep` | the copies that a move left behind |
//! | `maintenance::orphans` | the shards of blobs that have no record |
//! | `maintenance::rebuild` | whatever is in the slot of a shard that it rewrites |
//! | `manager::reclaim` | volumes in the trash, and old revisions of Datasets |
//! | `archive::sweep` | the objects of blobs that have no record |
//! | [`erase`] | all of a pool's drives on this node |
//!
//! # Trade-offs
//!
//! Space comes back late, since deleting waits for the backups. Background work polls the metadata, and rests while
//! clients are busy, so it is simple and unobtrusive but not prompt.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod backup;
pub mod config;
pub mod erase;
pub mod node;
pub mod restore;

mod drives;
mod lazy_mount;
mod listeners;
mod maintenance;
mod manager;
mod moving;
mod standby;
