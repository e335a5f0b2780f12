//! The pool of a StorageCluster as every reconciler sees it: its names, what its object says of it, and the connection
//! to its metadata servers.

pub mod names;
pub mod pod_cache;
pub mod spec;
pub mod tokens;

mod connections;
mod survey;

pub use self::{
    connections::{ConnectError, LookupError, Pools, Reached, StoredKeys},
    survey::Survey,
};
