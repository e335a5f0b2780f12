//! Memory that another process shares, and may change at any moment.
//!
//! Its bytes are never interpreted where they are. They are only copied or summed, and no address, length or branch
//! depends on them, so a process that scribbles on them can spoil nothing but its own data.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull, sync::Arc};

use parking_lot::Mutex;

/// A range of shared memory. Clones refer to the same bytes.
#[derive(Clone)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
    /// What keeps the memory mapped.
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the memory lasts as long as its owner, and nothing relies on what it contains.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// # Safety
    /// The range must be readable and writable for as long as `owner` lives, and be used only through spans.
    pub unsafe fn new(start: NonNull<u8>, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        Self { start, len, _owner: owner }
    }

    /// A span of memory that only this process has. It begins as zeros.
    pub fn private(len: usize) -> Self {
        let mut bytes = vec![0; len];
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's address is not null");
        // SAFETY: the vector's memory stays where it is, and nothing else uses it.
        unsafe { Self::new(start, len, Arc::new(bytes)) }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of the span, or `None` if the range is not within it.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            // SAFETY: the offset is within the span.
            start: unsafe { self.start.add(range.start) },
            len: range.len(),
            ..self.clone()
        })
    }

    /// Lends the bytes to code that only copies or sums them.
    pub fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the range is mapped, and any byte is a valid `u8`.
        read(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) })
    }

    /// Lends the bytes to code that only overwrites them.
    pub fn write<T>(&self, write: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: as in `read`.
        write(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }
}

/// A place where a reply's payload may be put as it arrives, for as long as the caller wants it.
pub struct Landing(Mutex<LandingState>);

struct LandingState {
    /// `None` once it is closed.
    span: Option<Span>,
    is_filled: bool,
}

impl Landing {
    pub fn new(span: Span) -> Self {
        Self(Mutex::new(LandingState { span: Some(span), is_filled: false }))
    }

    /// Whether it is open, and is for exactly this many bytes.
    pub fn takes(&self, len: usize) -> bool {
        self.0.lock().span.as_ref().is_some_and(|span| span.len == len)
    }

    /// Lends the bytes to be overwritten, unless it is closed. `write` must not wait.
    pub fn write<T>(&self, write: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        self.0.lock().span.as_ref().map(|span| span.write(write))
    }

    pub fn note_filled(&self) {
        self.0.lock().is_filled = true;
    }

    pub fn is_filled(&self) -> bool {
        self.0.lock().is_filled
    }

    /// Once this returns, nothing more is written, however late the reply comes.
    pub fn close(&self) {
        self.0.lock().span = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_their_span_and_a_closed_landing_takes_nothing() {
        let span = Span::private(10);
        assert!(span.part(4..11).is_none() && span.part(Range { start: 5, end: 4 }).is_none());
        let landing = Landing::new(span.part(4..7).unwrap());
        assert!(landing.takes(3) && landing.write(|bytes| bytes.fill(1)).is_some());
        landing.close();
        assert!(!landing.takes(3) && landing.write(|bytes| bytes.fill(2)).is_none());
        assert_eq!(span.read(<[u8]>::to_vec), [0, 0, 0, 0, 1, 1, 1, 0, 0, 0]);
    }
}
