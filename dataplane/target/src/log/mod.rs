//! The shard log: where a drive puts small shards, so that many share one write and one flush, and none needs a file.
//!
//! The log is a set of *segments*, which are files that were filled with zeros when they were made. Writing to one
//! changes nothing that the file system must journal. [`append`] adds [`record`]s to one segment at a time, and the
//! [`index`] in memory says where each is. [`upkeep`] makes and deletes segments, and moves shards out to their
//! blobs' files when the log is nearly full, or their segment has much dead space. A shard that the log has no room for
//! goes straight to its file.
//!
//! A record is deleted by *erasing* it: writing zeros over its first page. The log's contents are therefore just the
//! records that can be found, in no order. There are no tombstones to keep, a reused segment has no stale records, and
//! deleting needs no free space.
//!
//! # Invariants
//!
//! - A record enters the index once it is durable, and leaves it once its erasure is. If either is in doubt, the drive
//!   fails.
//! - A record shares no page with another, and is never written again except to erase it.
//! - A blob has at most one record, which is of its first stripe. The record counts, whatever the blob's file has in
//!   that slot. A shard moves only from the log to the file, and is durable there before its record is erased.
//! - Whoever moves, replaces or erases a record has the [`Exclusive`] right to. Appends and reads do not wait for it.
//! - Work that writes to a segment runs in a task of its own, so a caller that goes away cannot leave it half done. The
//!   task keeps the drive locked against other processes.
//!
//! # Trade-offs
//!
//! Opening a drive reads its whole log, and the index takes about 200 bytes for each record, so [`Limits`] bounds the
//! log's size. A shard that outlives its stay in the log is written twice.

mod append;
mod index;
pub(crate) mod record;
mod upkeep;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, atomic::AtomicU64},
};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    ids::BlobId,
};
use millrace_protocol::target::Error;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

pub(crate) use self::{
    append::{Appended, NewShard},
    index::{Entry, Segment},
    upkeep::Limits,
};
use self::{
    index::{Index, Reuse},
    record::Placed,
};
use crate::{
    backend::{Backend, BlobFile},
    failure::Failure,
};

/// How many records of a segment are erased at once. It leaves most of the drive's queue to clients.
const CONCURRENT_ERASURES: usize = 32;

static SHARDS: Counter<1> = Counter::new(
    "target_log_shards",
    "Small shards that drives appended to their logs, had no room for there, or moved out to files",
    ["outcome"],
);

/// Where a log's segments are kept.
#[async_trait]
pub(crate) trait SegmentStore: Send + Sync {
    /// Makes an empty file, whose name is durable once the file has been flushed.
    async fn create(&self, number: u64) -> io::Result<Arc<dyn BlobFile>>;
    async fn delete(&self, number: u64) -> io::Result<()>;
}

/// A segment that a drive had when it was opened. It has been flushed since its records were read.
pub(crate) struct Recovered {
    pub segment: Segment,
    pub records: Vec<Placed>,
}

/// What a log is opened with.
pub(crate) struct Parts {
    pub store: Box<dyn SegmentStore>,
    pub recovered: Vec<Recovered>,
    pub limits: Limits,
}

/// The right to move, replace and erase records.
pub(crate) struct Exclusive {
    log: Arc<Log>,
    _guard: OwnedMutexGuard<()>,
}

pub(crate) struct Log {
    /// The blobs' files, to which shards move.
    backend: Arc<dyn Backend>,
    store: Box<dyn SegmentStore>,
    limits: Limits,
    failure: Failure,
    index: Mutex<Index>,
    queue: Mutex<append::Queue>,
    exclusive: Arc<tokio::sync::Mutex<()>>,
    /// Locked while a segment is being made. It has the time of the last attempt, if that failed.
    growth: tokio::sync::Mutex<Option<tokio::time::Instant>>,
    next_number: AtomicU64,
    upkeep_wanted: Arc<Notify>,
}

impl Log {
    /// Opens a log, and starts its upkeep, which ends when the log is dropped.
    pub fn open(backend: Arc<dyn Backend>, failure: Failure, parts: Parts) -> Arc<Self> {
        let Parts { store, mut recovered, limits } = parts;
        // A blob has two records only if a killed process's last write landed after its successor had read the log.
        // That write was never acknowledged, and is in the segment with the lower number.
        recovered.sort_by_key(|found| found.segment.number);
        let next_number = recovered.last().map_or(0, |found| found.segment.number + 1);

        let mut index = Index::default();
        let mut superseded = Vec::new();
        for found in recovered {
            let segment = Arc::new(found.segment);
            index.add_segment(segment.clone(), Reuse::Never);
            for placed in found.records {
                superseded.extend(index.get(placed.record.header.shard.blob));
                index.insert(&segment, placed);
            }
        }

        let log = Arc::new(Self {
            backend,
            store,
            limits,
            failure,
            index: index.into(),
            queue: Mutex::default(),
            exclusive: Arc::default(),
            growth: None.into(),
            next_number: next_number.into(),
            upkeep_wanted: Arc::default(),
        });
        if let Ok(guard) = log.exclusive.clone().try_lock_owned()
            && !superseded.is_empty()
        {
            tokio::spawn(Exclusive { log: log.clone(), _guard: guard }.erase_superseded(superseded));
        }
        tokio::spawn(upkeep::run(Arc::downgrade(&log), log.upkeep_wanted.clone()));
        log
    }

    /// The record of a blob's first stripe, if the log has it.
    pub fn find(&self, blob: BlobId) -> Option<Arc<Entry>> {
        self.index.lock().get(blob)
    }

    pub fn blobs(&self, is_wanted: impl FnMut(&BlobId) -> bool) -> Vec<BlobId> {
        self.index.lock().blobs().filter(is_wanted).collect()
    }

    /// Reads the pages that cover `len` bytes at `offset` in a logged shard. It returns `None` if the record has left
    /// the log meanwhile, since its pages may then have been reused.
    pub async fn read(&self, entry: &Arc<Entry>, offset: u32, len: u32) -> io::Result<Option<Buffer>> {
        let start = entry.offset + PAGE_BYTES as u64 + u64::from(offset);
        let pages = entry.segment.file.read(start, (len as usize).next_multiple_of(PAGE_BYTES)).await?;
        Ok(self.index.lock().contains(entry).then_some(pages))
    }

    pub async fn exclusive(self: &Arc<Self>) -> Exclusive {
        Exclusive { log: self.clone(), _guard: self.exclusive.clone().lock_owned().await }
    }

    /// Durably erases the records that begin at these offsets, or fails the drive.
    async fn erase_at(&self, segment: &Segment, offsets: Vec<u64>) -> Result<(), Error> {
        let erase = |offset| async move {
            if segment.file.write(offset, zeros(PAGE_BYTES)).await.is_ok() {
                return Ok(());
            }
            // The page may be bad, or the file system may need free space even to overwrite.
            self.index.lock().retire(segment);
            segment.file.punch(offset, PAGE_BYTES as u64).await
        };
        let outcomes: Vec<_> =
            stream::iter(offsets).map(erase).buffer_unordered(CONCURRENT_ERASURES).collect().await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            self.failure.set(format!("a shard cannot be erased from its log: {error}"));
        }
        // If the flush fails and the drive has not, the segment has been removed, and its records with it.
        let _ = self.failure.flush(&*segment.file).await;
        self.failure.check()
    }

    async fn erase_entries(&self, entries: Vec<Arc<Entry>>) -> Result<(), Error> {
        let mut by_segment: BTreeMap<u64, Vec<Arc<Entry>>> = BTreeMap::new();
        for entry in entries {
            by_segment.entry(entry.segment.number).or_default().push(entry);
        }
        for entries in by_segment.into_values() {
            self.erase_at(&entries[0].segment, entries.iter().map(|entry| entry.offset).collect()).await?;
            let mut index = self.index.lock();
            for entry in entries {
                index.remove(&entry);
            }
        }
        Ok(())
    }
}

impl Exclusive {
    /// Erases the records that lost to others of their blobs, which would count again once those were erased.
    async fn erase_superseded(self, entries: Vec<Arc<Entry>>) {
        // An error fails the drive, which then erases nothing else either.
        let _ = self.log.erase_entries(entries).await;
    }

    /// Durably erases the records that these blobs have. The right is given up only when that has ended.
    pub async fn erase(self, blobs: &[BlobId]) -> Result<(), Error> {
        let entries: Vec<_> = blobs.iter().filter_map(|blob| self.log.find(*blob)).collect();
        if entries.is_empty() {
            return Ok(());
        }
        let erasing = tokio::spawn(async move {
            let outcome = self.log.erase_entries(entries).await;
            drop(self);
            outcome
        });
        erasing.await.map_err(io::Error::from)?
    }
}

/// Zeros, in the shape that [`BlobFile::write`] takes.
fn zeros(len: usize) -> [Buffer; 2] {
    let mut buffer = Buffer::new(len);
    buffer.fill(0);
    [buffer, Buffer::new(0)]
}

#[cfg(test)]
mod tests;
