//! Four ways to test Millrace's real code in one process, with no kernel mount and no root.
//!
//! - [`simulation`] runs it on a simulated clock, network, engine and disks. A seed fixes everything, so a failure
//!   replays exactly, but no real socket or file is involved.
//! - [`fabric`] runs it on modelled links, drives and threads, to see how much of fast hardware it can use.
//! - [`bed`] is a pool on real folders, loopback sockets and the embedded engine. Its timing is not repeatable.
//! - [`model`] compares two clients of such a pool with a reference model of a file system.
//!
//! The tests are the targets in `tests/`. Generic code is compiled again in each target, so heavy code belongs here.
#![allow(clippy::unwrap_used, reason = "only tests call this library, and a panic is how they fail")]

pub mod bed;
pub mod client;
pub mod fabric;
pub mod helpers;
pub mod model;
pub mod name_cache;
pub mod page_cache;
pub mod simulation;
