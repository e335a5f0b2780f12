//! The typed client for volumes, Datasets, status and drains.

pub mod backoff;
pub mod connection;
pub mod status;

mod catalog;
