//! Finding out why storage is slow or will not work.
//!
//! | Command | Modules |
//! |---|---|
//! | `millrace doctor` | [`machine`] and [`network`], which give [`Finding`]s |
//! | `millrace top` | [`top`], from the [`usage`] of mounts |
//! | `millrace profile` | [`profile`] and `advice`, from the activity that mounts record |
//! | every daemon | [`hardware`], which exports the node's own counters, and [`resources`], from which its sizes follow |
//!
//! Nothing here changes a node or a pool. Usage is read back from the metrics that mounts export anyway, so it costs
//! them nothing more, and agrees with Prometheus. Activity has more detail, and covers at most an hour.
//! Both last only as long as the mount does.
//!
//! The JSON field names are an interface.

pub mod hardware;
pub mod machine;
pub mod network;
pub mod profile;
pub mod resources;
pub mod top;
pub mod usage;

mod advice;
mod escape;
mod finding;
#[cfg(test)]
mod fixture;
mod samples;

pub use self::finding::{Finding, Level};
