//! Which keys an owner reads along with one that it does not know.
//!
//! A round trip to etcd costs as much as dozens of the keys in its answer, and files that were made together tend to
//! be used together. etcd counts every key in a range, whatever the limit, so the ranges here are narrow or nearly
//! empty. Nothing here decides an answer, only what it costs.

use std::{num::NonZeroUsize, ops::Range};

use lru::LruCache;
use millrace_core::{ids::InodeId, record};
use millrace_engine::Key;
use millrace_protocol::metadata::SLOTS;

use super::known::Known;
use crate::{
    keys::{self, kind, part},
    records::Inode,
};

/// How many inodes or blobs with consecutive numbers are read together.
const BLOCK: u64 = 32;
/// A small file has two keys. The limit cuts short a block that has a large folder or a long map in it.
const BLOCK_KEYS: usize = 4 * BLOCK as usize;

/// A folder's entries are read in slices of its cookies, each with at most about twice this many.
const SLICE_ENTRIES: u64 = 256;
/// A slice costs about as much as this many gets, so reading one after as many misses at worst doubles their cost.
const MISSES_PER_SLICE: u32 = 4;
/// The entries of a larger folder would not stay in memory.
const MAX_FOLDER_ENTRIES: u64 = 1 << 17;
const COUNTED_FOLDERS: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");

// Where the fields of a key begin. The crate's `keys` has the layouts.
const AFTER_KIND: usize = 10;
const AFTER_INODE: usize = AFTER_KIND + 8;
const AFTER_SLOT_WRITER: usize = AFTER_KIND + 16;
const AFTER_BLOB_WRITER: usize = AFTER_KIND + 20;

#[derive(Clone)]
pub struct Scan {
    pub range: Range<Key>,
    pub limit: usize,
}

pub(super) struct Neighbours {
    /// How many names of each folder have been missed since a slice of it was last read.
    misses: LruCache<InodeId, u32>,
}

fn number_at(key: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*key.get(at..)?.first_chunk()?))
}

/// The keys that differ from this one first in the number at `at`, and are in the same aligned run of `width` numbers.
fn run_around(key: &[u8], at: usize, width: u64) -> Option<Range<Key>> {
    let first = number_at(key, at)? / width * width;
    Some(keys::with(&key[..at], first)..keys::with(&key[..at], first.checked_add(width)?))
}

/// What to read once a key has turned out not to exist. A writer numbers its blobs upwards, so after one new blob the
/// rest of its numbers are as good as empty, and one scan spares each later blob its reads.
pub(super) fn after_absent(key: &[u8]) -> Option<Scan> {
    let (kind::BLOB | kind::REFERENCE) = keys::namespace_kind(key)? else { return None };
    let writer = keys::under(key.get(..AFTER_BLOB_WRITER)?);
    Some(Scan { range: key.to_vec()..writer.end, limit: BLOCK_KEYS })
}

impl Neighbours {
    pub fn new() -> Self {
        Self { misses: LruCache::new(COUNTED_FOLDERS) }
    }

    /// What to read in place of a key that is not known, if more than the key itself.
    pub fn around(&mut self, key: &[u8], known: &Known) -> Option<Scan> {
        // A block whose start is known has been read before, and may have been cut short.
        let is_new = |block: &Range<Key>| known.get(&block.start).is_none();
        match keys::namespace_kind(key)? {
            kind::REQUEST_SLOT => {
                Some(Scan { range: keys::under(key.get(..AFTER_SLOT_WRITER)?), limit: 2 * SLOTS as usize })
            }
            kind::BLOB | kind::REFERENCE => {
                let range = run_around(key, AFTER_BLOB_WRITER, BLOCK).filter(is_new)?;
                Some(Scan { range, limit: BLOCK_KEYS })
            }
            kind::INODE if key.get(AFTER_INODE) == Some(&part::INODE) => {
                let mut range = run_around(key, AFTER_KIND, BLOCK)?;
                if !is_new(&range) {
                    range.start = [&key[..AFTER_INODE], &[part::EXTENT]].concat();
                }
                Some(Scan { range, limit: BLOCK_KEYS })
            }
            _ => self.around_entry(key, known),
        }
    }

    /// Counts a miss if the key is a directory entry's, and returns the slice around it if that is now worth reading.
    pub fn around_entry(&mut self, key: &[u8], known: &Known) -> Option<Scan> {
        if keys::namespace_kind(key)? != kind::INODE || *key.get(AFTER_INODE)? != part::ENTRY {
            return None;
        }
        let folder = InodeId(number_at(key, AFTER_KIND)?);
        let misses = self.misses.get_or_insert_mut(folder, || 0);
        *misses = misses.saturating_add(1);
        if *misses < MISSES_PER_SLICE {
            return None;
        }

        let stored = known.get(&keys::namespace(keys::volume_of(key)?).inode(folder))??;
        let entries = record::decode::<Inode>(stored).ok()?.attr.size;
        if entries > MAX_FOLDER_ENTRIES {
            return None;
        }
        *misses = 0;
        // Cookies are spread evenly over 63 bits.
        let width = (1 << 63) / (entries / SLICE_ENTRIES).next_power_of_two();
        Some(Scan { range: run_around(key, AFTER_INODE + 1, width)?, limit: 4 * SLICE_ENTRIES as usize })
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::{BlobId, SessionId, VolumeId, WriterId};

    use super::*;

    #[test]
    fn neighbours_follow_the_layout_of_the_keys() {
        let keys = keys::namespace(VolumeId(7));
        let around = |key: Key| Neighbours::new().around(&key, &Known::new(0)).map(|scan| scan.range);
        let blob =
            |writer, serial| BlobId { volume: VolumeId(7), incarnation: 1, writer: WriterId(writer), serial };

        assert_eq!(around(keys.blob(blob(3, 40))), Some(keys.blob(blob(3, 32))..keys.blob(blob(3, 64))));
        let inodes = keys.of(InodeId(32))..keys.of(InodeId(64));
        assert_eq!(around(keys.inode(InodeId(63))), Some(inodes));
        let slot = |writer, slot| keys.slot(SessionId(2), WriterId(writer), slot);
        let slots = around(slot(3, 9)).unwrap();
        assert!(slots.contains(&slot(3, 0)) && slots.contains(&slot(3, 127)) && !slots.contains(&slot(4, 0)));
        assert_eq!(around(keys.inode(InodeId(u64::MAX))), None);
        assert_eq!(around(keys.totals()), None);

        let later = after_absent(&keys.references(blob(3, 40))).unwrap().range;
        assert!(later.contains(&keys.references(blob(3, u64::MAX))));
        assert!(!later.contains(&keys.references(blob(4, 0))));
    }
}
