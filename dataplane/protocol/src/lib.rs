//! Messages, domain types and their errors.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod dataset;
pub mod error;
pub mod etcd;
pub mod inode;
pub mod lease;
pub mod metadata;
pub mod report;
pub mod target;
pub mod view;
pub mod volume;
