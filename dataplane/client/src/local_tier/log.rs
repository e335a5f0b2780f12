//! A spool's format. It is a run of *segments*, each a header page and then data, padded to a page. The header is a
//! 32-bit little-endian length and a record: the spool's token, the segment's position, and the offset in the file,
//! length and CRC32C of each *piece* of the data.

use std::collections::BTreeMap;

use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::crc32c,
    record,
};

const SEGMENT_BYTES: usize = 2 << 20;
const SEGMENT_PIECES: usize = 128;
/// The least that a read verifies, and so moves.
const PIECE_BYTES: usize = 256 << 10;

type Header = (u64, u64, Vec<(u64, u32, u32)>);

#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u64,
    pub position: u64,
    pub len: u32,
    pub crc: u32,
}

#[derive(Default)]
pub struct Log {
    /// The segment being filled, with the offset and length of its pieces.
    open: Option<(Buffer, Vec<(u64, usize)>)>,
    /// Of the closed segments, as are the pieces.
    pub end: u64,
    /// In the order written.
    pub pieces: Vec<Piece>,
    /// By where each range of the file ends: where it starts, and the latest piece to cover it.
    ranges: BTreeMap<u64, (u64, usize)>,
    /// The bytes that the ranges cover.
    pub stored_bytes: u64,
    pub size: u64,
}

impl Log {
    pub fn bytes(&self) -> u64 {
        self.end + self.open.as_ref().map_or(0, |(buffer, _)| buffer.len() as u64)
    }

    /// Returns the segments that it filled, with their positions.
    pub fn append(&mut self, token: u64, mut offset: u64, mut bytes: &[u8]) -> Vec<(u64, Buffer)> {
        let mut closed = Vec::new();
        while !bytes.is_empty() {
            let (buffer, pieces) = self.open.get_or_insert_with(|| {
                // Only the first starts small and grows.
                let mut buffer = Buffer::new(if self.end == 0 { PAGE_BYTES } else { SEGMENT_BYTES });
                buffer.set_len(PAGE_BYTES);
                (buffer, Vec::new())
            });
            let continued =
                pieces.pop_if(|(start, len)| *start + *len as u64 == offset && *len < PIECE_BYTES);
            let (start, len) = continued.unwrap_or((offset, 0));
            let count = bytes.len().min(PIECE_BYTES - len).min(SEGMENT_BYTES - buffer.len());
            buffer.append(&bytes[..count]);
            pieces.push((start, len + count));
            offset += count as u64;
            bytes = &bytes[count..];
            self.size = self.size.max(offset);
            if buffer.len() == SEGMENT_BYTES || pieces.len() == SEGMENT_PIECES {
                closed.extend(self.close(token));
            }
        }
        closed
    }

    pub fn close(&mut self, token: u64) -> Option<(u64, Buffer)> {
        let (mut buffer, pieces) = self.open.take()?;
        let position = self.end;
        let (page, mut data) = buffer.split_at_mut(PAGE_BYTES);
        let describe = |(offset, len): (u64, usize)| {
            (offset, len as u32, data.split_off_mut(..len).map_or(0, |bytes| crc32c(bytes)))
        };
        let header: Header = (token, position, pieces.into_iter().map(describe).collect());
        let record = record::stored(&header);
        page.fill(0);
        page[..4].copy_from_slice(&(record.len() as u32).to_le_bytes());
        page[4..][..record.len()].copy_from_slice(&record);
        buffer.pad_to_page();
        self.add(header);
        Some((position, buffer))
    }

    /// Takes in the header page that is at `end`, unless it is damaged.
    pub fn replay(&mut self, token: u64, page: &[u8]) -> Option<()> {
        let (len, rest) = page.split_first_chunk()?;
        let header: Header = record::decode(rest.get(..u32::from_le_bytes(*len) as usize)?).ok()?;
        ((header.0, header.1) == (token, self.end)).then(|| self.add(header))
    }

    fn add(&mut self, (_, _, pieces): Header) {
        let mut position = self.end + PAGE_BYTES as u64;
        for (offset, len, crc) in pieces {
            let end = offset + u64::from(len);
            while let Some((&old_end, &(old_start, piece))) =
                self.ranges.range(offset + 1..).next().filter(|(_, (start, _))| *start < end)
            {
                self.ranges.remove(&old_end);
                self.ranges.extend((old_start < offset).then_some((offset, (old_start, piece))));
                self.ranges.extend((end < old_end).then_some((old_end, (end, piece))));
                self.stored_bytes -= old_end.min(end) - old_start.max(offset);
            }
            self.ranges.insert(end, (offset, self.pieces.len()));
            self.pieces.push(Piece { offset, position, len, crc });
            self.size = self.size.max(end);
            self.stored_bytes += u64::from(len);
            position += u64::from(len);
        }
        self.end = position.next_multiple_of(PAGE_BYTES as u64);
    }

    /// The start, end and piece of each part of a range that closed segments cover.
    pub fn find(&self, from: u64, to: u64) -> Vec<(u64, u64, Piece)> {
        let overlapping =
            self.ranges.range(from.saturating_add(1)..).take_while(|(_, (start, _))| *start < to);
        overlapping
            .map(|(end, (start, piece))| (from.max(*start), to.min(*end), self.pieces[*piece]))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
                closed.extend((step % 150 == 0).then(|| log.close(7)).flatten());
                for (position, segment) in closed {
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
            for (start, end, piece) in replayed.find(0, u64::MAX) {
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
