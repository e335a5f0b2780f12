//! An owner's picture of its volume, in four layers.
//!
//! A read sees the writes of the operation in hand, over those of the batch being built, over a cache of committed
//! values, over the engine. An operation is either kept, which moves it into the batch whole, or rolled back. The
//! cache is never out of date, since only the owner writes the volume's keys.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use lru::LruCache;
use millrace_core::record;
use millrace_engine::{
    Batch, Engine, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes, decode, decode_all,
};
use millrace_protocol::error::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};

const CACHE_BYTES: usize = 16 << 20;
const CACHE_ENTRY_OVERHEAD_BYTES: usize = 96;

/// About how much memory an entry takes.
fn weight(key: &Key, value: &Option<Value>) -> usize {
    key.len() + value.as_ref().map_or(0, Vec::len) + CACHE_ENTRY_OVERHEAD_BYTES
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

pub struct Transaction {
    pub engine: Arc<dyn Engine>,
    pub fence: Fence,
    pub sequence: Sequence,
    /// The values of others' keys that the batch being built is guarded on.
    premises: Writes,
    operation: Writes,
    batch: Writes,
    batch_bytes: usize,
    /// Whether a read has seen something that is not committed yet. The owner clears it before each call.
    pub has_read_batch: bool,
    cache: LruCache<Key, Option<Value>>,
    cache_bytes: usize,
}

impl Transaction {
    pub fn new(engine: Arc<dyn Engine>, fence: Fence, sequence: Sequence) -> Self {
        Self {
            engine,
            fence,
            sequence,
            premises: Writes::new(),
            operation: Writes::new(),
            batch: Writes::new(),
            batch_bytes: 0,
            has_read_batch: false,
            cache: LruCache::unbounded(),
            cache_bytes: 0,
        }
    }

    pub async fn get<T: DeserializeOwned>(&mut self, key: &Key) -> Result<Option<T>> {
        self.has_read_batch |= self.batch.contains_key(key);
        if let Some(value) = self.operation.get(key).or(self.batch.get(key)).or_else(|| self.cache.get(key)) {
            return decode(value.as_deref());
        }
        let value = self.engine.get(key).await?;
        let decoded = decode(value.as_deref());
        self.remember(key.clone(), value);
        decoded
    }

    /// Brings keys into the cache together, where one at a time would each cost a round trip.
    pub async fn prefetch(&mut self, mut keys: Vec<Key>) -> Result<()> {
        keys.retain(|key| !self.cache.contains(key));
        for keys in keys.chunks(MAX_BATCH_WRITES) {
            let values = self.engine.get_many(keys).await?;
            for (key, value) in keys.iter().zip(values) {
                self.remember(key.clone(), value);
            }
        }
        Ok(())
    }

    pub async fn scan<T: DeserializeOwned>(
        &mut self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        self.has_read_batch |= self.is_changing(range.clone());
        let changes: BTreeMap<&Key, &Option<Value>> =
            self.batch.range(range.clone()).chain(self.operation.range(range.clone())).collect();
        // Enough that `limit` remain even if every deletion falls among them.
        let wanted = limit + changes.values().filter(|value| value.is_none()).count();
        let mut merged: BTreeMap<Key, Value> = self.engine.scan(range, wanted).await?.into_iter().collect();
        for (key, value) in changes {
            match value {
                Some(value) => merged.insert(key.clone(), value.clone()),
                None => merged.remove(key),
            };
        }
        decode_all(merged.into_iter().take(limit).collect())
    }

    pub fn put<T: Serialize>(&mut self, key: Key, value: &T) {
        self.operation.insert(key, Some(record::stored(value)));
    }

    pub fn delete(&mut self, key: Key) {
        self.operation.insert(key, None);
    }

    /// Makes the operation in hand apply only while a key that others write has this value.
    pub async fn assume<T: Serialize>(&mut self, key: Key, value: &T) -> Result<()> {
        let value = Some(record::stored(value));
        if self.premises.get(&key).is_some_and(|earlier| *earlier != value) {
            self.commit().await?;
        }
        self.premises.insert(key, value);
        Ok(())
    }

    /// How many keys the operation in hand writes.
    pub fn operation_writes(&self) -> usize {
        self.operation.len()
    }

    /// Forgets the operation in hand.
    pub fn roll_back(&mut self) {
        self.operation.clear();
    }

    /// Moves the operation in hand into the batch, committing the batch first if both would not fit.
    pub async fn keep(&mut self) -> Result<()> {
        if self.operation.is_empty() {
            return Ok(());
        }
        let bytes: usize = self.operation.iter().map(|(key, value)| weight(key, value)).sum();
        if self.batch.len() + self.operation.len() >= MAX_BATCH_WRITES
            || self.batch_bytes + bytes > MAX_BATCH_BYTES / 2
        {
            self.commit().await?;
        }
        self.batch_bytes += bytes;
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
    pub fn send(&self) -> impl Future<Output = Result<bool>> + use<> {
        let engine = self.engine.clone();
        let mut batch = self.fence.batch();
        batch.guards.extend(self.premises.clone());
        batch.writes = self.batch.clone();
        batch.guard(self.sequence.key.clone(), self.sequence.committed.as_ref().map(record::stored));
        batch.put(self.sequence.key.clone(), &self.sequence.next());
        async move { engine.commit(batch).await }
    }

    /// The second half of a commit. Every error is `Unavailable`, so that the owner stops.
    pub fn finish(&mut self, outcome: Result<bool>) -> Result<()> {
        match outcome {
            Ok(true) => self.sequence.committed = Some(self.sequence.next()),
            Ok(false) => {
                return Err(Error::Unavailable(
                    "the volume has a new owner, or the pool map has changed".into(),
                ));
            }
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(error) => return Err(Error::Unavailable(error.to_string())),
        }

        // An operation that is still in hand goes into the next batch, and rests on them too.
        if self.operation.is_empty() {
            self.premises.clear();
        }
        self.batch_bytes = 0;
        for (key, value) in std::mem::take(&mut self.batch) {
            self.remember(key, value);
        }
        Ok(())
    }

    fn remember(&mut self, key: Key, value: Option<Value>) {
        self.cache_bytes += weight(&key, &value);
        let mut evicted = self.cache.push(key, value);
        loop {
            self.cache_bytes -= evicted.map_or(0, |(key, value)| weight(&key, &value));
            if self.cache_bytes <= CACHE_BYTES {
                return;
            }
            evicted = self.cache.pop_lru();
        }
    }
}
