//! The FUSE protocol (`abi`, `request`, `reply`), and a `server` for it that can stop and be succeeded. Nothing here
//! knows which file system is served: that is a `handler`.
//!
//! Millrace reads `/dev/fuse` itself because a hand-over needs three things that FUSE libraries do not give: to stop
//! reading while still answering, to know exactly which requests are unanswered, and to answer those that another
//! process has read. Only what Millrace negotiates is decoded, and only for Linux 5.14 and later.

pub mod abi;
pub mod caller;
pub mod handler;
pub mod reply;
pub mod request;
pub mod server;
