//! Datasets: reading a source once into the pool, and staging it from there onto a node's own disk.
//!
//! In the pool a Dataset is a volume, and a revision is a directory with two files: `pack`, which holds
//! the contents back to back, and `manifest`. However many files it has, it costs the engine a few records
//! for each blob.

pub mod cache;
pub mod freeze;
pub mod import;
pub mod source;

mod manifest;
mod pool_file;
