//! The CSI driver. Its [`controller`] service runs in the operator. Its Node service is the CSI plugin, which runs on
//! every node and registers itself with the kubelet. [`server`] starts either.
//!
//! # Invariants
//!
//! - Every call can be repeated, as the specification demands.
//! - The Controller service keeps no state, and the plugin can restore all of its own from the mount table, the run
//!   directory and the client daemons.
//! - A pod's mount is a new FUSE connection, a checked clone of another pod's mount, or a Dataset's staged tree. It is
//!   never a bare directory of the node.
//! - Unpublishing asks nothing of a client daemon or of the pool. It waits only for the pod's local-tier drain.
//!
//! # Trade-offs
//!
//! There is no CSI staging step, so each pod's read-only flag and `fsGroup` are its own, but the plugin must itself find
//! the pods that can share a connection. The plugin does not link the data path or reach the pool: it needs the
//! cluster's client daemon for every new mount.

mod access;
mod call;
pub mod controller;
pub mod error;
pub mod handle;
mod node;
pub mod server;

pub const DRIVER_NAME: &str = "csi.millrace.dev";
