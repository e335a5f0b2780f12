//! A bounded set of byte ranges, which may come to cover more than was put into it, but never less.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Past this many, the nearest ranges are joined.
const MAX_RANGES: usize = 32;

/// Byte ranges that are sorted, and neither overlapping nor adjacent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn everything() -> Self {
        std::iter::once(0..u64::MAX).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    pub fn overlaps(&self, other: &Range<u64>) -> bool {
        self.0.iter().any(|range| range.start < other.end && other.start < range.end)
    }

    pub fn add(&mut self, mut added: Range<u64>) {
        if added.is_empty() {
            return;
        }
        let first = self.0.partition_point(|range| range.end < added.start);
        let after = self.0.partition_point(|range| range.start <= added.end);
        for touching in self.0.drain(first..after) {
            added = added.start.min(touching.start)..added.end.max(touching.end);
        }
        self.0.insert(first, added);
        if self.0.len() > MAX_RANGES
            && let Some(at) = (1..self.0.len()).min_by_key(|&at| self.0[at].start - self.0[at - 1].end)
        {
            self.0[at - 1].end = self.0.remove(at).end;
        }
    }

    /// What the set leaves out, below `end`.
    pub fn gaps(&self, end: u64) -> impl Iterator<Item = Range<u64>> {
        let starts = std::iter::once(0).chain(self.0.iter().map(|range| range.end));
        let ends = self.0.iter().map(move |range| range.start.min(end)).chain([end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
    }
}

impl Extend<Range<u64>> for Ranges {
    fn extend<T: IntoIterator<Item = Range<u64>>>(&mut self, ranges: T) {
        for range in ranges {
            self.add(range);
        }
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_all_that_was_added_and_no_more_while_it_has_room() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut set = Ranges::default();
            let mut added = [false; 1000];
            for count in 1..=80 {
                let start = rng.usize(..990);
                let end = start + rng.usize(..10);
                added[start..end].fill(true);
                set.add(start as u64..end as u64);
                let gaps: Vec<_> = set.gaps(1000).collect();
                for (byte, was_added) in (0..).zip(added).step_by(3) {
                    let is_contained = set.overlaps(&(byte..byte + 1));
                    assert!(is_contained == was_added || (is_contained && count > MAX_RANGES), "seed {seed}");
                    assert_ne!(is_contained, gaps.iter().any(|gap| gap.contains(&byte)), "seed {seed}");
                }
                assert!(set.0.len() <= MAX_RANGES);
            }
        }
    }
}
