//! Reading a transaction: from its own writes and its memory if it can, and otherwise from the engine.

use std::{collections::BTreeMap, ops::Range};

use futures::{StreamExt, TryStreamExt, stream};
use millrace_engine::{Key, Value, decode, decode_all, successor};
use millrace_protocol::error::{Error, Result};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Transaction;
use crate::{
    keys,
    namespace::{
        known::Known,
        neighbours::{self, Scan},
        territory::Keeper,
    },
};

/// A scan asks the engine for this many keys more than it needs, so that a short range becomes wholly known.
const SCAN_AHEAD: usize = 32;
/// How many deferred reads share a request, and how many such requests are in flight.
const READS_PER_REQUEST: usize = 64;
const REQUESTS_IN_FLIGHT: usize = 16;

fn only(key: &Key) -> Scan {
    Scan { range: key.clone()..successor(key), limit: 1 }
}

impl Transaction {
    /// Where what is known of a key is kept, if anywhere.
    fn memory(&self, key: &[u8]) -> Option<&Known> {
        match self.territory.keeper(key) {
            Keeper::Own => Some(&self.known),
            Keeper::Other(part) if self.holds(part) => self.loans.known.as_ref(),
            Keeper::Other(_) | Keeper::Nobody => None,
        }
    }

    pub(super) fn memory_mut(&mut self, key: &[u8]) -> Option<&mut Known> {
        match self.territory.keeper(key) {
            Keeper::Own => Some(&mut self.known),
            Keeper::Other(part) if self.holds(part) => self.loans.known.as_mut(),
            Keeper::Other(_) | Keeper::Nobody => None,
        }
    }

    /// A key's committed value, or `None` if only the engine can say.
    pub(super) fn remembered(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        self.memory(key)?.get(key).filter(|value| value.is_some() || !self.territory.may_appear(key))
    }

    /// Stops the owner if it reads what it should have borrowed first.
    fn check_held(&self, key: &[u8]) -> Result<()> {
        match self.territory.keeper(key) {
            Keeper::Other(part) if !self.holds(part) => {
                debug_assert!(false, "{} was not borrowed", key.escape_ascii());
                Err(Error::Unavailable(format!("a key of part {part} of the volume was not borrowed")))
            }
            _ => Ok(()),
        }
    }

    /// Fails, having noted the reads, if reads are being deferred.
    fn defer(&mut self, scans: impl IntoIterator<Item = Scan>) -> Result<()> {
        let Some(deferred) = &mut self.deferred else { return Ok(()) };
        deferred.extend(scans);
        Err(Error::Unavailable("a read has been deferred".into()))
    }

    /// Makes reads that were deferred, many at a time.
    pub async fn load_all(&mut self, mut scans: Vec<Scan>) -> Result<()> {
        scans.sort_unstable_by(|a, b| (&a.range.start, &a.range.end).cmp(&(&b.range.start, &b.range.end)));
        scans.dedup_by(|a, b| a.range == b.range && a.limit <= b.limit);
        let mut requests = Vec::new();
        for some in scans.chunks(READS_PER_REQUEST) {
            let layers = self.layers.clone();
            let some = Vec::from_iter(some.iter().map(|scan| (scan.range.clone(), scan.limit)));
            requests.push(async move { layers.scan_many(&some).await });
        }
        let found: Vec<_> = stream::iter(requests).buffered(REQUESTS_IN_FLIGHT).try_collect().await?;
        for (scan, found) in scans.into_iter().zip(found.into_iter().flatten()) {
            self.learn(scan, &found);
        }
        Ok(())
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
            None => self.remembered(key),
        }
    }

    /// Whether the keys near this one are as much the owner's to remember.
    fn has_neighbours(&self, key: &Key) -> bool {
        self.territory.keeper(key) == Keeper::Own
            && !self.territory.may_appear(key)
            && self.territory.keeper(&keys::inode_prefix(key).unwrap_or_else(|| key.clone())) == Keeper::Own
    }

    /// Reads a key that is not known, and those near it that are likely to be wanted next.
    async fn fetch(&mut self, key: &Key) -> Result<Option<Value>> {
        self.check_held(key)?;
        let around = self.has_neighbours(key).then(|| self.neighbours.around(key, &self.known)).flatten();
        if self.deferred.is_some() {
            self.defer(around.clone().into_iter().chain([only(key)]))?;
        }
        if let Some(scan) = around {
            self.load(scan).await?;
        }
        let value = match self.remembered(key) {
            Some(value) => value.map(<[u8]>::to_vec),
            None => {
                let value = self.layers.get(key).await?;
                if let Some(known) = self.memory_mut(key) {
                    known.learn(key, value.as_deref());
                }
                value
            }
        };
        if value.is_none()
            && self.has_neighbours(key)
            && let Some(scan) = neighbours::after_absent(key)
        {
            self.load(scan).await?;
        }
        Ok(value)
    }

    /// Scans the engine, and learns as much of the range as the answer covers.
    async fn load(&mut self, scan: Scan) -> Result<Vec<(Key, Value)>> {
        self.defer([scan.clone()])?;
        let found = self.layers.scan(scan.range.clone(), scan.limit).await?;
        self.learn(scan, &found);
        Ok(found)
    }

    fn learn(&mut self, Scan { mut range, limit }: Scan, found: &[(Key, Value)]) {
        if let Some((last, _)) = found.get(limit - 1) {
            range.end = successor(last);
        }
        if let Some(known) = self.memory_mut(&range.start) {
            known.learn_range(&range, found);
        }
    }

    /// Learns keys together, where one at a time would each cost a round trip. Those of other parts are passed over.
    pub async fn prefetch(&mut self, mut keys: Vec<Key>) -> Result<()> {
        keys.retain(|key| {
            !self.batch.contains_key(key) && self.memory(key).is_some() && self.remembered(key).is_none()
        });
        keys.sort_unstable();
        keys.dedup();
        match &keys[..] {
            [] => return Ok(()),
            [key] => return self.fetch(key).await.map(drop),
            _ => {}
        }
        let slice = keys.iter().find_map(|key| self.neighbours.around_entry(key, &self.known));
        if self.deferred.is_some() {
            self.defer(slice.clone().into_iter().chain(keys.iter().map(only)))?;
        }
        if let Some(scan) = slice {
            self.load(scan).await?;
            keys.retain(|key| self.remembered(key).is_none());
        }

        let mut beyond = None;
        for (key, value) in keys.iter().zip(self.layers.get_many(&keys).await?) {
            if let Some(known) = self.memory_mut(key) {
                known.learn(key, value.as_deref());
            }
            if beyond.is_none() && value.is_none() && self.has_neighbours(key) {
                beyond = neighbours::after_absent(key);
            }
        }
        if let Some(scan) = beyond {
            self.load(scan).await?;
        }
        Ok(())
    }

    /// Learns, for many writers together, the keys from those of a new blob on.
    pub async fn prefetch_from(&mut self, keys: &[Key]) -> Result<()> {
        let unknown = keys.iter().filter(|key| self.remembered(key).is_none());
        self.load_all(unknown.filter_map(|key| neighbours::after_absent(key)).collect()).await
    }

    /// Notes that no committed key has this prefix, because it has a number that was never given out before. That
    /// stays true if the operation is rolled back.
    pub fn note_unused(&mut self, prefix: &[u8]) {
        if self.territory.keeper(prefix) == Keeper::Own {
            self.known.learn_range(&keys::under(prefix), &[]);
        }
    }

    /// Whether the key is known to have a committed value, whatever the batch does to it.
    pub fn is_committed(&self, key: &Key) -> bool {
        self.remembered(key).flatten().is_some()
    }

    pub async fn scan<T: DeserializeOwned>(
        &mut self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        self.check_held(&range.start)?;
        let wanted = limit + self.deletions(&range);
        let Some(known) = self.memory(&range.start) else { return self.scan_afresh(range, limit).await };
        let committed = match known.scan(&range, wanted) {
            Some(found) => found,
            None => self.load(Scan { range: range.clone(), limit: wanted + SCAN_AHEAD }).await?,
        };
        self.overlay(committed, range, limit)
    }

    /// A scan that goes to the engine, and of which nothing is kept. It is for ranges that would crowd out the rest, and
    /// for those that other parts write too.
    pub async fn scan_afresh<T: DeserializeOwned>(
        &mut self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let committed = self.layers.scan(range.clone(), limit + self.deletions(&range)).await?;
        self.overlay(committed, range, limit)
    }

    /// The first key of a range that other parts write too, by what the engine has at one instant.
    pub async fn first_at_once(&mut self, range: Range<Key>) -> Result<Option<Key>> {
        let committed = self.layers.scan_at_once(range.clone(), 1 + self.deletions(&range)).await?;
        Ok(self.overlay::<IgnoredAny>(committed, range, 1)?.pop().map(|(key, _)| key))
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
}
