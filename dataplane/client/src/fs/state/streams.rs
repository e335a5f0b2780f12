//! Finding the patterns in a file's reads, and saying what is worth fetching ahead of each.
//!
//! Reads are sorted into *streams*, so that several readers of one file do not disturb each other. A stream has one of
//! two patterns:
//!
//! ```text
//! sequence   ▓▓▓▓ ▓▓▓▓  ▓▓▓▓ ▓▓▓▓░░░░░░░░░░░░░░░░░░░░░░░░░░░░     ▓ read
//! stride     ▓▓        ▓▓        ▓▓        ░░        ░░           ░ fetched ahead
//! ```
//!
//! A sequence may skip short gaps, since fetching a gap costs less than another request would. A stride's reads are
//! further apart, and all come through one handle.
//!
//! # Trade-offs
//!
//! A page fault looks like any other large read, and one that lands beside cached pages looks like the next of a
//! sequence. A pattern therefore counts only from its fourth read, or from its second if it began at the start of the
//! file. Reading backwards is taken for random.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use millrace_core::buffer::PAGE_BYTES;
use tokio::time::Instant;

/// The most records that are fetched ahead of a stride.
const MAX_AHEAD_RECORDS: u64 = 32;
/// How many reads show that a pattern is no accident.
const CONVINCING_READS: u64 = 4;
/// How far a sequence must have come before it is read ahead.
const SEQUENTIAL_BYTES: u64 = 512 << 10;
/// The longest gap that a sequence can have before it is read ahead.
const MAX_GAP_BYTES: u64 = 256 << 10;
/// How many of its own lengths a read may be from where it was expected.
const REACH_IN_READS: u64 = 4;
/// The page cache rounds reads to whole pages, which moves each record of a stride by up to this much.
const JITTER_BYTES: u64 = PAGE_BYTES as u64;
/// How many streams are followed in one file. The least recently read is forgotten.
const MAX_STREAMS: usize = 32;
/// A stream that has not been read for this long is forgotten.
const IDLE_AFTER: Duration = Duration::from_secs(3);

/// What to fetch ahead of a read. Any of it may be past the end of the file.
#[derive(Debug, PartialEq, Eq)]
pub enum Ahead {
    Nothing,
    /// At least this range, and more of what follows if that saves requests.
    Sequence(Range<u64>),
    /// These ranges, in order, and nothing between them.
    Records(Vec<Range<u64>>),
}

/// What limits the read-ahead of each of a team's streams.
#[derive(Clone, Copy)]
pub struct Allowance<'a> {
    /// How much of the budget may be used now.
    pub budget_bytes: usize,
    pub stream_bytes: usize,
    /// Each stream that is being read ahead keeps a clone.
    pub streams: &'a Arc<()>,
}

impl Allowance<'_> {
    /// An equal share of the budget, so that the streams which began first cannot keep it all.
    fn bytes(&self) -> u64 {
        let streams = (Arc::strong_count(self.streams) - 1).max(1);
        (self.budget_bytes / streams).min(self.stream_bytes) as u64
    }
}

#[derive(Clone, Copy)]
enum Pattern {
    /// There has been one read. `jump` is how far it was beyond the handle's read before that.
    Unknown {
        jump: Option<u64>,
    },
    Sequence,
    /// `stride` is the mean distance from one read to the next, and `is_exact` says that it is also each distance.
    Stride {
        stride: u64,
        is_exact: bool,
    },
}

struct Stream {
    pattern: Pattern,
    /// The handle that made the latest read.
    handle: u64,
    /// Where the first read began.
    first: u64,
    latest: Range<u64>,
    /// The furthest that any read has got.
    next: u64,
    reads: u64,
    /// How far the stream has come lately. It fades, so that a slow reader does not keep much memory.
    pace: u64,
    /// Where read-ahead has got to.
    fetched_to: u64,
    touched: Instant,
    /// Set once it is read ahead. See [`Allowance::streams`].
    counted: Option<Arc<()>>,
}

fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Stream {
    fn new(handle: u64, read: Range<u64>, jump: Option<u64>) -> Self {
        Self {
            pattern: Pattern::Unknown { jump },
            handle,
            first: read.start,
            next: read.end,
            reads: 1,
            pace: len(&read),
            fetched_to: 0,
            latest: read,
            touched: Instant::now(),
            counted: None,
        }
    }

    /// The pattern that the stream would have with this read, or `None` if the read is not part of it.
    fn pattern_with(&self, handle: u64, read: &Range<u64>) -> Option<Pattern> {
        // Several reads of a sequence can be on their way at once, so they may come out of order.
        let reach = REACH_IN_READS * len(read);
        let reach = if self.fetched_to > 0 { reach } else { reach.min(MAX_GAP_BYTES) };
        let (stride, is_exact) = match self.pattern {
            Pattern::Unknown { .. } | Pattern::Sequence if self.next.abs_diff(read.start) <= reach => {
                return Some(Pattern::Sequence);
            }
            Pattern::Sequence => return None,
            Pattern::Unknown { jump } => (jump?, true),
            Pattern::Stride { stride, is_exact } => (stride, is_exact),
        };

        let distance = read.start.checked_sub(self.latest.start).filter(|distance| *distance > 0)?;
        (handle == self.handle && distance.abs_diff(stride) <= JITTER_BYTES).then(|| Pattern::Stride {
            stride: (read.start - self.first) / self.reads,
            is_exact: is_exact && distance == stride && len(read) == len(&self.latest),
        })
    }

    fn advance(&mut self, handle: u64, read: Range<u64>, pattern: Pattern) {
        self.pattern = pattern;
        self.handle = handle;
        self.pace += read.end.saturating_sub(self.next);
        self.next = self.next.max(read.end);
        self.reads += 1;
        self.latest = read;
        self.touched = Instant::now();
    }

    fn ahead(&self, most_bytes: u64) -> Ahead {
        let is_convincing = self.reads >= CONVINCING_READS;
        match self.pattern {
            Pattern::Sequence
                if (is_convincing || self.first == 0)
                    && self.latest.start >= self.first + SEQUENTIAL_BYTES =>
            {
                let window = (2 * self.pace).min(most_bytes);
                Ahead::Sequence(self.fetched_to.max(self.next)..self.next + window)
            }
            Pattern::Stride { stride, is_exact } if is_convincing => {
                // The mean's error adds up to one more jitter over as many records as it was taken from.
                let margin = if is_exact { 0 } else { 2 * JITTER_BYTES };
                let record = |number: u64| {
                    let start = self.latest.start.checked_add(stride.checked_mul(number)?)?;
                    Some(start.saturating_sub(margin)..start.checked_add(len(&self.latest) + margin)?)
                };
                let most = (most_bytes / len(&self.latest).max(1)).clamp(1, MAX_AHEAD_RECORDS);
                let records = (1..self.reads.min(most + 1)).map_while(record);
                Ahead::Records(records.filter(|record| record.start >= self.fetched_to).collect())
            }
            _ => Ahead::Nothing,
        }
    }
}

/// The streams of one file. The most recently read comes first.
#[derive(Default)]
pub struct Streams(VecDeque<Stream>);

impl Streams {
    /// Notes a read, and returns what to fetch ahead of it.
    pub fn follow(&mut self, handle: u64, read: Range<u64>, allowance: Allowance) -> Ahead {
        // A handle's own stream goes first, so that ranks which read side by side keep a stream each. Any other will do,
        // since the kernel fills its cache through the handle of whichever reader gets there first.
        let candidates = self.0.iter().enumerate().filter_map(|(position, stream)| {
            Some((position, stream.handle != handle, stream.pattern_with(handle, &read)?))
        });
        let found = candidates.min_by_key(|(_, is_anothers, _)| *is_anothers);

        let mut stream = if let Some((position, _, pattern)) = found
            && let Some(mut stream) = self.0.remove(position)
        {
            stream.advance(handle, read, pattern);
            stream
        } else {
            let before = self.0.iter().find(|stream| stream.handle == handle);
            let jump = before.and_then(|before| read.start.checked_sub(before.latest.start));
            Stream::new(handle, read, jump)
        };

        let ahead = stream.ahead(allowance.bytes());
        if ahead != Ahead::Nothing {
            stream.counted.get_or_insert_with(|| allowance.streams.clone());
        }
        self.0.truncate(MAX_STREAMS - 1);
        self.0.push_front(stream);
        ahead
    }

    /// Notes how far read-ahead got for the stream that was last passed to [`follow`](Self::follow).
    pub fn note_fetched_to(&mut self, offset: u64) {
        if let Some(stream) = self.0.front_mut() {
            stream.fetched_to = stream.fetched_to.max(offset);
        }
    }

    /// Whether a stream has yet to pass the end of a range that was fetched ahead.
    pub fn will_reach(&self, range: &Range<u64>) -> bool {
        self.0.iter().any(|stream| range.start < stream.fetched_to && stream.next < range.end)
    }

    /// Whether a stream will reach the range, or has passed it so lately that a read which is out of order may want it.
    pub fn may_want(&self, range: &Range<u64>) -> bool {
        let reach = |stream: &Stream| REACH_IN_READS * len(&stream.latest);
        self.0.iter().any(|stream| range.start < stream.fetched_to && stream.next < range.end + reach(stream))
    }

    /// Forgets idle streams, and takes an eighth off the others' paces. It is for a timer to call.
    pub fn age(&mut self) {
        self.0.retain(|stream| stream.touched.elapsed() < IDLE_AFTER);
        for stream in &mut self.0 {
            stream.pace -= stream.pace / 8;
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ranges::Ranges;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn allowance(streams: &Arc<()>) -> Allowance<'_> {
        Allowance { budget_bytes: 128 << 20, stream_bytes: 32 << 20, streams }
    }

    /// Notes a read in a process that has no other stream.
    fn follow_alone(streams: &mut Streams, handle: u64, read: Range<u64>) -> Ahead {
        streams.follow(handle, read, allowance(&Arc::default()))
    }

    /// What would have been fetched ahead of some reads, and how many of them that would not have covered.
    #[derive(Default)]
    struct Outcome {
        fetched: Ranges,
        fetched_bytes: u64,
        misses: usize,
    }

    fn replay(reads: impl IntoIterator<Item = (u64, Range<u64>)>) -> Outcome {
        let mut streams = Streams::default();
        let mut outcome = Outcome::default();
        for (handle, read) in reads {
            let covers = |range: Range<u64>| range.start <= read.start && read.end <= range.end;
            outcome.misses += usize::from(!outcome.fetched.iter().any(covers));
            let ranges = match follow_alone(&mut streams, handle, read) {
                Ahead::Nothing => Vec::new(),
                Ahead::Sequence(range) => vec![range],
                Ahead::Records(records) => records,
            };
            for range in ranges.into_iter().filter(|range| !range.is_empty()) {
                streams.note_fetched_to(range.end);
                outcome.fetched_bytes += len(&range);
                outcome.fetched.add(range);
            }
        }
        outcome
    }

    fn whole_pages(range: Range<u64>) -> Range<u64> {
        range.start - range.start % JITTER_BYTES..range.end.next_multiple_of(JITTER_BYTES)
    }

    #[test]
    fn random_reads_of_any_size_are_not_read_ahead() {
        let mut rng = fastrand::Rng::with_seed(1);
        for size in [4096, 128 << 10, MIB] {
            let starts = std::iter::repeat_with(|| rng.u64(..1 << 18) * 4096).take(500);
            assert_eq!(replay(starts.map(|start| (1, start..start + size))).fetched_bytes, 0, "{size}");
        }
    }

    #[test]
    fn a_sequence_is_followed_through_any_handles_and_a_little_out_of_order() {
        let order = (0..8).chain((8..200).map(|number| number ^ 1));
        let outcome = replay(order.map(|number| (number % 3, number * MIB..(number + 1) * MIB)));
        assert_eq!(outcome.misses, 2);
        assert_eq!(outcome.fetched_bytes, 198 * MIB + 32 * MIB);
    }

    #[test]
    fn the_strides_of_several_ranks_are_followed_and_the_gaps_are_not_fetched() {
        let mut rng = fastrand::Rng::with_seed(2);
        for round in 0..100 {
            let record = rng.u64(20_000..200_000);
            let is_cached = round % 2 == 0;
            let turns =
                (0..200).flat_map(|segment| [3, 40].map(|rank| (rank, (segment * 64 + rank) * record)));
            let outcome = replay(turns.map(|(rank, start)| {
                let read = start..start + record;
                (rank, if is_cached { whole_pages(read) } else { read })
            }));
            // A stride through the page cache can look exact at first, and is then fetched with no margin.
            assert!(outcome.misses <= if is_cached { 2 * 40 } else { 2 * 5 }, "{record}: {}", outcome.misses);
            let margins = if is_cached { 6 * JITTER_BYTES } else { 0 };
            assert!(outcome.fetched_bytes <= 2 * (200 + MAX_AHEAD_RECORDS) * (record + margins), "{record}");
        }
    }

    #[test]
    fn streams_share_the_budget_equally_and_get_more_when_others_end() {
        let count = Arc::default();
        let allowance = allowance(&count);
        let window = |file: &mut Streams, number: u64| match file.follow(
            1,
            number * MIB..(number + 1) * MIB,
            allowance,
        ) {
            Ahead::Sequence(range) => len(&range) as usize,
            _ => 0,
        };
        let mut files = Vec::from_iter((0..16).map(|_| Streams::default()));
        for number in 0..40 {
            let windows = Vec::from_iter(files.iter_mut().map(|file| window(file, number)));
            assert!(number < 10 || windows == [8 << 20; 16], "{windows:?}");
        }
        files.truncate(1);
        assert_eq!(window(&mut files[0], 40), 32 << 20);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_sequence_gets_a_short_window_and_an_idle_one_none() {
        let mut streams = Streams::default();
        let mut ahead = Ahead::Nothing;
        for start in (0..64 * MIB).step_by(64 << 10) {
            streams.age();
            ahead = follow_alone(&mut streams, 1, start..start + (64 << 10));
        }
        let Ahead::Sequence(range) = ahead else { panic!("{ahead:?}") };
        assert!(range.start == 64 * MIB && (MIB / 2..2 * MIB).contains(&len(&range)), "{range:?}");

        streams.note_fetched_to(range.end);
        assert!(streams.will_reach(&range));
        tokio::time::advance(IDLE_AFTER).await;
        streams.age();
        assert!(!streams.may_want(&range));
    }
}
