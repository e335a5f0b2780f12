//! Where Millrace meets the kernel: the FUSE server, connections that outlive it, and the sockets over which the
//! CSI plugin and the client daemon share them.

pub mod foreground;
mod kernel;
pub mod pods;

mod dataset;
mod meter;
mod rescue;
mod served;
mod volume;

pub use crate::{
    served::{Served, Settings},
    volume::page_cache::Plugin,
};
