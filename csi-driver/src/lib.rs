//! The CSI driver. The Controller service runs in the operator; Node runs on every node, and registers
//! itself with the kubelet.
//!
//! There is no staging step: each publish is its own FUSE connection or bind mount. So a pod's read-only
//! flag and `fsGroup` are its own, and no bind mount can ever expose a bare directory of the node.

pub mod controller;
pub mod handle;
pub mod server;

mod authority;
mod error;
mod identity;
mod node;
mod parameters;

pub const DRIVER_NAME: &str = "csi.millrace.dev";
