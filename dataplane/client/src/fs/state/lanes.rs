//! The batches of small files that wait to be stored. [`crate::fs::bundles`] has the design.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use millrace_core::bundle;
use millrace_protocol::{
    inode::{Attr, Time},
    metadata::Piece,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::OpenFile;
use crate::{blob::writer::BlobWriter, error::Result};

/// So many small files or bundles of one mount are on their way at once. With fewer, a handful of writers would wait
/// for each other and have little to share.
const LANES: usize = 4;

/// A sealed batch of a small file, none of which has been sent.
pub struct SmallBatch {
    pub file: Arc<OpenFile>,
    pub writer: BlobWriter,
    pub pieces: Vec<Piece>,
    /// When its last write was made.
    pub written: Time,
}

impl SmallBatch {
    pub fn bytes(&self) -> &[u8] {
        self.writer.unsent().expect("a small batch is within its first cell")
    }
}

/// What has become of a batch that waited.
pub enum Outcome {
    /// It went in a bundle. After an error, it may or may not have been applied.
    Committed(Result<Attr>),
    /// It has not been applied, and must be stored and committed by itself.
    Alone(Box<SmallBatch>),
}

pub struct Waiting {
    pub batch: SmallBatch,
    pub reply: oneshot::Sender<Outcome>,
}

/// Batches that will take a lane together. It is empty once it has closed.
pub struct Gathering(Mutex<Vec<Waiting>>);

impl Gathering {
    pub fn close(&self) -> Vec<Waiting> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Whether one bundle can have the batch as well as those that have gathered.
fn has_room(gathered: &[Waiting], batch: &SmallBatch) -> bool {
    let session = &batch.file.session;
    let bytes: usize = gathered.iter().map(|other| other.batch.bytes().len()).sum();
    gathered.first().is_some_and(|first| Arc::ptr_eq(&first.batch.file.session, session))
        && gathered.len() < bundle::MAX_FILES
        && (bytes + batch.bytes().len()) as u64 <= bundle::capacity(session.volume.spec.layout)
}

pub struct Lanes {
    free: Semaphore,
    /// For each part of the volume, since one part commits a bundle. Weak, since the batches must go with the task that
    /// leads them.
    latest: Mutex<BTreeMap<u8, Weak<Gathering>>>,
}

impl Lanes {
    pub fn new() -> Self {
        Self { free: Semaphore::new(LANES), latest: Mutex::default() }
    }

    /// Adds a batch to the latest gathering. If that has closed or is full, it returns a new one for the caller to lead.
    pub fn join(&self, waiting: Waiting) -> Option<Arc<Gathering>> {
        let file = &waiting.batch.file;
        let part = file.session.parts().division.home(file.inode);
        let mut latest = self.latest.lock();
        let latest = latest.entry(part).or_default();
        if let Some(gathering) = latest.upgrade()
            && let mut gathered = gathering.0.lock()
            && has_room(&gathered, &waiting.batch)
        {
            gathered.push(waiting);
            return None;
        }
        let gathering = Arc::new(Gathering(Mutex::new(vec![waiting])));
        *latest = Arc::downgrade(&gathering);
        Some(gathering)
    }

    pub async fn acquire(&self) -> SemaphorePermit<'_> {
        self.free.acquire().await.expect("never closed")
    }
}
