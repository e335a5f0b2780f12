//! *Slabs*: the mappings that buffers are cut from.
//!
//! A slab is registered with a network card once, as a whole, and is unmapped with its last piece.
//!
//! Slabs of large pieces are in huge pages. A huge page makes a buffer one segment for a drive, and cheap for the kernel
//! to pin and copy. The heap asks for none, since each thread touches a little of many of the allocator's blocks, and
//! every touch would take a whole huge page.
#![allow(unsafe_code)]

use std::{any::Any, io, ptr, ptr::NonNull, sync::Arc};

use parking_lot::Mutex;

/// A huge page, where pages have 4 KiB.
const HUGE_SLAB_BYTES: usize = 2 << 20;
/// The smallest piece that is cut from a huge page.
const LEAST_HUGE_PIECE_BYTES: usize = 128 << 10;
/// The slab of smaller pieces. It is whole pages on every architecture.
const SMALL_SLAB_BYTES: usize = 256 << 10;

/// A device's registration of a slab.
pub type Registration = Arc<dyn Any + Send + Sync>;

pub struct Slab {
    start: NonNull<u8>,
    len: usize,
    /// By the key of each device.
    registrations: Mutex<Vec<(usize, Registration)>>,
}

// SAFETY: a slab is plain memory, and each part of it is used only through the one `Piece` that has it.
unsafe impl Send for Slab {}
// SAFETY: as above.
unsafe impl Sync for Slab {}

/// The only right to a part of a slab.
pub(crate) struct Piece {
    pub slab: Arc<Slab>,
    offset: usize,
    pub len: usize,
}

impl Piece {
    /// Maps zeros, and cuts them into one or more pieces of `len` bytes, which is a power of two.
    pub fn cut_new_slab(len: usize) -> io::Result<Vec<Self>> {
        assert!(len.is_power_of_two());
        let is_huge = len >= LEAST_HUGE_PIECE_BYTES;
        let slab = Arc::new(Slab::map(if is_huge { len.max(HUGE_SLAB_BYTES) } else { SMALL_SLAB_BYTES })?);
        let offsets = (0..slab.len).step_by(len).rev();
        Ok(offsets.map(|offset| Self { slab: slab.clone(), offset, len }).collect())
    }

    pub fn start(&self) -> *mut u8 {
        self.slab.start().wrapping_add(self.offset)
    }
}

impl Slab {
    fn map(len: usize) -> io::Result<Self> {
        // A huge page needs an aligned address, so more is mapped and then trimmed.
        let alignment = len.min(HUGE_SLAB_BYTES);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses an address that nothing uses.
        let mapped = unsafe { libc::mmap(ptr::null_mut(), len + alignment, access, flags, -1, 0) };
        let mapped = NonNull::new(mapped.cast::<u8>())
            .filter(|_| mapped != libc::MAP_FAILED)
            .ok_or_else(io::Error::last_os_error)?;
        let skipped = mapped.addr().get().next_multiple_of(alignment) - mapped.addr().get();

        // SAFETY: every address is within the new mapping, and the ends that are unmapped are not in the slab. The advice
        // changes no contents, and a kernel with no huge pages refuses it.
        unsafe {
            let start = mapped.add(skipped);
            if skipped > 0 {
                libc::munmap(mapped.as_ptr().cast(), skipped);
            }
            libc::munmap(start.add(len).as_ptr().cast(), alignment - skipped);
            if len >= HUGE_SLAB_BYTES {
                libc::madvise(start.as_ptr().cast(), len, libc::MADV_HUGEPAGE);
            }
            Ok(Self { start, len, registrations: Mutex::default() })
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The slab's registration with `device`, which is made on first use and kept until the slab is unmapped.
    pub fn registration<E>(
        &self,
        device: usize,
        register: impl FnOnce() -> Result<Registration, E>,
    ) -> Result<Registration, E> {
        let mut registrations = self.registrations.lock();
        if let Some((_, known)) = registrations.iter().find(|(key, _)| *key == device) {
            return Ok(known.clone());
        }
        let made = register()?;
        registrations.push((device, made.clone()));
        Ok(made)
    }

    pub(crate) fn is_registered(&self) -> bool {
        !self.registrations.lock().is_empty()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // A device must lose its access before the addresses are reused.
        self.registrations.get_mut().clear();
        // SAFETY: `map` made the mapping, and no piece of it is left.
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fill_aligned_slabs_with_zeros_and_outlive_their_neighbours() {
        for (len, count) in [(4096, 64), (LEAST_HUGE_PIECE_BYTES, 16), (1 << 20, 2), (8 << 20, 1)] {
            let pieces = Piece::cut_new_slab(len).unwrap();
            let slab = &pieces[0].slab;
            assert_eq!((pieces.len(), slab.start().addr() % slab.len.min(HUGE_SLAB_BYTES)), (count, 0));
            for piece in pieces {
                // SAFETY: each piece is used only here.
                let bytes = unsafe { std::slice::from_raw_parts_mut(piece.start(), len) };
                assert!(bytes.iter().all(|byte| *byte == 0));
                bytes.fill(1);
            }
        }
    }

    #[test]
    fn all_pieces_share_one_registration_for_each_device() {
        let mut made = 0;
        for piece in Piece::cut_new_slab(4096).unwrap() {
            for device in [1, 2] {
                let register = || {
                    made += 1;
                    Ok::<_, ()>(Arc::new(()) as Registration)
                };
                piece.slab.registration(device, register).unwrap();
            }
        }
        assert_eq!(made, 2);
    }
}
