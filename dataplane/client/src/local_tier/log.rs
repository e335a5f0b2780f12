//! A spool's format, and the index of it that is kept in memory.
//!
//! A spool is a run of *segments*, each a header page and then data, padded to a page. The header is a 32-bit
//! little-endian length and a record: the spool's token, the segment's position, and the offset in the file, length and
//! CRC32C of each *piece* of the data. Where pieces overlap, the later one counts.
//!
//! An *offset* is in the file that the spool stands for, and a *position* is in the spool.

use std::collections::BTreeMap;

use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::crc32c,
    record,
};
use serde::{Deserialize, Serialize};

const SEGMENT_BYTES: usize = 2 << 20;
/// A header with this many pieces still fits its page.
const SEGMENT_PIECES: usize = 128;
/// The longest piece. A read moves and verifies whole pieces.
pub const PIECE_BYTES: usize = 256 << 10;

/// A segment's header. It is stored by position, so its fields must keep their order.
#[derive(Serialize, Deserialize)]
struct Header {
    token: u64,
    position: u64,
    pieces: Vec<HeaderPiece>,
}

#[derive(Serialize, Deserialize)]
struct HeaderPiece {
    offset: u64,
    len: u32,
    crc: u32,
}

/// A run of the file's bytes in a closed segment.
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u64,
    pub position: u64,
    pub len: u32,
    pub crc: u32,
}

/// A range of the file, and the piece that has its latest bytes.
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub piece: Piece,
}

/// A closed segment, which is to be written to the disk.
pub struct Segment {
    pub position: u64,
    pub bytes: Buffer,
}

/// The segment that is being filled.
struct OpenSegment {
    /// Room for the header, and then the pieces' bytes.
    buffer: Buffer,
    pieces: Vec<OpenPiece>,
}

struct OpenPiece {
    offset: u64,
    len: usize,
}

/// A range of the file that no later piece has overwritten. Its end is its key in the index.
#[derive(Clone, Copy)]
struct LiveRange {
    start: u64,
    piece_index: usize,
}

#[derive(Default)]
pub struct Log {
    open: Option<OpenSegment>,
    /// The position at which the closed segments end.
    pub end: u64,
    /// The pieces of the closed segments, in the order written.
    pub pieces: Vec<Piece>,
    /// What the closed segments have of the file, by the offset at which each range ends. The ranges do not overlap.
    ranges: BTreeMap<u64, LiveRange>,
    /// The bytes that the ranges cover.
    pub stored_bytes: u64,
    /// The file's size, counting the open segment too.
    pub size: u64,
}

impl Log {
    /// The spool's length, counting the open segment too.
    pub fn bytes(&self) -> u64 {
        self.end + self.open.as_ref().map_or(0, |open| open.buffer.len() as u64)
    }

    /// Adds a write, and returns the segments that it filled.
    pub fn append(&mut self, token: u64, mut offset: u64, mut bytes: &[u8]) -> Vec<Segment> {
        let mut closed = Vec::new();
        while !bytes.is_empty() {
            let OpenSegment { buffer, pieces } = self.open.get_or_insert_with(|| {
                // Only the first starts small and grows.
                let mut buffer = Buffer::new(if self.end == 0 { PAGE_BYTES } else { SEGMENT_BYTES });
                buffer.set_len(PAGE_BYTES);
                OpenSegment { buffer, pieces: Vec::new() }
            });

            let continued =
                pieces.pop_if(|last| last.offset + last.len as u64 == offset && last.len < PIECE_BYTES);
            let piece = continued.unwrap_or(OpenPiece { offset, len: 0 });
            let count = bytes.len().min(PIECE_BYTES - piece.len).min(SEGMENT_BYTES - buffer.len());
            buffer.append(&bytes[..count]);
            pieces.push(OpenPiece { len: piece.len + count, ..piece });

            offset += count as u64;
            bytes = &bytes[count..];
            self.size = self.size.max(offset);
            if buffer.len() == SEGMENT_BYTES || pieces.len() == SEGMENT_PIECES {
                closed.extend(self.close(token));
            }
        }
        closed
    }

    /// Gives the open segment its header, and adds it to the index. Returns `None` if no segment is open.
    pub fn close(&mut self, token: u64) -> Option<Segment> {
        let OpenSegment { mut buffer, pieces } = self.open.take()?;
        let position = self.end;
        let (page, mut data) = buffer.split_at_mut(PAGE_BYTES);
        let describe = |OpenPiece { offset, len }| HeaderPiece {
            offset,
            len: len as u32,
            crc: data.split_off_mut(..len).map_or(0, |bytes| crc32c(bytes)),
        };
        let header = Header { token, position, pieces: pieces.into_iter().map(describe).collect() };

        let record = record::stored(&header);
        page.fill(0);
        page[..4].copy_from_slice(&(record.len() as u32).to_le_bytes());
        page[4..][..record.len()].copy_from_slice(&record);
        buffer.pad_to_page();

        self.add(header);
        debug_assert_eq!(self.end, position + buffer.len() as u64);
        Some(Segment { position, bytes: buffer })
    }

    /// Takes in the header page that is at `end`. Returns `None` if it is damaged, or belongs elsewhere.
    pub fn replay(&mut self, token: u64, page: &[u8]) -> Option<()> {
        let (len, rest) = page.split_first_chunk()?;
        let header: Header = record::decode(rest.get(..u32::from_le_bytes(*len) as usize)?).ok()?;
        if header.token != token || header.position != self.end {
            return None;
        }
        self.add(header);
        Some(())
    }

    /// Adds the segment that is at `end` to the index.
    fn add(&mut self, header: Header) {
        let mut position = self.end + PAGE_BYTES as u64;
        for HeaderPiece { offset, len, crc } in header.pieces {
            let end = offset + u64::from(len);
            self.cut_out(offset, end);
            self.ranges.insert(end, LiveRange { start: offset, piece_index: self.pieces.len() });
            self.pieces.push(Piece { offset, position, len, crc });
            self.size = self.size.max(end);
            self.stored_bytes += u64::from(len);
            position += u64::from(len);
        }
        self.end = position.next_multiple_of(PAGE_BYTES as u64);
    }

    /// Removes a range of the file from the index, and leaves whatever lies on either side.
    fn cut_out(&mut self, start: u64, end: u64) {
        while let Some((&old_end, &old)) = self.ranges.range(start + 1..).next()
            && old.start < end
        {
            self.ranges.remove(&old_end);
            if old.start < start {
                self.ranges.insert(start, old);
            }
            if end < old_end {
                self.ranges.insert(old_end, LiveRange { start: end, ..old });
            }
            self.stored_bytes -= old_end.min(end) - old.start.max(start);
        }
    }

    /// The parts of a range of the file that closed segments cover, in order.
    pub fn find(&self, from: u64, to: u64) -> Vec<Span> {
        let overlapping =
            self.ranges.range(from.saturating_add(1)..).take_while(|(_, range)| range.start < to);
        overlapping
            .map(|(&end, range)| Span {
                start: from.max(range.start),
                end: to.min(end),
                piece: self.pieces[range.piece_index],
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_stored_as_nested_arrays() {
        let header =
            Header { token: 7, position: 4096, pieces: vec![HeaderPiece { offset: 1, len: 2, crc: 3 }] };
        assert_eq!(record::stored(&header), record::stored(&(7u64, 4096u64, vec![(1u64, 2u32, 3u32)])));
    }

    #[test]
    fn any_writes_replay_as_the_file_that_they_made() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut log = Log::default();
            let mut file = Vec::new();
            let mut disk = Vec::new();
            let longest = if seed % 4 == 0 { 300_000 } else { 300 };
            for step in (0..200).rev() {
                let offset = random.usize(..file.len() + 50);
                let len = random.usize(1..longest) / (1 + step % 9) + 1;
                let bytes = vec![random.u8(1..); len];
                file.resize(file.len().max(offset + len), 0);
                file[offset..][..len].copy_from_slice(&bytes);
                let mut closed = log.append(7, offset as u64, &bytes);
                if step % 150 == 0 {
                    closed.extend(log.close(7));
                }
                for Segment { position, bytes: segment } in closed {
                    assert_eq!(position, disk.len() as u64);
                    disk.extend_from_slice(&segment);
                }
            }

            let mut replayed = Log::default();
            let mut found = vec![0; file.len()];
            assert!(replayed.replay(8, &disk).is_none());
            while replayed.end < log.end {
                replayed.replay(7, &disk[replayed.end as usize..][..PAGE_BYTES]).unwrap();
            }
            for Span { start, end, piece } in replayed.find(0, u64::MAX) {
                let bytes = &disk[piece.position as usize..][..piece.len as usize];
                assert_eq!(crc32c(bytes), piece.crc);
                found[start as usize..end as usize]
                    .copy_from_slice(&bytes[(start - piece.offset) as usize..(end - piece.offset) as usize]);
            }
            assert!(found == file && replayed.size == file.len() as u64, "seed {seed}");
            assert_eq!(replayed.stored_bytes, file.iter().filter(|byte| **byte > 0).count() as u64);
        }
    }
}
