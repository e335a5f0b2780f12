//! Reading a volume's keys through its bases. Every layer is read in the same round trip.
//!
//! An inherited value comes with no stamp, as if the volume had had it from the start.

use std::{collections::BTreeMap, ops::Range};

use futures::future::try_join_all;
use millrace_core::record;
use millrace_engine::{Key, MAX_BATCH_WRITES, Value, decode, decode_all, decode_values, in_pages, successor};
use millrace_protocol::error::{Error, Result};
use serde::de::DeserializeOwned;

use super::{Base, Chain, INHERITED_KINDS, Layers, history, is_inherited, is_whiteout, moved};
use crate::keys;

type Scan = (Range<Key>, usize);
type Found = Vec<(Key, Value)>;

/// A scan that passes over what is hidden asks for twice as much each time, up to this.
const LARGEST_PAGE: usize = 4096;

fn only(key: Key) -> Scan {
    let end = successor(&key);
    (key..end, 1)
}

/// A value of a base's, if it had been written by the base's era. A damaged one is passed on, and so fails only those who
/// decode it.
fn as_of(base: Base, value: &[u8]) -> Option<Value> {
    match record::stamp_of(value) {
        Ok(stamp) if stamp > base.era => None,
        _ => Some(record::stamped(value, 0).unwrap_or_else(|_| value.to_vec())),
    }
}

fn shown(value: Option<Value>) -> Option<Value> {
    value.filter(|value| !is_whiteout(value))
}

/// Whether a read looks at the volume's own keys, or only at what it inherits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Top {
    Own,
    Base,
}

impl Layers {
    pub async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        if self.chain().bases.is_empty() || !is_inherited(key) {
            return self.engine.get(key).await.map(shown);
        }
        Ok(self.get_many(&[key.to_vec()]).await?.pop().flatten())
    }

    pub async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        Ok(self.get_stored(keys, Top::Own).await?.into_iter().map(shown).collect())
    }

    /// The values of keys, with the volume's own whiteouts.
    pub(super) async fn get_stored(&self, keys: &[Key], top: Top) -> Result<Vec<Option<Value>>> {
        let mut values = Vec::with_capacity(keys.len());
        while values.len() < keys.len() {
            let chain = self.chain();
            let rest = &keys[values.len()..];
            let most = if chain.bases.is_empty() {
                MAX_BATCH_WRITES
            } else {
                MAX_BATCH_WRITES / (2 + 2 * chain.bases.len())
            };
            let some = &rest[..rest.len().min(most)];
            match top {
                Top::Own if chain.bases.is_empty() => values.extend(self.engine.get_many(some).await?),
                _ => values.extend(self.get_through(&chain, some, top).await?.unwrap_or_default()),
            }
        }
        Ok(values)
    }

    /// `None` if the chain has changed.
    async fn get_through(&self, chain: &Chain, keys: &[Key], top: Top) -> Result<Option<Vec<Option<Value>>>> {
        let mut scans = Vec::new();
        for key in keys {
            scans.extend((top == Top::Own).then(|| only(key.clone())));
            for base in chain.bases.iter().filter(|_| is_inherited(key)) {
                let theirs = keys::namespace(base.volume);
                scans.extend([only(moved(key, theirs)), (history::after(theirs, key, base.era), 1)]);
            }
        }
        let Some(found) = self.scan_pinned(chain, scans).await? else { return Ok(None) };

        let mut found = found.into_iter().map(|mut entries| entries.pop().map(|(_, value)| value));
        let mut values = Vec::new();
        for key in keys {
            let own = if top == Top::Own { found.next().flatten() } else { None };
            let mut value = None;
            for &base in chain.bases.iter().filter(|_| is_inherited(key)) {
                for stored in [found.next().flatten(), found.next().flatten()].into_iter().flatten() {
                    if value.is_none() {
                        value = as_of(base, &stored);
                    }
                }
            }
            values.push(own.or(shown(value)));
        }
        Ok(Some(values))
    }

    /// Makes scans, and then checks that the bases were still pinned. If not, it reads the chain again and gives `None`.
    async fn scan_pinned(&self, chain: &Chain, mut scans: Vec<Scan>) -> Result<Option<Vec<Found>>> {
        let count = scans.len();
        let copies = [self.keys.volume].into_iter().chain(chain.bases.iter().map(|base| base.volume));
        scans.extend(
            chain
                .bases
                .iter()
                .zip(copies)
                .map(|(base, copy)| only(keys::namespace(base.volume).pin(base.era, copy))),
        );
        let mut found = if scans.is_empty() { Vec::new() } else { self.engine.scan_many(&scans).await? };
        if found.drain(count..).all(|pin| !pin.is_empty()) {
            Ok(Some(found))
        } else if self.reload().await?.bases != chain.bases {
            Ok(None)
        } else {
            Err(Error::Damaged(format!(
                "volume {} has lost the source that it is a copy of",
                self.keys.volume
            )))
        }
    }

    /// The first `limit` entries of a range, which must be within one kind of key.
    pub async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Found> {
        self.scan_from(range, limit, Top::Own).await
    }

    /// The same as of one instant, however many of the range's keys are hidden. It is for short ranges that others write.
    pub async fn scan_at_once(&self, range: Range<Key>, limit: usize) -> Result<Found> {
        let mut page = limit;
        loop {
            let Some((mut found, end)) = self.scan_page(&range, page, Top::Own).await? else { continue };
            found.retain(|(_, value)| !is_whiteout(value));
            if found.len() >= limit || end >= range.end {
                found.truncate(limit);
                return Ok(found);
            }
            page = 4 * page + 16;
        }
    }

    /// Several scans. They share a round trip, unless the volume is a copy or has lately been one.
    pub async fn scan_many(&self, scans: &[Scan]) -> Result<Vec<Found>> {
        if self.chain().bases.is_empty() && !scans.is_empty() {
            let found = self.engine.scan_many(scans).await?;
            if found.iter().flatten().all(|(_, value)| !is_whiteout(value)) {
                return Ok(found);
            }
        }
        let mut each = Vec::new();
        for (range, limit) in scans {
            each.push(self.scan(range.clone(), *limit));
        }
        try_join_all(each).await
    }

    /// The first entries of what the volume inherits, whether or not it has replaced that.
    pub async fn scan_base(&self, range: Range<Key>, limit: usize) -> Result<Found> {
        self.scan_from(range, limit, Top::Base).await
    }

    async fn scan_from(&self, mut range: Range<Key>, limit: usize, top: Top) -> Result<Found> {
        let mut entries = Vec::new();
        let mut page = limit;
        while entries.len() < limit && !range.is_empty() {
            let Some((found, end)) = self.scan_page(&range, page, top).await? else { continue };
            entries.extend(found.into_iter().filter(|(_, value)| !is_whiteout(value)));
            range.start = end;
            page = page.max(LARGEST_PAGE.min(2 * page + 16));
        }
        entries.truncate(limit);
        Ok(entries)
    }

    /// All that is in the first part of a range, and where that part ends. It is `None` if the chain has changed.
    async fn scan_page(&self, range: &Range<Key>, page: usize, top: Top) -> Result<Option<(Found, Key)>> {
        let chain = self.chain();
        let end_of = |found: &Found| found.get(page - 1).map(|(last, _)| successor(&moved(last, self.keys)));
        // A range that begins at a lock, which is not inherited, can go on to keys that are.
        let may_inherit =
            keys::namespace_kind(&range.start).is_some_and(|kind| INHERITED_KINDS.contains(&kind));
        if top == Top::Own && (chain.bases.is_empty() || !may_inherit) {
            let found = self.engine.scan(range.clone(), page).await?;
            let end = end_of(&found).unwrap_or_else(|| range.end.clone());
            return Ok(Some((found, end)));
        }

        let mut scans = vec![(range.clone(), if top == Top::Own { page } else { 0 })];
        for base in &chain.bases {
            let theirs = keys::namespace(base.volume);
            scans.push((moved(&range.start, theirs)..moved(&range.end, theirs), page));
            scans.push((history::of_range(theirs, range), page));
        }
        let Some(mut found) = self.scan_pinned(&chain, scans).await? else { return Ok(None) };

        let own = found.remove(0);
        let mut end = end_of(&own).unwrap_or_else(|| range.end.clone());
        let mut merged: BTreeMap<Key, Value> = own.into_iter().collect();
        // The keys whose history may go on beyond the page.
        let mut cut = Vec::new();
        for (&base, [live, past]) in chain.bases.iter().zip(found.as_chunks::<2>().0) {
            end = end.clone().min(end_of(live).unwrap_or(end));
            for (key, value) in live.iter().filter(|(key, _)| is_inherited(key)) {
                if let Some(value) = as_of(base, value) {
                    merged.entry(moved(key, self.keys)).or_insert(value);
                }
            }
            for (place, (stored, value)) in past.iter().enumerate() {
                let (key, until) = history::parse(self.keys, stored)?;
                if place == page - 1 {
                    end = end.min(successor(&key));
                    cut.push(key.clone());
                }
                if let Some(value) = as_of(base, value).filter(|_| until > base.era) {
                    merged.entry(key).or_insert(value);
                }
            }
        }

        merged.split_off(&end);
        if let Some(key) = cut.into_iter().find(|key| *key < end) {
            match self.get_stored(std::slice::from_ref(&key), top).await?.pop().flatten() {
                Some(value) => merged.insert(key, value),
                None => merged.remove(&key),
            };
        }
        Ok(Some((merged.into_iter().collect(), end)))
    }

    pub async fn record<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        decode(self.get(key).await?.as_deref())
    }

    pub async fn records<T: DeserializeOwned>(
        &self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        decode_all(self.scan(range, limit).await?)
    }

    /// Every record of a range, read in pages and so not all at one instant.
    pub async fn all<T: DeserializeOwned>(&self, range: Range<Key>) -> Result<Vec<T>> {
        decode_values(in_pages(range, |range, limit| self.scan(range, limit)).await?)
    }
}
