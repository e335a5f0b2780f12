//! What a drive remembers about its shard slots: which are being written, and the headers of some that are being read.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use millrace_core::sizes::Sizes;
use parking_lot::Mutex;

use crate::slot::{Header, SlotId};

pub(crate) struct SlotTable {
    locked: Mutex<BTreeSet<SlotId>>,
    /// The headers of the slots that are being read in parts. An outdated one can only fail the reader's checksum.
    pub headers: Mutex<LruCache<SlotId, Arc<Header>>>,
}

/// The right to write a slot, so that two writers cannot both find it empty.
pub(crate) struct SlotLock {
    table: Arc<SlotTable>,
    slot: SlotId,
}

impl SlotTable {
    pub fn new() -> Arc<Self> {
        // A cache that is made with its capacity takes the room for that at once.
        let mut headers = LruCache::unbounded();
        headers.resize(NonZeroUsize::new(Sizes::current().drive_headers).expect("not zero"));
        Arc::new(Self { locked: Mutex::default(), headers: headers.into() })
    }

    /// Locks a slot, unless it is locked already.
    pub fn try_lock(self: &Arc<Self>, slot: SlotId) -> Option<SlotLock> {
        let was_free = self.locked.lock().insert(slot);
        was_free.then(|| SlotLock { table: self.clone(), slot })
    }
}

impl Drop for SlotLock {
    fn drop(&mut self) {
        self.table.headers.lock().pop(&self.slot);
        let was_locked = self.table.locked.lock().remove(&self.slot);
        debug_assert!(was_locked, "only its lock unlocks a slot");
    }
}
