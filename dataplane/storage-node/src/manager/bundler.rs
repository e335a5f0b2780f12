//! Bundling: moving the small files that [`millrace_metadata::catalog::bundling`] finds into full stripes.
//!
//! The bundler acts on a note once the note has stayed the same for a while. Files that are soon deleted or rewritten
//! are therefore never moved, and neither are the survivors of a bundle whose files are still being deleted. A steady
//! writer's note never stays the same, so the bundler also acts on a note of new blobs that has waited twice as long.
//!
//! Now and then it also *surveys* every blob of every volume. That finds what no note names: the files that an earlier
//! release stored, those that a deleted snapshot kept in place, and those that were too few to be worth a bundle.
//! Each pass does a bounded part of a survey, so that notes do not wait for it. The volumes take turns, and one whose
//! turn fails repeats that turn later.
//!
//! It mounts a volume and rewrites files as a client would, so a crash leaves at worst a blob with no record.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::{
    blob::Blob,
    bundle::{self, Arrangement, SHARD_HEADER_BYTES},
    ids::{InodeId, VolumeId},
    layout::Layout,
};
use millrace_engine::Key;
use millrace_metadata::catalog::{
    Catalog,
    bundling::{Candidate, Findings, Note, SurveyPage},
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
/// A note of new blobs that keeps changing is acted on after this many times the delay.
const OVERDUE_DELAYS: u32 = 2;
/// The most pages of blobs that one pass surveys. It begins no page once it has surveyed for the delay of a note.
const SURVEY_PAGES: usize = 32;

pub(super) struct Bundler<'a> {
    catalog: &'a Catalog,
    client: &'a Arc<PoolClient>,
    timing: Timing,
    /// The notes that the last pass found, by their keys.
    seen: BTreeMap<Key, Seen>,
    survey_due: Instant,
    /// The volumes whose survey is not finished, in the order of their turns.
    unsurveyed: VecDeque<Cursor>,
}

struct Seen {
    note: Note,
    /// When this version of the note was first seen.
    unchanged_since: Instant,
    /// When any version was first seen, or was last overdue.
    waiting_since: Instant,
}

/// A note that is to be acted on.
#[derive(Clone, Copy)]
struct Due {
    note: Note,
    /// Only a settled note is struck. A fresh one stands also for the blobs that are committed just after it.
    is_settled: bool,
}

/// How far the survey of a volume has come.
struct Cursor {
    volume: VolumeId,
    /// Where the next page begins, unless it is the first.
    start: Option<Key>,
}

/// What one pass may still spend on surveys.
struct Allowance {
    pages: usize,
    until: Instant,
}

impl Allowance {
    fn is_spent(&self) -> bool {
        self.pages == 0 || self.until < Instant::now()
    }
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
    /// A bundle is committed by one part of the volume, so each part has its own.
    gathered: BTreeMap<u8, Gathered>,
    /// The large files that have been weighed for compaction. Each may have many blobs.
    weighed: BTreeSet<InodeId>,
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
            let Findings { candidates, large_files } = self.catalog.weigh_blobs(&self.volume, blobs).await?;
            for file in large_files {
                if self.weighed.insert(file.id) {
                    self.catalog.note_if_wasteful(self.volume.id, &file).await?;
                }
            }
            for candidate in candidates {
                if !candidate.is_small(self.volume.spec.layout) {
                    self.move_alone(&candidate).await?;
                    continue;
                }
                let part = self.volume.division.home(candidate.attr.id);
                if !self.gathered.entry(part).or_default().has_room_for(self.volume.spec.layout, &candidate) {
                    self.write_bundle(part).await?;
                }
                self.gathered.entry(part).or_default().add(candidate);
            }
            self.rest_if_busy().await;
        }
        Ok(())
    }

    /// Moves extents that are too long for this volume's bundles into a blob of their own. Like a bundle, it passes over
    /// a file that has changed or cannot be read.
    async fn move_alone(&mut self, Candidate { attr, blob, .. }: &Candidate) -> Result<()> {
        let fs = self.mount.mount(self.volume.id).await?;
        if let Err(error) = fs.relocate(attr.id, &BTreeSet::from([blob.id])).await {
            tracing::debug!(volume = %self.volume.id, inode = %attr.id, %error, "left a file in its bundle");
        }
        Ok(())
    }

    async fn write_bundles(&mut self) -> Result<()> {
        while let Some(&part) = self.gathered.keys().next() {
            self.write_bundle(part).await?;
        }
        Ok(())
    }

    /// Moves the files of one part that have been gathered so far, if that saves space.
    async fn write_bundle(&mut self, part: u8) -> Result<()> {
        let gathered = self.gathered.remove(&part).unwrap_or_default();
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
        Self { catalog, client, timing, seen: BTreeMap::new(), survey_due, unsurveyed: VecDeque::new() }
    }

    /// Acts on the notes that are due, and does a part of any survey.
    pub async fn pass(&mut self) -> Result<()> {
        let due = self.due_notes().await?;
        let mut mount = LazyMount::new(self.client, BUNDLER);
        let by_volume = due.chunk_by(|a, b| a.note.volume == b.note.volume);
        let rounds = Vec::from_iter(by_volume.flat_map(|notes| notes.chunks(NOTES_AT_ONCE)));
        for notes in rounds {
            if let Err(error) = self.follow_notes(notes, &mut mount).await {
                tracing::debug!(volume = %notes[0].note.volume, "cannot bundle small files yet: {error:#}");
                mount.unmount().await;
            }
        }
        let outcome = self.survey(&mut mount).await;
        mount.unmount().await;
        outcome
    }

    /// The notes that have stayed the same for the whole delay or are overdue, in the order of their volumes.
    async fn due_notes(&mut self) -> Result<Vec<Due>> {
        let notes = self.catalog.bundling_notes().await?;
        let now = Instant::now();
        let delay = self.timing.bundling_delay;
        let earlier = std::mem::take(&mut self.seen);
        let mut due = Vec::new();
        for note in notes {
            let old = earlier.get(&note.key());
            let unchanged_since = old.filter(|old| old.note == note).map_or(now, |old| old.unchanged_since);
            let mut waiting_since = old.map_or(now, |old| old.waiting_since);
            let is_settled = now - unchanged_since >= delay;
            if is_settled || (note.is_of_run() && now - waiting_since >= OVERDUE_DELAYS * delay) {
                due.push(Due { note, is_settled });
                waiting_since = now;
            }
            self.seen.insert(note.key(), Seen { note, unchanged_since, waiting_since });
        }
        Ok(due)
    }

    fn visit<'b>(&'b self, volume: Volume, mount: &'b mut LazyMount) -> Result<Visit<'b>> {
        let protection = volume.spec.layout.protection;
        anyhow::ensure!(
            self.client.view().has_whole_group(protection),
            "too few drives are up for {protection}"
        );
        let gathered = BTreeMap::new();
        Ok(Visit {
            catalog: self.catalog,
            client: self.client,
            mount,
            volume,
            gathered,
            weighed: BTreeSet::new(),
            working_since: Instant::now(),
        })
    }

    /// Bundles the files of notes of one volume, and strikes those that have settled.
    async fn follow_notes(&self, notes: &[Due], mount: &mut LazyMount) -> Result<()> {
        match self.catalog.volume(notes[0].note.volume).await {
            Ok(VolumeInfo { volume, .. }) => {
                let mut visit = self.visit(volume, mount)?;
                // Two notes may cover the same blob.
                let mut blobs = Vec::new();
                for due in notes {
                    blobs.extend(self.catalog.noted_blobs(due.note).await?);
                }
                blobs.sort_by_key(|blob| blob.id);
                blobs.dedup_by_key(|blob| blob.id);
                visit.gather(&blobs).await?;
                visit.write_bundles().await?;
            }
            Err(MetadataError::NoSuchVolume) => {}
            Err(error) => return Err(error.into()),
        }
        for due in notes.iter().filter(|due| due.is_settled) {
            self.catalog.strike_bundling_note(due.note).await?;
        }
        Ok(())
    }

    /// Begins a survey if one is due, and gives each unfinished volume at most one turn, while the allowance lasts.
    async fn survey(&mut self, mount: &mut LazyMount) -> Result<()> {
        if self.survey_due <= Instant::now() {
            self.begin_survey().await?;
        }
        let mut allowance =
            Allowance { pages: SURVEY_PAGES, until: Instant::now() + self.timing.bundling_delay };
        let mut turns = self.unsurveyed.len();
        while turns > 0
            && !allowance.is_spent()
            && let Some(cursor) = self.unsurveyed.pop_front()
        {
            turns -= 1;
            match self.take_turn(&cursor, &mut allowance, mount).await {
                Ok(rest) => self.unsurveyed.extend(rest),
                Err(error) => {
                    tracing::debug!(volume = %cursor.volume, "cannot bundle small files yet: {error:#}");
                    mount.unmount().await;
                    self.unsurveyed.push_back(cursor);
                }
            }
        }
        Ok(())
    }

    /// Queues every volume that may have bundles. One that the last survey has not finished keeps its cursor.
    async fn begin_survey(&mut self) -> Result<()> {
        let unfinished = BTreeSet::from_iter(self.unsurveyed.iter().map(|cursor| cursor.volume));
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            if !volume.spec.is_dataset && !unfinished.contains(&volume.id) {
                self.unsurveyed.push_back(Cursor { volume: volume.id, start: None });
            }
        }
        self.survey_due = Instant::now() + self.timing.sweep_interval;
        Ok(())
    }

    /// Surveys at least one page of a volume, and returns where to go on from unless the volume is finished.
    async fn take_turn(
        &self,
        cursor: &Cursor,
        allowance: &mut Allowance,
        mount: &mut LazyMount,
    ) -> Result<Option<Cursor>> {
        let volume = match self.catalog.volume(cursor.volume).await {
            Err(MetadataError::NoSuchVolume) => return Ok(None),
            found => found?.volume,
        };
        let mut visit = self.visit(volume, mount)?;
        let mut start = cursor.start.clone();
        loop {
            allowance.pages -= 1;
            let SurveyPage { blobs, next } = self.catalog.survey_page(cursor.volume, start).await?;
            visit.gather(&blobs).await?;
            if next.is_none() || allowance.is_spent() {
                visit.write_bundles().await?;
                return Ok(next.map(|next| Cursor { volume: cursor.volume, start: Some(next) }));
            }
            start = next;
        }
    }
}
