//! Backups of snapshots and Datasets in an S3 bucket, from which the files can be had with nothing but the key.
//!
//! ```text
//! backups/NAME     a head: what the backup is of, where its table's pages are, and which packs it needs
//! running/RUN      the head of a backup that is under way, or was cut short
//! packs/RUN-N      up to 32 MiB of files' bytes, or of the table's pages
//! ```
//!
//! A backup's `table` has a row for each inode, each name and each range of a file. It is a stack of sorted segments,
//! so a backup adds only the rows that differ from its parent's. A range records which bytes of the pool it was read
//! from. Those never change, so a later backup knows what the bucket already has without reading anything.
//!
//! # Invariants
//!
//! - A head is written only after every pack that it needs has been read back, or listed as it was then.
//! - A run's head in `running/` names all that the run builds on, before it builds on it. `prune` goes by that alone.
//! - Nothing but the names and sizes of objects can be read, or changed unnoticed, without the key.
//!
//! # Trade-offs
//!
//! A pack stays until no backup needs any of it, and is never rewritten. Bytes that two files share are stored twice.
//! A restore keeps the table in memory.

pub mod source;
pub mod target;

mod crypto;
mod difference;
mod head;
mod naming;
mod packs;
mod prune;
mod repository;
mod restore;
mod rows;
mod send;
mod table;
mod tree;

pub use self::{
    head::Summary,
    prune::{Pruned, prune},
    repository::{Damaged, KEY_NAME, Repository},
    restore::{restore, salvage, verify},
    send::{Sending, send},
};
