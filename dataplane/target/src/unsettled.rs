//! The blobs that clients have lately sent a drive, by writer, so that a writer's crash needs no look at the others.
//!
//! It is only in memory. The sweep that follows a restart puts back those that may still be committed.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::ids::{BlobId, VolumeId, WriterId};
use parking_lot::Mutex;

/// About 20 MiB.
const MAX_BLOBS: usize = 1 << 20;

#[derive(Default)]
struct State {
    /// The incarnation and the serial of each blob.
    writers: BTreeMap<(VolumeId, WriterId), BTreeSet<(u32, u64)>>,
    count: usize,
    has_overflowed: bool,
}

#[derive(Default)]
pub struct Unsettled(Mutex<State>);

impl Unsettled {
    pub fn note(&self, blob: BlobId) {
        let mut state = self.0.lock();
        if state.count == MAX_BLOBS {
            state.has_overflowed = true;
        } else if state
            .writers
            .entry((blob.volume, blob.writer))
            .or_default()
            .insert((blob.incarnation, blob.serial))
        {
            state.count += 1;
        }
    }

    /// Forgets a writer's blobs, and returns them.
    pub fn take(&self, volume: VolumeId, writer: WriterId) -> Vec<BlobId> {
        let mut state = self.0.lock();
        let blobs = state.writers.remove(&(volume, writer)).unwrap_or_default();
        state.count -= blobs.len();
        blobs
            .into_iter()
            .map(|(incarnation, serial)| BlobId { volume, incarnation, writer, serial })
            .collect()
    }

    /// Whether some blobs have been left out since the last `clear`, for want of room.
    pub fn has_overflowed(&self) -> bool {
        self.0.lock().has_overflowed
    }

    pub fn clear(&self) {
        *self.0.lock() = State::default();
    }
}
