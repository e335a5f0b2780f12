//! Committing several full batches of one file together.
//!
//! A file's batches commit in order, so by themselves they would hold it to one blob for each trip to the engine. When a
//! full batch's turn comes, it therefore takes along the full batches right behind it that are already stored. They share
//! its commit and its outcome. If a move has fenced any of them off, each is committed by itself after all.

use std::sync::Arc;

use millrace_protocol::metadata::{MAX_BLOBS, MAX_PIECES};

use super::{
    FileSystem,
    commit::{BlobFate, Terms},
    state::{FullBatch, OpenFile, Progress, Stored},
};
use crate::error::{Error, Result};

/// What a commit costs its owner. A blob is listed under each of its groups, and for each shard that it lacks. A joint commit
/// has no more of those entries than a single batch can have by its detours alone.
fn weight(Stored { sealed, .. }: &Stored) -> Option<[usize; 2]> {
    let entries =
        sealed.blobs.iter().map(|draft| draft.blob.groups().len().max(1) + draft.missing.len()).sum();
    Some([entries, sealed.pieces.as_ref().ok()?.len()])
}

/// Takes the stored batches that follow `first`, as many as fit one commit with it.
fn take_followers(first: &FullBatch, stored: &Stored) -> Vec<(Arc<FullBatch>, Stored)> {
    let mut followers = Vec::new();
    let Some([mut entries, mut pieces]) = weight(stored) else { return followers };
    let mut next = first.next.get().cloned();
    while let Some(batch) = next {
        let mut progress = batch.progress.lock();
        let Progress::Stored(stored) = &*progress else { break };
        let Some([more_entries, more_pieces]) = weight(stored) else { break };
        entries += more_entries;
        pieces += more_pieces;
        if entries > MAX_BLOBS || pieces > MAX_PIECES {
            break;
        }
        if let Progress::Stored(stored) = std::mem::take(&mut *progress) {
            followers.push((batch.clone(), stored));
        }
        next = batch.next.get().cloned();
    }
    followers
}

impl FileSystem {
    /// Commits a full batch that has been stored, unless an earlier one has taken it along. `earlier` is the outcome of
    /// the batch before it.
    pub(super) async fn commit_full(
        &self,
        file: &Arc<OpenFile>,
        batch: &FullBatch,
        earlier: Result<()>,
    ) -> Result<()> {
        let progress = std::mem::take(&mut *batch.progress.lock());
        let mut own = match progress {
            Progress::Stored(stored) => stored,
            Progress::Committed(outcome) => return outcome,
            // The task that took it along has crashed.
            Progress::Busy => return earlier.and(Err(Error::from_errno(libc::EIO))),
        };
        // Committing past a lost batch would leave a file of the right size with zeros in it.
        own.sealed.pieces = earlier.and(own.sealed.pieces);

        let followers = take_followers(batch, &own);
        if let Some((_, last)) = followers.last() {
            let all = || std::iter::once(&own).chain(followers.iter().map(|(_, stored)| stored));
            let blobs = Vec::from_iter(all().flat_map(|stored| stored.sealed.blobs.clone()));
            let pieces =
                Vec::from_iter(all().flat_map(|stored| stored.sealed.pieces.iter().flatten().copied()));
            let terms = Terms { written: last.written, unchanged_since: None };
            let committed = self.send_commit(file, &blobs, &pieces, terms).await;

            if BlobFate::after(&committed) == BlobFate::Leave {
                if let Ok(attr) = &committed
                    && !pieces.iter().any(|piece| piece.append)
                {
                    file.pages.lock().advance(attr);
                }
                let outcome = committed.map(drop);
                for (follower, _) in followers {
                    *follower.progress.lock() = Progress::Committed(outcome.clone());
                }
                return outcome;
            }
            for (follower, stored) in followers {
                *follower.progress.lock() = Progress::Stored(stored);
            }
        }
        self.commit_batch(file, own.sealed, Vec::new(), own.written).await
    }
}
