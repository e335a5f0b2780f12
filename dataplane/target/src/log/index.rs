//! What the shard log knows in memory: where each record is, and what each segment is used for. Nothing here does I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use millrace_core::ids::BlobId;
use tokio::time::Instant;

use super::record::{Placed, Record};
use crate::backend::BlobFile;

/// A segment is *sparse* if its records take less of it than this.
const LEAST_LIVE_PERCENT: u64 = 75;

/// One file of the log.
pub(crate) struct Segment {
    pub number: u64,
    pub bytes: u64,
    pub file: Arc<dyn BlobFile>,
}

/// A durable record.
pub(crate) struct Entry {
    pub record: Record,
    pub(super) segment: Arc<Segment>,
    pub(super) offset: u64,
}

impl Entry {
    pub(super) fn blob(&self) -> BlobId {
        self.record.header.shard.blob
    }
}

/// The segment that is being appended to, and where its next record goes.
#[derive(Clone)]
pub(super) struct Head {
    pub segment: Arc<Segment>,
    pub offset: u64,
}

impl Head {
    pub fn room_bytes(&self) -> u64 {
        self.segment.bytes - self.offset
    }
}

/// Whether a segment may be written again once it is empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reuse {
    Allowed,
    /// A write to the segment has failed, or an earlier process may have left one in flight.
    Never,
}

struct Use {
    segment: Arc<Segment>,
    reuse: Reuse,
    records: usize,
    /// What those records take.
    live_bytes: u64,
    /// When the segment was made, or last lost a record.
    changed: Instant,
    /// Whether its records are being moved out because it is sparse.
    is_emptying: bool,
}

impl Use {
    fn is_sparse(&self) -> bool {
        self.records > 0 && 100 * self.live_bytes < LEAST_LIVE_PERCENT * self.segment.bytes
    }
}

#[derive(Default)]
pub(super) struct Index {
    entries: BTreeMap<BlobId, Arc<Entry>>,
    /// The segments, with the one that was written longest ago first.
    segments: VecDeque<Use>,
    head: Option<Head>,
}

impl Index {
    pub fn get(&self, blob: BlobId) -> Option<Arc<Entry>> {
        self.entries.get(&blob).cloned()
    }

    pub fn blobs(&self) -> impl Iterator<Item = BlobId> {
        self.entries.keys().copied()
    }

    pub fn segments(&self) -> Vec<Arc<Segment>> {
        self.segments.iter().map(|used| used.segment.clone()).collect()
    }

    pub fn add_segment(&mut self, segment: Arc<Segment>, reuse: Reuse) {
        self.segments.push_back(Use {
            segment,
            reuse,
            records: 0,
            live_bytes: 0,
            changed: Instant::now(),
            is_emptying: false,
        });
    }

    /// Forgets a segment, and any records in it.
    pub fn remove_segment(&mut self, segment: &Segment) {
        self.segments.retain(|used| used.segment.number != segment.number);
        self.entries.retain(|_, entry| entry.segment.number != segment.number);
        self.head.take_if(|head| head.segment.number == segment.number);
    }

    pub fn has_segment(&self, segment: &Segment) -> bool {
        self.segments.iter().any(|used| used.segment.number == segment.number)
    }

    fn use_of(&mut self, segment: &Segment) -> Option<&mut Use> {
        self.segments.iter_mut().rfind(|used| used.segment.number == segment.number)
    }

    /// Adds a record in place of any other of its blob, unless its segment has been forgotten.
    pub fn insert(&mut self, segment: &Arc<Segment>, Placed { offset, record }: Placed) {
        if let Some(earlier) = self.get(record.header.shard.blob) {
            self.remove(&earlier);
        }
        let Some(used) = self.use_of(segment) else { return };
        used.records += 1;
        used.live_bytes += record.stored_bytes();
        let entry = Entry { record, segment: segment.clone(), offset };
        self.entries.insert(entry.blob(), Arc::new(entry));
    }

    pub fn contains(&self, entry: &Arc<Entry>) -> bool {
        self.entries.get(&entry.blob()).is_some_and(|current| Arc::ptr_eq(current, entry))
    }

    pub fn remove(&mut self, entry: &Arc<Entry>) {
        if !self.contains(entry) {
            return;
        }
        self.entries.remove(&entry.blob());
        let used = self.use_of(&entry.segment).expect("a record is forgotten with its segment");
        used.records -= 1;
        used.live_bytes -= entry.record.stored_bytes();
        used.is_emptying &= used.records > 0;
        used.changed = Instant::now();
    }

    fn is_head(&self, used: &Use) -> bool {
        self.head.as_ref().is_some_and(|head| head.segment.number == used.segment.number)
    }

    fn is_empty(&self, used: &Use) -> bool {
        used.records == 0 && !self.is_head(used)
    }

    /// The position of the empty segment to write next. It is the latest, so that the others grow old and are deleted.
    fn spare(&self) -> Option<usize> {
        let positions = self.segments.iter().enumerate();
        let spares = positions.filter(|(_, used)| self.is_empty(used) && used.reuse == Reuse::Allowed);
        spares.max_by_key(|(_, used)| used.changed).map(|(position, _)| position)
    }

    pub fn has_spare(&self) -> bool {
        self.spare().is_some()
    }

    /// Whether the head is half full, with no segment to follow it.
    pub fn wants_spare(&self) -> bool {
        self.head.as_ref().is_some_and(|head| head.offset > head.room_bytes()) && !self.has_spare()
    }

    /// The head, after moving it to an empty segment if it has less room than `bytes`.
    pub fn head_with_room(&mut self, bytes: u64) -> Option<Head> {
        self.head.take_if(|head| head.room_bytes() < bytes);
        if self.head.is_none() {
            let used = self.segments.remove(self.spare()?)?;
            self.head = Some(Head { segment: used.segment.clone(), offset: 0 });
            self.segments.push_back(used);
        }
        self.head.clone()
    }

    pub fn advance_head(&mut self, bytes: u64) {
        if let Some(head) = &mut self.head {
            head.offset += bytes;
            debug_assert!(head.offset <= head.segment.bytes, "an append never extends a segment");
        }
    }

    /// Ends all appending to a segment.
    pub fn retire(&mut self, segment: &Segment) {
        self.head.take_if(|head| head.segment.number == segment.number);
        if let Some(used) = self.use_of(segment) {
            used.reuse = Reuse::Never;
        }
    }

    pub fn total_bytes(&self) -> u64 {
        self.segments.iter().map(|used| used.segment.bytes).sum()
    }

    /// The size of the segments that are not empty.
    pub fn occupied_bytes(&self) -> u64 {
        self.segments.iter().filter(|used| !self.is_empty(used)).map(|used| used.segment.bytes).sum()
    }

    /// Takes out an empty segment that cannot be reused, or that has not been needed for `keep_for`. With `None`, no
    /// empty segment is kept. Otherwise the next to be written is.
    pub fn take_surplus(&mut self, keep_for: Option<Duration>) -> Option<Arc<Segment>> {
        let spare = self.spare();
        let position = self.segments.iter().enumerate().position(|(position, used)| {
            let is_kept =
                keep_for.is_some_and(|time| Some(position) == spare || used.changed.elapsed() < time);
            self.is_empty(used) && (used.reuse == Reuse::Never || !is_kept)
        })?;
        self.segments.remove(position).map(|used| used.segment)
    }

    /// The oldest segment that has any records.
    pub fn oldest(&self) -> Option<Arc<Segment>> {
        self.segments.iter().find(|used| used.records > 0).map(|used| used.segment.clone())
    }

    /// Chooses a sparse segment that has lost no record for `settled_for`. It stays chosen until it is empty.
    pub fn choose_sparse(&mut self, settled_for: Duration) -> Option<Arc<Segment>> {
        let position = self.segments.iter().position(|used| {
            used.is_emptying
                || (used.is_sparse() && !self.is_head(used) && used.changed.elapsed() >= settled_for)
        })?;
        self.segments[position].is_emptying = true;
        Some(self.segments[position].segment.clone())
    }

    /// Up to `limit` of a segment's records.
    pub fn entries_of(&mut self, segment: &Segment, limit: usize) -> Vec<Arc<Entry>> {
        let count = self.use_of(segment).map_or(0, |used| used.records.min(limit));
        let entries = self.entries.values().filter(|entry| entry.segment.number == segment.number);
        entries.take(count).cloned().collect()
    }

    /// Makes a segment the youngest, and as if it had just changed, so that the others are emptied before it.
    pub fn postpone(&mut self, segment: &Segment) {
        if let Some(position) = self.segments.iter().position(|used| used.segment.number == segment.number)
            && let Some(used) = self.segments.remove(position)
        {
            self.segments.push_back(Use { changed: Instant::now(), is_emptying: false, ..used });
        }
    }
}
