//! How a call is divided: the sizes of its window, of its pieces, and of its copies.

use std::io;

use crate::wire::{MAX_PIECE_BYTES, MAX_WINDOW_BYTES};

/// The size of most calls' pieces, and the most that one thread copies at a time. It is a default cell, so that a request
/// is one drive's.
pub const CELL_BYTES: usize = 1 << 20;
/// What each copying thread is given between two looks at the rings.
pub const ROUND_BYTES: usize = 2 << 20;

/// A call gets a window of its own size up to this. Beyond it, a larger window must earn the time that it takes to make.
const READY_WINDOW_BYTES: usize = 16 << 20;
const CALL_BYTES_PER_WINDOW_BYTE: usize = 16;
/// With fewer, one slow drive would hold up too much of the window.
const LEAST_SLOTS: usize = 64;
/// How many times larger than their pieces the slots may be, on average.
const MOST_WASTE: usize = 8;

/// The size of the window for a call, where the daemon advises `most_bytes`.
pub fn window_bytes(call_bytes: usize, most_bytes: usize) -> usize {
    let wanted = call_bytes.min(READY_WINDOW_BYTES).max(call_bytes / CALL_BYTES_PER_WINDOW_BYTE);
    wanted.next_power_of_two().min(most_bytes).clamp(CELL_BYTES, MAX_WINDOW_BYTES)
}

/// The size of the window for pieces of these sizes, which each take a slot as large as the largest.
pub(crate) fn window_for(lens: impl Iterator<Item = usize>, most_bytes: usize) -> usize {
    let Totals { bytes, slots_bytes, .. } = Totals::of(lens);
    window_bytes(bytes.max(slots_bytes.min(READY_WINDOW_BYTES)), most_bytes)
}

/// The least size of the pieces that are moved first. Far smaller ones have a turn of their own if they would otherwise
/// wait for slots that they barely use.
pub(crate) fn least_in_turn(lens: impl Iterator<Item = usize>) -> usize {
    let Totals { bytes, slots_bytes, largest } = Totals::of(lens);
    if slots_bytes <= READY_WINDOW_BYTES.max(MOST_WASTE * bytes) { 0 } else { largest / MOST_WASTE }
}

struct Totals {
    bytes: usize,
    largest: usize,
    /// What it would take for all the pieces to have slots at once.
    slots_bytes: usize,
}

impl Totals {
    fn of(lens: impl Iterator<Item = usize>) -> Self {
        let (count, bytes, largest) =
            lens.fold((0, 0, 0), |(count, bytes, largest), len| (count + 1, bytes + len, len.max(largest)));
        Self { bytes, largest, slots_bytes: count * slot_bytes(largest) }
    }
}

/// Slots share no cache line.
pub(crate) fn slot_bytes(largest_piece: usize) -> usize {
    largest_piece.next_multiple_of(64)
}

/// The size of a call's pieces. One task of the daemon takes each of a channel's requests, so a call that is to fill
/// several fast links sends fewer and larger ones.
pub fn piece_bytes(window_bytes: usize) -> usize {
    1 << (window_bytes / LEAST_SLOTS).clamp(CELL_BYTES, MAX_PIECE_BYTES).ilog2()
}

/// The offset and the length of each piece of a range. Each lies within one aligned run of `piece_bytes` in its file.
pub(crate) fn cut(
    offset: u64,
    len: usize,
    piece_bytes: usize,
) -> io::Result<impl Iterator<Item = (u64, usize)>> {
    let end = offset.checked_add(len as u64).filter(|end| i64::try_from(*end).is_ok());
    let end = end.ok_or(io::Error::from_raw_os_error(libc::EINVAL))?;
    let next = move |at: u64| (at + 1).next_multiple_of(piece_bytes as u64).min(end);
    let starts =
        std::iter::successors(Some(offset), move |at| Some(next(*at))).take_while(move |at| *at < end);
    Ok(starts.map(move |at| (at, (next(at) - at) as usize)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_call_has_pieces_that_fit_its_window_and_only_a_large_window_has_large_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let [call, most] = [(); 2].map(|()| random.usize(..1 << 40) >> random.u8(..40));
            let window = window_bytes(call, most);
            let piece = piece_bytes(window);
            assert!(piece.is_multiple_of(CELL_BYTES) && piece <= MAX_PIECE_BYTES.min(window));
            assert!(piece == CELL_BYTES || window / piece >= LEAST_SLOTS);
        }
        assert_eq!(piece_bytes(window_bytes(32 << 30, 1000 << 20)), MAX_PIECE_BYTES);
    }

    #[test]
    fn one_large_range_among_many_small_ones_makes_no_large_window_and_has_a_turn_of_its_own() {
        let mixed = || std::iter::repeat_n(4096, 16_384).chain([CELL_BYTES]);
        assert_eq!(window_for(mixed(), MAX_WINDOW_BYTES), READY_WINDOW_BYTES);
        assert!((4097..=CELL_BYTES).contains(&least_in_turn(mixed())));

        // The pieces of one range stay in order, however short its ends are.
        for len in [2, CELL_BYTES + 2, 100 * CELL_BYTES + 2] {
            let pieces = cut(CELL_BYTES as u64 - 1, len, CELL_BYTES).unwrap();
            assert_eq!(least_in_turn(pieces.map(|(_, len)| len)), 0);
        }
    }
}
