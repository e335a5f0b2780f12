//! The writes to one open file that are not yet durable. [`crate::fs::write`] has the design.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use futures::future::{BoxFuture, Shared};
use millrace_core::ids::InodeId;
use millrace_protocol::{inode::Time, metadata::Piece};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{OpenFile, pages::Dirty};
use crate::{
    blob::writer::{BlobWriter, Sealed},
    error::Result,
    fs::journal::{Fact, Journal},
    local_tier::Spool,
    pending::PendingWrites,
    session::Session,
};

/// Writes that go into one blob, and commit together.
pub struct Batch {
    pub writer: BlobWriter,
    /// Where in the file each run of the blob's bytes belongs.
    pub pieces: Vec<Piece>,
    /// A mapping's pages. A batch has either only those, or none.
    pub dirty: Vec<Dirty>,
    pub began: Instant,
    pub last_write: Instant,
    /// The time that its last write gives the file.
    pub written: Time,
    pub unsynced: Unsynced,
}

/// A sealed batch that filled its blob. [`crate::fs::joint`] says how such batches share commits.
#[derive(Default)]
pub struct FullBatch {
    pub progress: Mutex<Progress>,
    /// The batch that was sealed right after it, if that is full too.
    pub next: OnceLock<Arc<FullBatch>>,
}

#[derive(Default)]
pub enum Progress {
    /// Its stripes are on their way, or a task is committing it.
    #[default]
    Busy,
    Stored(Stored),
    /// An earlier batch has taken it along.
    Committed(Result<()>),
}

pub struct Stored {
    pub sealed: Sealed,
    /// When its last write was made.
    pub written: Time,
}

type Committing = Shared<BoxFuture<'static, Result<()>>>;

/// A file's batches.
#[derive(Default)]
pub struct Writes {
    /// The batch that takes new writes.
    pub open: Option<Batch>,
    /// The commits of the batches that are sealed and have not finished. Each finishes after all before it.
    pub queued: VecDeque<Committing>,
    /// The last batch sealed, if it was full.
    pub last_full: Option<Arc<FullBatch>>,
    /// The effect of the batches, while any is uncommitted.
    pub pending: Option<PendingWrites>,
}

/// A file's writes to the local tier.
#[derive(Default)]
pub struct Spooling {
    pub dirty: Option<DirtySpool>,
    /// The data version for which local ownership was last asked for.
    pub tried: Option<u64>,
}

/// A spool that has writes which this client has not synced.
pub struct DirtySpool {
    pub spool: Arc<Spool>,
    pub unsynced: Unsynced,
}

/// A reason for the journal to say that a file is unsynced.
///
/// It must not refer to the open file, which owns it: a file dropped with its session would never be freed.
pub struct Unsynced {
    inode: InodeId,
    count: Arc<Mutex<u32>>,
    session: Arc<Session>,
    journal: Arc<Journal>,
}

impl Unsynced {
    pub fn new(file: &OpenFile, journal: &Arc<Journal>) -> Result<Self> {
        let mut count = file.unsynced.lock();
        if *count == 0 {
            journal.record(Fact::Unsynced(file.inode))?;
        }
        *count += 1;
        Ok(Self {
            inode: file.inode,
            count: file.unsynced.clone(),
            session: file.session.clone(),
            journal: journal.clone(),
        })
    }

    /// Withdraws the reason. A drop does not, since a process that stops without finishing must leave the fact behind.
    pub fn clear(&self) {
        let mut count = self.count.lock();
        *count -= 1;
        // A later session may have recorded the same fact for itself.
        if *count == 0 && !self.session.has_ended() {
            self.journal.forget(Fact::Unsynced(self.inode));
        }
    }
}
