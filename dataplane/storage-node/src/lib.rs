//! The storage daemon.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod archive;
pub mod backup;
pub mod config;
pub mod erase;
pub mod node;
pub mod restore;

mod drives;
mod maintenance;
mod manager;
mod shared_disks;
mod standby;
