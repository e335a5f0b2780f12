//! A node's local tier: files that are durable on its own disk, and drain to the pool in the order in which they
//! were finished. All of the node's mounts of one pool share it.
//!
//! # A spool's life
//!
//! Each file is one *spool*: a [`log`] of its writes, in the spool folder.
//!
//! ```text
//! Writing ─▶ Sealed ─▶ Kept ─▶ Gone
//!              │        ▲
//!              └▶ Damaged
//! ```
//!
//! 1. The spool is made first, and then the node acquires local ownership of the file, which must be empty. The spool is
//!    therefore the whole file, and no read has to merge two tiers.
//! 2. Each sync flushes the spool, and then records its length in the ownership record. After a crash, that record says
//!    how much of the spool counts.
//! 3. The spool is *sealed* when its last writer closes it, when it is written too slowly, or when the file meets a
//!    change that a spool cannot take. It then waits its turn to be copied to the pool, by the crate's `drain` module.
//! 4. A drained spool is *kept* as a copy for reads, until it goes unused for a day or its room is needed.
//!
//! Spools that have yet to drain are the *backlog*. One whose file has been removed or emptied skips to `Gone`.
//!
//! # Invariants
//!
//! - A spool of the backlog is removed only after the metadata has said that its file no longer needs it.
//! - A restore brings old ownership records back and uses data versions again, so it makes every spool backlog.
//! - For the same reason, a spool is removed only once the backups have the end of its local ownership. Two removals do
//!   not ask the backups: that of a copy that has gone unused for a day, and that of a copy that cannot be read.
//!
//! # Trade-offs
//!
//! A sync costs a flush of the node's disk and one commit, and no traffic to targets. In return, a file of the backlog
//! has a single copy, and other nodes that want its bytes must wait for the drain. When the tier has no room, a write
//! waits for the drain if that will make some, and otherwise goes to the pool.

mod contents;
mod log;
mod metrics;
mod names;
mod room;
mod spool;
mod spool_folder;
mod tier;

pub(crate) use self::log::PIECE_BYTES;
pub(crate) use self::{
    log::Piece,
    spool::{Appended, Spool, Stage},
};
pub use self::{
    room::LocalTier,
    spool_folder::{Folder, SpoolFolder},
    tier::{Backlog, Tier},
};
