//! The client daemon, which serves a node's mounts of one pool and stages that pool's Datasets on the node's disk.
//!
//! | Module | Job |
//! |---|---|
//! | [`daemon`] | starting, and handing over to a successor |
//! | `requests` | answering the CSI plugin |
//! | `connections` | the FUSE connections that the daemon keeps, and when it may leave |
//! | `serving` | the task that serves each connection |
//! | [`staging`] | keeping the Dataset cache in step with the pool |
//!
//! # Invariants
//!
//! - One daemon at a time uses a cluster's run directory. It has a lock on the directory until its process is gone.
//! - A daemon that is asked to stop goes on serving until the plugin has every connection and is staying.
//! - From then on it takes no connection, and starts serving none, so the hand-over covers all that it has read.
//! - A daemon serves one pool. It refuses another pool's connections, and exits if its servers become another pool's.
//!
//! # Trade-offs
//!
//! One process serves all of a node's mounts of the pool, so they share its connections to the targets, its cache and
//! its local tier. They also all wait while it restarts. The daemon attaches no mount itself: the plugin does that.

mod cache_dir;
mod connections;
pub mod daemon;
pub mod local_tier;
mod requests;
mod serving;
pub mod staging;
mod state;
