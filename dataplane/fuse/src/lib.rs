//! The FUSE server: a thin adapter between the kernel and a volume's file system, or a Dataset's cache.
//!
//! | Module | Job |
//! |---|---|
//! | `kernel` | the protocol, and a server that can stop and be succeeded |
//! | `volume`, `dataset` | the two handlers, which turn requests into calls |
//! | `top` | the folder that a mount has as its root |
//! | `native` | reads and writes that pass the kernel by, through shared memory |
//! | `served` | a connection's server and handler together, from their start to the hand-over |
//! | `page_cache` | having the kernel drop the pages and names that another mount has changed |
//! | `pods`, `meter`, `incidents` | which pod a request is from, and what is counted and reported for it |
//! | `recorder` | what each pod has asked for lately, and in which folders, for `millrace profile` |
//! | [`foreground`], `watchdog` | a mount outside Kubernetes, which has no CSI plugin and no successor |
//!
//! # Invariants
//!
//! - What a file system call means is decided in `millrace_client::fs`, where it can be tested with no kernel.
//! - A request that has to wait delays no other, and ends early only if its caller is killed. A wait for a lock also
//!   ends on a signal.
//! - A planned hand-over loses no request: each is answered, left in the kernel's queue, or recorded for the successor.
//! - A connection keeps the capabilities that its first server agreed to, so no later release may stop handling one.
//!
//! # Trade-offs
//!
//! Millrace reads `/dev/fuse` itself, and so must keep up with the protocol, because no FUSE library can hand a
//! connection over. After a crash on Linux before 6.9, the requests that were in progress fail with EIO.

mod dataset;
pub mod foreground;
mod incidents;
mod kernel;
mod meter;
mod native;
mod page_cache;
mod pods;
mod recorder;
mod served;
mod top;
mod volume;
mod watchdog;

pub use crate::{
    incidents::Incidents,
    page_cache::PluginAddress,
    pods::Pods,
    served::{ServedConnection, VolumeSettings},
};
