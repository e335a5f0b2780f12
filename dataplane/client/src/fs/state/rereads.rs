//! The *reread cache*: the pages of one version of one open file that have been read twice past the page cache.
//!
//! A first read only sets a bit for each of its pages, so one pass over a file costs neither memory nor copies. A second
//! read is kept, and a third costs no request. The memory is [discardable](super::discardable), so the cache can be as
//! large as a dataset and still yield to any process that needs the room.
//!
//! # Trade-offs
//!
//! A process's caches together span at most half of its memory limit, or of the machine's memory. Once they do, they take
//! no further *segments* until a file is closed or changes. Nothing is evicted to make room, since epochs go round and
//! round: evicting the oldest would lose each page just before it is read again.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
    sync::LazyLock,
};

use bytes::Bytes;
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    sizes::Sizes,
};
use millrace_telemetry::metrics::Counter;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::discardable::Discardable;

/// A file is cached in aligned segments of this size, each of which is one mapping.
const SEGMENT_BYTES: usize = 64 << 20;
const SEGMENT_PAGES: usize = SEGMENT_BYTES / PAGE_BYTES;
/// Well below the 65,530 mappings that Linux allows a process by default.
const MAX_SEGMENTS: usize = 8192;

static HITS: Counter<0> = Counter::new("client_reread_bytes", "Bytes served from the reread cache", []);

/// A permit for each segment that the process may have.
static ROOM: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new((Sizes::current().resources.memory_bytes / 2 / SEGMENT_BYTES).min(MAX_SEGMENTS))
});

struct Segment {
    memory: Discardable,
    _room: SemaphorePermit<'static>,
}

/// The part of a range of the file that lies in one segment.
struct Piece {
    segment: usize,
    /// Where it is in the segment.
    offset: usize,
    /// Where it is in the range.
    within: Range<usize>,
}

fn pieces(start: u64, len: usize) -> impl Iterator<Item = Piece> {
    let start = start as usize;
    (start / SEGMENT_BYTES..(start + len).div_ceil(SEGMENT_BYTES)).map(move |segment| {
        let from = start.max(segment * SEGMENT_BYTES);
        let to = (start + len).min((segment + 1) * SEGMENT_BYTES);
        Piece { segment, offset: from % SEGMENT_BYTES, within: from - start..to - start }
    })
}

/// Which pages have been read.
#[derive(Default)]
struct Seen {
    /// By segment, a bit for each page.
    bits: BTreeMap<usize, Vec<u64>>,
    /// Where the latest read that was not a repeat ended.
    first_read_end: u64,
}

#[derive(Default)]
pub struct Rereads {
    seen: Mutex<Seen>,
    segments: RwLock<BTreeMap<usize, Segment>>,
}

impl Rereads {
    /// The bytes of a range, if all of them are here.
    pub fn get(&self, range: &Range<u64>) -> Option<Bytes> {
        let len = (range.end - range.start) as usize;
        let segments = self.segments.read();
        let mut bytes = None;
        for Piece { segment, offset, within } in pieces(range.start, len) {
            let memory = &segments.get(&segment)?.memory;
            if !memory.load(offset, &mut bytes.get_or_insert_with(|| Buffer::new(len))[within]) {
                return None;
            }
        }
        HITS.with([]).inc_by(len as u64);
        bytes.map(Bytes::from)
    }

    /// Notes a read, and returns whether it is a repeat: whether all of its pages had been read before.
    pub fn note_read(&self, range: &Range<u64>) -> bool {
        let mut seen = self.seen.lock();
        // A read that only goes on within a page is not reading that page again.
        let mut is_repeat =
            range.start != seen.first_read_end || range.end > range.start.next_multiple_of(PAGE_BYTES as u64);

        for Piece { segment, offset, within } in pieces(range.start, (range.end - range.start) as usize) {
            if seen.bits.len() == MAX_SEGMENTS && !seen.bits.contains_key(&segment) {
                return false;
            }
            let bits = seen.bits.entry(segment).or_insert_with(|| vec![0; SEGMENT_PAGES / 64]);
            for page in offset / PAGE_BYTES..(offset + within.len()).div_ceil(PAGE_BYTES) {
                let bit = 1 << (page % 64);
                is_repeat &= bits[page / 64] & bit != 0;
                bits[page / 64] |= bit;
            }
        }
        if !is_repeat {
            seen.first_read_end = range.end;
        }
        is_repeat
    }

    /// Keeps what there is room for. The bytes must begin at a page's start, and end at a page's end or the file's.
    pub fn put(&self, start: u64, parts: &[Bytes]) {
        let mut bytes = Buffer::new(parts.iter().map(Bytes::len).sum());
        bytes.set_len(0);
        for part in parts {
            bytes.append(part);
        }
        bytes.pad_to_page();

        let mut segments = self.segments.write();
        for Piece { segment, offset, within } in pieces(start, bytes.len()) {
            let segment = match segments.entry(segment) {
                Entry::Occupied(occupied) => occupied.into_mut(),
                Entry::Vacant(vacant) => {
                    let Ok(room) = ROOM.try_acquire() else { continue };
                    let Ok(memory) = Discardable::new(SEGMENT_PAGES) else { continue };
                    vacant.insert(Segment { memory, _room: room })
                }
            };
            segment.memory.store(offset, &bytes[within]);
        }
    }
}

impl Drop for Rereads {
    /// Unmapping many gigabytes takes seconds, and the file's locks may be taken, so a thread of its own does it.
    #[expect(
        clippy::disallowed_methods,
        reason = "only a FUSE server fills the cache, and the simulation has none"
    )]
    fn drop(&mut self) {
        let segments = std::mem::take(self.segments.get_mut());
        if !segments.is_empty() {
            let _ = std::thread::Builder::new().spawn(move || drop(segments));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_has_no_repeat_however_it_is_cut_and_a_second_has_only_repeats() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut reads = Vec::new();
        let mut at = SEGMENT_BYTES as u64 - 1_000_000;
        for _ in 0..500 {
            let most = rng.choice([20, 5000, 100_000]).unwrap();
            let end = at + rng.u64(1..most);
            reads.push(at..end);
            at = end;
        }
        let rereads = Rereads::default();
        assert!(reads.iter().all(|read| !rereads.note_read(read)));
        assert!(reads.iter().all(|read| rereads.note_read(read)));
    }

    #[test]
    fn bytes_are_kept_across_segments_and_up_to_the_end_of_the_file() {
        let start = (SEGMENT_BYTES - PAGE_BYTES) as u64;
        let bytes: Bytes = (0..10_000u32).map(|number| (number % 251) as u8).collect();
        let rereads = Rereads::default();
        rereads.put(start, &[bytes.slice(..77), bytes.slice(77..)]);
        assert_eq!(rereads.get(&(start + 5..start + 10_000)), Some(bytes.slice(5..)));
        assert_eq!(rereads.get(&(start - 1..start + 1)), None);
    }
}
