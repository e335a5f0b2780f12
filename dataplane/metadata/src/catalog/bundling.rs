//! Finding the small files that are worth moving into a new bundle: those that have a blob to themselves, and the
//! survivors of a bundle that has become wasteful.
//!
//! An owner notes where to look. One note covers a *run* of a writer's consecutive blobs, so that small files cost the
//! engine next to no keys for it, or a single blob that a file has left. The manager weighs the blobs here, reading the
//! engine directly. A note is only a hint, and a finding that is out of date does no harm, since a file moves only if
//! its extents are still in place.
//!
//! A blob or a file whose records are damaged is passed over, so that it holds up no other. It is for `fsck` to report.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use millrace_core::{
    blob::Blob,
    bundle::{self, SHARD_HEADER_BYTES, is_small},
    ids::{BlobId, InodeId, VolumeId},
    layout::{DEFAULT_CELL_BYTES, Layout},
    record,
};
use millrace_engine::{Batch, Key, Value, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    inode::{Attr, Extent},
    metadata::PAGE_EXTENTS,
    volume::Volume,
};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{keys, layers::Layers, records::Inode};

/// How many blobs one note of new blobs covers.
const RUN_BLOBS: u64 = 256;
/// How many blobs one page of a survey has.
const SURVEY_PAGE: usize = 512;
/// A blob's files move out when the blob takes this much of what their bytes would take in full stripes.
const WASTEFUL_PERCENT: u64 = 120;
/// A blob that so many files use has been copied many times over, and is left as it is.
const MAX_REFERENCES: usize = 4 * bundle::MAX_FILES;

/// Blobs that are to be looked at: `count` consecutive ones of one writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Note {
    pub volume: VolumeId,
    pub first: BlobId,
    pub count: u64,
    /// A number that makes a later note of the same blobs a different note.
    pub version: u64,
}

impl Note {
    pub(crate) fn of_run(volume: VolumeId, blob: BlobId, version: u64) -> Self {
        let first = BlobId { serial: blob.serial - blob.serial % RUN_BLOBS, ..blob };
        Self { volume, first, count: RUN_BLOBS, version }
    }

    pub(crate) fn of_blob(volume: VolumeId, blob: BlobId, version: u64) -> Self {
        Self { volume, first: blob, count: 1, version }
    }

    /// Whether the note is of new blobs, and not of one that a file has left.
    pub fn is_of_run(&self) -> bool {
        self.count > 1
    }

    /// What all versions of the note have in common.
    pub fn key(&self) -> Key {
        keys::bundling(self.volume, self.first, self.count)
    }
}

/// What one file has in a wasteful blob.
pub struct Candidate {
    pub attr: Attr,
    pub blob: Blob,
    /// In the file's order. They are few, and their bytes are together [small](is_small), unless the volume is a clone
    /// with smaller cells than the volume in which they were bundled.
    pub extents: Vec<Extent>,
    /// The file's share of what the blob takes on the drives.
    pub cost_bytes: u64,
}

impl Candidate {
    /// Whether the extents can go into a bundle of a volume with this layout. If not, they need a blob of their own.
    pub fn is_small(&self, volume: Layout) -> bool {
        is_small(volume, total_len(&self.extents))
    }

    /// How much of the volume's usable space the extents need once they have moved.
    fn needed_bytes(&self, volume: Layout) -> u64 {
        let len = total_len(&self.extents);
        if self.is_small(volume) {
            return len;
        }
        volume.protection.usable(bundle::cost(volume, len, SHARD_HEADER_BYTES))
    }
}

/// What should become of the files of some blobs.
pub struct Findings {
    /// The files that should move out.
    pub candidates: Vec<Candidate>,
    /// The large files that have one of the blobs to themselves, and may use little of it. They are for compaction.
    pub large_files: Vec<Attr>,
}

/// Some of a volume's blobs, in the order of their ids.
pub struct SurveyPage {
    pub blobs: Vec<Blob>,
    /// Where the next page begins, unless this is the last.
    pub next: Option<Key>,
}

/// A blob, and the files that refer to it.
struct Used<'a> {
    blob: &'a Blob,
    files: Vec<InodeId>,
}

/// A file's attributes and all of its extents.
struct FileMap {
    attr: Attr,
    extents: Vec<Extent>,
}

fn total_len(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.len).sum()
}

fn sound_blobs(records: &[(Key, Value)]) -> Vec<Blob> {
    records.iter().filter_map(|(_, value)| record::decode(value).ok()).collect()
}

/// A candidate for each of a blob's files, if the blob is wasteful and all of them can move. Bytes that two files share
/// count twice, since they would be stored twice.
fn weigh(
    volume: Layout,
    Used { blob, files }: &Used,
    maps: &BTreeMap<InodeId, FileMap>,
) -> Option<Vec<Candidate>> {
    let mut candidates = Vec::new();
    for file in files {
        let FileMap { attr, extents } = maps.get(file)?;
        let extents = Vec::from_iter(extents.iter().filter(|extent| extent.blob == blob.id).copied());
        let is_small_anywhere = total_len(&extents) < DEFAULT_CELL_BYTES.into();
        if extents.is_empty() || extents.len() > PAGE_EXTENTS || !is_small_anywhere {
            return None;
        }
        candidates.push(Candidate { attr: *attr, blob: (*blob).clone(), extents, cost_bytes: 0 });
    }

    let live_bytes: u64 = candidates.iter().map(|candidate| total_len(&candidate.extents)).sum();
    let cost_bytes = bundle::cost(blob.layout, blob.len, SHARD_HEADER_BYTES);
    for candidate in &mut candidates {
        candidate.cost_bytes = cost_bytes * total_len(&candidate.extents) / live_bytes.max(1);
    }
    let needed_bytes: u64 = candidates.iter().map(|candidate| candidate.needed_bytes(volume)).sum();
    (100 * volume.protection.usable(cost_bytes) > WASTEFUL_PERCENT * needed_bytes).then_some(candidates)
}

impl Catalog {
    pub async fn bundling_notes(&self) -> Result<Vec<Note>> {
        self.engine.all(keys::under(keys::BUNDLINGS)).await
    }

    /// Removes the note, unless its blobs have been noted again.
    pub async fn strike_bundling_note(&self, note: Note) -> Result<()> {
        let mut batch = Batch::default();
        batch.guard(note.key(), Some(record::stored(&note))).delete(note.key());
        self.engine.commit(batch).await.map(drop)
    }

    /// The records of the blobs that a note covers.
    pub async fn noted_blobs(&self, Note { volume, first, count, .. }: Note) -> Result<Vec<Blob>> {
        let namespace = keys::namespace(volume);
        let end = BlobId { serial: first.serial.saturating_add(count), ..first };
        let records =
            self.engine.scan(namespace.blob(first)..namespace.blob(end), RUN_BLOBS as usize).await?;
        Ok(sound_blobs(&records))
    }

    /// The page of a volume's blobs that begins at `start`, or else the first.
    pub async fn survey_page(&self, volume: VolumeId, start: Option<Key>) -> Result<SurveyPage> {
        let all = keys::under(&keys::namespace(volume).blobs());
        let records = self.engine.scan(start.unwrap_or(all.start)..all.end, SURVEY_PAGE).await?;
        let next = records.get(SURVEY_PAGE - 1).map(|(key, _)| successor(key));
        Ok(SurveyPage { blobs: sound_blobs(&records), next })
    }

    /// Finds the files that should move out of these blobs. It takes a few round trips, so give it some dozens at a time.
    pub async fn weigh_blobs(&self, volume: &Volume, blobs: &[Blob]) -> Result<Findings> {
        let namespace = keys::namespace(volume.id);
        let layout = volume.spec.layout;
        // Narrow blobs are for compaction. Padding never doubles a bundle.
        let may_move = |blob: &&Blob| {
            !blob.is_archived()
                && blob.layout.protection == layout.protection
                && blob.len <= 2 * bundle::MAX_BYTES
        };
        let blobs = Vec::from_iter(blobs.iter().filter(may_move));
        let layers = self.layers(volume.id).await?;
        let mut used = self.used_here_alone(&layers, namespace, &blobs).await?;

        let files = BTreeSet::from_iter(used.iter().flat_map(|used| &used.files).copied());
        let attrs = Self::movable_files(&layers, namespace, files).await?;
        let mut large_files = Vec::new();
        used.retain(|Used { blob, files }| match files[..] {
            [only] => match attrs.get(&only) {
                Some(attr) if !is_small(layout, attr.stored_bytes) => {
                    let is_whole_blob = attr.extents == 1 && attr.stored_bytes == blob.len;
                    large_files.extend((!is_whole_blob).then_some(*attr));
                    false
                }
                found => found.is_some(),
            },
            _ => files.iter().all(|file| attrs.contains_key(file)),
        });

        let wanted = used.iter().flat_map(|used| &used.files).filter_map(|file| attrs.get(file));
        let maps = Self::file_maps(&layers, namespace, wanted.copied().collect()).await?;
        let candidates = used.iter().filter_map(|used| weigh(layout, used, &maps)).flatten().collect();
        Ok(Findings { candidates, large_files })
    }

    /// The files of each blob that no other volume has. A second copy of any other blob would only take more space.
    async fn used_here_alone<'a>(
        &self,
        layers: &Layers,
        namespace: keys::NamespaceKeys,
        blobs: &[&'a Blob],
    ) -> Result<Vec<Used<'a>>> {
        let are_lent =
            self.are_lent(layers, namespace, &Vec::from_iter(blobs.iter().map(|blob| blob.id))).await?;
        let alone =
            Vec::from_iter(blobs.iter().zip(are_lent).filter(|(_, is_lent)| !is_lent).map(|(blob, _)| *blob));
        let scans = Vec::from_iter(
            alone.iter().map(|blob| (keys::under(&namespace.references(blob.id)), MAX_REFERENCES)),
        );

        let mut used = Vec::new();
        for (blob, references) in alone.into_iter().zip(layers.scan_many(&scans).await?) {
            if (1..MAX_REFERENCES).contains(&references.len()) {
                let ids = references.iter().filter_map(|(key, _)| key.last_chunk());
                used.push(Used { blob, files: ids.map(|id| InodeId(u64::from_be_bytes(*id))).collect() });
            }
        }
        Ok(used)
    }

    /// The attributes of those files whose extents can move now.
    async fn movable_files(
        layers: &Layers,
        namespace: keys::NamespaceKeys,
        files: BTreeSet<InodeId>,
    ) -> Result<BTreeMap<InodeId, Attr>> {
        let wanted = Vec::from_iter(files.into_iter().map(|file| namespace.inode(file)));
        let mut attrs = BTreeMap::new();
        for page in wanted.chunks(MAX_REFERENCES) {
            for value in layers.get_many(page).await? {
                if let Ok(Some(Inode { attr, pending, .. })) = decode(value.as_deref())
                    && pending.is_empty()
                    && !attr.ownership.exists()
                {
                    attrs.insert(attr.id, attr);
                }
            }
        }
        Ok(attrs)
    }

    /// The maps of files. Most have one extent, whose key follows from the file's size, and those are read together.
    async fn file_maps(
        layers: &Layers,
        namespace: keys::NamespaceKeys,
        files: Vec<Attr>,
    ) -> Result<BTreeMap<InodeId, FileMap>> {
        let mut maps = BTreeMap::new();
        let simple = Vec::from_iter(files.iter().filter(|attr| attr.extents == 1));
        for page in simple.chunks(MAX_REFERENCES) {
            let wanted =
                Vec::from_iter(page.iter().map(|attr| keys::with(&namespace.extents(attr.id), attr.size)));
            for (&&attr, value) in page.iter().zip(layers.get_many(&wanted).await?) {
                if let Ok(Some(extent)) = decode(value.as_deref()) {
                    maps.insert(attr.id, FileMap { attr, extents: vec![extent] });
                }
            }
        }
        for attr in files {
            if let Entry::Vacant(vacant) = maps.entry(attr.id) {
                match layers.all(keys::under(&namespace.extents(attr.id))).await {
                    Ok(extents) => _ = vacant.insert(FileMap { attr, extents }),
                    Err(error @ Error::Unavailable(_)) => return Err(error),
                    Err(error) => tracing::debug!(inode = %attr.id, %error, "cannot bundle a file"),
                }
            }
        }
        Ok(maps)
    }
}
