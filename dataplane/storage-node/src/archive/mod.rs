//! The archive tier: moving files to it, and rebuilding them from it alone.

pub(crate) mod archiver;
pub mod salvage;
