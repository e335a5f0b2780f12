//! A blob as an object of the archive: *frames* of its bytes, each followed by their CRC32C XOR that of their
//! address, in little-endian order.

use std::ops::Range;

use crate::{checksum::crc32c, ids::BlobId};

const FRAME_BYTES: u64 = 64 << 10;
/// The size of a frame with its checksum.
const STORED_BYTES: u64 = FRAME_BYTES + 4;

fn sum(blob: BlobId, number: u64, frame: &[u8]) -> [u8; 4] {
    (crc32c(frame) ^ crc32c(&[&blob.to_bytes()[..], &number.to_be_bytes()].concat())).to_le_bytes()
}

/// The object that stores a blob.
pub fn encode(blob: BlobId, bytes: &[u8]) -> Vec<u8> {
    let mut object = Vec::with_capacity(bytes.len() + 4 * bytes.len().div_ceil(FRAME_BYTES as usize));
    for (number, frame) in (0..).zip(bytes.chunks(FRAME_BYTES as usize)) {
        object.extend_from_slice(frame);
        object.extend(sum(blob, number, frame));
    }
    object
}

/// The part of the object that has a range of a blob of `len` bytes.
pub fn span(len: u64, range: &Range<u64>) -> Range<u64> {
    let object_len = len + 4 * len.div_ceil(FRAME_BYTES);
    range.start / FRAME_BYTES * STORED_BYTES..(range.end.div_ceil(FRAME_BYTES) * STORED_BYTES).min(object_len)
}

/// The bytes of a range of the blob, if `stored` is the range's [`span`] and is sound.
pub fn decode(blob: BlobId, range: &Range<u64>, stored: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(stored.len());
    for (number, frame) in (range.start / FRAME_BYTES..).zip(stored.chunks(STORED_BYTES as usize)) {
        let (frame, found) = frame.split_last_chunk()?;
        if sum(blob, number, frame) != *found {
            return None;
        }
        bytes.extend_from_slice(frame);
    }

    let skipped = (range.start % FRAME_BYTES) as usize;
    let len = (range.end - range.start) as usize;
    Some(bytes.get(skipped..)?.get(..len)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_reads_back_and_any_damage_is_seen() {
        let mut random = fastrand::Rng::with_seed(8);
        let blob = BlobId::parse("1-1-2-3").unwrap();
        for _ in 0..100 {
            let mut bytes = vec![0; random.usize(1..300_000)];
            random.fill(&mut bytes);
            let start = random.usize(..bytes.len());
            let end = random.usize(start..bytes.len()) + 1;
            let range = start as u64..end as u64;
            let span = span(bytes.len() as u64, &range);
            let mut stored = encode(blob, &bytes)[span.start as usize..span.end as usize].to_vec();
            assert!(decode(blob, &range, &stored).unwrap() == bytes[start..end]);
            assert!(decode(BlobId { serial: 4, ..blob }, &range, &stored).is_none());
            let at = random.usize(..stored.len());
            assert!(decode(blob, &range, &stored[..at]).is_none());
            stored[at] ^= 1 << random.u8(..8);
            assert!(decode(blob, &range, &stored).is_none());
        }
    }
}
