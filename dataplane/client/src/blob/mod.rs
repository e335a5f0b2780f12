//! Blobs on drives: writing their stripes, reading them, and rebuilding their shards.

pub(crate) mod reader;
pub mod repair;
pub(crate) mod writer;
