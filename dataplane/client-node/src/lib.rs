//! The client daemon: mounts and Dataset staging.

pub mod daemon;
pub mod local_tier;
pub mod staging;
