//! Keeping the ranges that etcd is asked for narrow.
//!
//! Whatever the limit, etcd counts every key in a range, and commits wait meanwhile. Paging through a wide range
//! would take quadratic time. Where a range is cut decides only its cost, never its answer.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{EXPORT_PAGE, Key, successor};

const KEYS_PER_SPLIT: usize = 8192;
/// Enough for every number in a key, and none of a long name.
const SPLIT_KEY_BYTES: usize = 48;
const MANY_KEYS: usize = 16 * EXPORT_PAGE;

/// Evenly spaced keys, in order, as the last export found them.
#[derive(Default, Serialize, Deserialize)]
pub struct SplitKeys(Vec<Key>);

impl SplitKeys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn after(&self, key: &[u8]) -> &[Key] {
        &self.0[self.0.partition_point(|split_key| split_key[..] <= *key)..]
    }

    /// Where a scan should stop after this many tries have found too little. In the end it is the range's own.
    pub fn end(&self, range: &Range<Key>, tries: u32) -> Key {
        let split_key = self.after(&range.start).get(1 << tries);
        split_key.filter(|end| **end < range.end).unwrap_or(&range.end).clone()
    }
}

/// A walk over all keys. It asks for those that share their first `bits` with the next one, and adjusts that
/// to the counts that come back. Split keys stop it from running far into a crowd of keys after a gap.
pub struct Walk {
    pub from: Key,
    bits: usize,
    is_paging: bool,
    seen: usize,
    pub found: SplitKeys,
}

fn common_bits(a: &[u8], b: &[u8]) -> usize {
    let bytes = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    8 * bytes + a.get(bytes).zip(b.get(bytes)).map_or(0, |(a, b)| (a ^ b).leading_zeros() as usize)
}

/// The least key above all that share `key`'s first bits, if there is one.
fn prefix_end(key: &[u8], bits: usize) -> Option<Key> {
    let mut end = key.to_vec();
    end.resize(bits.div_ceil(8), 0);
    *end.last_mut()? |= (1 << (bits.next_multiple_of(8) - bits)) - 1;
    end.truncate(end.iter().rposition(|&byte| byte < 0xff)? + 1);
    *end.last_mut()? += 1;
    Some(end)
}

impl Walk {
    pub fn new() -> Self {
        Self { from: vec![0], bits: 0, is_paging: false, seen: 0, found: SplitKeys::default() }
    }

    /// Where the next range ends, unless it has no end.
    pub fn end(&self, known: &SplitKeys) -> Option<Key> {
        prefix_end(&self.from, self.bits).into_iter().chain(known.after(&self.from).first().cloned()).min()
    }

    /// Takes the first page of the range up to `end`, which holds `count` keys. False once the walk is over.
    pub fn advance(&mut self, page: &[&[u8]], count: usize, end: Option<Key>) -> bool {
        for key in page {
            self.seen += 1;
            if self.seen.is_multiple_of(KEYS_PER_SPLIT) {
                self.found.0.push(key[..key.len().min(SPLIT_KEY_BYTES)].to_vec());
            }
        }
        match (page.first().zip(page.last()).filter(|_| count > page.len()), end) {
            (Some((first, last)), _) => {
                if count > MANY_KEYS {
                    self.bits = (self.bits + 1).max(common_bits(first, last).saturating_sub(2));
                }
                self.from = successor(last);
                self.is_paging = true;
            }
            (None, Some(end)) => {
                // A range that fitted in one page was too narrow.
                self.bits = self.bits.saturating_sub((!self.is_paging).into());
                self.from = end;
                self.is_paging = false;
            }
            (None, None) => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use millrace_protocol::inode::cookie;

    use super::*;
    use crate::keys::with;

    /// The keys of a file's inode and of its directory entry, shaped as a volume's namespace has them.
    fn keys_of_file(volume: u64, folder: u64, inode: u64) -> [Key; 2] {
        let inodes = [&with(b"v", volume)[..], b"i"].concat();
        let entries = [&with(&inodes, folder)[..], b"d"].concat();
        let name = inode.to_be_bytes();
        [[&with(&inodes, inode)[..], b"i"].concat(), [&with(&entries, cookie(&name))[..], &name].concat()]
    }

    /// Checks that every key is seen once, and returns the count of each range that was asked for.
    fn walk(keys: &[Key], known: &SplitKeys) -> (Vec<usize>, SplitKeys) {
        let mut walk = Walk::new();
        let mut counts = Vec::new();
        let mut seen = 0;
        loop {
            let end = walk.end(known);
            assert!(end.as_ref().is_none_or(|end| *end > walk.from));
            assert_eq!(keys.partition_point(|key| *key < walk.from), seen);
            let count = keys[seen..].partition_point(|key| end.as_ref().is_none_or(|end| key < end));
            let page: Vec<_> = keys[seen..][..count.min(EXPORT_PAGE)].iter().map(|key| &key[..]).collect();
            seen += page.len();
            counts.push(count);
            if !walk.advance(&page, count, end) {
                assert_eq!(seen, keys.len());
                return (counts, walk.found);
            }
        }
    }

    #[test]
    fn a_walk_sees_any_keys_once() {
        for seed in 0..12 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.usize(..40_000);
            let stem = vec![[0, 7, 0xff][seed as usize % 3]; random.usize(..60)];
            let mut key = |_| {
                let tail =
                    Vec::from_iter((0..random.usize(1..14)).map(|_| [0, 1, 0x80, 0xff][random.usize(..4)]));
                [&stem[..], &tail].concat()
            };
            let keys = Vec::from_iter(std::collections::BTreeSet::from_iter((0..count).map(&mut key)));
            walk(&keys, &walk(&keys, &SplitKeys::default()).1);
        }
    }

    #[test]
    fn a_walk_or_a_scan_costs_in_proportion_to_what_it_reads() {
        for files_per_folder in [10, 1000, 1_000_000] {
            let mut keys = vec![b"pool".to_vec()];
            for (volume, inodes) in [(1, 1..150_000), (2, 1..50), (9, 70_000_000..70_100_000)] {
                for inode in inodes {
                    keys.extend(keys_of_file(volume, inode / files_per_folder * files_per_folder, inode));
                }
            }
            keys.sort();
            let (first, split_keys) = walk(&keys, &SplitKeys::default());
            let (second, _) = walk(&keys, &split_keys);
            // Ranges with no end would count each key about 490 times.
            for counts in [&first, &second] {
                let counted = counts.iter().sum::<usize>();
                let requests = counts.len();
                assert!(counted < 25 * keys.len() && requests < keys.len() / 100, "{counted} in {requests}");
            }
            assert!(second.iter().all(|count| *count <= KEYS_PER_SPLIT));
            let end = |tries| split_keys.end(&(keys[5000].clone()..b"w".to_vec()), tries);
            assert!(keys[5000..].partition_point(|key| *key < end(0)) <= 2 * KEYS_PER_SPLIT);
            assert!(end(0) < end(1) && end(7) == b"w");
        }
    }
}
