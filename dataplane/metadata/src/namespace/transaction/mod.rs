//! An owner's picture of its volume, in four layers.
//!
//! A read sees the writes of the operation in hand, over those of the batch being built, over what is [`Known`] of the
//! committed keys, over the engine, which is read through the volume's [`Layers`]. An operation is either kept, which moves it into the batch whole, or rolled back.
//!
//! What is known is never out of date, since only the owner writes the keys of its [`Territory`]. It reads another part's
//! keys only while it has them on loan, and forgets them afterwards. A read during a commit may learn that commit's
//! writes early, which does no harm, because the batch hides those keys until the commit has ended.

mod reads;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use millrace_core::record;
use millrace_engine::{Batch, Engine, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes, successor};
use millrace_protocol::error::{Error, Result};
use serde::Serialize;

use super::{
    known::Known,
    neighbours::{Neighbours, Scan},
    territory::{Keeper, Territory},
};
use crate::{
    keys,
    layers::{Layers, is_inherited},
};

/// A small file takes about 1 KiB, with its name, its map and its blob's record.
const KNOWN_BYTES: usize = 64 << 20;
const WRITE_OVERHEAD_BYTES: usize = 96;

/// About how much of a batch a write takes.
fn weight(key: &Key, value: &Option<Value>) -> usize {
    key.len() + value.as_ref().map_or(0, Vec::len) + WRITE_OVERHEAD_BYTES
}

/// How many batches a volume's owners have committed. Each is guarded on the count before it, so an owner never builds,
/// from its cache, on a batch that the engine has lost.
#[derive(Clone)]
pub struct Sequence {
    pub key: Key,
    /// `None` before the first.
    pub committed: Option<u64>,
}

impl Sequence {
    fn next(&self) -> u64 {
        self.committed.unwrap_or(0) + 1
    }
}

/// The volume's owner key, and the value that this owner gave it.
pub struct Fence {
    pub key: Key,
    pub value: Value,
}

impl Fence {
    /// An empty batch that applies only while this is still the volume's owner.
    pub fn batch(&self) -> Batch {
        let mut batch = Batch::default();
        batch.guard(self.key.clone(), Some(self.value.clone()));
        batch
    }
}

/// The other parts that the owner has on loan.
#[derive(Default)]
struct Loans {
    /// The owner key of each, on which the batches are guarded.
    fences: BTreeMap<u8, Fence>,
    /// What has been read of their keys.
    known: Option<Known>,
    /// The keys that have been committed meanwhile.
    written: BTreeSet<Key>,
}

pub struct Transaction {
    pub territory: Territory,
    loans: Loans,
    /// While this is `Some`, a read that needs the engine adds to it and fails, so that many can be made together.
    pub deferred: Option<Vec<Scan>>,
    pub engine: Arc<dyn Engine>,
    pub layers: Arc<Layers>,
    pub fence: Fence,
    pub sequence: Sequence,
    /// The values of others' keys that the batch being built is guarded on.
    premises: Writes,
    /// The same for the operation in hand.
    assumed: Writes,
    operation: Writes,
    batch: Writes,
    batch_bytes: usize,
    /// The keys that the commit under way leaves out, and that therefore keep their stamps.
    unchanged: BTreeSet<Key>,
    /// Whether a read has seen something that is not committed yet. The owner clears it before each call.
    pub has_read_batch: bool,
    known: Known,
    neighbours: Neighbours,
}

impl Transaction {
    pub fn new(
        engine: Arc<dyn Engine>,
        layers: Layers,
        fence: Fence,
        sequence: Sequence,
        territory: Territory,
    ) -> Self {
        Self {
            territory,
            loans: Loans::default(),
            deferred: None,
            engine,
            layers: Arc::new(layers),
            fence,
            sequence,
            premises: Writes::new(),
            assumed: Writes::new(),
            operation: Writes::new(),
            batch: Writes::new(),
            batch_bytes: 0,
            unchanged: BTreeSet::new(),
            has_read_batch: false,
            known: Known::new(KNOWN_BYTES),
            neighbours: Neighbours::new(),
        }
    }

    /// An empty batch that applies only while this owner and its lenders still are the owners, and have lost nothing.
    pub fn fenced(&self) -> Batch {
        let mut batch = self.fence.batch();
        batch.guards.extend(self.loans.fences.values().flat_map(|fence| fence.batch().guards));
        batch.guard(self.sequence.key.clone(), self.sequence.committed.as_ref().map(record::stored));
        batch
    }

    pub fn borrow(&mut self, part: u8, fence: Fence) {
        self.loans.fences.insert(part, fence);
        self.loans.known.get_or_insert_with(|| Known::new(KNOWN_BYTES));
    }

    /// Whether a part is the owner's own, or is on loan.
    pub fn holds(&self, part: u8) -> bool {
        part == self.territory.part || self.loans.fences.contains_key(&part)
    }

    pub fn holds_all(&self) -> bool {
        self.loans.fences.len() + 1 == usize::from(self.territory.division.parts)
    }

    /// Ends all loans, and returns the keys that were committed under them.
    pub fn end_loans(&mut self) -> BTreeSet<Key> {
        debug_assert!(!self.is_dirty(), "a lender would go on before the changes to its keys were made");
        std::mem::take(&mut self.loans).written
    }

    /// Stops knowing a key that another part has written.
    pub fn forget(&mut self, key: &Key) {
        self.known.forget(&(key.clone()..successor(key)));
    }

    pub fn forget_under(&mut self, prefix: &[u8]) {
        self.known.forget(&keys::under(prefix));
    }

    pub fn put<T: Serialize>(&mut self, key: Key, value: &T) {
        self.put_encoded(key, record::stored(value));
    }

    pub fn put_encoded(&mut self, key: Key, value: Value) {
        self.operation.insert(key, Some(value));
    }

    pub fn delete(&mut self, key: Key) {
        self.operation.insert(key, None);
    }

    /// Makes the operation in hand apply only while a key that others write has this value.
    pub fn assume<T: Serialize>(&mut self, key: Key, value: &T) {
        self.assume_stored(key, record::stored(value));
    }

    /// The same for a value as it is stored.
    pub fn assume_stored(&mut self, key: Key, value: Value) {
        self.assumed.insert(key, Some(value));
    }

    /// How many keys the operation in hand writes.
    pub fn operation_writes(&self) -> usize {
        self.operation.len()
    }

    /// Forgets the operation in hand.
    pub fn roll_back(&mut self) {
        self.operation.clear();
        self.assumed.clear();
    }

    /// Moves the operation in hand into the batch, committing the batch first if both would not fit.
    pub async fn keep(&mut self) -> Result<()> {
        if self.operation.is_empty() {
            return Ok(());
        }
        let bytes: usize = self.operation.iter().map(|(key, value)| weight(key, value)).sum();
        let is_at_odds = |(key, value)| self.premises.get(key).is_some_and(|earlier| earlier != value);
        if self.batch.len() + self.operation.len() >= MAX_BATCH_WRITES
            || self.premises.len() + self.assumed.len() >= MAX_BATCH_WRITES / 2
            || self.assumed.iter().any(is_at_odds)
            || self.batch_bytes + bytes > MAX_BATCH_BYTES / 2
        {
            self.commit().await?;
        }
        self.batch_bytes += bytes;
        self.premises.append(&mut self.assumed);
        self.batch.extend(std::mem::take(&mut self.operation));
        Ok(())
    }

    /// Whether an answer given now could rest on something not yet committed.
    pub fn is_dirty(&self) -> bool {
        !self.batch.is_empty()
    }

    pub fn is_changing(&self, range: Range<Key>) -> bool {
        self.batch.range(range).next().is_some()
    }

    /// Commits the batch. After an error the outcome is unknown, and this transaction must not be used again.
    pub async fn commit(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let outcome = self.send().await;
        self.finish(outcome)
    }

    /// The first half of a commit. Until `finish`, the transaction may be read and must not be written.
    pub fn send(&mut self) -> impl Future<Output = Result<Option<u32>>> + use<> {
        let layers = self.layers.clone();
        let mut batch = self.fenced();
        batch.guards.extend(self.premises.clone());
        let has_copies = layers.chain().own.lineage.last_pinned.is_some();
        let mut replaced = Writes::new();
        for (key, value) in &self.batch {
            if self.is_unchanged(key, value) {
                self.unchanged.insert(key.clone());
                continue;
            }
            batch.writes.insert(key.clone(), value.clone());
            if has_copies && let Some(known) = self.remembered(key) {
                replaced.insert(key.clone(), known.map(<[u8]>::to_vec));
            }
        }
        batch.put(self.sequence.key.clone(), &self.sequence.next());
        async move { layers.commit(batch, &replaced).await }
    }

    /// An engine charges as much for a write that changes nothing.
    fn is_unchanged(&self, key: &Key, value: &Option<Value>) -> bool {
        match (self.remembered(key), value) {
            (Some(Some(known)), Some(value)) => record::has_same_body(known, value),
            (known, value) => known == Some(None) && value.is_none(),
        }
    }

    /// The second half of a commit. Every error is `Unavailable`, so that the owner stops.
    pub fn finish(&mut self, outcome: Result<Option<u32>>) -> Result<()> {
        let era = match outcome {
            Ok(Some(era)) => era,
            Ok(None) => {
                return Err(Error::Unavailable(
                    "the volume has a new owner, or the pool map has changed".into(),
                ));
            }
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(error) => return Err(Error::Unavailable(error.to_string())),
        };
        self.sequence.committed = Some(self.sequence.next());

        self.premises.clear();
        self.batch_bytes = 0;
        let unchanged = std::mem::take(&mut self.unchanged);
        for (key, value) in std::mem::take(&mut self.batch) {
            if keys::namespace_kind(&key).is_none() || unchanged.contains(&key) {
                continue;
            }
            let stamped = value.as_deref().filter(|_| era > 0 && is_inherited(&key));
            let value = stamped.map(|value| record::stamped(value, era)).transpose()?.or(value);
            if self.territory.keeper(&key) != Keeper::Own {
                // It may be within a range that is otherwise the owner's own.
                self.forget(&key);
            }
            if let Some(known) = self.memory_mut(&key) {
                known.learn(&key, value.as_deref());
            }
            if !self.loans.fences.is_empty() && keys::namespace_kind(&key) != Some(keys::kind::REQUEST_SLOT) {
                self.loans.written.insert(key);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
