//! A session's request slots. Each is free, carries one mutation, or is in doubt.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use millrace_protocol::metadata::SLOTS;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

struct FreeSlot {
    number: u16,
    sequence: u64,
}

/// A request slot that is in use. Dropping it frees it.
pub struct RequestSlot {
    pub number: u16,
    /// The sequence number of the last mutation that was sent in it.
    pub sequence: u64,
    /// The part of the volume that it was sent to.
    pub part: u8,
    free: Arc<Mutex<Vec<FreeSlot>>>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for RequestSlot {
    fn drop(&mut self) {
        let mut free = self.free.lock();
        debug_assert!(free.len() < SLOTS.into());
        free.push(FreeSlot { number: self.number, sequence: self.sequence });
    }
}

pub struct RequestSlots {
    free: Arc<Mutex<Vec<FreeSlot>>>,
    /// One for each free slot.
    permits: Arc<Semaphore>,
    /// Slots whose last mutation got no answer. It could still arrive and undo a later one.
    pub unanswered: Mutex<Vec<RequestSlot>>,
    /// Those of them that are being settled. Mutations wait for this lock, so that none overtakes the settling.
    pub settling: tokio::sync::Mutex<Vec<RequestSlot>>,
    /// How many slots are in either list.
    doubts: AtomicUsize,
}

impl RequestSlots {
    pub fn new() -> Self {
        let free = (0..SLOTS).rev().map(|number| FreeSlot { number, sequence: 0 }).collect();
        Self {
            free: Arc::new(Mutex::new(free)),
            permits: Arc::new(Semaphore::new(SLOTS.into())),
            unanswered: Mutex::default(),
            settling: tokio::sync::Mutex::default(),
            doubts: 0.into(),
        }
    }

    pub fn has_doubts(&self) -> bool {
        self.doubts.load(Ordering::SeqCst) > 0
    }

    pub fn note_settled(&self) {
        self.doubts.fetch_sub(1, Ordering::SeqCst);
    }

    /// Waits for a free slot.
    pub async fn acquire(&self) -> RequestSlot {
        let permit = self.permits.clone().acquire_owned().await.expect("never closed");
        let FreeSlot { number, sequence } = self.free.lock().pop().expect("one for each permit");
        RequestSlot { number, sequence, part: 0, free: self.free.clone(), _permit: permit }
    }
}

/// Guards the slot of a mutation that has no answer yet. If its caller gives up or is dropped, the slot is in doubt.
pub struct Sending<'a> {
    slot: Option<RequestSlot>,
    slots: &'a RequestSlots,
}

impl<'a> Sending<'a> {
    pub fn new(slots: &'a RequestSlots) -> Self {
        Self { slot: None, slots }
    }

    pub fn guard(&mut self, slot: RequestSlot) -> &mut RequestSlot {
        self.slot.insert(slot)
    }

    /// Gives the slot back, now that its mutation has an answer.
    pub fn answered(mut self) -> Option<RequestSlot> {
        self.slot.take()
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.slots.doubts.fetch_add(1, Ordering::SeqCst);
            self.slots.unanswered.lock().push(slot);
        }
    }
}
