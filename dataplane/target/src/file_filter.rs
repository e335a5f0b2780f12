//! A Bloom filter of the blobs that have a file in one of a drive's folders.
//!
//! Before a small shard goes to the log, the drive must know that the shard's blob has no file. Asking the file system
//! takes a thread, and on a large drive a read. The filter answers from memory for nearly every new blob. It knows
//! nothing until its folder has been listed, which each sweep does, and each listing also rids it of deleted files.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
};

use millrace_core::ids::BlobId;
use parking_lot::Mutex;

/// The filter has two to this power of bits, which is 64 KiB. With a million files on the drive, it passes about 3% of
/// new blobs on to the file system.
const POSITION_BITS: u32 = 19;
const HASHES: u32 = 3;

struct Bits(Vec<u64>);

impl Bits {
    fn new() -> Self {
        Self(vec![0; (1 << POSITION_BITS) / 64])
    }

    fn positions(blob: BlobId) -> impl Iterator<Item = usize> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(blob);
        (0..HASHES).map(move |part| (hash >> (part * POSITION_BITS)) as usize % (1 << POSITION_BITS))
    }

    fn insert(&mut self, blob: BlobId) {
        for position in Self::positions(blob) {
            self.0[position / 64] |= 1 << (position % 64);
        }
    }

    fn contains(&self, blob: BlobId) -> bool {
        Self::positions(blob).all(|position| self.0[position / 64] & (1 << (position % 64)) != 0)
    }
}

#[derive(Default)]
struct State {
    known: Option<Bits>,
    /// The files that have been made since the listing in progress began, which may miss them.
    made_meanwhile: Option<Bits>,
}

#[derive(Default)]
pub(crate) struct FileFilter {
    state: Mutex<State>,
    listing: Mutex<()>,
}

impl FileFilter {
    pub fn may_have(&self, blob: BlobId) -> bool {
        self.state.lock().known.as_ref().is_none_or(|bits| bits.contains(blob))
    }

    /// Notes a file. It must be called after the file is made, and before anything is written to it.
    pub fn insert(&self, blob: BlobId) {
        let state = &mut *self.state.lock();
        for bits in state.known.iter_mut().chain(&mut state.made_meanwhile) {
            bits.insert(blob);
        }
    }

    /// Lists the folder with `list`, and makes the filter afresh from the result. It blocks.
    pub fn refresh(&self, list: impl FnOnce() -> io::Result<Vec<BlobId>>) -> io::Result<Vec<BlobId>> {
        let _only_listing = self.listing.lock();
        self.state.lock().made_meanwhile = Some(Bits::new());
        let blobs = list()?;
        let mut bits = Bits::new();
        for blob in &blobs {
            bits.insert(*blob);
        }

        let mut state = self.state.lock();
        let made_meanwhile = state.made_meanwhile.take().expect("only a listing takes it");
        for (word, made) in bits.0.iter_mut().zip(made_meanwhile.0) {
            *word |= made;
        }
        state.known = Some(bits);
        Ok(blobs)
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::{VolumeId, WriterId};

    use super::*;

    fn blob(serial: u64) -> BlobId {
        BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial }
    }

    #[test]
    fn no_file_is_missed_and_few_are_imagined() {
        let filter = FileFilter::default();
        assert!(filter.may_have(blob(0)), "nothing is known before a listing");
        filter.refresh(|| Ok(vec![blob(5000)])).unwrap();
        let list = || {
            filter.insert(blob(1000));
            Ok((0..1000).map(blob).collect())
        };
        filter.refresh(list).unwrap();
        filter.insert(blob(1001));
        assert!(filter.refresh(|| Err(io::Error::other("unreadable"))).is_err());

        let passed: Vec<u64> = (0..10_000).filter(|serial| filter.may_have(blob(*serial))).collect();
        assert_eq!(passed, Vec::from_iter(0..=1001));
    }
}
