//! Page-aligned buffers that drives and network cards can use without a copy.
//!
//! Taking a buffer never waits, so keeping one while taking another cannot deadlock. Memory is bounded
//! one level up: an operation takes a share of a [`Budget`](crate::budget::Budget) once, for all that it will need.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    ops::{Deref, DerefMut},
};

use crate::{
    idle::Idle,
    slab::{Piece, Slab},
};

/// The alignment of buffers, and the unit of O_DIRECT.
pub const PAGE_BYTES: usize = 4096;

/// The limit holds until the process installs its [sizes](crate::sizes).
static IDLE: Idle = Idle::new(320 << 20);

pub(crate) fn set_idle_limit(bytes: usize) {
    IDLE.set_limit(bytes);
}

/// Frees the memory that no buffer has needed since the last call. It is for a timer to call.
pub fn release_unused() {
    IDLE.release_unused();
}

/// Page-aligned bytes. The capacity is a power of two, and at least a page.
pub struct Buffer {
    /// `None` only while dropping.
    piece: Option<Piece>,
    len: usize,
}

impl Buffer {
    /// A buffer of `len` bytes. Its contents may be left over from earlier use.
    pub fn new(len: usize) -> Self {
        let capacity = len.max(PAGE_BYTES).next_power_of_two();
        let piece = IDLE.take(capacity).unwrap_or_else(|_| {
            alloc::handle_alloc_error(Layout::array::<u8>(capacity).expect("lengths are bounded"))
        });
        Self { piece: Some(piece), len }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut buffer = Self::new(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn piece(&self) -> &Piece {
        self.piece.as_ref().expect("present until dropped")
    }

    pub fn capacity(&self) -> usize {
        self.piece().len
    }

    /// The buffer's address, for the kernel or a device to fill. The caller must not touch the bytes meanwhile.
    pub fn as_raw(&self) -> *mut u8 {
        self.piece().start()
    }

    /// The slab that the buffer is cut from, which is what a device registers.
    pub fn slab(&self) -> &Slab {
        &self.piece().slab
    }

    /// Changes the length, and leaves the bytes as they are.
    ///
    /// # Panics
    /// If `len` is beyond the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity());
        self.len = len;
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let start = self.len;
        let end = self.len + bytes.len();
        if end > self.capacity() {
            let mut larger = Self::new(end);
            larger[..start].copy_from_slice(self);
            *self = larger;
        }
        self.len = end;
        self[start..].copy_from_slice(bytes);
    }

    /// Extends with zeros to whole pages, as O_DIRECT needs.
    pub fn pad_to_page(&mut self) {
        let start = self.len;
        self.len = start.next_multiple_of(PAGE_BYTES);
        self[start..].fill(0);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(piece) = self.piece.take() {
            IDLE.keep(piece);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` is within the piece, all of which is initialised.
        unsafe { std::slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appending_keeps_bytes_and_alignment_and_padding_is_zero() {
        drop(Buffer::copy_of(&[0xff; 16384]));
        let mut buffer = Buffer::new(0);
        let expected: Vec<u8> = (0..9001u32).map(|n| n as u8).collect();
        for chunk in expected.chunks(1000) {
            buffer.append(chunk);
        }
        assert_eq!(buffer[..], expected[..]);
        assert_eq!(buffer.as_raw() as usize % PAGE_BYTES, 0);
        buffer.pad_to_page();
        assert_eq!(buffer[9001..], [0; 3 * PAGE_BYTES - 9001]);
    }

    #[test]
    fn buffers_of_any_size_never_overlap() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut held = Vec::new();
        for byte in 0..=u8::MAX {
            let most = 1 << random.u8(10..23);
            let mut buffer = Buffer::new(random.usize(1..most));
            assert_eq!(buffer.as_raw() as usize % PAGE_BYTES, 0);
            buffer.fill(byte);
            held.push((byte, buffer));
            if random.bool() {
                let (byte, buffer) = held.swap_remove(random.usize(..held.len()));
                assert!(buffer.iter().all(|found| *found == byte));
            }
        }
    }
}
