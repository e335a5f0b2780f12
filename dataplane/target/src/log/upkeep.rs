//! Keeping room in the shard log: making segments, deleting those that are not needed, and moving shards out of
//! those that are old or sparse.
//!
//! A log starts with no segment, and each new segment doubles it, up to a largest size of segment. It grows only while
//! the drive has twice its reserve free, and gives its empty segments back at once when the drive has less.

use std::{
    io,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use millrace_core::{buffer::PAGE_BYTES, pool_map::reserve_bytes};
use millrace_protocol::target::Error;
use tokio::{sync::Notify, time::Instant};

use super::{
    Log, SHARDS,
    index::{Entry, Reuse, Segment},
    zeros,
};
use crate::slot::Slot;

const INTERVAL: Duration = Duration::from_secs(1);
/// How long an empty segment is kept for reuse.
const KEEP_EMPTY_FOR: Duration = Duration::from_secs(60);
/// How long a sparse segment must have lost no record before the rest move out. While deletions go on, they may empty it.
const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// How long the log waits before it tries again to make a segment.
const GROWTH_RETRY: Duration = Duration::from_secs(10);
const ZEROS_PER_WRITE: u64 = 1 << 20;
/// How many shards move out at once. They share the flushes of their folders, and deletions wait for them.
const MOVED_AT_ONCE: usize = 64;

/// The sizes of a log and of its segments.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub total_bytes: u64,
    /// At least the size of the largest record.
    pub least_segment_bytes: u64,
    pub most_segment_bytes: u64,
}

impl Limits {
    /// A 64th of the drive, and no more than an NVMe drive reads in a fraction of a second. A drive that is too small
    /// for four segments gets no log.
    pub fn for_drive(capacity_bytes: u64) -> Self {
        const MIB: u64 = 1 << 20;
        let total_mib = (capacity_bytes / 64 / MIB).min(1024);
        Self {
            total_bytes: if total_mib < 4 { 0 } else { total_mib * MIB },
            least_segment_bytes: MIB,
            most_segment_bytes: (total_mib / 16).clamp(1, 16) * MIB,
        }
    }

    /// Shards move out while the segments in use take more than this.
    fn high_water_bytes(self) -> u64 {
        self.total_bytes.saturating_sub((self.total_bytes / 8).max(2 * self.most_segment_bytes))
    }
}

/// Whether there is more to do at once.
enum Backlog {
    More,
    Empty,
}

/// Looks after a log until it is dropped. It has the log only for a step at a time, so a drive closes promptly.
pub(super) async fn run(log: Weak<Log>, wanted: Arc<Notify>) {
    loop {
        let _ = tokio::time::timeout(INTERVAL, wanted.notified()).await;
        let Some(log) = log.upgrade() else { return };
        match log.step().await {
            Ok(Backlog::More) => wanted.notify_one(),
            Ok(Backlog::Empty) => {}
            Err(error) => {
                tracing::info!(%error, "cannot make room in a drive's shard log yet");
                drop(log);
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }
}

impl Log {
    async fn step(self: &Arc<Self>) -> Result<Backlog, Error> {
        if self.failure.check().is_err() || self.index.lock().total_bytes() == 0 {
            return Ok(Backlog::Empty);
        }
        self.forget_removed_segments()?;

        let keep_for = self.has_free(2, 0)?.then_some(KEEP_EMPTY_FOR);
        let surplus = self.index.lock().take_surplus(keep_for);
        if let Some(segment) = surplus {
            self.store.delete(segment.number).await?;
            return Ok(Backlog::More);
        }

        if self.index.lock().wants_spare() {
            self.grow().await;
        }
        match self.segment_to_empty()? {
            Some(segment) => self.move_out_of(&segment).await,
            None => Ok(Backlog::Empty),
        }
    }

    fn segment_to_empty(&self) -> io::Result<Option<Arc<Segment>>> {
        if self.index.lock().occupied_bytes() > self.limits.high_water_bytes() {
            return Ok(if self.has_free(1, 0)? { self.index.lock().oldest() } else { None });
        }
        // A segment's space comes back only once all of its shards have moved, and they must not fill the drive first.
        let has_room = self.has_free(1, self.limits.most_segment_bytes)?;
        Ok(if has_room { self.index.lock().choose_sparse(SETTLED_AFTER) } else { None })
    }

    /// Whether the drive has this many times its reserve free, and `bytes` more.
    fn has_free(&self, reserves: u64, bytes: u64) -> io::Result<bool> {
        let usage = self.backend.usage()?;
        Ok(usage.free_bytes >= reserves * reserve_bytes(usage.capacity_bytes) + bytes)
    }

    /// A segment that someone has deleted can still be read, which would hide the loss from scrubs until a restart.
    fn forget_removed_segments(&self) -> io::Result<()> {
        let segments = self.index.lock().segments();
        for segment in segments {
            if segment.file.is_removed()? {
                self.index.lock().remove_segment(&segment);
            }
        }
        Ok(())
    }

    /// Makes a segment, if the log has no empty one and may grow.
    pub(super) async fn grow(&self) {
        let mut last_failure = self.growth.lock().await;
        let Some(bytes) = self.next_segment_bytes() else { return };
        if last_failure.is_some_and(|time| time.elapsed() < GROWTH_RETRY) {
            return;
        }

        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        match self.make_segment(number, bytes).await {
            Ok(segment) => self.index.lock().add_segment(Arc::new(segment), Reuse::Allowed),
            Err(error) => {
                tracing::info!(%error, "cannot extend a drive's shard log");
                *last_failure = Some(Instant::now());
                // If the file stays, the next start finds it empty, and deletes it.
                let _ = self.store.delete(number).await;
            }
        }
    }

    fn next_segment_bytes(&self) -> Option<u64> {
        let total_bytes = {
            let index = self.index.lock();
            (!index.has_spare()).then(|| index.total_bytes())?
        };
        let Limits { least_segment_bytes, most_segment_bytes, .. } = self.limits;
        let whole_pages = total_bytes.next_multiple_of(PAGE_BYTES as u64);
        let bytes = whole_pages.clamp(least_segment_bytes, most_segment_bytes);
        (total_bytes + bytes <= self.limits.total_bytes && self.has_free(2, bytes).ok()?).then_some(bytes)
    }

    async fn make_segment(&self, number: u64, bytes: u64) -> Result<Segment, Error> {
        let file = self.store.create(number).await?;
        // Space that is only allocated would cost a journal commit at each first write.
        for offset in (0..bytes).step_by(ZEROS_PER_WRITE as usize) {
            file.write(offset, zeros(ZEROS_PER_WRITE.min(bytes - offset) as usize)).await?;
        }
        self.failure.flush(&*file).await?;
        Ok(Segment { number, bytes, file })
    }

    /// Moves some of a segment's shards to their blobs' files. One that cannot be moved stays in the log.
    async fn move_out_of(self: &Arc<Self>, segment: &Segment) -> Result<Backlog, Error> {
        let exclusive = self.exclusive().await;
        let entries = self.index.lock().entries_of(segment, MOVED_AT_ONCE);
        let outcomes = join_all(entries.iter().map(|entry| self.copy_to_file(entry))).await;

        let mut copied = Vec::new();
        let mut failure = None;
        for (entry, copying) in entries.iter().zip(outcomes) {
            match copying {
                Ok(()) => copied.push(entry.blob()),
                Err(error) => failure = Some(error),
            }
        }
        if copied.is_empty() {
            self.index.lock().postpone(segment);
            return failure.map_or(Ok(Backlog::Empty), Err);
        }
        exclusive.erase(&copied).await?;
        SHARDS.with(["moved"]).inc_by(copied.len() as u64);
        Ok(Backlog::More)
    }

    /// Copies a shard with the checksums that it came with, so that any damage still shows.
    async fn copy_to_file(&self, entry: &Arc<Entry>) -> Result<(), Error> {
        let header = &entry.record.header;
        let slot = Slot::of(header.shard.stripe, entry.record.cell_bytes)?;
        let pages = self.read(entry, 0, header.len).await?.ok_or(Error::NotFound)?;
        if pages.len() < (header.len as usize).next_multiple_of(PAGE_BYTES) {
            return Err(Error::Corrupt);
        }
        let file = self.backend.file(entry.blob(), true).await?;
        file.write(slot.offset, [slot.encode_header(header), pages]).await?;
        self.failure.flush(&*file).await
    }
}
