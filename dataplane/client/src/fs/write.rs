//! Buffered writes.
//!
//! A file's writes, wherever in it they fall, go back to back into one blob, with a list of the pieces.
//! That *batch* is sealed when it is full, old or synced. Batches commit one after another, in the
//! background, and a failure is pinned on every handle that could have contributed.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use millrace_core::{buffer::Share, ids::InodeId};
use millrace_protocol::{
    inode::{Attr, Extent, MAX_FILE_BYTES, Time},
    metadata::Piece,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    handles::OpenFile,
    journal::{Fact, Journal},
    pages::Dirty,
    rewrite::Terms,
};
use crate::{
    blob::writer::{BlobWriter, Sealed},
    error::{Error, Result},
    session::Session,
};

/// Half of what a commit takes, since detours can split pieces.
const BATCH_PIECES: usize = millrace_protocol::metadata::MAX_PIECES / 2;
/// So that a merge, which may have a piece for every other block, fits one commit.
const MAPPED_BATCH_BYTES: usize = 3 << 20;
const MAX_QUEUED_BATCHES: u32 = 4;
/// An append is never split between batches, so it must fit the smallest blob.
pub const MAX_WRITE_BYTES: usize = 4 << 20;
/// Past the first age a batch is sealed at the end of a stripe, and past the second at once.
const RIPE: Duration = Duration::from_millis(800);
const OVERDUE: Duration = Duration::from_millis(1200);
const PROMPT_ROLLBACK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    At(u64),
    /// Wherever the file ends when the write commits, whoever else is appending.
    End,
    /// Whole pages that a mapping has changed somewhere.
    Mapped(u64),
}

/// While one exists, the journal says that the file is unsynced.
/// It must not hold the open file, which holds it: a file dropped with its session would never be freed.
pub(super) struct Unsynced {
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

    /// Not done on drop: a process that stops without finishing must leave the fact behind.
    pub fn clear(&self) {
        let mut count = self.count.lock();
        *count -= 1;
        // A later session may have recorded the same fact for itself.
        if *count == 0 && !self.session.has_ended() {
            self.journal.forget(Fact::Unsynced(self.inode));
        }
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

struct Batch {
    writer: BlobWriter,
    pieces: Vec<Piece>,
    /// A batch has either only a mapping's pages, or none.
    dirty: Vec<Dirty>,
    began: Instant,
    written: Time,
    unsynced: Unsynced,
}

/// Adds the piece that comes next in a blob.
pub(super) fn add_piece(pieces: &mut Vec<Piece>, extent: Extent, append: bool) {
    match pieces.last_mut() {
        Some(last) if last.append == append && (append || last.extent.end() == extent.offset) => {
            last.extent.len += extent.len
        }
        _ => pieces.push(Piece { extent, append }),
    }
}

type Committing = Shared<BoxFuture<'static, Result<()>>>;

#[derive(Default)]
pub struct Writes {
    open: Option<Batch>,
    /// The last batch sealed, which finishes after all before it; `None` once it has.
    last: Option<Committing>,
    queued: u32,
    /// While any batch is uncommitted: the least size that the file will have, and when it was written.
    pub pending: Option<(u64, Time)>,
}

impl FileSystem {
    /// It waits only before it has any effect.
    pub async fn write(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        placement: Placement,
        mut bytes: &[u8],
    ) -> Result<()> {
        let handle = self.handle(handle)?;
        let file = &handle.file;
        if !handle.writable || bytes.len() > MAX_WRITE_BYTES {
            return Err(Error::from_errno(if handle.writable { libc::EINVAL } else { libc::EBADF }));
        }
        let len = bytes.len() as u64;
        let grow_kernel_size = || match placement {
            Placement::At(offset) => file.kernel_size.fetch_max(offset + len, Ordering::Relaxed),
            Placement::End => file.kernel_size.fetch_add(len, Ordering::Relaxed),
            Placement::Mapped(_) => 0,
        };
        if self.write_locally(context, &handle, placement, bytes).await? {
            grow_kernel_size();
            return Ok(());
        }
        let behind = {
            Some(file.writes.lock())
                .filter(|writes| writes.queued >= MAX_QUEUED_BATCHES && !context.is_urgent)
                .and_then(|writes| writes.last.clone())
        };
        if let Some(last) = behind {
            let _ = last.await;
        }
        let mut dirty_share = match placement {
            Placement::Mapped(_) => Some(self.dirty_share(bytes.len()).await?),
            _ => None,
        };
        let is_mapped = dirty_share.is_some();
        let mut share = self.write_share(if context.is_urgent { 0 } else { bytes.len() }).await;

        let append = placement == Placement::End;
        if append {
            context.held = Some(Box::new(Unanswered(Unsynced::new(file, &self.journal)?)));
        }
        let committed_size = file.reads.lock().size;
        let mut writes = file.writes.lock();
        handle.check()?;
        let known_end = writes.pending.map_or(0, |(size, _)| size);
        let mut offset = match placement {
            Placement::At(offset) | Placement::Mapped(offset) => offset,
            Placement::End => known_end.max(committed_size),
        };
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|&end| end <= MAX_FILE_BYTES)
            .ok_or(Error::from_errno(libc::EFBIG))?;
        let is_whole = append || is_mapped;
        let is_unfit = |batch: &Batch| {
            batch.dirty.is_empty() == is_mapped || (is_whole && batch.writer.room() < bytes.len() as u64)
        };
        if writes.open.as_ref().is_some_and(is_unfit) {
            self.seal(file, &mut writes);
        }
        grow_kernel_size();
        // Pages add nothing to a file that another mount has truncated.
        let size = if is_mapped { known_end } else { known_end.max(end) };
        while !bytes.is_empty() {
            let batch = match &mut writes.open {
                Some(batch) => batch,
                none => none.insert(self.new_batch(file)?),
            };
            // Only now that the journal has the batch, since this overwrites the baseline.
            batch
                .dirty
                .extend(dirty_share.take().map(|share| self.note_written_back(file, offset, bytes, share)));
            let count =
                if is_whole { bytes.len() } else { bytes.len().min(batch.writer.room_in_stripe() as usize) };
            let extent = batch.writer.append(offset, &bytes[..count], &mut share);
            add_piece(&mut batch.pieces, extent, append);
            bytes = &bytes[count..];
            offset += count as u64;
            let ripe = batch.writer.at_stripe_end() && batch.began.elapsed() > RIPE;
            let full = batch.writer.room() == 0
                || batch.pieces.len() >= BATCH_PIECES
                || batch.dirty.iter().map(|dirty| dirty.bytes.len()).sum::<usize>() >= MAPPED_BATCH_BYTES;
            batch.written = Time::now();
            writes.pending = Some((size, batch.written));
            if ripe || full {
                self.seal(file, &mut writes);
            }
        }
        Ok(())
    }

    pub(super) fn blob_writer(&self, file: &OpenFile) -> BlobWriter {
        let (layout, stripe_count) = file.session.volume.spec.striped(*file.striping.lock());
        let striping = (self.pool.narrowed(layout).unwrap_or(layout), stripe_count);
        BlobWriter::new(self.pool.clone(), file.session.blob_ids.clone(), striping)
    }

    fn new_batch(&self, file: &Arc<OpenFile>) -> Result<Batch> {
        Ok(Batch {
            writer: self.blob_writer(file),
            pieces: Vec::new(),
            dirty: Vec::new(),
            began: Instant::now(),
            written: Time::now(),
            unsynced: Unsynced::new(file, &self.journal)?,
        })
    }

    /// If the whole budget is in half-filled stripes, nothing will free it but sending them.
    async fn write_share(self: &Arc<Self>, len: usize) -> Share {
        let mut waiting = std::pin::pin!(self.pool.write_budget.take(len));
        loop {
            match tokio::time::timeout(Duration::from_millis(20), &mut waiting).await {
                Ok(share) => return share,
                Err(_) if self.pool.stripes_in_flight.load(Ordering::Relaxed) == 0 => {
                    self.open_files().iter().for_each(|file| self.seal(file, &mut file.writes.lock()));
                }
                Err(_) => {}
            }
        }
    }

    pub(super) fn seal_if_overdue(self: &Arc<Self>, file: &Arc<OpenFile>) {
        let mut writes = file.writes.lock();
        if writes.open.as_ref().is_some_and(|batch| batch.began.elapsed() > OVERDUE) {
            self.seal(file, &mut writes);
        }
    }

    fn seal(self: &Arc<Self>, file: &Arc<OpenFile>, writes: &mut Writes) {
        let Some(Batch { writer, pieces, dirty, written, unsynced, .. }) = writes.open.take() else { return };
        let fs = self.clone();
        let file = file.clone();
        let earlier = writes.last.take();
        let sealed = writer.seal(pieces);
        let commit = tokio::spawn(async move {
            let mut sealed = sealed.await;
            // Committing past a lost batch would leave a file of the right size with zeros in it.
            if let Some(earlier) = earlier {
                sealed.pieces = earlier.await.and(sealed.pieces);
            }
            let outcome = fs.commit_batch(&file, sealed, dirty, written).await;
            let mut writes = file.writes.lock();
            let mut recorded = true;
            if let Err(error) = &outcome {
                tracing::warn!(inode = %file.inode, %error, "buffered writes were lost; their handles will report it");
                recorded = fs.fail_writers(&file, error);
                // Sealed now, the open batch follows this one and shares its fate.
                fs.seal(&file, &mut writes);
            }
            if recorded {
                unsynced.clear();
            }
            writes.queued -= 1;
            if writes.queued == 0 {
                writes.last = None;
                writes.pending = writes.pending.filter(|_| writes.open.is_some());
            }
            outcome
        });
        writes.queued += 1;
        writes.last = Some(
            commit
                .map(|joined| joined.unwrap_or_else(|error| Err(Error::Unwritable(error.to_string()))))
                .boxed()
                .shared(),
        );
    }

    async fn commit_batch(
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

    /// Notes the result of a change that the kernel has made to its own pages too.
    pub(super) fn changed_by_kernel(&self, file: &OpenFile, attr: Attr) {
        self.changed(attr);
        file.pages.lock().advance(&attr);
    }

    /// Notes the result of this client's own change to a file.
    pub(super) fn changed(&self, attr: Attr) -> Attr {
        let mut table = self.table.lock();
        if table.committed.peek(&attr.id).is_none_or(|known| known.data_version <= attr.data_version) {
            table.committed.put(attr.id, attr);
        }
        drop(table);
        self.observe(attr)
    }

    pub(super) async fn flush(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        self.sync_spool(file).await.and(self.flush_batches(file).await)
    }

    pub(super) async fn flush_batches(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        let last = {
            let mut writes = file.writes.lock();
            self.seal(file, &mut writes);
            writes.last.clone()
        };
        match last {
            Some(last) => last.await,
            None => Ok(()),
        }
    }

    /// Returns once every write to the file that this client has accepted is durable and visible.
    pub async fn sync(self: &Arc<Self>, handle: u64) -> Result<()> {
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

    pub async fn flush_all(self: &Arc<Self>) -> Result<()> {
        join_all(self.open_files().iter().map(|file| self.flush(file))).await.into_iter().collect()
    }
}
