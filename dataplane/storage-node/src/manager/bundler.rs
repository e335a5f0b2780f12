//! Bundling: moving the small files that [`millrace_metadata::catalog::bundling`] finds into full stripes.
//!
//! The bundler acts on a note once the note has stayed the same for a while. Files that are soon deleted or rewritten
//! are therefore never moved, and neither are the survivors of a bundle whose files are still being deleted.
//!
//! Now and then it also *surveys* every blob of every volume. That finds what no note names: the files that an earlier
//! release stored, those that a deleted snapshot kept in place, and those that were too few to be worth a bundle.
//!
//! It mounts a volume and rewrites files as a client would, so a crash leaves at worst a blob with no record.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::{
    blob::Blob,
    bundle::{self, Arrangement, SHARD_HEADER_BYTES},
    ids::InodeId,
    layout::Layout,
};
use millrace_metadata::catalog::{
    Catalog,
    bundling::{Candidate, Note},
};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Extent,
    metadata::{BUNDLER, PAGE_EXTENTS, Page},
    volume::{Volume, VolumeInfo},
};
use tokio::time::{Instant, sleep};

use crate::{config::Timing, lazy_mount::LazyMount};

/// So many notes are struck together, and their files can share bundles.
const NOTES_AT_ONCE: usize = 64;
/// So many blobs are weighed together. Each may be a bundle with hundreds of files.
const BLOBS_AT_ONCE: usize = 64;
/// Files move only if they will then take at most this much of what they take now, so that moving comes to an end.
const WORTHWHILE_PERCENT: u64 = 95;
/// While clients are busy, the bundler rests this many times as long as it has worked, up to the limit.
const REST_FACTOR: u32 = 4;
const MAX_REST: Duration = Duration::from_secs(10);
/// A new manager's first survey comes after this many times the delay of a note.
const FIRST_SURVEY_DELAYS: u32 = 10;

pub(super) struct Bundler<'a> {
    catalog: &'a Catalog,
    client: &'a Arc<PoolClient>,
    timing: Timing,
    /// The notes that the last pass found, and when each was first seen.
    seen: BTreeMap<Note, Instant>,
    survey_due: Instant,
}

/// The files that are to share the next bundle.
#[derive(Default)]
struct Gathered {
    /// For each file, the extents that are to move.
    files: BTreeMap<InodeId, Page>,
    extents: usize,
    bytes: u64,
    /// What those extents take on the drives now.
    cost_bytes: u64,
}

fn total_len(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.len).sum()
}

impl Gathered {
    fn has_room_for(&self, volume: Layout, candidate: &Candidate) -> bool {
        let len = total_len(&candidate.extents);
        let known = self.files.get(&candidate.attr.id).map_or(&[][..], |page| &page.extents);
        // The file may have changed between two readings of its map.
        let overlaps =
            |old: &Extent| candidate.extents.iter().any(|new| new.clip(old.offset, old.end()).is_some());
        self.extents + candidate.extents.len() <= PAGE_EXTENTS.min(bundle::MAX_FILES)
            && self.bytes + len <= bundle::capacity(volume)
            && bundle::is_small(volume, total_len(known) + len)
            && !known.iter().any(overlaps)
    }

    fn add(&mut self, Candidate { attr, blob, extents, cost_bytes }: Candidate) {
        self.extents += extents.len();
        self.bytes += total_len(&extents);
        self.cost_bytes += cost_bytes;

        let empty = Page { attr, extents: Vec::new(), blobs: Vec::new(), end: u64::MAX };
        let page = self.files.entry(attr.id).or_insert(empty);
        page.blobs.push(blob);
        page.extents.extend(extents);
        page.extents.sort_by_key(|extent| extent.offset);
    }

    fn is_worthwhile(&self, volume: Layout) -> bool {
        let lens = Vec::from_iter(self.files.values().map(|page| total_len(&page.extents)));
        let Arrangement { layout, len, .. } = Arrangement::cheapest(volume, &lens, SHARD_HEADER_BYTES);
        len > 0 && 100 * bundle::cost(layout, len, SHARD_HEADER_BYTES) <= WORTHWHILE_PERCENT * self.cost_bytes
    }
}

/// Work on one volume.
struct Visit<'a> {
    catalog: &'a Catalog,
    client: &'a PoolClient,
    mount: &'a mut LazyMount,
    volume: Volume,
    gathered: Gathered,
    /// When the last rest ended.
    working_since: Instant,
}

impl Visit<'_> {
    /// Gathers the files that should move out of these blobs, and writes each bundle that they fill.
    async fn gather(&mut self, blobs: &[Blob]) -> Result<()> {
        // A Dataset's files are large already, and its readers keep their maps for good.
        if self.volume.spec.is_dataset {
            return Ok(());
        }
        for blobs in blobs.chunks(BLOBS_AT_ONCE) {
            for candidate in self.catalog.bundling_candidates(&self.volume, blobs).await? {
                if !self.gathered.has_room_for(self.volume.spec.layout, &candidate) {
                    self.write_bundle().await?;
                }
                self.gathered.add(candidate);
            }
            self.rest_if_busy().await;
        }
        Ok(())
    }

    /// Moves the files gathered so far, if that saves space.
    async fn write_bundle(&mut self) -> Result<()> {
        let gathered = std::mem::take(&mut self.gathered);
        if gathered.is_worthwhile(self.volume.spec.layout) {
            let fs = self.mount.mount(self.volume.id).await?;
            fs.rebundle(gathered.files.into_values().collect()).await?;
            self.rest_if_busy().await;
        }
        Ok(())
    }

    async fn rest_if_busy(&mut self) {
        if self.client.view().activities().any(|activity| activity.is_busy) {
            sleep(MAX_REST.min(REST_FACTOR * self.working_since.elapsed())).await;
        }
        self.working_since = Instant::now();
    }
}

impl<'a> Bundler<'a> {
    pub fn new(catalog: &'a Catalog, client: &'a Arc<PoolClient>, timing: Timing) -> Self {
        let survey_due = Instant::now() + FIRST_SURVEY_DELAYS * timing.bundling_delay;
        Self { catalog, client, timing, seen: BTreeMap::new(), survey_due }
    }

    /// Acts on the notes that have settled, and surveys the volumes if that is due.
    pub async fn pass(&mut self) -> Result<()> {
        let settled = self.settled_notes().await?;
        let mut mount = LazyMount::new(self.client, BUNDLER);
        let by_volume = settled.chunk_by(|a, b| a.volume == b.volume);
        let rounds = Vec::from_iter(by_volume.flat_map(|notes| notes.chunks(NOTES_AT_ONCE)));
        for notes in rounds {
            if let Err(error) = self.follow_notes(notes, &mut mount).await {
                tracing::debug!(volume = %notes[0].volume, "cannot bundle small files yet: {error:#}");
                mount.unmount().await;
            }
        }
        let outcome = if self.survey_due <= Instant::now() { self.survey(&mut mount).await } else { Ok(()) };
        mount.unmount().await;
        outcome
    }

    /// The notes that have stayed the same for the whole delay, in the order of their volumes.
    async fn settled_notes(&mut self) -> Result<Vec<Note>> {
        let notes = self.catalog.bundling_notes().await?;
        let now = Instant::now();
        self.seen = notes.into_iter().map(|note| (note, *self.seen.get(&note).unwrap_or(&now))).collect();
        let settled = self.seen.iter().filter(|(_, since)| now - **since >= self.timing.bundling_delay);
        Ok(settled.map(|(note, _)| *note).collect())
    }

    fn visit<'b>(&'b self, volume: Volume, mount: &'b mut LazyMount) -> Result<Visit<'b>> {
        let protection = volume.spec.layout.protection;
        anyhow::ensure!(
            self.client.view().has_whole_group(protection),
            "too few drives are up for {protection}"
        );
        let gathered = Gathered::default();
        Ok(Visit {
            catalog: self.catalog,
            client: self.client,
            mount,
            volume,
            gathered,
            working_since: Instant::now(),
        })
    }

    /// Bundles the files of notes of one volume, and strikes the notes.
    async fn follow_notes(&self, notes: &[Note], mount: &mut LazyMount) -> Result<()> {
        match self.catalog.volume(notes[0].volume).await {
            Ok(VolumeInfo { volume, .. }) => {
                let mut visit = self.visit(volume, mount)?;
                // Two notes may cover the same blob.
                let mut blobs = Vec::new();
                for &note in notes {
                    blobs.extend(self.catalog.noted_blobs(note).await?);
                }
                blobs.sort_by_key(|blob| blob.id);
                blobs.dedup_by_key(|blob| blob.id);
                visit.gather(&blobs).await?;
                visit.write_bundle().await?;
            }
            Err(MetadataError::NoSuchVolume) => {}
            Err(error) => return Err(error.into()),
        }
        for &note in notes {
            self.catalog.strike_bundling_note(note).await?;
        }
        Ok(())
    }

    /// Looks at every blob. A volume that cannot be surveyed now waits for the next survey.
    async fn survey(&mut self, mount: &mut LazyMount) -> Result<()> {
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            let id = volume.id;
            if let Err(error) = self.survey_volume(volume, mount).await {
                tracing::debug!(volume = %id, "cannot bundle small files yet: {error:#}");
                mount.unmount().await;
            }
        }
        self.survey_due = Instant::now() + self.timing.sweep_interval;
        Ok(())
    }

    async fn survey_volume(&self, volume: Volume, mount: &mut LazyMount) -> Result<()> {
        let id = volume.id;
        let mut visit = self.visit(volume, mount)?;
        let mut after = None;
        while let blobs @ [.., last] = &self.catalog.blobs_of(id, after).await?[..] {
            visit.gather(blobs).await?;
            after = Some(last.id);
        }
        visit.write_bundle().await
    }
}
