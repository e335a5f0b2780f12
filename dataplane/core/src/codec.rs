//! Systematic Reed-Solomon over GF(2⁸), with polynomial 0x11d and a Vandermonde matrix. The library
//! chooses its SIMD instructions at run time.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use rustfs_erasure_codec::galois_8::{ReedSolomon, mul_slice, mul_slice_xor};

use crate::{buffer::Buffer, layout::Protection};

/// Output is built a strip at a time, so that it stays in the first-level cache.
const STRIP_BYTES: usize = 16 << 10;

/// Computes `len` bytes of shard `wanted` from the same range of `data` other shards, given by index.
/// A source shorter than `len` counts as padded with zeros. This is both encoding and decoding.
///
/// # Panics
/// Unless the layout has parity, and there are exactly `data` sources with distinct, valid indexes.
pub fn derive(protection: Protection, sources: &[(u8, &[u8])], wanted: u8, len: usize) -> Buffer {
    let factors = factors(protection, sources, wanted);
    let mut output = Buffer::new(len);
    for (start, strip) in (0..).step_by(STRIP_BYTES).zip(output.chunks_mut(STRIP_BYTES)) {
        for (number, (&factor, (_, source))) in factors.iter().zip(sources).enumerate() {
            let part = &source[start.min(source.len())..(start + strip.len()).min(source.len())];
            let (covered, rest) = strip.split_at_mut(part.len());
            if number == 0 {
                rest.fill(0);
            }
            if part.is_empty() {
                continue;
            }
            if number == 0 {
                mul_slice(factor, part, covered);
            } else {
                mul_slice_xor(factor, part, covered);
            }
        }
    }
    output
}

/// The factor by which each source counts towards `wanted`. The code is linear, so rebuilding from unit vectors
/// yields them.
fn factors(protection: Protection, sources: &[(u8, &[u8])], wanted: u8) -> Vec<u8> {
    static CODES: LazyLock<Mutex<HashMap<Protection, Arc<ReedSolomon>>>> = LazyLock::new(Mutex::default);
    assert_eq!(sources.len(), usize::from(protection.data()));
    let make = || ReedSolomon::new(protection.data().into(), protection.parity().into());
    let code =
        CODES.lock().entry(protection).or_insert_with(|| Arc::new(make().expect("has parity"))).clone();
    let mut shards = vec![None; protection.width().into()];
    for (position, (index, _)) in sources.iter().enumerate() {
        let unit: Vec<u8> = (0..sources.len()).map(|column| u8::from(column == position)).collect();
        shards[usize::from(*index)] = Some(unit);
    }
    code.reconstruct(&mut shards).expect("enough distinct sources");
    shards.swap_remove(wanted.into()).expect("just rebuilt")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(protection: Protection, cells: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let sources: Vec<_> = (0..).zip(cells.iter().map(Vec::as_slice)).collect();
        let parity = (protection.data()..protection.width())
            .map(|index| derive(protection, &sources, index, cells[0].len()).to_vec());
        cells.iter().cloned().chain(parity).collect()
    }

    #[test]
    fn the_matrix_is_pinned() {
        let units: Vec<Vec<u8>> = (0..4).map(|n| (0..4).map(|m| u8::from(n == m)).collect()).collect();
        let shards = encode(Protection::new(4, 2).unwrap(), &units);
        assert_eq!(shards[4..], [[0x1b, 0x1c, 0x12, 0x14], [0x1c, 0x1b, 0x14, 0x12]]);
        let shards = encode(Protection::new(2, 1).unwrap(), &[vec![1, 0, 0x80], vec![0, 1, 0xff]]);
        assert_eq!(shards[2], [3, 2, 0x7e]);
    }

    #[test]
    fn any_shard_comes_back_from_any_sufficient_set() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let protection = Protection::new(rng.u8(1..=16), rng.u8(1..=4)).unwrap();
            let cell = rng.usize(1..40_000 / usize::from(protection.data()));
            let mut bytes = vec![0; rng.usize(1..=cell * usize::from(protection.data()))];
            rng.fill(&mut bytes);
            let mut cells: Vec<_> = bytes.chunks(cell).map(<[u8]>::to_vec).collect();
            cells.resize(protection.data().into(), Vec::new());
            let shards = encode(protection, &cells);

            let mut order: Vec<_> = (0..).zip(shards.iter().map(Vec::as_slice)).collect();
            rng.shuffle(&mut order);
            let (kept, lost) = order.split_at(protection.data().into());
            for &(index, bytes) in lost {
                assert_eq!(derive(protection, kept, index, bytes.len())[..], *bytes, "seed {seed}");
            }
        }
    }
}
