//! Committing a sealed blob to a file.
//!
//! A commit is fenced on the generations of the groups that it wrote to. If a move has closed one of them since the
//! blob was begun, the commit is refused, and the bytes are read back and written again elsewhere. That spares every
//! write from keeping its bytes in memory until it commits, and costs a second write in the rare case.
//!
//! A blob that could not be stored is committed too, with no pieces, so that the owner has its shards deleted.

use std::sync::Arc;

use millrace_admin::backoff::Backoff;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Extent, Time},
    metadata::{Commit, Mutation, Piece},
};
use millrace_telemetry::metrics::Counter;

use super::{Context, FileSystem, state::OpenFile};
use crate::{
    blob::{
        draft::Draft,
        reader,
        writer::{BlobWriter, Sealed},
    },
    error::{Error, Result},
    session::Session,
};

pub(super) const MOVED: Error = Error::Metadata(MetadataError::Moved);

static REWRITTEN: Counter<0> =
    Counter::new("client_rewritten_bytes", "Bytes written again because a move closed their group", []);

/// What a commit says besides its blobs and pieces.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// When the last of the bytes was written.
    pub written: Time,
    /// See [`Commit`].
    pub unchanged_since: Option<u64>,
}

/// What becomes of a commit's blobs, going by its answer.
#[derive(PartialEq, Eq)]
pub(super) enum BlobFate {
    /// The client must leave them alone. The owner has mapped them in or had them deleted, or it is not known which.
    Leave,
    /// A move fenced the commit off, so no file uses them. The client must [`discard`] them, and may read them first.
    Discard,
}

impl BlobFate {
    pub fn after(committed: &Result<Attr>) -> Self {
        match committed {
            Err(Error::Metadata(MetadataError::Moved)) => Self::Discard,
            Ok(_) | Err(_) => Self::Leave,
        }
    }
}

/// Adds the piece that comes next in a blob, as part of the last one if it continues that.
pub(super) fn add_piece(pieces: &mut Vec<Piece>, extent: Extent, append: bool) {
    match pieces.last_mut() {
        Some(last) if last.append == append && (append || last.extent.end() == extent.offset) => {
            last.extent.len += extent.len
        }
        _ => pieces.push(Piece { extent, append }),
    }
}

/// A commit in which no piece uses the blobs, and which therefore deletes them.
fn unused(inode: InodeId, blobs: &[Draft]) -> Commit {
    let blobs = blobs.iter().map(Draft::written).collect();
    Commit { inode, blobs, pieces: Vec::new(), ownership: None, replaces: None, unchanged_since: None }
}

/// Has blobs that no file uses deleted. If this fails, the shards are left for the sweep that follows the session's
/// end.
pub(super) async fn discard(session: &Arc<Session>, inode: InodeId, blobs: &[Draft]) {
    let _ = session.mutate::<Attr>(&mut Context::default(), Mutation::Commit(unused(inode, blobs))).await;
}

impl FileSystem {
    /// Maps the pieces into the file, and writes them again as often as moves require, up to the I/O timeout.
    pub(super) async fn commit(&self, file: &OpenFile, mut sealed: Sealed, terms: Terms) -> Result<Attr> {
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        let mut group_count = u8::MAX;
        loop {
            let Sealed { blobs, pieces } = sealed;
            let committed =
                self.send_commit(file, &blobs, pieces.as_deref().unwrap_or_default(), terms).await;
            let pieces = pieces?;
            if BlobFate::after(&committed) == BlobFate::Leave {
                return committed;
            }

            // With fewer groups each time, there is less chance of meeting the next move.
            group_count = group_count
                .min(blobs.iter().map(|draft| draft.blob.groups().len() as u8).max().unwrap_or(1))
                .div_ceil(2);
            let again = if backoff.wait().await {
                self.rewrite(&file.session, &blobs, &pieces, group_count).await
            } else {
                Err(MOVED)
            };
            discard(&file.session, file.inode, &blobs).await;
            sealed = again?;
        }
    }

    /// Makes one attempt at a commit. With no pieces, it only has the blobs deleted.
    pub(super) async fn send_commit(
        &self,
        file: &OpenFile,
        blobs: &[Draft],
        pieces: &[Piece],
        terms: Terms,
    ) -> Result<Attr> {
        let commit = Commit {
            pieces: pieces.to_vec(),
            ownership: *file.draining.lock(),
            unchanged_since: terms.unchanged_since,
            ..unused(file.inode, blobs)
        };
        let mut context = Context::default();
        context.time = Some(terms.written);
        let committed = file.session.mutate(&mut context, Mutation::Commit(commit)).await;
        context.release_retained();
        if let Ok(attr) = &committed {
            self.note_commit(file, &context, attr, pieces);
        }
        committed
    }

    /// Takes in the answer to a commit of these pieces.
    pub(super) fn note_commit(&self, file: &OpenFile, context: &Context, attr: &Attr, pieces: &[Piece]) {
        self.changed(*attr);
        self.note_readers(file, context, attr);
        self.note_fragments(attr, pieces);
    }

    /// Copies the pieces of blobs that were fenced off into a new blob.
    async fn rewrite(
        &self,
        session: &Arc<Session>,
        blobs: &[Draft],
        pieces: &[Piece],
        group_count: u8,
    ) -> Result<Sealed> {
        self.pool.refresh().await?;
        // The main blob comes after its detours, which may be narrower.
        let layout = blobs.last().ok_or(MOVED)?.blob.layout;
        let mut writer = BlobWriter::new(self.pool.clone(), session.blob_ids.clone(), layout, group_count);
        let mut moved = Vec::new();
        let mut left = pieces.iter().map(|piece| piece.extent.len).sum::<u64>();
        REWRITTEN.with([]).inc_by(left);

        let copy = async {
            let mut share = None;
            for Piece { extent, append } in pieces {
                let Draft { blob, view, .. } =
                    blobs.iter().find(|draft| draft.blob.id == extent.blob).ok_or(MOVED)?;
                let mut done = 0;
                while done < extent.len {
                    // A stripe's worth at once: writers that each had part of one could all wait for ever.
                    let share = match &mut share {
                        Some(share) if !writer.at_stripe_end() => share,
                        spent => spent.insert(
                            self.pool.write_budget.take(left.min(layout.stripe_bytes()) as usize).await,
                        ),
                    };
                    let count = writer.room_in_stripe().min(extent.len - done);
                    let bytes =
                        reader::read(&self.pool, blob, Some(&view.map), extent.blob_offset + done, count)
                            .await?;
                    add_piece(
                        &mut moved,
                        writer.append(extent.offset + done, &bytes.concat(), share),
                        *append,
                    );
                    done += count;
                    left -= count;
                }
            }
            Ok(())
        };
        let copied: Result<()> = copy.await;

        if writer.is_empty() {
            return Err(copied.err().unwrap_or(MOVED));
        }
        let Sealed { blobs, pieces } = writer.seal(moved).await;
        Ok(Sealed { blobs, pieces: copied.and(pieces) })
    }
}
