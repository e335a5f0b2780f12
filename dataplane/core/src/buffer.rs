//! Page-aligned buffers that drives and network cards can use without a copy.
//!
//! Taking a buffer never waits, so keeping one while taking another cannot deadlock. Memory is bounded
//! one level up: an operation takes a share of a [`Budget`] once, for all that it will need.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    any::Any,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::slab;

/// The alignment of buffers, and the unit of O_DIRECT.
pub const PAGE_BYTES: usize = 4096;

/// How much freed memory is kept for reuse, with its registrations. It covers a client's write budget, so that a
/// checkpoint does not begin by faulting its buffers in again.
const IDLE_LIMIT_BYTES: usize = 128 << 20;

/// A device's registration of a buffer's memory.
pub type Registration = Arc<dyn Any + Send + Sync>;

struct Allocation {
    start: NonNull<u8>,
    layout: Layout,
    registrations: Mutex<Vec<(usize, Registration)>>,
}

// SAFETY: an allocation is plain memory with one owner, like a `Vec<u8>`.
unsafe impl Send for Allocation {}
// SAFETY: as above; shared references only read.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// New zeros: one allocation from the heap, or all the pieces of a slab. `capacity` is a power of two.
    fn fresh(capacity: usize) -> Vec<Self> {
        let layout = Layout::from_size_align(capacity, PAGE_BYTES).expect("lengths are bounded");
        let starts = if is_in_slab(layout) {
            slab::map(capacity).ok()
        } else {
            // SAFETY: the size is not zero.
            NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).map(|start| vec![start])
        };
        let starts = starts.unwrap_or_else(|| alloc::handle_alloc_error(layout));
        starts.into_iter().map(|start| Self { start, layout, registrations: Mutex::default() }).collect()
    }
}

fn is_in_slab(layout: Layout) -> bool {
    layout.size() >= slab::LEAST_PIECE_BYTES
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A device must lose its access before the memory is reused.
        self.registrations.get_mut().clear();
        // SAFETY: `fresh` made it in the same way, with this layout.
        unsafe {
            if is_in_slab(self.layout) {
                slab::unmap(self.start, self.layout.size());
            } else {
                alloc::dealloc(self.start.as_ptr(), self.layout);
            }
        }
    }
}

/// Freed allocations, by the logarithm of their size.
struct Idle {
    by_size: [Vec<Allocation>; usize::BITS as usize],
    bytes: usize,
}

static IDLE: Mutex<Idle> = Mutex::new(Idle::new());

impl Idle {
    const fn new() -> Self {
        Self { by_size: [const { Vec::new() }; _], bytes: 0 }
    }

    fn take(&mut self, capacity: usize) -> Option<Allocation> {
        let taken = self.by_size[capacity.ilog2() as usize].pop()?;
        self.bytes -= capacity;
        Some(taken)
    }

    /// Keeps allocations, and returns those for which there is then no room. They are of the size that has the most
    /// idle bytes, so a size that is no longer used cannot crowd out one that is.
    fn keep(&mut self, allocations: impl IntoIterator<Item = Allocation>) -> Vec<Allocation> {
        for allocation in allocations {
            self.bytes += allocation.layout.size();
            self.by_size[allocation.layout.size().ilog2() as usize].push(allocation);
        }
        let mut surplus = Vec::new();
        while self.bytes > IDLE_LIMIT_BYTES {
            let fullest = (0..self.by_size.len()).max_by_key(|&log| self.by_size[log].len() << log);
            surplus.extend(self.take(1 << fullest.expect("there are sizes")));
        }
        surplus
    }
}

/// Keeps allocations for reuse. Any that are freed instead are freed outside the lock.
fn recycle(allocations: impl IntoIterator<Item = Allocation>) {
    let surplus = IDLE.lock().keep(allocations);
    drop(surplus);
}

/// Page-aligned bytes. The capacity is a power of two, and at least a page.
pub struct Buffer {
    /// `None` only while dropping.
    allocation: Option<Allocation>,
    len: usize,
}

impl Buffer {
    /// A buffer of `len` bytes. Its contents may be left over from earlier use.
    pub fn new(len: usize) -> Self {
        let capacity = len.max(PAGE_BYTES).next_power_of_two();
        let reused = IDLE.lock().take(capacity);
        let allocation = reused.unwrap_or_else(|| {
            let mut fresh = Allocation::fresh(capacity);
            let allocation = fresh.pop().expect("there is at least one");
            recycle(fresh);
            allocation
        });
        Self { allocation: Some(allocation), len }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut buffer = Self::new(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn allocation(&self) -> &Allocation {
        self.allocation.as_ref().expect("present until dropped")
    }

    pub fn capacity(&self) -> usize {
        self.allocation().layout.size()
    }

    /// The buffer's address, for the kernel or a device to fill. The caller must not touch the bytes meanwhile.
    pub fn as_raw(&self) -> *mut u8 {
        self.allocation().start.as_ptr()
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

    /// This memory's registration with `device`, made on first use and kept while the memory is pooled.
    pub fn registration<E>(
        &self,
        device: usize,
        register: impl FnOnce() -> Result<Registration, E>,
    ) -> Result<Registration, E> {
        let mut registrations = self.allocation().registrations.lock();
        if let Some((_, known)) = registrations.iter().find(|(key, _)| *key == device) {
            return Ok(known.clone());
        }
        let made = register()?;
        registrations.push((device, made.clone()));
        Ok(made)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        recycle(self.allocation.take());
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` is within the allocation, all of which is initialised.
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

/// A limit on the bytes that one kind of work may have at once. Waiters are served in order.
#[derive(Clone)]
pub struct Budget {
    semaphore: Arc<Semaphore>,
    limit_bytes: u32,
}

/// Some of a [`Budget`]. It is given back when dropped.
pub type Share = OwnedSemaphorePermit;

impl Budget {
    pub fn new(limit_bytes: u32) -> Self {
        Self { semaphore: Arc::new(Semaphore::new(limit_bytes as usize)), limit_bytes }
    }

    /// A request for more than the whole budget gets the whole budget, rather than waiting for ever.
    fn clamp(&self, bytes: usize) -> u32 {
        bytes.min(self.limit_bytes as usize) as u32
    }

    pub async fn take(&self, bytes: usize) -> Share {
        self.semaphore.clone().acquire_many_owned(self.clamp(bytes)).await.expect("never closed")
    }

    pub fn try_take(&self, bytes: usize) -> Option<Share> {
        self.semaphore.clone().try_acquire_many_owned(self.clamp(bytes)).ok()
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

    #[test]
    fn a_size_that_is_no_longer_used_makes_room_for_one_that_is() {
        const OLD: usize = 4 << 20;
        const NEW: usize = 256 << 10;
        let mut idle = Idle::new();
        assert!(idle.keep((0..IDLE_LIMIT_BYTES / OLD).flat_map(|_| Allocation::fresh(OLD))).is_empty());
        let surplus = idle.keep(Allocation::fresh(NEW));
        assert_eq!(Vec::from_iter(surplus.iter().map(|freed| freed.layout.size())), [OLD]);
        assert!(idle.bytes <= IDLE_LIMIT_BYTES && idle.take(NEW).is_some());
    }
}
