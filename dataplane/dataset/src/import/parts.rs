//! Cutting a plan's pieces into parts. A part is what one worker packs at a time, and so what a crash loses.

use std::iter::Peekable;

use crate::manifest::{PIECE_BYTES, Piece};

const MAX_PIECES: usize = 4096;
const MAX_BYTES: u64 = 1 << 30;
/// How many parts to aim for. Each costs the engine a few records, so parts grow with the Dataset. Whole pieces fill
/// them by half or more, so there may be twice this many.
const TARGET_PARTS: u64 = 128;

#[derive(Debug, Default, PartialEq)]
pub struct Part {
    pub pieces: Vec<Piece>,
    /// How many of the pieces' bytes must be written to a pack.
    pub bytes_to_do: u64,
}

/// An iterator over the parts of a run of pieces. Only a sequential file takes a part past the limits.
pub struct Parts<I: Iterator> {
    pieces: Peekable<I>,
    max_bytes: u64,
}

impl<I: Iterator> Parts<I> {
    pub fn new(pieces: I, dataset_bytes: u64) -> Self {
        let max_bytes = (dataset_bytes / TARGET_PARTS).clamp(PIECE_BYTES, MAX_BYTES);
        Self { pieces: pieces.peekable(), max_bytes }
    }
}

impl<I: Iterator<Item = Piece>> Iterator for Parts<I> {
    type Item = Part;

    fn next(&mut self) -> Option<Part> {
        let mut part = Part::default();
        while let Some(piece) = self.pieces.next_if(|piece| part.takes(piece, self.max_bytes)) {
            if piece.is_to_do() {
                part.bytes_to_do += piece.len();
            }
            part.pieces.push(piece);
        }
        (!part.pieces.is_empty()).then_some(part)
    }
}

impl Part {
    fn takes(&self, piece: &Piece, max_bytes: u64) -> bool {
        // A file that is read in one request cannot be split between parts, so all of it goes with its first piece.
        let object = &piece.object;
        if object.sequential && piece.number > 0 {
            return true;
        }
        let needed = if !piece.is_to_do() {
            0
        } else if object.sequential {
            object.size
        } else {
            piece.len()
        };
        let bytes_fit = self.bytes_to_do == 0 || self.bytes_to_do + needed <= max_bytes;
        bytes_fit && self.pieces.len() < MAX_PIECES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::{Kind, Location, Object, piece_count};

    fn pieces_of(name: usize, size: u64, sequential: bool, place: Option<Location>) -> Vec<Piece> {
        let object = Object { sequential, ..Object::new(name.to_string().as_bytes(), Kind::File, size, "") };
        let repack = place.is_some() && name.is_multiple_of(2);
        let piece = |number| Piece { object: object.clone(), number, place, repack };
        (0..piece_count(size)).map(piece).collect()
    }

    #[test]
    fn the_tail_of_a_file_does_not_swell_a_part() {
        let pieces = [pieces_of(0, 52 << 20, false, None), pieces_of(1, 40 << 20, false, None)].concat();
        let sizes: Vec<_> =
            Parts::new(pieces.into_iter(), 92 << 20).map(|part| part.bytes_to_do >> 20).collect();
        assert_eq!(sizes, [32, 20, 32, 8]);
        assert_eq!(Parts::new(std::iter::empty(), 0).next(), None);
    }

    #[test]
    fn parts_hold_every_piece_in_order_and_only_a_sequential_file_passes_their_limits() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (files, largest) = [(9000, 100), (300, 100 << 20), (200, 4 << 30)][seed as usize % 3];
            let file = |name| {
                let place = (random.u8(..4) == 0).then(Location::default);
                pieces_of(name, random.u64(..largest), random.u8(..8) == 0, place)
            };
            let pieces: Vec<_> = (0..files).flat_map(file).collect();
            let total: u64 = pieces.iter().map(Piece::len).sum();
            let limit = (total / 128).clamp(32 << 20, 1 << 30);
            let to_do =
                |part: &[Piece]| part.iter().filter(|piece| piece.is_to_do()).map(Piece::len).sum::<u64>();
            let parts: Vec<_> = Parts::new(pieces.clone().into_iter(), total).collect();
            assert!(parts.iter().flat_map(|part| &part.pieces).eq(&pieces), "seed {seed}");
            for Part { pieces: part, bytes_to_do: bytes } in &parts {
                assert_eq!(*bytes, to_do(part), "seed {seed}");
                let can_begin = |piece: &Piece| !piece.object.sequential || piece.number == 0;
                assert!(can_begin(&part[0]), "seed {seed}");
                let last = part.iter().rposition(can_begin).unwrap();
                let is_one_file = part[last].object.sequential && to_do(&part[..last]) == 0;
                assert!((*bytes <= limit || is_one_file) && last < 4096, "seed {seed}");
            }
            for pair in parts.windows(2) {
                let both = pair[0].bytes_to_do + pair[1].bytes_to_do;
                assert!(both > limit || pair[0].pieces.len() >= 4096, "seed {seed}: a part was cut early");
            }
        }
    }
}
