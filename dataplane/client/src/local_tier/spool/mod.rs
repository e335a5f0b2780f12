//! One file's bytes in the local tier, and the stage that they have reached.
//!
//! A spool is *live* while its log in memory is as its writers made it, unsynced writes included. After a restart, a
//! failed sync, a restore or the drain, it is not. The log is then read from the disk when it is needed, and only as
//! far as the file's ownership record says is synced.

mod read;
mod write;

use std::{sync::Arc, time::Duration};

use futures::future::{BoxFuture, Shared};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Time},
};
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::write::Appended;
use super::{
    log::Log,
    names::{KeptCopy, SpoolName},
    spool_folder::SpoolFolder,
};
use crate::{error::Result, pending::PendingWrites};

/// A file that is written more slowly than this, past its first seconds, gains nothing here and keeps others waiting.
const SLOW_BYTES_PER_SECOND: u64 = 4 << 20;
const SLOW_GRACE: Duration = Duration::from_secs(10);
/// A file that has not been written for this long counts as slow too.
const IDLE_AFTER: Duration = Duration::from_secs(60);

/// How far a spool has come. The order is the one in which a drainer takes the backlog.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Writing,
    /// It takes no more writes, and waits to drain.
    Sealed {
        queue_position: u64,
    },
    /// It cannot be read, and is out of the queue's way.
    Damaged,
    /// It has drained, and is a copy of this data version.
    Kept {
        data_version: u64,
    },
    Gone,
}

/// A write of some segments to the spool folder.
type DiskWrite = Shared<BoxFuture<'static, Result<()>>>;

struct State {
    stage: Stage,
    /// What it takes on the disk, or has been promised.
    room_bytes: u64,
    /// The most that the volume's owner is known to have recorded.
    synced: u64,
    last_used: Instant,
    /// For a copy: an instant by which its local ownership had ended.
    drained_at: Instant,
    /// When it was last written, as the file's attributes will say.
    written: Time,
    is_live: bool,
    log: Log,
    /// The writes that are under way or have failed, and perhaps some that have succeeded.
    writes: Vec<DiskWrite>,
    last_sync: Result<Option<Attr>>,
}

impl State {
    /// Frees the index, and hides whatever was not synced.
    fn unload(&mut self) {
        self.is_live = false;
        self.log = Log::default();
    }

    fn kept_copy(&self) -> Option<KeptCopy> {
        match self.stage {
            Stage::Kept { data_version } => Some(KeptCopy { data_version, synced: self.synced }),
            _ => None,
        }
    }
}

pub struct Spool {
    pub name: SpoolName,
    /// The name as text.
    pub(super) file: String,
    /// When this process began it, or found it.
    pub(super) began: Instant,
    folder: Arc<dyn SpoolFolder>,
    state: Mutex<State>,
    /// Locked while syncing, and while reading the log from the disk.
    turn: tokio::sync::Mutex<()>,
}

impl Spool {
    /// A spool for a file that is about to be written.
    pub(super) fn empty(folder: Arc<dyn SpoolFolder>, name: SpoolName) -> Arc<Self> {
        Self::new(folder, name, Stage::Writing, 0, 0)
    }

    /// A spool of `bytes` that an earlier process left. It is backlog unless a record says that it is a copy.
    pub(super) fn recovered(
        folder: Arc<dyn SpoolFolder>,
        name: SpoolName,
        bytes: u64,
        copy: Option<KeptCopy>,
    ) -> Arc<Self> {
        let (stage, synced) = match copy {
            Some(KeptCopy { data_version, synced }) => (Stage::Kept { data_version }, synced),
            None => (Stage::Sealed { queue_position: name.serial }, 0),
        };
        Self::new(folder, name, stage, bytes, synced)
    }

    fn new(
        folder: Arc<dyn SpoolFolder>,
        name: SpoolName,
        stage: Stage,
        room_bytes: u64,
        synced: u64,
    ) -> Arc<Self> {
        let began = Instant::now();
        let state = State {
            stage,
            room_bytes,
            synced,
            last_used: began,
            drained_at: began,
            written: Time::now(),
            is_live: stage == Stage::Writing,
            log: Log::default(),
            writes: Vec::new(),
            last_sync: Ok(None),
        };
        Arc::new(Self {
            file: name.to_string(),
            name,
            began,
            folder,
            state: state.into(),
            turn: tokio::sync::Mutex::default(),
        })
    }

    pub fn stage(&self) -> Stage {
        self.state.lock().stage
    }

    /// Whether it has yet to drain, and so may be the file's only copy.
    pub fn is_backlog(&self) -> bool {
        matches!(self.stage(), Stage::Writing | Stage::Sealed { .. } | Stage::Damaged)
    }

    /// When it was last written or, if it is not live, read or found to be damaged.
    pub fn last_used(&self) -> Instant {
        self.state.lock().last_used
    }

    pub(super) fn drained_at(&self) -> Instant {
        self.state.lock().drained_at
    }

    pub(super) fn is_slow(&self) -> bool {
        let state = self.state.lock();
        let allowed = SLOW_GRACE + Duration::from_secs(state.log.bytes() / SLOW_BYTES_PER_SECOND);
        state.last_used.elapsed() > IDLE_AFTER || self.began.elapsed() > allowed
    }

    /// The effect of the writes that the volume's owner has not heard of, if there are any.
    pub fn unsynced(&self) -> Option<PendingWrites> {
        let state = self.state.lock();
        let has_unsynced = state.is_live && state.log.bytes() > state.synced;
        has_unsynced.then_some(PendingWrites { size: state.log.size, written: state.written })
    }

    pub(super) fn room_bytes(&self) -> u64 {
        self.state.lock().room_bytes
    }

    /// How much more room it must be promised to take `len` more bytes, or `None` if it takes no more.
    pub(super) fn shortfall(&self, len: u64) -> Option<u64> {
        let state = self.state.lock();
        (state.stage == Stage::Writing).then(|| (state.log.bytes() + len).saturating_sub(state.room_bytes))
    }

    pub(super) fn promise_room(&self, more: u64) {
        self.state.lock().room_bytes += more;
    }

    /// Ends the writing, if it has not ended, and gives back the room that was not used.
    pub(super) fn seal(&self, queue_position: u64) {
        let mut state = self.state.lock();
        if state.stage == Stage::Writing {
            state.stage = Stage::Sealed { queue_position };
            state.room_bytes = state.log.bytes().max(state.synced);
        }
    }

    pub fn mark_damaged(&self) {
        let mut state = self.state.lock();
        state.stage = Stage::Damaged;
        state.last_used = Instant::now();
    }

    pub(super) fn keep(&self, copy: KeptCopy) {
        let mut state = self.state.lock();
        state.stage = Stage::Kept { data_version: copy.data_version };
        state.synced = copy.synced;
        state.last_used = Instant::now();
        state.drained_at = state.last_used;
        state.unload();
    }

    /// Returns what it was a copy of, if it was one.
    pub(super) fn mark_gone(&self) -> Option<KeptCopy> {
        let mut state = self.state.lock();
        let copy = state.kept_copy();
        state.stage = Stage::Gone;
        copy
    }

    /// Makes it backlog after a restore: it forgets all that the volume's owner has said of it, and fails its writers.
    /// Returns what it was a copy of, if it was one.
    pub(super) fn requeue(&self) -> Option<KeptCopy> {
        let mut state = self.state.lock();
        let copy = state.kept_copy();
        if state.stage != Stage::Gone {
            state.unload();
            state.stage = Stage::Sealed { queue_position: self.name.serial };
            state.synced = 0;
            state.last_sync = Err(MetadataError::SessionEnded.into());
        }
        copy
    }
}
