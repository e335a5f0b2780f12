//! Blobs on drives: writing their stripes, reading them, and rebuilding their shards. Nothing here knows of files'
//! handles or of sessions, and nothing here commits.

pub(crate) mod bundle;
pub(crate) mod draft;
pub(crate) mod reader;
pub mod repair;
pub(crate) mod writer;

mod block_range;
mod stripe_writer;
