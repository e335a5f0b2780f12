//! What a mount keeps in memory for each open file and handle. The operations that change it are in the modules beside
//! this one, which therefore need not import each other's types.
//!
//! # Locks
//!
//! The locks that are not async are never kept across an `await`. Where they nest, a file's `writes` comes before its
//! `pages`, and both come before the mount's [`Table`].

mod baseline;
mod discardable;
mod lanes;
mod pages;
mod reads;
mod rereads;
mod streams;
mod table;
mod writes;

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, AtomicUsize},
};

use millrace_core::ids::InodeId;
use millrace_protocol::inode::Striping;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::{
    baseline::{BLOCK_BYTES, Folder as BaselineFolder, Original},
    lanes::{Gathering, Lanes, Outcome, SmallBatch, Waiting},
    pages::{Baselines, Copying, Dirty, LockReport, Pages},
    reads::{Chunk, Reads, Step},
    streams::{Ahead, Allowance},
    table::{FileWindow, Fragments, Table},
    writes::{Batch, DirtySpool, FullBatch, Progress, Spooling, Stored, Unsynced, Writes},
};
use crate::{
    error::{Error, Result},
    session::Session,
};

/// What all of this client's handles on one file share.
pub struct OpenFile {
    pub inode: InodeId,
    /// The session in which it was opened. If that ends, its handles fail.
    pub session: Arc<Session>,
    /// Handles, and opens under way. Changed only under the table's lock.
    pub users: AtomicUsize,
    pub striping: Mutex<Striping>,
    /// Whether it was last seen with a set-id bit that a write clears.
    pub has_set_id: AtomicBool,
    pub reads: Mutex<Reads>,
    /// Locked while a map page is loaded for native reads, of which hundreds may want it at once.
    pub loading: tokio::sync::Mutex<()>,
    pub writes: Mutex<Writes>,
    /// How many things keep the journal saying that the file is unsynced.
    pub unsynced: Arc<Mutex<u32>>,
    /// Whether this mount may have locks on it, which a `close` must then drop.
    pub may_be_locked: AtomicBool,
    /// Whether the owner has said that the next unlock needs the kernel's pages written back.
    pub expects_write_back: AtomicBool,
    pub pages: Mutex<Pages>,
    /// Locked while the kernel is writing back and dropping all of its pages.
    pub purging: tokio::sync::Mutex<()>,
    /// Locked while the kernel is dropping the pages that another mount has overwritten.
    pub dropping: tokio::sync::Mutex<()>,
    /// Read-locked by each `close` in progress.
    pub closing: tokio::sync::RwLock<()>,
    /// The size that the kernel takes the file to have.
    pub kernel_size: AtomicU64,
    /// The version of a commit that other mounts' kernels may not have heard of, or zero.
    pub unheard_version: AtomicU64,
    pub spooling: Arc<tokio::sync::Mutex<Spooling>>,
    /// In a drainer: the token of the local ownership under which it writes.
    pub draining: Mutex<Option<u64>>,
}

impl OpenFile {
    pub fn new(inode: InodeId, session: Arc<Session>) -> Self {
        Self {
            inode,
            session,
            users: 0.into(),
            striping: Mutex::default(),
            has_set_id: false.into(),
            reads: Mutex::default(),
            loading: Default::default(),
            writes: Mutex::default(),
            unsynced: Arc::default(),
            may_be_locked: false.into(),
            expects_write_back: false.into(),
            pages: Mutex::default(),
            purging: Default::default(),
            dropping: Default::default(),
            closing: Default::default(),
            kernel_size: 0.into(),
            unheard_version: 0.into(),
            spooling: Arc::default(),
            draining: None.into(),
        }
    }
}

/// One `open` of a file.
pub struct Handle {
    pub file: Arc<OpenFile>,
    pub writable: bool,
    /// Set when writes to the file have been lost. Every later write, sync and close reports it.
    pub failure: OnceLock<Error>,
    /// Whether it has been written with `O_DIRECT`.
    pub is_direct: AtomicBool,
    /// Until when the next truncation may be the kernel's own, to undo a write that failed.
    pub rollback_until: Mutex<Option<Instant>>,
    /// The file's data version at the open, until the first read.
    pub opened_version: Mutex<Option<u64>>,
    /// If the kernel does not check the file's attributes before a read: until when they are known.
    pub checked_until: Mutex<Option<Instant>>,
}

impl Handle {
    pub fn new(file: Arc<OpenFile>, writable: bool) -> Self {
        Self {
            file,
            writable,
            failure: OnceLock::new(),
            is_direct: false.into(),
            rollback_until: None.into(),
            opened_version: None.into(),
            checked_until: None.into(),
        }
    }

    /// Fails if writes through the handle may have been lost.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
