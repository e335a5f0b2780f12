//! The typed client for a pool's metadata, and the administrative tasks that need nothing else: volumes, the trash,
//! drains, backups and status.
//!
//! Every request is safe to repeat, so [`connection::MetadataClient`] retries until its I/O timeout. After an error, a
//! mutation may or may not have been applied.
//!
//! This crate never touches a drive's data, so that the operator and the CSI driver can link it without the data path.
//! Tasks that read files are in `millrace-files`.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod accounts;
pub mod backoff;
pub mod backup;
pub mod connection;
pub mod drain;
pub mod following;
pub mod servers;
pub mod status;
pub mod trash;
pub mod volumes;

pub mod catalog;
