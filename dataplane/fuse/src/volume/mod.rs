//! The handler for a volume: FUSE requests in, file system calls out.
//!
//! `handler` takes each request from the server, times it, and applies the volume's limits. `operations` then makes the
//! call, with the help of a file for each family of operations. What is decided here is only what the kernel's ways
//! make necessary, such as which opens use its page cache. The rest is left to [`FileSystem`], so that tests of it need
//! no kernel.

mod accounting;
mod attributes;
mod data;
mod guests;
mod handler;
mod listing;
mod locks;
mod moved;
mod open;
mod operations;
mod set_id;
mod snapshots;
mod xattrs;

use std::sync::Arc;

use millrace_client::fs::FileSystem;
use tokio_util::sync::CancellationToken;

pub use self::snapshots::Snapshots;
use crate::{kernel::server::Server, native::Native, page_cache::PageCache, pods::Pods, top::Top};

pub struct VolumeHandler {
    pub fs: Arc<FileSystem>,
    pub server: Arc<Server>,
    pub page_cache: Arc<PageCache>,
    /// The group that every file appears to belong to: the pods' `fsGroup`.
    pub group: Option<u32>,
    pub top: Top,
    pub snapshots: Arc<Snapshots>,
    pub pods: Arc<Pods>,
    pub native: Arc<Native>,
    /// Cancelled in a hand-over. Writes that have not been accepted by then are left for the successor.
    pub leaving: CancellationToken,
}
