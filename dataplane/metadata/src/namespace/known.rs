//! What an owner knows of its volume's committed keys: their values, and the ranges that have no other keys.
//!
//! Most keys that a mutation asks for do not exist, such as a new name or a new blob's record. A cache of single
//! values cannot say so, and neither can it answer a scan. This one is an ordered map of *marks*. Each mark says what
//! is under its own key, and whether the gap from there to the next mark is empty.
//!
//! The invariant is that whatever a mark says is true of the engine. It is always safe to know less, so eviction
//! drops a mark together with the gaps on both sides of it. Eviction is by the clock algorithm, in the order of the
//! keys, which needs no second index and tends to drop neighbours together.

use std::{
    collections::BTreeMap,
    ops::{
        Bound::{Excluded, Included, Unbounded},
        Range,
    },
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use millrace_engine::{Key, Value};

/// A mark's share of a node of the map, and what the allocator adds to its key and its value.
const MARK_OVERHEAD_BYTES: usize = 112;

/// What is under one key.
enum Fact {
    /// The mark only ends the gap before it.
    Unknown,
    Absent,
    Present(Box<[u8]>),
}

struct Mark {
    fact: Fact,
    /// Whether the engine has no key between this mark and the next. It is never true of the last mark.
    is_gap_empty: bool,
    /// Whether the mark has been of use since the clock's hand last passed it.
    is_used: AtomicBool,
}

impl Mark {
    fn weight(&self, key: &[u8]) -> usize {
        let value_bytes = if let Fact::Present(value) = &self.fact { value.len() } else { 0 };
        key.len() + value_bytes + MARK_OVERHEAD_BYTES
    }
}

pub(super) struct Known {
    marks: BTreeMap<Box<[u8]>, Mark>,
    bytes: usize,
    capacity_bytes: usize,
    /// Where eviction goes on from.
    hand: Box<[u8]>,
}

impl Known {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { marks: BTreeMap::new(), bytes: 0, capacity_bytes, hand: Box::default() }
    }

    /// What the engine would answer to a get, or `None` if that is not known.
    pub fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        let (marked, mark) = self.at_or_before(key)?;
        let value = match &mark.fact {
            _ if marked != key && !mark.is_gap_empty => return None,
            _ if marked != key => {
                self.use_gap_end(key);
                None
            }
            Fact::Unknown => return None,
            Fact::Absent => None,
            Fact::Present(value) => Some(&**value),
        };
        mark.is_used.store(true, Relaxed);
        Some(value)
    }

    /// What the engine would answer to a scan, or `None` if that is not known.
    pub fn scan(&self, range: &Range<Key>, limit: usize) -> Option<Vec<(Key, Value)>> {
        let mut found = Vec::new();
        if range.is_empty() || limit == 0 {
            return Some(found);
        }
        let (first, _) = self.at_or_before(&range.start)?;
        for (key, mark) in self.marks.range::<[u8], _>((Included(first), Unbounded)) {
            mark.is_used.store(true, Relaxed);
            if **key >= *range.end {
                break;
            }
            match &mark.fact {
                Fact::Present(value) if **key >= *range.start => found.push((key.to_vec(), value.to_vec())),
                _ => {}
            }
            if found.len() == limit {
                break;
            }
            if !mark.is_gap_empty {
                return None;
            }
        }
        Some(found)
    }

    /// Notes what the engine has under one key.
    pub fn learn(&mut self, key: &[u8], value: Option<&[u8]>) {
        // Most writes replace a value, which changes no gap.
        if let Some(value) = value
            && let Some(mark) = self.marks.get_mut(key)
        {
            self.bytes -= mark.weight(key);
            mark.fact = Fact::Present(value.into());
            mark.is_used = true.into();
            self.bytes += mark.weight(key);
            return self.evict();
        }
        let fact = value.map_or(Fact::Absent, |value| Fact::Present(value.into()));
        let is_gap_empty = self.at_or_before(key).is_some_and(|(_, mark)| mark.is_gap_empty);
        self.insert(key, Mark { fact, is_gap_empty, is_used: true.into() });
        self.join_gaps_at(key);
        self.evict();
    }

    /// Notes that these entries are all that the engine has in a range. Those that are new count as unused, so that
    /// what is read ahead in vain does not push out what is in use.
    pub fn learn_range(&mut self, range: &Range<Key>, entries: &[(Key, Value)]) {
        if range.is_empty() {
            return;
        }
        debug_assert!(entries.iter().all(|(key, _)| range.contains(key)));
        let start = &range.start[..];
        let end = &range.end[..];
        if !self.marks.contains_key(end) {
            let is_gap_empty = self.at_or_before(end).is_some_and(|(_, mark)| mark.is_gap_empty);
            let fact = if is_gap_empty { Fact::Absent } else { Fact::Unknown };
            self.insert(end, Mark { fact, is_gap_empty, is_used: true.into() });
        }

        let within = self.marks.range::<[u8], _>((Included(start), Excluded(end)));
        let was_used: BTreeMap<Box<[u8]>, bool> =
            within.map(|(key, mark)| (key.clone(), mark.is_used.load(Relaxed))).collect();
        for key in was_used.keys() {
            self.remove(key);
        }
        self.insert(start, Mark { fact: Fact::Absent, is_gap_empty: true, is_used: true.into() });
        for (key, value) in entries {
            let fact = Fact::Present(value[..].into());
            let is_used = was_used.get(&key[..]) == Some(&true);
            self.insert(key, Mark { fact, is_gap_empty: true, is_used: is_used.into() });
        }

        self.join_gaps_at(start);
        self.join_gaps_at(end);
        self.evict();
    }

    /// Stops knowing anything of a range.
    pub fn forget(&mut self, range: &Range<Key>) {
        let start = &range.start[..];
        let end = &range.end[..];
        if !self.marks.contains_key(end) && self.at_or_before(end).is_some_and(|(_, mark)| mark.is_gap_empty)
        {
            self.insert(end, Mark { fact: Fact::Absent, is_gap_empty: true, is_used: false.into() });
        }
        let within = self.marks.range::<[u8], _>((Included(start), Excluded(end)));
        for key in Vec::from_iter(within.map(|(key, _)| key.clone())) {
            self.remove(&key);
        }
        if self.before(start).is_some_and(|mark| mark.is_gap_empty) {
            self.insert(start, Mark { fact: Fact::Unknown, is_gap_empty: false, is_used: false.into() });
        }
        self.evict();
    }

    fn at_or_before(&self, key: &[u8]) -> Option<(&[u8], &Mark)> {
        let (marked, mark) = self.marks.range::<[u8], _>((Unbounded, Included(key))).next_back()?;
        Some((marked, mark))
    }

    fn before(&mut self, key: &[u8]) -> Option<&mut Mark> {
        Some(self.marks.range_mut::<[u8], _>((Unbounded, Excluded(key))).next_back()?.1)
    }

    /// Counts the mark that ends a key's gap as used, since the gap would go with it.
    fn use_gap_end(&self, key: &[u8]) {
        if let Some((_, mark)) = self.marks.range::<[u8], _>((Excluded(key), Unbounded)).next() {
            mark.is_used.store(true, Relaxed);
        }
    }

    /// Drops the mark of an absent key that has an empty gap on each side, since it adds nothing.
    fn join_gaps_at(&mut self, key: &[u8]) {
        let is_void = |mark: &Mark| matches!(mark.fact, Fact::Absent) && mark.is_gap_empty;
        if self.marks.get(key).is_some_and(is_void) && self.before(key).is_some_and(|mark| mark.is_gap_empty)
        {
            self.remove(key);
        }
    }

    fn insert(&mut self, key: &[u8], mark: Mark) {
        debug_assert!(
            !(mark.is_gap_empty && matches!(mark.fact, Fact::Unknown)),
            "a scan would pass over it"
        );
        self.bytes += mark.weight(key);
        if let Some(old) = self.marks.insert(key.into(), mark) {
            self.bytes -= old.weight(key);
        }
    }

    fn remove(&mut self, key: &[u8]) {
        if let Some(old) = self.marks.remove(key) {
            self.bytes -= old.weight(key);
        }
    }

    fn evict(&mut self) {
        while self.bytes > self.capacity_bytes {
            let mut ahead = self.marks.range::<[u8], _>((Included(&*self.hand), Unbounded));
            let Some((key, _)) = ahead.find(|(_, mark)| !mark.is_used.swap(false, Relaxed)) else {
                self.hand = Box::default();
                continue;
            };
            let key = key.clone();
            self.remove(&key);
            if let Some(mark) = self.before(&key) {
                mark.is_gap_empty = false;
            }
            self.hand = key;
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// One of few keys, of which some are next to each other.
    fn any_key(random: &mut Rng) -> Key {
        (0..random.usize(1..4)).map(|_| random.u8(..4)).collect()
    }

    #[test]
    fn whatever_is_known_is_true_and_fits() {
        let mut answers = 0;
        for seed in 0..200 {
            let random = &mut Rng::with_seed(seed);
            let mut known = Known::new(random.usize(..100 * MARK_OVERHEAD_BYTES));
            let mut engine = BTreeMap::<Key, Value>::new();
            for step in 0..300 {
                let key = any_key(random);
                let range = key.clone()..any_key(random).max(key.clone());
                let entries =
                    Vec::from_iter(engine.range(range.clone()).map(|(k, v)| (k.clone(), v.clone())));
                match random.u8(..7) {
                    6 if !range.is_empty() => {
                        known.forget(&range);
                        engine.retain(|key, _| !range.contains(key));
                        engine.insert(key, vec![step as u8]);
                    }
                    0 => {
                        let value = vec![step as u8; random.usize(..9)];
                        known.learn(&key, Some(&value));
                        engine.insert(key, value);
                    }
                    1 => {
                        known.learn(&key, None);
                        engine.remove(&key);
                    }
                    2 => known.learn_range(&range, &entries),
                    3 => {
                        let limit = random.usize(..9);
                        if let Some(found) = known.scan(&range, limit) {
                            assert_eq!(found, entries[..limit.min(entries.len())], "seed {seed}");
                            answers += found.len();
                        }
                    }
                    _ => {
                        if let Some(found) = known.get(&key) {
                            assert_eq!(found, engine.get(&key).map(Vec::as_slice), "seed {seed}");
                        }
                    }
                }
                assert_eq!(
                    known.bytes,
                    known.marks.iter().map(|(key, mark)| mark.weight(key)).sum::<usize>()
                );
                assert!(known.bytes <= known.capacity_bytes);
            }
        }
        assert!(answers > 1000, "only {answers} entries were scanned");
    }

    #[test]
    fn a_gap_that_is_in_use_outlasts_keys_that_are_not() {
        let mut known = Known::new(50 * MARK_OVERHEAD_BYTES);
        known.learn_range(&(vec![1]..vec![2]), &[]);
        for number in 0..1000_u16 {
            let key = [&[0][..], &number.to_be_bytes()].concat();
            known.learn_range(&(key.clone()..[&key[..], &[0]].concat()), &[(key, Vec::new())]);
            assert_eq!(known.get(&[1, 7]), Some(None));
        }
    }
}
