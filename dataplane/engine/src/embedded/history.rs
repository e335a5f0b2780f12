//! Which keys the latest batches have changed. It lives in memory, so no position outlasts the process.

use std::collections::{BTreeSet, VecDeque};

use crate::{Key, Position};

/// Bounds the memory that a reader who has stopped can cost.
const MAX_KEYS: usize = 1 << 19;

pub struct History {
    id: u64,
    /// The revision before the first of `batches`.
    floor: u64,
    batches: VecDeque<Vec<Key>>,
    key_count: usize,
    /// The revision at the last `trim`.
    trimmed_at: u64,
}

impl History {
    pub fn new() -> Self {
        let id = uuid::Uuid::new_v4().as_u64_pair().1;
        Self { id, floor: 0, batches: VecDeque::new(), key_count: 0, trimmed_at: 0 }
    }

    fn revision(&self) -> u64 {
        self.floor + self.batches.len() as u64
    }

    pub fn position(&self) -> Position {
        Position::numbered(self.id, self.revision())
    }

    pub fn record(&mut self, keys: Vec<Key>) {
        self.key_count += keys.len();
        self.batches.push_back(keys);
        while self.key_count > MAX_KEYS {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some(keys) = self.batches.pop_front() {
            self.key_count -= keys.len();
            self.floor += 1;
        }
    }

    /// Forgets what is older than the previous call.
    pub fn trim(&mut self) {
        while self.floor < self.trimmed_at {
            self.forget_oldest();
        }
        self.trimmed_at = self.revision();
    }

    pub fn changed_since(&self, after: &Position) -> Option<BTreeSet<Key>> {
        let skipped = after.revision_in(self.id)?.checked_sub(self.floor)?;
        Some(self.batches.iter().skip(skipped as usize).flatten().cloned().collect())
    }
}
