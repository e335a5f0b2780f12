//! Memory for large buffers, in huge pages.
//!
//! A huge page makes a buffer one segment for a drive, and cheap for the kernel to pin and copy. The heap asks for
//! none, since each thread touches a little of many of the allocator's blocks, and every touch would take a whole huge
//! page. Large buffers are therefore cut from *slabs*, which are mappings of their own. Each piece of a slab is
//! unmapped by itself. The kernel frees the huge page with its last piece, or splits it when memory is short, unless a
//! network card has a piece registered.
#![allow(unsafe_code)]

use std::{io, ptr, ptr::NonNull};

/// A huge page, where pages have 4 KiB.
const SLAB_BYTES: usize = 2 << 20;
/// The smallest piece. It is whole pages on every architecture.
pub(crate) const LEAST_PIECE_BYTES: usize = 128 << 10;

/// Maps zeros, and cuts them into one or more pieces of `piece_bytes`. The caller must [`unmap`] each piece.
///
/// # Panics
/// Unless `piece_bytes` is a power of two, and at least [`LEAST_PIECE_BYTES`].
pub(crate) fn map(piece_bytes: usize) -> io::Result<Vec<NonNull<u8>>> {
    assert!(piece_bytes.is_power_of_two() && piece_bytes >= LEAST_PIECE_BYTES);
    let len = piece_bytes.max(SLAB_BYTES);
    // A huge page needs an aligned address, so more is mapped and then trimmed.
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel chooses an address that nothing uses.
    let mapped = unsafe { libc::mmap(ptr::null_mut(), len + SLAB_BYTES, access, flags, -1, 0) };
    let mapped = NonNull::new(mapped.cast::<u8>())
        .filter(|_| mapped != libc::MAP_FAILED)
        .ok_or_else(io::Error::last_os_error)?;
    let skipped = mapped.addr().get().next_multiple_of(SLAB_BYTES) - mapped.addr().get();

    // SAFETY: every address is within the new mapping, and the ends that are unmapped are in no piece. The advice
    // changes no contents, and a kernel with no huge pages refuses it.
    unsafe {
        let start = mapped.add(skipped);
        if skipped > 0 {
            unmap(mapped, skipped);
        }
        unmap(start.add(len), SLAB_BYTES - skipped);
        libc::madvise(start.as_ptr().cast(), len, libc::MADV_HUGEPAGE);
        Ok((0..len).step_by(piece_bytes).map(|offset| start.add(offset)).collect())
    }
}

/// Unmaps a piece, or an end that is in no piece.
///
/// # Safety
/// The range must be of a mapping that [`map`] made, and must never be used again.
pub(crate) unsafe fn unmap(start: NonNull<u8>, len: usize) {
    // SAFETY: the caller has given the range up.
    unsafe { libc::munmap(start.as_ptr().cast(), len) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fill_aligned_slabs_with_zeros_and_outlive_their_neighbours() {
        for (piece_bytes, count) in [(LEAST_PIECE_BYTES, 16), (1 << 20, 2), (SLAB_BYTES, 1), (8 << 20, 1)] {
            let pieces = map(piece_bytes).unwrap();
            assert_eq!((pieces.len(), pieces[0].addr().get() % SLAB_BYTES), (count, 0));
            for start in pieces {
                // SAFETY: each piece is used only here, and then given up.
                unsafe {
                    let bytes = std::slice::from_raw_parts_mut(start.as_ptr(), piece_bytes);
                    assert!(bytes.iter().all(|byte| *byte == 0));
                    bytes.fill(1);
                    unmap(start, piece_bytes);
                }
            }
        }
    }
}
