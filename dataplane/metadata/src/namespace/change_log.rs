//! Applying a batch of the change log that the holder of a `delegation` sends.
//!
//! A batch is one operation, so it reaches the engine whole, together with the sequence number of its last change.
//! Whatever crashes, a prefix of the log has been applied, and a file that was renamed into place has its bytes.
//!
//! The holder has already told its programs that these changes succeeded. It decided them by the same rules, on a
//! volume that nobody else could change, so the owner expects to refuse none. If it must, it applies none of the batch.
//!
//! The holder keeps a batch's bytes until it hears that they were applied. So where the owner stops short, because a
//! move has closed a group or the engine's batch is full, it deletes the unused blobs and the holder stores the rest
//! again.

use std::collections::BTreeSet;

use millrace_core::ids::{BlobId, InodeId};
use millrace_engine::MAX_BATCH_WRITES;
use millrace_protocol::{
    error::{Error, Result},
    inode::{Entry, MAX_NAME_BYTES},
    metadata::{Changes, LogBatch, LoggedChange, MAX_BATCH_CHANGES, Mutation, Piece, Reply, Tenure},
};

use super::{Edited, Namespace, extents::regular_file, files::end_of, grantable::Effects};
use crate::{keys, records::Inode};

/// No change is begun once the operation has this many writes. The rest are for that change and its blobs.
const ENOUGH_WRITES: usize = MAX_BATCH_WRITES - 896;

/// A write is smaller than a stripe, so detours cut it in two at most.
const MAX_WRITE_PIECES: usize = 2;

/// What the changes that have been applied so far leave to be done, once the batch has succeeded or failed.
#[derive(Default)]
struct Progress<'a> {
    changes: u64,
    recorded: BTreeSet<BlobId>,
    edits: Vec<(Edited, &'a [Piece])>,
    /// The inodes that may have become orphans, which the owner also notes in memory.
    unnamed: Vec<InodeId>,
}

fn invalid<T>(reason: &str) -> Result<T> {
    Err(Error::Invalid(format!("the change log {reason}")))
}

/// The names that a mutation looks up, each with its directory.
fn names_of(mutation: &Mutation) -> Vec<(InodeId, &[u8])> {
    match mutation {
        Mutation::Create { parent, name, .. }
        | Mutation::Link { parent, name, .. }
        | Mutation::Remove { parent, name, .. } => vec![(*parent, name)],
        Mutation::Rename { parent, name, new_parent, new_name, .. } => {
            vec![(*parent, name), (*new_parent, new_name)]
        }
        _ => Vec::new(),
    }
}

impl Namespace {
    /// Applies as much of a batch as it can, if that follows the change `applied`. Returns the new last change.
    pub(super) async fn apply_log(&mut self, tenure: Tenure, applied: u64, batch: &LogBatch) -> Result<u64> {
        // It is a batch that was applied and not answered, so its blobs may be in use. A sweep finds any that are not.
        if batch.follows != applied {
            return Ok(applied);
        }
        self.check_log(tenure, batch).await?;
        self.prepare_log(batch).await?;

        let mut progress = Progress::default();
        self.delegation.is_applying = true;
        let outcome = self.apply_changes(tenure, batch, &mut progress).await;
        self.delegation.is_applying = false;
        self.edited = None;
        if let Err(error) = outcome {
            for inode in std::mem::take(&mut progress).unnamed {
                self.sessions.orphans.remove(inode);
            }
            if error != Error::Moved {
                return Err(error);
            }
            self.roll_back();
            self.effects = Some(Effects::default());
        }

        for written in &batch.blobs {
            if progress.recorded.contains(&written.blob.id) {
                self.note_new_blob(written.blob.id);
            } else {
                self.discard_unused(written);
            }
        }
        for (edited, pieces) in progress.edits {
            self.note_edit(tenure.session, edited, pieces);
        }
        Ok(applied + progress.changes)
    }

    /// Checks that the batch's blobs are new ones of this writer's, and that its pieces are within them.
    async fn check_log(&mut self, tenure: Tenure, batch: &LogBatch) -> Result<()> {
        if batch.changes.len() > MAX_BATCH_CHANGES {
            return invalid("has too large a batch");
        }
        let pieces = batch.changes.iter().flat_map(|change| match change {
            LoggedChange::Extend { pieces, .. } => &pieces[..],
            LoggedChange::Mutate { .. } => &[],
        });
        self.check_blobs(tenure.writer, &batch.blobs, &Vec::from_iter(pieces.copied())).await
    }

    /// Reads what the batch will look up in two round trips, and finishes the pending edits of the files that it
    /// extends.
    async fn prepare_log(&mut self, batch: &LogBatch) -> Result<()> {
        let mut names = Vec::new();
        let mut wanted = Vec::new();
        let mut extended = BTreeSet::new();
        for change in &batch.changes {
            match change {
                LoggedChange::Mutate { mutation, .. } => match **mutation {
                    Mutation::SetAttr(inode, _) => wanted.push(self.keys.inode(inode)),
                    _ => names.extend(names_of(mutation)),
                },
                LoggedChange::Extend { inode, pieces, .. } => {
                    extended.insert(*inode);
                    let reference =
                        |piece: &Piece| keys::with(&self.keys.references(piece.extent.blob), inode.0);
                    wanted.extend(pieces.iter().map(reference));
                }
            }
        }
        names.retain(|(_, name)| name.len() <= MAX_NAME_BYTES);
        wanted.extend(names.iter().map(|(parent, name)| self.keys.entry(*parent, name)));
        wanted.extend(extended.iter().map(|inode| self.keys.inode(*inode)));
        self.store.prefetch(wanted).await?;

        let mut named = Vec::new();
        for (parent, name) in names {
            named.extend(self.named_inode(parent, name).await?.map(|inode| self.keys.inode(inode)));
        }
        self.store.prefetch(named).await?;

        for id in extended {
            if let Some(mut inode) = self.find_inode(id).await? {
                self.finish_edit(&mut inode).await?;
            }
        }
        Ok(())
    }

    /// The inode that has a name. A name that is too long is for its own change to refuse.
    async fn named_inode(&mut self, parent: InodeId, name: &[u8]) -> Result<Option<InodeId>> {
        if name.len() > MAX_NAME_BYTES {
            return Ok(None);
        }
        Ok(self.store.get::<Entry>(&self.keys.entry(parent, name)).await?.map(|entry| entry.inode))
    }

    async fn apply_changes<'a>(
        &mut self,
        tenure: Tenure,
        batch: &'a LogBatch,
        progress: &mut Progress<'a>,
    ) -> Result<()> {
        for change in &batch.changes {
            if self.store.operation_writes() >= ENOUGH_WRITES {
                break;
            }
            match change {
                LoggedChange::Mutate { time, mutation, created } => {
                    self.now = *time;
                    self.apply_mutation(tenure, mutation, *created, progress).await?;
                }
                LoggedChange::Extend { time, inode, pieces } => {
                    self.now = *time;
                    for written in &batch.blobs {
                        let is_used = pieces.iter().any(|piece| piece.extent.blob == written.blob.id);
                        if is_used && progress.recorded.insert(written.blob.id) {
                            self.record_blob(written).await?;
                        }
                    }
                    let is_narrow = batch.blobs.iter().any(|written| self.is_narrow(&written.blob));
                    let extended = self.extend_file(*inode, pieces).await?;
                    if is_narrow || extended.attr.extents > 1 {
                        self.note_for_compaction(&extended);
                    }
                    progress.edits.extend(self.edited.take().map(|edited| (edited, &pieces[..])));
                }
            }
            progress.changes += 1;
        }
        Ok(())
    }

    /// Applies a change of names or attributes. `created` is the number that the holder gave to a new inode.
    async fn apply_mutation(
        &mut self,
        tenure: Tenure,
        mutation: &Mutation,
        created: Option<InodeId>,
        progress: &mut Progress<'_>,
    ) -> Result<()> {
        match mutation {
            Mutation::Create { .. }
            | Mutation::CreateNameless { .. }
            | Mutation::SetAttr(_, Changes { size: None, .. }) => {}
            Mutation::Link { inode, .. } if self.inode(*inode).await?.attr.links > 0 => {}
            Mutation::Remove { parent, name, .. }
            | Mutation::Rename { new_parent: parent, new_name: name, .. } => {
                progress.unnamed.extend(self.named_inode(*parent, name).await?);
            }
            _ => return invalid("has a change that cannot be logged"),
        }

        let reply = Box::pin(self.mutate(tenure, mutation)).await.map_err(|refusal| refusal.error)?;
        if let (Mutation::Create { .. } | Mutation::CreateNameless { .. }, Reply::Attr(attr)) =
            (mutation, reply)
        {
            progress.unnamed.push(attr.id);
            self.readers.note_interest(tenure.session, attr.id);
            if created != Some(attr.id) {
                return invalid("numbers an inode out of turn");
            }
        }
        Ok(())
    }

    /// Maps pieces that carry a file on from its end. They displace nothing, so they take few writes and free no blob.
    async fn extend_file(&mut self, id: InodeId, pieces: &[Piece]) -> Result<Inode> {
        let mut inode = regular_file(self.find_inode(id).await?)?;
        self.check_in_pool(&inode)?;
        let mut size = inode.attr.size;
        for Piece { extent, .. } in pieces {
            if extent.offset != size || pieces.len() > MAX_WRITE_PIECES {
                return invalid("has a write that does not simply extend its file");
            }
            size = end_of(size, extent.len)?;
        }
        self.change_bytes(&mut inode, size, pieces.iter().map(|piece| piece.extent.into()).collect()).await?;
        Ok(inode)
    }
}
