//! An owner's picture of its volume, in four layers.
//!
//! A read sees the writes of the operation in hand, over those of the batch being built, over what is [`Known`] of the
//! committed keys, over the engine, which is read through the volume's [`Layers`]. An operation is either kept, which moves it into the batch whole, or rolled back.
//!
//! What is known is never out of date, since only the owner writes the volume's keys. For the same reason, no other
//! keys may be read here. A read during a commit may learn that commit's writes early, which does no harm, because
//! the batch hides those keys until the commit has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use millrace_core::record;
use millrace_engine::{
    Batch, Engine, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes, decode, decode_all, successor,
};
use millrace_protocol::error::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    known::Known,
    neighbours::{self, Neighbours, Scan},
};
use crate::{
    keys,
    layers::{Layers, is_inherited},
};

/// A small file takes about 1 KiB, with its name, its map and its blob's record.
const KNOWN_BYTES: usize = 64 << 20;
const WRITE_OVERHEAD_BYTES: usize = 96;
/// A scan asks the engine for this many keys more than it needs, so that a short range becomes wholly known.
const SCAN_AHEAD: usize = 32;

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

pub struct Transaction {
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
    pub fn new(engine: Arc<dyn Engine>, layers: Layers, fence: Fence, sequence: Sequence) -> Self {
        Self {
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

    pub async fn get<T: DeserializeOwned>(&mut self, key: &Key) -> Result<Option<T>> {
        match self.in_memory(key) {
            Some(value) => decode(value),
            None => decode(self.fetch(key).await?.as_deref()),
        }
    }

    /// Reads keys, in order. Those that are not known share their round trips.
    pub async fn get_many<T: DeserializeOwned>(&mut self, keys: Vec<Key>) -> Result<Vec<Option<T>>> {
        let mut values = Vec::with_capacity(keys.len());
        while let Some(value) = keys.get(values.len()).and_then(|key| self.in_memory(key)) {
            values.push(decode(value)?);
        }
        let rest = &keys[values.len()..];
        self.prefetch(rest.to_vec()).await?;
        for key in rest {
            values.push(self.get(key).await?);
        }
        Ok(values)
    }

    /// What is under a key, or `None` if only the engine can say.
    fn in_memory(&mut self, key: &Key) -> Option<Option<&[u8]>> {
        debug_assert!(keys::namespace_kind(key).is_some(), "others write this key");
        self.has_read_batch |= self.batch.contains_key(key);
        match self.operation.get(key).or(self.batch.get(key)) {
            Some(value) => Some(value.as_deref()),
            None => self.known.get(key),
        }
    }

    /// Reads a key that is not known, and those near it that are likely to be wanted next.
    async fn fetch(&mut self, key: &Key) -> Result<Option<Value>> {
        if let Some(scan) = self.neighbours.around(key, &self.known) {
            self.load(scan).await?;
        }
        let value = match self.known.get(key) {
            Some(value) => value.map(<[u8]>::to_vec),
            None => {
                let value = self.layers.get(key).await?;
                self.known.learn(key, value.as_deref());
                value
            }
        };
        if value.is_none()
            && let Some(scan) = neighbours::after_absent(key)
        {
            self.load(scan).await?;
        }
        Ok(value)
    }

    /// Scans the engine, and learns as much of the range as the answer covers.
    async fn load(&mut self, Scan { mut range, limit }: Scan) -> Result<Vec<(Key, Value)>> {
        let found = self.layers.scan(range.clone(), limit).await?;
        if let Some((last, _)) = found.get(limit - 1) {
            range.end = successor(last);
        }
        self.known.learn_range(&range, &found);
        Ok(found)
    }

    /// Learns keys together, where one at a time would each cost a round trip.
    pub async fn prefetch(&mut self, mut keys: Vec<Key>) -> Result<()> {
        keys.retain(|key| !self.batch.contains_key(key) && self.known.get(key).is_none());
        keys.sort_unstable();
        keys.dedup();
        if let [key] = &keys[..] {
            return self.fetch(key).await.map(drop);
        }
        if let Some(scan) = keys.iter().find_map(|key| self.neighbours.around_entry(key, &self.known)) {
            self.load(scan).await?;
            keys.retain(|key| self.known.get(key).is_none());
        }
        let mut beyond = None;
        for keys in keys.chunks(MAX_BATCH_WRITES) {
            let values = self.layers.get_many(keys).await?;
            for (key, value) in keys.iter().zip(values) {
                self.known.learn(key, value.as_deref());
                if beyond.is_none() && value.is_none() {
                    beyond = neighbours::after_absent(key);
                }
            }
        }
        if let Some(scan) = beyond {
            self.load(scan).await?;
        }
        Ok(())
    }

    /// Notes that no committed key has this prefix, because it has a number that was never given out before. That
    /// stays true if the operation is rolled back.
    pub fn note_unused(&mut self, prefix: &[u8]) {
        self.known.learn_range(&keys::under(prefix), &[]);
    }

    /// Whether the key is known to have a committed value, whatever the batch does to it.
    pub fn is_committed(&self, key: &Key) -> bool {
        self.known.get(key).flatten().is_some()
    }

    pub async fn scan<T: DeserializeOwned>(
        &mut self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let wanted = limit + self.deletions(&range);
        let committed = match self.known.scan(&range, wanted) {
            Some(found) => found,
            None => self.load(Scan { range: range.clone(), limit: wanted + SCAN_AHEAD }).await?,
        };
        self.overlay(committed, range, limit)
    }

    /// A scan that goes to the engine, and of which nothing is kept. It is for ranges that would crowd out the rest.
    pub async fn scan_afresh<T: DeserializeOwned>(
        &mut self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let committed = self.layers.scan(range.clone(), limit + self.deletions(&range)).await?;
        self.overlay(committed, range, limit)
    }

    /// The writes within a range that are not committed, with those that count last.
    fn changes(&self, range: &Range<Key>) -> impl Iterator<Item = (&Key, &Option<Value>)> {
        self.batch.range(range.clone()).chain(self.operation.range(range.clone()))
    }

    /// At most how many committed keys of the range are hidden. A scan needs that many more, to be sure of its limit.
    fn deletions(&self, range: &Range<Key>) -> usize {
        self.changes(range).filter(|(_, value)| value.is_none()).count()
    }

    /// The first entries of a range, given enough of its first committed ones.
    fn overlay<T: DeserializeOwned>(
        &mut self,
        committed: Vec<(Key, Value)>,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        if self.changes(&range).next().is_none() {
            return decode_all(committed.into_iter().take(limit).collect());
        }
        self.has_read_batch |= self.is_changing(range.clone());
        let mut merged: BTreeMap<Key, Value> = committed.into_iter().collect();
        for (key, value) in self.changes(&range) {
            match value {
                Some(value) => merged.insert(key.clone(), value.clone()),
                None => merged.remove(key),
            };
        }
        decode_all(merged.into_iter().take(limit).collect())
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
        let mut batch = self.fence.batch();
        batch.guards.extend(self.premises.clone());
        let has_copies = layers.chain().own.lineage.last_pinned.is_some();
        let mut replaced = Writes::new();
        for (key, value) in &self.batch {
            if self.is_unchanged(key, value) {
                self.unchanged.insert(key.clone());
                continue;
            }
            batch.writes.insert(key.clone(), value.clone());
            if has_copies && let Some(known) = self.known.get(key) {
                replaced.insert(key.clone(), known.map(<[u8]>::to_vec));
            }
        }
        batch.guard(self.sequence.key.clone(), self.sequence.committed.as_ref().map(record::stored));
        batch.put(self.sequence.key.clone(), &self.sequence.next());
        async move { layers.commit(batch, &replaced).await }
    }

    /// An engine charges as much for a write that changes nothing.
    fn is_unchanged(&self, key: &Key, value: &Option<Value>) -> bool {
        match (self.known.get(key), value) {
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
            match value.as_deref().filter(|_| era > 0 && is_inherited(&key)) {
                Some(value) => self.known.learn(&key, Some(&record::stamped(value, era)?)),
                None => self.known.learn(&key, value.as_deref()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use millrace_core::ids::{BlobId, InodeId, VolumeId, WriterId};
    use millrace_engine::embedded::Embedded;

    use super::*;

    type Plain = BTreeMap<Key, u64>;

    /// A transaction, and a plain map for each of its layers.
    struct Model {
        store: Transaction,
        keys: keys::NamespaceKeys,
        random: Rng,
        committed: Plain,
        kept: Plain,
        current: Plain,
        last_inode: u64,
    }

    impl Model {
        fn any_key(&mut self) -> Key {
            let inode = InodeId(self.random.u64(..=self.last_inode));
            let writer = WriterId(self.random.u64(..2));
            let blob =
                BlobId { volume: self.keys.volume, incarnation: 1, writer, serial: 9 * self.random.u64(..9) };
            match self.random.u8(..5) {
                0 => self.keys.blob(blob),
                1 => keys::with(&self.keys.references(blob), self.random.u64(..2)),
                2 => self.keys.inode(inode),
                // Enough to cut a block or a scan short.
                3 => keys::with(&self.keys.extents(InodeId(1)), self.random.u64(..400)),
                _ => self.keys.entry(inode, &[self.random.u8(..3)]),
            }
        }

        /// Makes one read, which must be right. With no operation in hand, it must also be right of the committed keys
        /// unless it is said to have read the batch.
        async fn read(&mut self) {
            let key = self.any_key();
            self.store.has_read_batch = false;
            let mut range = key.clone()..self.any_key().max(key.clone());
            let limit = self.random.usize(1..60);
            let found = match self.random.u8(..8) {
                0 => {
                    let wanted = vec![key, self.any_key(), self.any_key()];
                    let expected = Vec::from_iter(wanted.iter().map(|key| self.current.get(key).copied()));
                    return assert_eq!(self.store.get_many(wanted).await.unwrap(), expected);
                }
                1 => self.store.scan_afresh(range.clone(), limit).await.unwrap(),
                2..5 => self.store.scan(range.clone(), limit).await.unwrap(),
                _ => {
                    range.end = successor(&key);
                    Vec::from_iter(self.store.get(&key).await.unwrap().map(|value| (key, value)))
                }
            };
            let expected = |plain: &Plain| -> Vec<(Key, u64)> {
                plain.range(range.clone()).take(limit).map(|(key, value)| (key.clone(), *value)).collect()
            };
            assert_eq!(found, expected(&self.current));
            if self.store.operation.is_empty() && !self.store.has_read_batch {
                assert_eq!(found, expected(&self.committed));
            }
        }

        async fn operate(&mut self) {
            if self.random.u8(..4) == 0 {
                self.last_inode += 1;
                self.store.note_unused(&self.keys.of(InodeId(self.last_inode)));
            }
            for _ in 0..self.random.usize(..12) {
                let key = self.any_key();
                if self.random.u8(..3) == 0 {
                    self.store.delete(key.clone());
                    self.current.remove(&key);
                } else {
                    // Few values, so that some writes change nothing.
                    let value = self.random.u64(..3);
                    self.store.put(key.clone(), &value);
                    self.current.insert(key, value);
                }
                self.read().await;
            }
            if self.random.u8(..4) == 0 {
                self.store.roll_back();
                self.current = self.kept.clone();
            } else {
                self.store.keep().await.unwrap();
                self.kept = self.current.clone();
            }
        }

        /// Commits, with reads both before and after the engine has applied the batch.
        async fn commit(&mut self) {
            let sending = self.store.send();
            self.read().await;
            let outcome = sending.await;
            for _ in 0..4 {
                self.read().await;
            }
            self.store.finish(outcome).unwrap();
            self.committed = self.kept.clone();
        }
    }

    #[tokio::test]
    async fn a_transaction_reads_as_a_plain_map_however_little_it_may_know() {
        let folder = tempfile::tempdir().unwrap();
        let engine: Arc<dyn Engine> = Arc::new(Embedded::open(&folder.path().join("db")).unwrap());
        for (seed, known_bytes) in (1..=8).zip([0, 3000, 30_000, KNOWN_BYTES].into_iter().cycle()) {
            let keys = keys::namespace(VolumeId(seed));
            let fence = Fence { key: keys::owner(keys.volume), value: record::stored(&seed) };
            let mut batch = Batch::default();
            batch.put(fence.key.clone(), &seed);
            engine.commit(batch).await.unwrap();

            let sequence = Sequence { key: keys::with(b"sequence", seed), committed: None };
            let mut model = Model {
                store: Transaction::new(
                    engine.clone(),
                    Layers::open(engine.clone(), keys.volume).await.unwrap(),
                    fence,
                    sequence,
                ),
                keys,
                random: Rng::with_seed(seed),
                committed: Plain::new(),
                kept: Plain::new(),
                current: Plain::new(),
                last_inode: 1,
            };
            for round in 0..40 {
                if round % 10 == 0 {
                    model.store.known = Known::new(known_bytes);
                }
                for _ in 0..5 {
                    model.operate().await;
                    model.read().await;
                }
                model.commit().await;
            }
            let stored = engine.records::<u64>(keys::under(&keys.all()), 10_000).await.unwrap();
            assert_eq!(Plain::from_iter(stored), model.committed, "seed {seed}");
        }
    }
}
