//! Finding the blobs that are worth writing again: those that are mostly dead, too small for their parity, or
//! narrower than their volume's protection.
//!
//! An owner notes each file that a change may have left so. The manager later weighs the file's blobs here, reading
//! the engine directly, and has their live bytes rewritten. A plan that is out of date does no harm, since a rewrite
//! commits only where the file has not changed.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{
    blob::Blob,
    bundle::{self, SHARD_HEADER_BYTES},
    ids::{BlobId, InodeId, VolumeId},
    layout::Layout,
};
use millrace_engine::{Batch, Key, Value, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    inode::{Attr, Extent},
};
use serde::{Deserialize, Serialize};

use super::{Catalog, bundling};
use crate::{keys, layers::Layers, records::Inode};

const PAGE: usize = 512;
/// A file is rewritten when its blobs take this much of what its live bytes need. Rewriting at a lower figure would
/// cost a file that is overwritten at random more than five times its writes.
const FILE_PERCENT: u64 = 120;
/// The blobs that are then rewritten are those above this.
const BLOB_PERCENT: u64 = 110;
/// A blob is rewritten only if that saves a byte for every so many that it writes.
const WRITTEN_PER_SAVED: u64 = 5;

/// A file that is to be looked at. A later change to its bytes makes a different note.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub volume: VolumeId,
    pub inode: InodeId,
    pub data_version: u64,
}

impl Note {
    pub(crate) fn key(&self) -> Key {
        keys::compaction(self.volume, self.inode)
    }
}

#[derive(Default)]
pub struct Plan {
    /// The blobs whose extents are to be rewritten.
    pub blobs: BTreeSet<BlobId>,
    /// The blobs that something else has too, and that may be bundles with little left in them.
    pub shared: BTreeSet<BlobId>,
    /// What the file's own blobs take on the drives.
    pub stored_bytes: u64,
    /// Whether the file cannot be rewritten yet, or not wholly.
    pub must_wait: bool,
}

/// Whether a blob takes much more than `live_bytes` would as part of a large one.
pub(crate) fn is_wasteful(blob: &Blob, live_bytes: u64) -> bool {
    100 * blob.layout.protection.usable(blob.layout.stored_bytes(blob.len)) > BLOB_PERCENT * live_bytes
}

/// A blob that takes much more than its live bytes need.
struct Wasteful {
    id: BlobId,
    live_bytes: u64,
    cost_bytes: u64,
}

/// Leaves out the largest blobs for as long as rewriting them with the rest would save little. Otherwise, each look at
/// a log would write the log's last, short stripe again for the sake of a few new bytes.
fn worth_rewriting(layout: Layout, mut blobs: Vec<Wasteful>) -> Vec<Wasteful> {
    blobs.sort_by_key(|blob| (blob.live_bytes, blob.id));
    let cost = |len| bundle::cost(layout, len, SHARD_HEADER_BYTES);
    let mut total: u64 = blobs.iter().map(|blob| blob.live_bytes).sum();
    while let Some(&Wasteful { live_bytes, cost_bytes, .. }) = blobs.last() {
        let saved = cost_bytes.saturating_sub(cost(total) - cost(total - live_bytes));
        if WRITTEN_PER_SAVED * saved >= live_bytes {
            break;
        }
        total -= live_bytes;
        blobs.pop();
    }
    blobs
}

impl Catalog {
    pub async fn compaction_notes(&self, after: Option<Note>) -> Result<Vec<Note>> {
        let mut range = keys::under(keys::COMPACTIONS);
        if let Some(after) = after {
            range.start = successor(&after.key());
        }
        Ok(self.engine.records(range, PAGE).await?.into_iter().map(|(_, note)| note).collect())
    }

    /// Removes the note, unless the file has changed again.
    pub async fn strike_note(&self, note: Note) -> Result<()> {
        let mut batch = Batch::default();
        batch.guard(note.key(), Some(millrace_core::record::stored(&note))).delete(note.key());
        self.engine.commit(batch).await.map(drop)
    }

    /// Has the bundler look at blobs that the file shares, since the file's change may have left them wasteful.
    pub async fn pass_on(&self, note: Note, shared: &BTreeSet<BlobId>) -> Result<()> {
        for page in Vec::from_iter(shared).chunks(PAGE) {
            let mut batch = Batch::default();
            for &&blob in page {
                let passed = bundling::Note::of_blob(note.volume, blob, note.data_version);
                batch.put(passed.key(), &passed);
            }
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    /// Notes a file if it has blobs that are worth rewriting. A blob can become so with no change to the file, as when
    /// the file is the last one left in a bundle. A damaged file is passed over.
    pub async fn note_if_wasteful(&self, volume: VolumeId, file: &Attr) -> Result<()> {
        let note = Note { volume, inode: file.id, data_version: file.data_version };
        match self.plan_compaction(note, |_| true).await {
            Ok(plan) if !plan.blobs.is_empty() => {
                // A note that is there already may be of a later change.
                let mut batch = Batch::default();
                batch.guard(note.key(), None).put(note.key(), &note);
                self.engine.commit(batch).await.map(drop)
            }
            Err(error @ Error::Unavailable(_)) => Err(error),
            Ok(_) | Err(_) => Ok(()),
        }
    }

    /// `can_write` says whether the pool can take whole stripes of a layout.
    pub async fn plan_compaction(&self, note: Note, can_write: impl Fn(Layout) -> bool) -> Result<Plan> {
        let namespace = keys::namespace(note.volume);
        let volume = match self.volume(note.volume).await {
            Err(Error::NoSuchVolume) => return Ok(Plan::default()),
            other => other?.volume,
        };
        let layers = self.layers(note.volume).await?;
        let inode = layers.record::<Inode>(&namespace.inode(note.inode)).await?;
        let Some(inode) = inode.filter(|inode| inode.attr.links > 0) else { return Ok(Plan::default()) };
        let (layout, _) = volume.spec.striped(inode.attr.striping);
        if inode.attr.ownership.exists() || !inode.pending.is_empty() || !can_write(layout) {
            return Ok(Plan { must_wait: true, ..Plan::default() });
        }

        let mut plan = Plan::default();
        let mut live_bytes = 0;
        let mut wasteful = Vec::new();
        for page in Vec::from_iter(live_bytes_of(&layers, namespace, note.inode).await?).chunks(PAGE) {
            let records =
                layers.get_many(&Vec::from_iter(page.iter().map(|(id, _)| namespace.blob(*id)))).await?;
            for (&(id, live), record) in page.iter().zip(records) {
                let Some(blob) = decode::<Blob>(record.as_deref())?.filter(|blob| !blob.is_archived()) else {
                    continue;
                };
                let is_narrow = blob.layout.protection != layout.protection;
                // A second copy of a blob that something else keeps would only take more space.
                if (is_narrow || is_wasteful(&blob, live)) && self.is_shared(&layers, namespace, id).await? {
                    plan.shared.insert(id);
                    continue;
                }
                plan.stored_bytes += blob.layout.stored_bytes(blob.len);
                live_bytes += live;
                if is_narrow {
                    plan.blobs.insert(id);
                } else if is_wasteful(&blob, live) {
                    let cost_bytes = bundle::cost(blob.layout, blob.len, SHARD_HEADER_BYTES);
                    wasteful.push(Wasteful { id, live_bytes: live, cost_bytes });
                }
            }
        }
        if 100 * plan.stored_bytes > FILE_PERCENT * layout.stored_bytes(live_bytes) {
            plan.blobs.extend(worth_rewriting(layout, wasteful).iter().map(|blob| blob.id));
        }
        Ok(plan)
    }

    /// Whether another file or another volume has the blob too.
    async fn is_shared(&self, layers: &Layers, namespace: keys::NamespaceKeys, blob: BlobId) -> Result<bool> {
        let files = layers.scan(keys::under(&namespace.references(blob)), 2).await?;
        Ok(files.len() > 1 || self.are_lent(layers, namespace, &[blob]).await?.contains(&true))
    }

    /// For each of a volume's blobs, whether another volume has it too.
    pub(super) async fn are_lent(
        &self,
        layers: &Layers,
        namespace: keys::NamespaceKeys,
        blobs: &[BlobId],
    ) -> Result<Vec<bool>> {
        let mut scans = Vec::new();
        for &blob in blobs {
            scans.push((keys::under(&namespace.blob(blob)), 1));
            scans.push((keys::under(&keys::with_blob(keys::BORROWED, blob)), 2));
            scans.push((
                keys::under(&keys::namespace(blob.volume).blob(blob)),
                usize::from(blob.volume != namespace.volume),
            ));
        }
        let found = if scans.is_empty() { Vec::new() } else { self.engine.scan_many(&scans).await? };
        let is_lent = |(blob, [own, borrowers, home]): (&BlobId, &[Vec<(Key, Value)>; 3])| {
            // With no record of its own, the volume has the blob from its base.
            let is_a_copys = own.first().is_none_or(|(_, record)| layers.is_pinned(record));
            is_a_copys || !home.is_empty() || borrowers.len() > usize::from(blob.volume != namespace.volume)
        };
        Ok(blobs.iter().zip(found.as_chunks().0).map(is_lent).collect())
    }
}

/// How much of each blob the file uses.
async fn live_bytes_of(
    layers: &Layers,
    namespace: keys::NamespaceKeys,
    inode: InodeId,
) -> Result<BTreeMap<BlobId, u64>> {
    let mut range = keys::under(&namespace.extents(inode));
    let mut live = BTreeMap::new();
    loop {
        let page = layers.records::<Extent>(range.clone(), PAGE).await?;
        for (_, extent) in &page {
            *live.entry(extent.blob).or_default() += extent.len;
        }
        let Some((last, _)) = page.get(PAGE - 1) else { return Ok(live) };
        range.start = successor(last);
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::WriterId;

    use super::*;

    /// How many bytes are rewritten of blobs with these lengths, in which nothing is dead.
    fn rewritten(lens: &[u64]) -> u64 {
        let layout = Layout::new("4+2".parse().unwrap());
        let blob = |(serial, &len)| Wasteful {
            id: BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial },
            live_bytes: len,
            cost_bytes: bundle::cost(layout, len, SHARD_HEADER_BYTES),
        };
        worth_rewriting(layout, (0..).zip(lens).map(blob).collect()).iter().map(|blob| blob.live_bytes).sum()
    }

    #[test]
    fn the_short_stripe_of_a_log_is_rewritten_only_with_enough_new_bytes() {
        assert_eq!(rewritten(&[2 << 20, 100, 100, 100]), 300);
        assert_eq!(rewritten(&[2 << 20, 100]), 0);
        assert_eq!(rewritten(&[2 << 20, 1 << 20, 1 << 20]), 4 << 20);
    }
}
