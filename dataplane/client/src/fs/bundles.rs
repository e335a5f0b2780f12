//! Writing bundles: blobs that many small files share.
//!
//! # Files that are synced together
//!
//! A mount has a few *lanes* for small files. While a lane is free, a small file's batch is stored and committed by
//! itself, at once. Batches that find every lane taken *gather*, and take the next free lane together, as one blob and
//! one commit. A lone writer therefore never waits, and bundles grow with the load.
//!
//! A batch keeps its own bytes until it has its verdict. If the owner declines it, or the bundle meets a move, it goes
//! the ordinary way, so every error and every wait is what it would have been. It does so only after an answer that
//! says that it was not applied, since an append must not land twice.
//!
//! # Files that have settled
//!
//! [`FileSystem::rebundle`] copies small files into a new bundle for the manager. As in compaction, a file moves only if
//! its extents have not changed meanwhile.

use std::{ops::Range, sync::Arc, time::Duration};

use futures::future::join_all;
use millrace_core::bundle::{self, MAX_FILES, SHARD_HEADER_BYTES};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Extent},
    metadata::{Bundle, MAX_PIECES, Member, MemberSource, Mutation, Page, Piece, Verdict},
};
use millrace_telemetry::metrics::Counter;
use tokio::sync::{SemaphorePermit, oneshot};

use super::{
    Context, FileSystem,
    commit::Terms,
    extents::{fetch, runs},
    state::{Gathering, OpenFile, Outcome, SmallBatch, Waiting},
};
use crate::{
    blob::{
        bundle::{Part, StoredBundle, store},
        draft::Draft,
        writer::BlobWriter,
    },
    error::{Error, Result, Unwritable},
    session::Session,
};

/// The longest that batches wait for a lane. Those in the lanes may be waiting for a drain or a failed drive.
const MAX_LANE_WAIT: Duration = Duration::from_millis(50);
/// While writers wait, a shard's request and flush are taken to cost as much as writing this many bytes.
const WAITED_SHARD_BYTES: u64 = 64 << 10;
/// How many files are read at once to be bundled.
const CONCURRENT_READS: usize = 32;

static BUNDLED: Counter<1> =
    Counter::new("client_bundled_files", "Small files that were written into bundles", ["when"]);

/// Whether a bundle that got this answer has certainly not been applied, and still has its blobs on the drives.
/// `Damaged` is no such answer: it may be about the record of whether the bundle was applied.
fn is_turned_away(answer: &Result<Vec<Verdict>>) -> bool {
    matches!(answer, Err(Error::Metadata(MetadataError::Moved | MetadataError::Invalid(_))))
}

/// Commits a bundle, and has its blobs deleted if it is turned away.
async fn send(
    session: &Arc<Session>,
    context: &mut Context,
    blobs: &[Draft],
    members: Vec<Member>,
) -> Result<Vec<Verdict>> {
    let bundle = Bundle { blobs: blobs.iter().map(Draft::written).collect(), members };
    let answer: Result<Vec<Verdict>> = session.mutate(context, Mutation::CommitBundle(bundle)).await;
    context.release_retained();
    if is_turned_away(&answer) {
        discard(session, blobs).await;
    }
    answer
}

/// Has blobs that no file uses deleted. If this fails, they are left for the sweep that follows the session's end.
async fn discard(session: &Arc<Session>, blobs: &[Draft]) {
    let bundle = Bundle { blobs: blobs.iter().map(Draft::written).collect(), members: Vec::new() };
    let _ = session.mutate::<Vec<Verdict>>(&mut Context::default(), Mutation::CommitBundle(bundle)).await;
}

/// Whether every blob has the volume's full width.
fn are_wide(session: &Session, blobs: &[Draft]) -> bool {
    blobs.iter().all(|draft| draft.blob.layout.protection == session.volume.spec.layout.protection)
}

/// The bytes of some extents of a file, back to back.
struct Contents {
    page: Page,
    bytes: Vec<u8>,
    pieces: Vec<Piece>,
}

impl FileSystem {
    /// Whether a batch of ordinary writes, with no other batch of its file before it, may go into a bundle.
    pub(super) fn may_share(file: &OpenFile, writer: &BlobWriter, pieces: &[Piece], size: u64) -> bool {
        let spec = &file.session.volume.spec;
        let is_small = |len| bundle::is_small(spec.layout, len);
        !spec.is_dataset
            && is_small(size)
            && writer.unsent().is_some_and(|bytes| is_small(bytes.len() as u64))
            && pieces.len() <= MAX_PIECES / MAX_FILES
    }

    /// Stores and commits a batch that [may share](Self::may_share) a bundle, in one if others are waiting too.
    pub(super) async fn commit_small(&self, batch: SmallBatch) -> Result<Attr> {
        // A large file's blobs must be its own, for compaction to weigh them.
        let size = batch.file.reads.lock().size;
        if !bundle::is_small(batch.file.session.volume.spec.layout, size)
            || batch.file.draining.lock().is_some()
        {
            return self.commit_alone(batch).await;
        }

        if batch.file.session.is_delegated() {
            return match self.log_batch(&batch).await? {
                Some(attr) => Ok(attr),
                None => self.commit_alone(batch).await,
            };
        }

        let (reply, outcome) = oneshot::channel();
        let lane = match self.lanes.join(Waiting { batch, reply }) {
            Some(gathering) => self.lead(gathering).await,
            None => None,
        };
        let outcome = outcome
            .await
            .map_err(|error| Error::Unwritable(Unwritable::TaskCrashed { cause: error.to_string() }))?;
        let committed = match outcome {
            Outcome::Committed(committed) => committed,
            Outcome::Alone(batch) => self.commit_alone(*batch).await,
        };
        drop(lane);
        committed
    }

    async fn commit_alone(&self, SmallBatch { file, writer, pieces, written }: SmallBatch) -> Result<Attr> {
        self.commit(&file, writer.seal(pieces).await, Terms { written, unchanged_since: None }).await
    }

    /// Waits for a lane, and then tells each batch that has gathered meanwhile what has become of it.
    async fn lead(&self, gathering: Arc<Gathering>) -> Option<SemaphorePermit<'_>> {
        let lane = tokio::time::timeout(MAX_LANE_WAIT, self.lanes.acquire()).await.ok();
        let waiting = gathering.close();
        let verdicts = match &waiting[..] {
            [_] => Ok(Vec::new()),
            several => self.commit_together(several).await,
        };

        for (index, Waiting { batch, reply }) in waiting.into_iter().enumerate() {
            let outcome = match verdicts.as_ref().map(|verdicts| verdicts.get(index)) {
                Ok(Some(Verdict::Written(attr))) => Outcome::Committed(Ok(*attr)),
                Ok(_) => Outcome::Alone(Box::new(batch)),
                Err(error) => Outcome::Committed(Err(error.clone())),
            };
            let _ = reply.send(outcome);
        }
        lane
    }

    /// Stores and commits batches of one session as a bundle. It returns no verdicts if they must all go alone.
    async fn commit_together(&self, waiting: &[Waiting]) -> Result<Vec<Verdict>> {
        let batches = Vec::from_iter(waiting.iter().map(|waiting| &waiting.batch));
        let session = &batches[0].file.session;
        let spec = &session.volume.spec;
        if self.pool.narrowed(spec.layout).is_some() {
            return Ok(Vec::new());
        }

        let parts =
            Vec::from_iter(batches.iter().map(|batch| Part { bytes: batch.bytes(), pieces: &batch.pieces }));
        // The batches have their shares of the budget, and could wait for ever for more.
        let share = self.pool.write_budget.take(0).await;
        let StoredBundle { blobs, pieces } =
            store(&self.pool, &session.blob_ids, spec, &parts, WAITED_SHARD_BYTES, share).await;
        let pieces = match pieces {
            Ok(pieces) if are_wide(session, &blobs) => pieces,
            unusable => {
                discard(session, &blobs).await;
                return unusable.map(|_| Vec::new());
            }
        };

        let mut members = Vec::new();
        for (batch, pieces) in batches.iter().zip(pieces) {
            members.push(Member {
                inode: batch.file.inode,
                pieces,
                source: MemberSource::Writes(batch.written),
            });
        }
        let mut context = Context::default();
        let answer = send(session, &mut context, &blobs, members.clone()).await;
        if is_turned_away(&answer) {
            return Ok(Vec::new());
        }
        let verdicts = answer?;
        for ((batch, member), verdict) in batches.iter().zip(&members).zip(&verdicts) {
            if let Verdict::Written(attr) = verdict {
                self.note_commit(&batch.file, &context, attr, &member.pieces);
                BUNDLED.with(["synced"]).inc();
            }
        }
        Ok(verdicts)
    }

    /// Moves the extents that each page lists into one new bundle, and returns how many files moved. It passes over a
    /// file that has changed or cannot be read.
    ///
    /// # Panics
    /// Unless each file's extents are together small, and all are within a bundle's capacity.
    pub async fn rebundle(&self, files: Vec<Page>) -> Result<usize> {
        let session = self.session().await?;
        let spec = &session.volume.spec;
        let extents = files.iter().flat_map(|page| &page.extents);
        let share = self.pool.write_budget.take(extents.map(|extent| extent.len as usize).sum()).await;
        let mut contents = Vec::new();
        for pages in files.chunks(CONCURRENT_READS) {
            let reads = Vec::from_iter(pages.iter().map(|page| self.read_contents(page)));
            contents.extend(join_all(reads).await.into_iter().flatten());
        }
        let Some(Contents { page: first, .. }) = contents.first() else { return Ok(0) };
        let incomplete = Error::Unwritable(Unwritable::WholeCopy { inode: first.attr.id });

        let parts =
            Vec::from_iter(contents.iter().map(|file| Part { bytes: &file.bytes, pieces: &file.pieces }));
        let StoredBundle { blobs, pieces } =
            store(&self.pool, &session.blob_ids, spec, &parts, SHARD_HEADER_BYTES, share).await;
        // Never trade whole copies for one with a shard missing, or for a narrower one.
        let pieces = match pieces {
            Ok(pieces)
                if are_wide(&session, &blobs) && blobs.iter().all(|draft| draft.missing.is_empty()) =>
            {
                pieces
            }
            unusable => {
                discard(&session, &blobs).await;
                return unusable.and(Err(incomplete));
            }
        };

        let mut members = Vec::new();
        for (Contents { page, .. }, pieces) in contents.into_iter().zip(pieces) {
            members.push(Member { inode: page.attr.id, pieces, source: MemberSource::Extents(page.extents) });
        }
        let verdicts = send(&session, &mut Context::default(), &blobs, members).await?;
        let moved = verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Rewritten)).count();
        BUNDLED.with(["settled"]).inc_by(moved as u64);
        Ok(moved)
    }

    async fn read_contents(&self, page: &Page) -> Result<Contents> {
        let mut bytes = Vec::new();
        let mut pieces = Vec::new();
        for Range { start, end } in runs(&page.extents) {
            let blob = page.extents[0].blob;
            let extent = Extent { offset: start, len: end - start, blob, blob_offset: bytes.len() as u64 };
            pieces.push(Piece { extent, append: false });
            for part in fetch(&self.pool, page, start, end).await? {
                bytes.extend_from_slice(&part);
            }
        }
        Ok(Contents { page: page.clone(), bytes, pieces })
    }
}
