//! The shape of a *bundle*: a blob that has the bytes of many small files.
//!
//! A blob of less than a cell is stored `1 + parity` times. A bundle has cells of its own size, chosen so that its
//! stripes are full however few bytes it has. No file crosses from one cell into the next, so a file is still read from
//! one drive. Files are not aligned to blocks: a read may move a block more, and a file of 100 bytes takes 100 bytes.
//!
//! Nothing in a blob's record says that it is a bundle, so readers, repairs and moves treat it as any other blob.

use std::cmp::Reverse;

use crate::{
    blob::MAX_STRIPES,
    checksum::BLOCK_BYTES,
    layout::{DEFAULT_CELL_BYTES, Layout, MAX_CELL_BYTES},
};

/// The most files in a bundle. The commit that moves so many takes about half of an engine's batch.
pub const MAX_FILES: usize = 256;
/// The most bytes of files in a bundle of any volume, since a bundle is put together in memory.
pub const MAX_BYTES: u64 = 32 << 20;
/// What a shard takes on its drive besides its bytes, which is its header.
pub const SHARD_HEADER_BYTES: u64 = BLOCK_BYTES as u64;

/// Whether so many bytes of a file belong in a bundle, in a volume with this layout.
pub fn is_small(volume: Layout, len: u64) -> bool {
    len < volume.cell_bytes.min(DEFAULT_CELL_BYTES).into()
}

/// The most bytes of files in a bundle of a volume with this layout. However badly they fill cells, they fit a blob.
pub fn capacity(volume: Layout) -> u64 {
    MAX_BYTES.min(volume.stripe_bytes() * u64::from(MAX_STRIPES / 8))
}

/// What a blob of `len` bytes costs, if each of its shards costs `shard_bytes` besides its own bytes.
pub fn cost(layout: Layout, len: u64, shard_bytes: u64) -> u64 {
    let cells = len.div_ceil(layout.cell_bytes.into());
    let parity_cells = len.div_ceil(layout.stripe_bytes()) * u64::from(layout.protection.parity());
    layout.stored_bytes(len) + (cells + parity_cells) * shard_bytes
}

/// Where files go in a bundle.
#[derive(Debug)]
pub struct Arrangement {
    pub layout: Layout,
    /// Where each file begins. The gaps between files are padding.
    pub offsets: Vec<u64>,
    pub len: u64,
}

impl Arrangement {
    /// The arrangement of least [`cost`] for files of these lengths.
    ///
    /// # Panics
    /// If a file is not [small](is_small), or the files exceed the [`capacity`].
    pub fn cheapest(volume: Layout, lens: &[u64], shard_bytes: u64) -> Self {
        // Files of nearly a cell each would leave much of such a cell empty.
        let largest = MAX_CELL_BYTES.min(4 * volume.cell_bytes);
        let sizes =
            std::iter::successors(Some(largest), |cell| Some(cell / 2).filter(|half| *half >= BLOCK_BYTES));
        sizes
            .filter(|&cell_bytes| lens.iter().all(|&len| len <= cell_bytes.into()))
            .map(|cell_bytes| Self::first_fit(Layout { cell_bytes, ..volume }, lens))
            .filter(|arranged| arranged.len <= arranged.layout.stripe_bytes() * u64::from(MAX_STRIPES))
            .min_by_key(|arranged| cost(arranged.layout, arranged.len, shard_bytes))
            .expect("small files within the capacity fit the largest cells")
    }

    /// Puts each file, from the longest to the shortest, into the first cell that has room for it.
    fn first_fit(layout: Layout, lens: &[u64]) -> Self {
        let cell_bytes = u64::from(layout.cell_bytes);
        let mut order = Vec::from_iter(0..lens.len());
        order.sort_by_key(|&file| Reverse(lens[file]));

        let mut filled: Vec<u64> = Vec::new();
        let mut offsets = vec![0; lens.len()];
        let mut len = 0;
        for file in order {
            let cell = filled.iter().position(|used| used + lens[file] <= cell_bytes).unwrap_or(filled.len());
            if cell == filled.len() {
                filled.push(0);
            }
            offsets[file] = cell as u64 * cell_bytes + filled[cell];
            filled[cell] += lens[file];
            len = len.max(offsets[file] + lens[file]);
        }
        Self { layout, offsets, len }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{blob::MAX_BLOB_BYTES, layout::Protection};

    #[test]
    fn a_full_bundle_of_4_kib_files_is_one_full_stripe() {
        let volume = Layout::new(Protection::new(4, 2).unwrap());
        let arranged = Arrangement::cheapest(volume, &[4096; MAX_FILES], SHARD_HEADER_BYTES);
        assert_eq!((arranged.len, arranged.layout.stripe_bytes()), (1 << 20, 1 << 20));
        assert_eq!(cost(arranged.layout, arranged.len, SHARD_HEADER_BYTES), 6 * (260 << 10));
    }

    #[test]
    fn files_never_overlap_or_cross_a_cell_and_always_fit_a_blob() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let protection = Protection::new(random.u8(1..=16), random.u8(..=4)).unwrap();
            let volume = Layout { protection, cell_bytes: BLOCK_BYTES << random.u32(..=10) };
            let longest = u64::from(volume.cell_bytes.min(DEFAULT_CELL_BYTES)) >> random.u32(..8);
            let mut lens = Vec::from_iter((0..random.usize(1..=MAX_FILES)).map(|_| random.u64(1..longest)));
            while lens.iter().sum::<u64>() > capacity(volume) {
                lens.pop();
            }

            let Arrangement { layout, offsets, len } =
                Arrangement::cheapest(volume, &lens, random.u64(..1 << 17));
            let cell_bytes = u64::from(layout.cell_bytes);
            let mut files = Vec::from_iter(offsets.iter().zip(&lens).map(|(&start, len)| start..start + len));
            files.sort_by_key(|file| file.start);
            assert!(files.windows(2).all(|pair| pair[0].end <= pair[1].start), "seed {seed}");
            assert!(
                files.iter().all(|file| file.start / cell_bytes == (file.end - 1) / cell_bytes),
                "seed {seed}"
            );
            assert!(files[files.len() - 1].end == len && len <= MAX_BLOB_BYTES, "seed {seed}");
        }
    }
}
