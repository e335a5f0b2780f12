//! The client: it cuts files into stripes, talks to targets and metadata servers, and implements a file
//! system's logic with no kernel involved.

pub mod error;
pub mod fs;
pub mod metadata;
pub mod pool;
pub mod repair;
pub mod tier;

mod backoff;
mod blob_reader;
mod blob_writer;
mod leases;
mod session;
