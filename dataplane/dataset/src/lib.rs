//! Datasets: reading a source once into the pool, and staging it from there onto a node's own disk.
//!
//! In the pool a Dataset is a volume, and a revision is a directory. It holds *packs*, which are files'
//! contents back to back, and a `manifest`, which says where each file is. Revisions share packs by hard
//! links, so removing a directory frees exactly what no other revision needs.

pub mod cache;
pub mod export;
pub mod import;
pub mod index;
pub mod manifest;
pub mod source;
pub mod store;
