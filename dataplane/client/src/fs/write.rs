//! Buffered writes.
//!
//! A file's writes, wherever in it they fall, go back to back into one blob, with a list of the pieces. That *batch* is
//! sealed when it is full, old or synced. Its stripes leave for the drives as they fill, and once all are stored, one
//! commit maps the pieces into the file. The batches of small files may share a blob and a commit: see
//! [`bundles`](super::bundles).
//!
//! # Invariants
//!
//! - The journal says that a file is unsynced before a write to it is accepted, and until that write has committed or
//!   its failure is in the journal too. A successor therefore knows whom to tell after a crash.
//! - A file's batches commit in the order in which they were sealed. If one fails, so does every batch behind it, and
//!   the failure is pinned on every handle that could have contributed.
//! - An append is never split between batches, so it lands in one piece, wherever the file then ends.
//! - A write waits only before it has any effect, so its caller may drop it.
//!
//! # Trade-offs
//!
//! Small and random writes cost no more than sequential ones, and nothing is ever read in order to be written. The cost
//! falls on the map, which gains an extent for each piece until [`compaction`](super::compaction) merges them. A write
//! returns before it is stored, so it is a later write, sync or close that reports a failure.

use std::{
    borrow::Cow,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{OptionFuture, join_all},
};
use millrace_core::{blob::MAX_BLOB_BYTES, budget::Share, buffer::Buffer};
use millrace_protocol::{
    inode::{MAX_FILE_BYTES, Time},
    metadata::MAX_PIECES,
};
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    commit::{Terms, add_piece},
    journal::Fact,
    state::{Batch, Dirty, FullBatch, Handle, OpenFile, Progress, SmallBatch, Stored, Unsynced, Writes},
};
use crate::{
    blob::writer::{BlobWriter, Sealed},
    error::{Error, Result},
    pending::PendingWrites,
};

/// So that a merge, which may have a piece for every other block, fits one commit.
const MAPPED_BATCH_BYTES: usize = 3 << 20;
/// With this many sealed batches, besides the full ones that fit in the write budget, a write waits for the oldest to
/// commit. Waiting for them all would leave the links idle.
const SPARE_QUEUED_BATCHES: usize = 4;
/// An append is never split between batches, so it must fit the smallest blob.
pub const MAX_WRITE_BYTES: usize = 4 << 20;
/// Past the first age a batch is sealed at the end of a stripe, and past the second at once.
const RIPE: Duration = Duration::from_millis(800);
const OVERDUE: Duration = Duration::from_millis(1200);
/// A file that is written this fast is a stream. Its batches wait up to this much longer, so that its blobs are large.
const STREAM_BYTES_PER_SECOND: f64 = (32 << 20) as f64;
const STREAM_DELAY: Duration = Duration::from_secs(8);
/// How soon the kernel undoes a failed write through a handle that is not known to be direct.
const PROMPT_ROLLBACK: Duration = Duration::from_secs(5);
/// How often a write that waits for the write budget looks whether anything is going to free some.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Where in a file a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    At(u64),
    /// Wherever the file ends when the write commits, whoever else is appending.
    End,
    /// Whole pages that a mapping has changed somewhere.
    Mapped(u64),
}

/// A write's bytes, or a part of them.
pub(super) enum Written<'a> {
    Borrowed(&'a [u8]),
    /// They become a cell as they are, if they are exactly one.
    Owned(Buffer),
}

impl Written<'_> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(buffer) => buffer,
        }
    }
}

/// All of a write, in order. An append, or a mapping's pages, has one part.
pub(super) trait Parts<'a>: AsRef<[Written<'a>]> + IntoIterator<Item = Written<'a>> {
    fn total_len(&self) -> usize {
        self.as_ref().iter().map(|part| part.bytes().len()).sum()
    }
}

impl<'a> Parts<'a> for [Written<'a>; 1] {}
impl<'a> Parts<'a> for Vec<Written<'a>> {}

/// The bytes of several parts are copied together.
fn joined<'a>(parts: &'a [Written]) -> Cow<'a, [u8]> {
    match parts {
        [only] => only.bytes().into(),
        parts => Vec::from_iter(parts.iter().map(Written::bytes)).concat().into(),
    }
}

/// An append whose answer the kernel does not have yet. Sent again after a crash, it must fail rather
/// than be applied twice.
struct Unanswered(Unsynced);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// Notes an accepted write in the size that the kernel takes the file to have.
fn grow_kernel_size(file: &OpenFile, placement: Placement, len: u64) {
    match placement {
        Placement::At(offset) => _ = file.kernel_size.fetch_max(offset + len, Ordering::Relaxed),
        Placement::End => _ = file.kernel_size.fetch_add(len, Ordering::Relaxed),
        Placement::Mapped(_) => {}
    }
}

/// A batch's age, less the time that it has been given for being part of a stream.
fn age(batch: &Batch) -> Duration {
    let earned = Duration::from_secs_f64(batch.writer.len() as f64 / STREAM_BYTES_PER_SECOND);
    let is_streaming = earned > RIPE && batch.last_write.elapsed() < RIPE;
    batch.began.elapsed().saturating_sub(if is_streaming { earned.min(STREAM_DELAY) } else { Duration::ZERO })
}

/// Whether a batch that has just taken a write must be sealed.
fn is_due(batch: &Batch) -> bool {
    let is_ripe = batch.writer.at_stripe_end() && age(batch) > RIPE;
    // A detour can split a piece at the end of each stripe, and the next write can add more stripes.
    let spare_pieces = batch.writer.stripes_with(MAX_WRITE_BYTES) + 1;
    let is_full = batch.writer.room() == 0
        || batch.pieces.len() + spare_pieces >= MAX_PIECES
        || batch.writer.has_many_detours()
        || batch.dirty.iter().map(|dirty| dirty.bytes.len()).sum::<usize>() >= MAPPED_BATCH_BYTES;
    is_ripe || is_full
}

impl FileSystem {
    /// Accepts a write, into the local tier or into a batch. It waits only before it has any effect.
    pub async fn write(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        placement: Placement,
        bytes: &[u8],
    ) -> Result<()> {
        self.accept(context, handle, placement, [Written::Borrowed(bytes)]).await
    }

    pub(super) async fn accept<'a>(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        placement: Placement,
        parts: impl Parts<'a>,
    ) -> Result<()> {
        let len = parts.total_len();
        let handle = self.handle(handle)?;
        let file = &handle.file;
        if !handle.writable {
            return Err(Error::from_errno(libc::EBADF));
        }
        if len > MAX_WRITE_BYTES {
            return Err(Error::from_errno(libc::EINVAL));
        }
        if self.local.get().is_some()
            && self.write_locally(context, &handle, placement, &joined(parts.as_ref())).await?
        {
            grow_kernel_size(file, placement, len as u64);
            return Ok(());
        }

        let most_queued = SPARE_QUEUED_BATCHES + self.pool.sizes.client_bytes / MAX_BLOB_BYTES as usize;
        let in_the_way = file.writes.lock().queued.iter().nth_back(most_queued - 1).cloned();
        if let Some(commit) = in_the_way.filter(|_| !context.is_urgent) {
            let _ = commit.await;
        }
        let dirty_share = match placement {
            Placement::Mapped(_) => Some(self.dirty_share(len).await?),
            _ => None,
        };
        let share = self.write_share(if context.is_urgent { 0 } else { len }).await;

        if placement == Placement::End {
            context.retain(Unanswered(Unsynced::new(file, &self.journal)?));
        }
        self.add_to_batches(&handle, placement, parts, share, dirty_share)
    }

    /// Puts a write into the open batch, and into further ones if it fills that. `share` is of the write budget, and
    /// `dirty_share` is for a mapping's pages.
    fn add_to_batches<'a>(
        self: &Arc<Self>,
        handle: &Handle,
        placement: Placement,
        parts: impl Parts<'a>,
        mut share: Share,
        mut dirty_share: Option<Share>,
    ) -> Result<()> {
        let len = parts.total_len();
        let file = &handle.file;
        let append = placement == Placement::End;
        let is_mapped = dirty_share.is_some();
        let committed_size = file.reads.lock().size;
        let mut writes = file.writes.lock();
        handle.check()?;

        let known_end = writes.pending.map_or(0, |pending| pending.size);
        let mut offset = match placement {
            Placement::At(offset) | Placement::Mapped(offset) => offset,
            Placement::End => known_end.max(committed_size),
        };
        let end = offset
            .checked_add(len as u64)
            .filter(|&end| end <= MAX_FILE_BYTES)
            .ok_or(Error::from_errno(libc::EFBIG))?;

        let is_whole = append || is_mapped;
        let is_unfit = |batch: &Batch| {
            batch.dirty.is_empty() == is_mapped || (is_whole && batch.writer.room() < len as u64)
        };
        if writes.open.as_ref().is_some_and(is_unfit) {
            self.seal(file, &mut writes);
        }
        grow_kernel_size(file, placement, len as u64);

        // Pages add nothing to a file that another mount has truncated.
        let size = if is_mapped { known_end } else { known_end.max(end) };
        // Each comes with how much of it has been added.
        let mut parts = parts.into_iter().filter(|part| !part.bytes().is_empty()).map(|part| (part, 0));
        let mut begun = None;
        while let Some((written, added)) = begun.take().or_else(|| parts.next()) {
            let batch = match &mut writes.open {
                Some(batch) => batch,
                none => none.insert(self.new_batch(file)?),
            };
            // Only now that the journal has the batch, since this overwrites the baseline.
            if let Some(share) = dirty_share.take() {
                batch.dirty.push(self.note_written_back(file, offset, written.bytes(), share));
            }
            debug_assert_ne!(batch.dirty.is_empty(), is_mapped);

            let left = written.bytes().len() - added;
            let extent = match written {
                Written::Owned(cell) if added == 0 && batch.writer.takes_as_cell(left) => {
                    batch.writer.append_cell(offset, cell, &mut share)
                }
                written => {
                    let count =
                        if is_whole { left } else { left.min(batch.writer.room_in_stripe() as usize) };
                    let extent = batch.writer.append(offset, &written.bytes()[added..][..count], &mut share);
                    begun = (count < left).then_some((written, added + count));
                    extent
                }
            };
            add_piece(&mut batch.pieces, extent, append);
            offset += extent.len;

            let must_seal = is_due(batch);
            batch.written = Time::now();
            batch.last_write = Instant::now();
            writes.pending = Some(PendingWrites { size, written: batch.written });
            if must_seal {
                self.seal(file, &mut writes);
            }
        }
        Ok(())
    }

    /// Begins a blob with the file's striping, or with narrower stripes if too many drives are down for that.
    pub(super) fn blob_writer(&self, file: &OpenFile) -> BlobWriter {
        let (layout, group_count) = file.session.volume.spec.striped(*file.striping.lock());
        let layout = self.pool.narrowed(layout).unwrap_or(layout);
        BlobWriter::new(self.pool.clone(), file.session.blob_ids.clone(), layout, group_count)
    }

    fn new_batch(&self, file: &Arc<OpenFile>) -> Result<Batch> {
        Ok(Batch {
            writer: self.blob_writer(file),
            pieces: Vec::new(),
            dirty: Vec::new(),
            began: Instant::now(),
            last_write: Instant::now(),
            written: Time::now(),
            unsynced: Unsynced::new(file, &self.journal)?,
        })
    }

    /// Waits for a share of the write budget. If all of it is in half-filled stripes, nothing will free it but sending
    /// them.
    async fn write_share(self: &Arc<Self>, len: usize) -> Share {
        let mut waiting = std::pin::pin!(self.pool.write_budget.take(len));
        loop {
            match tokio::time::timeout(STALL_CHECK_INTERVAL, &mut waiting).await {
                Ok(share) => return share,
                Err(_) if self.pool.stripes_in_flight() == 0 => {
                    for file in &self.open_files() {
                        self.seal(file, &mut file.writes.lock());
                    }
                }
                Err(_) => {}
            }
        }
    }

    pub(super) fn seal_if_overdue(self: &Arc<Self>, file: &Arc<OpenFile>) {
        let mut writes = file.writes.lock();
        if writes.open.as_ref().is_some_and(|batch| age(batch) > OVERDUE) {
            self.seal(file, &mut writes);
        }
    }

    /// Ends the open batch, if there is one, and starts the task that commits it after those before it.
    fn seal(self: &Arc<Self>, file: &Arc<OpenFile>, writes: &mut Writes) {
        let Some(Batch { writer, pieces, dirty, written, unsynced, .. }) = writes.open.take() else { return };
        let fs = self.clone();
        let file = file.clone();
        let earlier = writes.queued.back().cloned();
        let size = writes.pending.map_or(0, |pending| pending.size);
        let full = (writer.room() == 0 && dirty.is_empty()).then(Arc::<FullBatch>::default);
        if let (Some(before), Some(full)) = (std::mem::replace(&mut writes.last_full, full.clone()), &full) {
            before.next.get_or_init(|| full.clone());
        }

        let commit =
            if earlier.is_none() && dirty.is_empty() && Self::may_share(&file, &writer, &pieces, size) {
                tokio::spawn(async move {
                    let has_appends = pieces.iter().any(|piece| piece.append);
                    let committed =
                        fs.commit_small(SmallBatch { file: file.clone(), writer, pieces, written }).await;
                    if let Ok(attr) = &committed
                        && !has_appends
                    {
                        file.pages.lock().advance(attr);
                    }
                    let outcome = committed.map(drop);
                    fs.finish_batch(&file, &outcome, &unsynced);
                    outcome
                })
            } else if let Some(full) = full {
                let sealed = writer.seal(pieces);
                tokio::spawn(async move {
                    let sealed = sealed.await;
                    *full.progress.lock() = Progress::Stored(Stored { sealed, written });
                    let earlier = OptionFuture::from(earlier).await.unwrap_or(Ok(()));
                    let outcome = fs.commit_full(&file, &full, earlier).await;
                    fs.finish_batch(&file, &outcome, &unsynced);
                    outcome
                })
            } else {
                let sealed = writer.seal(pieces);
                tokio::spawn(async move {
                    let mut sealed = sealed.await;
                    // Committing past a lost batch would leave a file of the right size with zeros in it.
                    if let Some(earlier) = earlier {
                        sealed.pieces = earlier.await.and(sealed.pieces);
                    }
                    let outcome = fs.commit_batch(&file, sealed, dirty, written).await;
                    fs.finish_batch(&file, &outcome, &unsynced);
                    outcome
                })
            };

        let commit = commit.map(|joined| joined.unwrap_or_else(|error| Err(Error::writer_crashed(error))));
        writes.queued.push_back(commit.boxed().shared());
    }

    /// Takes a batch out of the queue. If it failed, the file stays unsynced in the journal unless the failure is
    /// there.
    fn finish_batch(self: &Arc<Self>, file: &Arc<OpenFile>, outcome: &Result<()>, unsynced: &Unsynced) {
        let mut writes = file.writes.lock();
        let mut is_recorded = true;
        if let Err(error) = outcome {
            tracing::warn!(inode = %file.inode, %error, "buffered writes were lost; their handles will report it");
            is_recorded = self.fail_writers(file, error);
            // Sealed now, the open batch follows this one and shares its fate.
            self.seal(file, &mut writes);
        }
        if is_recorded {
            unsynced.clear();
        }

        writes.queued.pop_front();
        if writes.queued.is_empty() && writes.open.is_none() {
            writes.pending = None;
        }
    }

    /// Commits a batch. A mapping's pages that another mount has written to meanwhile are merged instead.
    pub(super) async fn commit_batch(
        &self,
        file: &Arc<OpenFile>,
        sealed: Sealed,
        dirty: Vec<Dirty>,
        written: Time,
    ) -> Result<()> {
        let has_appends = sealed.pieces.iter().flatten().any(|piece| piece.append);
        let read_at = dirty.iter().map(|dirty| dirty.read_at).min();
        let terms = Terms {
            written,
            unchanged_since: read_at.map(|read_at| file.pages.lock().unchanged_since(read_at)),
        };
        match self.commit(file, sealed, terms).await {
            Err(error) if error.errno() == libc::EAGAIN && !dirty.is_empty() => {
                self.commit_merged(file, &dirty, terms).await
            }
            Ok(attr) if !has_appends => {
                file.pages.lock().advance(&attr);
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// Makes durable what has been written to the file, in the local tier and in batches.
    pub(super) async fn flush(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        self.sync_spool(file).await.and(self.flush_batches(file).await)
    }

    /// Seals the open batch, and waits for all of the file's batches to commit.
    pub(super) async fn flush_batches(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        let last = {
            let mut writes = file.writes.lock();
            self.seal(file, &mut writes);
            writes.queued.back().cloned()
        };
        match last {
            Some(last) => last.await,
            None => Ok(()),
        }
    }

    /// Returns once every write to the file that this client has accepted is durable and visible.
    pub async fn sync(self: &Arc<Self>, handle: u64) -> Result<()> {
        let session = self.handle(handle)?.file.session.clone();
        self.finish_writes(handle).await.and(session.flush_log().await).and(self.check_nothing_is_lost())
    }

    /// Does what a sync does, except that on a relaxed volume the writes may only have reached the change log.
    pub(super) async fn finish_writes(self: &Arc<Self>, handle: u64) -> Result<()> {
        let handle = self.handle(handle)?;
        let flushed = self.flush(&handle.file).await;
        self.await_readers(&handle.file).await;
        handle.check().and(flushed)
    }

    /// Notes that the handle is written with `O_DIRECT`. If such a write fails, the kernel truncates the file to the
    /// size that it last knew.
    pub fn note_direct(&self, handle: u64) {
        if self.handle(handle).is_ok_and(|handle| !handle.is_direct.swap(true, Ordering::Relaxed)) {
            let _ = self.journal.record(Fact::Direct(handle));
        }
    }

    /// Notes that a write through the handle has failed or, with `None`, that one through any handle may have.
    pub fn note_failed_write(&self, handle: Option<u64>) {
        for (id, other) in &self.table.lock().handles {
            let is_direct = other.is_direct.load(Ordering::Relaxed);
            // The journal may lack a handle's first direct write, but the kernel then undoes it at once.
            let wait = if is_direct { 2 * self.pool.metadata.io_timeout } else { PROMPT_ROLLBACK };
            if handle.is_none_or(|handle| handle == *id && is_direct) {
                *other.rollback_until.lock() = Some(Instant::now() + wait);
            }
        }
    }

    /// Makes durable what has been written to every open file, and what is in a relaxed volume's change log.
    pub async fn flush_all(self: &Arc<Self>) -> Result<()> {
        let flushed: Result<()> =
            join_all(self.open_files().iter().map(|file| self.flush(file))).await.into_iter().collect();
        let session = self.session.read().clone();
        flushed.and(session.flush_log().await)
    }
}
