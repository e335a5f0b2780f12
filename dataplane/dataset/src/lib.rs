//! Datasets: reading a source once into the pool, and staging it from there onto a node's own disk.
//!
//! In the pool a Dataset is a volume, and a revision is a directory. It holds *packs*, which are files'
//! contents back to back, and a `manifest`, which says where each file is. Revisions share packs by hard
//! links, so removing a directory frees exactly what no other revision needs.
//!
//! A revision is published only when it is whole and verified, and never changes afterwards. A file of it is one
//! version of the source's, never a splice of two.
//!
//! Being a volume, a Dataset needs no storage code of its own, and costs the engine a few records for each pack rather
//! than for each file. The price is that its files can be read only through a manifest, so a node stages them as a
//! plain tree.
//!
//! [`export`] goes the other way, from a folder to S3, and is here because it lists and reads a folder as an import
//! does.

pub mod cache;
pub mod export;
pub mod import;
pub mod index;
pub mod manifest;
pub mod source;
pub mod store;
