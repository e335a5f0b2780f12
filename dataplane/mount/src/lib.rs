//! Where Millrace meets the kernel: the FUSE adapter, connections that outlive their server, and the
//! socket over which the CSI plugin and the client daemon share them.

pub mod bind;
pub mod connection;
pub mod foreground;
pub mod handover;
pub mod table;

mod adapter;
mod attributes;
mod caching;
mod dataset;
mod meter;
mod requests;
mod watermark;

pub use meter::Subject;
pub use requests::Served;
