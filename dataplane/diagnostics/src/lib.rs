//! Finding out why storage is slow or will not work.
//!
//! | Command | Modules |
//! |---|---|
//! | `millrace doctor` | [`machine`] and [`network`], which give [`Finding`]s |
//! | `millrace top` and `profile` | [`top`] and [`profile`], from the [`usage`] of mounts |
//! | every daemon | [`hardware`], which exports the node's own counters |
//!
//! Nothing here changes a node or a pool. Usage is read back from the metrics that mounts export anyway, so it costs
//! them nothing more, and agrees with Prometheus. It lasts only as long as the mount does.
//!
//! The JSON field names are an interface.

pub mod hardware;
pub mod machine;
pub mod network;
pub mod profile;
pub mod top;
pub mod usage;

mod advice;
mod finding;
#[cfg(test)]
mod fixture;
mod samples;

pub use self::finding::{Finding, Level};
