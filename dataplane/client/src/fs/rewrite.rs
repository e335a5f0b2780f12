//! Committing a batch. If a move has closed one of its groups since it was begun, the commit is refused,
//! and the batch is read back and written again elsewhere.

use millrace_admin::backoff::Backoff;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, Time},
    metadata::{Commit, Mutation, Piece},
};
use millrace_telemetry::metrics::Counter;

use super::{Context, FileSystem, handles::OpenFile, write::add_piece};
use crate::{
    blob::{
        reader,
        writer::{BlobWriter, Draft, Sealed},
    },
    error::{Error, Result},
    session::Session,
};

pub(super) const MOVED: Error = Error::Metadata(MetadataError::Moved);

static REWRITTEN: Counter<0> =
    Counter::new("client_rewritten_bytes", "Bytes written again because a move closed their group", []);

#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// When the last of the bytes was written.
    pub written: Time,
    /// See [`Commit`].
    pub unchanged_since: Option<u64>,
}

/// A commit in which no piece uses the blobs, and which therefore deletes them.
fn unused(inode: InodeId, blobs: &[Draft]) -> Commit {
    let blobs = blobs.iter().map(Draft::written).collect();
    Commit { inode, blobs, pieces: Vec::new(), ownership: None, replaces: None, unchanged_since: None }
}

/// If this fails, the shards are left for the sweep that follows the session's end.
pub(super) async fn discard(session: &Session, inode: InodeId, blobs: &[Draft]) {
    let _ = session.mutate::<Attr>(&mut Context::default(), Mutation::Commit(unused(inode, blobs))).await;
}

impl FileSystem {
    pub(super) async fn commit(&self, file: &OpenFile, mut sealed: Sealed, terms: Terms) -> Result<Attr> {
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        let mut stripe_count = u8::MAX;
        let ownership = *file.draining.lock();
        loop {
            let Sealed { blobs, pieces } = sealed;
            let commit = Commit {
                pieces: pieces.clone().unwrap_or_default(),
                ownership,
                unchanged_since: terms.unchanged_since,
                ..unused(file.inode, &blobs)
            };
            let mut context = Context::default();
            context.time = Some(terms.written);
            let committed = file.session.mutate(&mut context, Mutation::Commit(commit)).await;
            context.held = None;
            let pieces = pieces?;
            if committed != Err(MOVED) {
                let attr = committed?;
                self.changed(attr);
                self.note_readers(file, &context, &attr);
                self.note_fragments(&attr, &pieces);
                return Ok(attr);
            }
            // With fewer groups each time, there is less chance of meeting the next move.
            stripe_count = stripe_count
                .min(blobs.iter().map(|draft| draft.blob.groups().len() as u8).max().unwrap_or(1))
                .div_ceil(2);
            let again = if backoff.wait().await {
                self.rewrite(&file.session, &blobs, &pieces, stripe_count).await
            } else {
                Err(MOVED)
            };
            discard(&file.session, file.inode, &blobs).await;
            sealed = again?;
        }
    }

    async fn rewrite(
        &self,
        session: &Session,
        blobs: &[Draft],
        pieces: &[Piece],
        stripe_count: u8,
    ) -> Result<Sealed> {
        self.pool.refresh().await?;
        // That of the batch itself, which comes after its detours.
        let layout = blobs.last().ok_or(MOVED)?.blob.layout;
        let mut writer = BlobWriter::new(self.pool.clone(), session.blob_ids.clone(), (layout, stripe_count));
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
                    // A stripe's worth at once: writers that each held part of one could all wait for ever.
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
