//! The archive tier: moving unused files to an object store, looking after the objects, and rebuilding files from the
//! archive alone.
//!
//! The manager does all the writing and deleting, through an `Archiver`. Before it archives a volume's files, writes
//! the index or deletes objects, it renews the archive's ownership token. That fails in a copy of the pool, which
//! therefore leaves the archive as it is.

mod archiver;
mod check;
mod index;
mod mover;
pub mod salvage;
mod scrub;
mod sweep;

pub(crate) use self::{archiver::Archiver, check::keep_checking, mover::DueVolumes};
