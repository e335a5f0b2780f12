//! The client: it cuts files into stripes, talks to targets and metadata servers, and implements a file
//! system's logic with no kernel involved.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod blob;
pub mod error;
pub mod fs;
pub mod local_tier;
pub mod persist;
pub mod pool;

mod session;
