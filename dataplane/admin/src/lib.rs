//! The typed client for volumes, Datasets, status and drains.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod backoff;
pub mod connection;
pub mod status;

mod catalog;
