//! The messages that Millrace's processes exchange, the types in them, and their errors.
//!
//! Nothing here runs: there is no I/O and no task, so the operator and the CSI driver can link this crate without an
//! engine or FUSE. [`metadata`] and [`target`] have the two servers' messages.
//!
//! Many of these types are both sent and stored. Most messages give their fields by name, while a stored record and a
//! response with a cache grant give them by position (see `millrace_core::record`). So neither the serialized names nor
//! the order of fields may change. A new field goes last, and has a default. Having one type for both saves a layer of
//! conversions, at the price of that care.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod acl;
pub mod dataset;
pub mod division;
pub mod error;
pub mod etcd;
pub mod folder;
pub mod inode;
pub mod lease;
pub mod metadata;
pub mod names;
pub mod picture;
pub mod report;
pub mod target;
pub mod teams;
pub mod view;
pub mod volume;
