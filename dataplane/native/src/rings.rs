//! The start of a window: a ring of requests, a ring of replies, and the counts that each side waits on.
//!
//! Everything here is atomic, so neither side can do more to the other than give it nonsense. A futex is the only way of
//! waking that shares no lock. A caller could keep a pipe locked, or pass a socket a descriptor whose closing blocks.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
    time::Duration,
};

use rustix::thread::futex;
use zerocopy::transmute;

use crate::wire::{MAX_IN_FLIGHT, Reply, Request};

/// The room that the rings have, before the window's data. It is whole pages on every architecture.
pub const RINGS_BYTES: usize = 64 << 10;
const REQUEST_WORDS: usize = size_of::<Request>() / size_of::<u64>();

/// How many entries one side has added to a ring. It wraps, and has a cache line to itself.
#[repr(C, align(128))]
pub struct Count(AtomicU32);

impl Count {
    pub fn get(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    /// Shows the entries up to `count` to the other side, and wakes it.
    pub fn publish(&self, count: u32) {
        self.0.store(count, Ordering::Release);
        let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Waits until the count is not `seen`, or for a signal, or for `limit`.
    pub fn wait(&self, seen: u32, limit: Duration) {
        let _ = futex::wait(&self.0, futex::Flags::empty(), seen, limit.try_into().ok().as_ref());
    }
}

/// Zeros are a new channel's rings.
#[repr(C)]
pub struct Rings {
    pub submitted: Count,
    pub answered: Count,
    is_closed: AtomicU32,
    requests: [[AtomicU64; REQUEST_WORDS]; MAX_IN_FLIGHT],
    replies: [AtomicU64; MAX_IN_FLIGHT],
}

const _: () = assert!(size_of::<Rings>() <= RINGS_BYTES && MAX_IN_FLIGHT.is_power_of_two());

impl Rings {
    pub fn put_request(&self, number: u32, request: Request) {
        let words: [u64; REQUEST_WORDS] = transmute!(request);
        for (place, word) in self.requests[number as usize % MAX_IN_FLIGHT].iter().zip(words) {
            place.store(word, Ordering::Relaxed);
        }
    }

    /// A copy of a request, which the caller can no longer change.
    pub fn request(&self, number: u32) -> Request {
        let words = self.requests[number as usize % MAX_IN_FLIGHT]
            .each_ref()
            .map(|word| word.load(Ordering::Relaxed));
        transmute!(words)
    }

    pub fn put_reply(&self, number: u32, reply: Reply) {
        self.replies[number as usize % MAX_IN_FLIGHT].store(transmute!(reply), Ordering::Relaxed);
    }

    pub fn reply(&self, number: u32) -> Reply {
        transmute!(self.replies[number as usize % MAX_IN_FLIGHT].load(Ordering::Relaxed))
    }

    /// Ends the channel, and wakes both sides. The counts change, and mean nothing from then on.
    pub fn close(&self) {
        self.is_closed.store(1, Ordering::SeqCst);
        for count in [&self.submitted, &self.answered] {
            count.publish(count.get().wrapping_add(1));
        }
    }

    /// It must be asked after a count is read, and before the count is used.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst) != 0
    }
}
