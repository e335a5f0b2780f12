//! Where Millrace meets the kernel: the FUSE server, connections that outlive it, and the sockets over which the
//! CSI plugin and the client daemon share them.

pub mod bind;
pub mod connection;
pub mod foreground;
pub mod handover;
pub mod pods;
pub mod table;

mod dataset;
mod fuse;
mod meter;
mod rescue;
mod served;
mod volume;

pub use meter::Subject;
pub use served::{Served, Settings};
pub use volume::page_cache::Plugin;
