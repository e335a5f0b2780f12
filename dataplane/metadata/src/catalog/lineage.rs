//! The work that volume copies leave for the manager: pruning a source's history, and flattening a copy.
//!
//! Each goes through a volume a page at a time, while the volume is in use, and can be begun again at any point.
//! [`crate::layers`] has the terms.

use std::{collections::BTreeSet, ops::Range};

use millrace_core::{
    ids::{BlobId, PoolId, VolumeId},
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, Value, successor};
use millrace_protocol::{
    error::{Error, Result},
    volume::Volume,
};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    keys::{self, NamespaceKeys, kind},
    layers::{Base, INHERITED_KINDS, Layers, Lineage, StoredLineage, history, is_inherited, is_whiteout},
    records::Garbage,
};

const PAGE: usize = 1024;

/// Says that a copy is of its source as that was in an era.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub era: u32,
    pub copy: VolumeId,
}

/// Asks for work on a volume. Asking again makes another request, which is not struck with the first.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Request {
    volume: VolumeId,
    nonce: u64,
}

impl Request {
    /// The key and the value of a request in a queue, which is `PRUNINGS` or `FLATTENINGS`.
    pub fn new(queue: &[u8], volume: VolumeId) -> (Key, Self) {
        (keys::with(queue, volume.0), Self { volume, nonce: fastrand::u64(..) })
    }

    pub fn add(queue: &[u8], volume: VolumeId, batch: &mut Batch) {
        let (key, request) = Self::new(queue, volume);
        batch.put(key, &request);
    }
}

/// Adds the writes that take away a copy's pin.
pub(super) fn unpin(copy: VolumeId, base: Base, batch: &mut Batch) {
    batch.delete(keys::namespace(base.volume).pin(base.era, copy));
    Request::add(keys::PRUNINGS, base.volume, batch);
}

/// The blob whose record this entry is, if it is one. The id is the key's, since the value may be damaged.
fn recorded_blob(key: &[u8], value: &[u8]) -> Option<BlobId> {
    let is_record = keys::namespace_kind(key) == Some(kind::BLOB) && !is_whiteout(value);
    is_record.then(|| key[keys::SUFFIX_START + 1..].try_into().ok().map(BlobId::from_bytes))?
}

/// Adds the write that gives up the blob of a record. The shards of a damaged one are left to the sweeps.
fn give_up(garbage: Key, record: &[u8], batch: &mut Batch) {
    if let Ok(blob) = record::decode(record) {
        batch.put(garbage, &Garbage { blob, targets: BTreeSet::new() });
    }
}

/// Adds the writes that remove one of a volume's own keys for good, with the blob if it is a blob's record.
pub(super) fn discard(namespace: NamespaceKeys, key: Key, value: &[u8], batch: &mut Batch) {
    if let Some(blob) = recorded_blob(&key, value) {
        batch.writes.extend(namespace.borrowed(blob).map(|key| (key, None)));
        give_up(namespace.garbage(blob), value, batch);
    }
    batch.delete(key);
}

impl Catalog {
    pub(crate) async fn layers(&self, volume: VolumeId) -> Result<Layers> {
        Layers::open(self.engine.clone(), volume).await
    }

    /// The volume's pins at one instant, since a pin can be shared with a new copy and then go.
    pub(super) async fn pins(&self, volume: VolumeId) -> Result<Vec<Pin>> {
        let pins =
            self.engine.records(keys::under(&keys::namespace(volume).pins()), u32::MAX as usize).await?;
        Ok(pins.into_iter().map(|(_, pin)| pin).collect())
    }

    /// Prunes the histories that have lost a pin.
    pub async fn prune_histories(&self, pool: PoolId) -> Result<()> {
        let mut outcome = Ok(());
        for (key, request) in self.engine.records::<Request>(keys::under(keys::PRUNINGS), PAGE).await? {
            // One volume's trouble must not hold up the others.
            outcome = outcome.and(self.strike_after(key, request, self.prune(pool, request.volume)).await);
        }
        outcome
    }

    /// Flattens the copies that should no longer depend on their sources, while the engine has room for their keys.
    pub async fn flatten_copies(&self, pool: PoolId) -> Result<()> {
        let mut outcome = Ok(());
        for (key, request) in self.engine.records::<Request>(keys::under(keys::FLATTENINGS), PAGE).await? {
            outcome = outcome.and(self.strike_after(key, request, self.flatten(pool, request.volume)).await);
        }
        outcome
    }

    async fn strike_after(
        &self,
        key: Key,
        request: Request,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        match work.await {
            Ok(()) | Err(Error::NoSuchVolume) => {}
            Err(error) => return Err(error),
        }
        let mut batch = Batch::default();
        batch.guard(key.clone(), Some(record::stored(&request))).delete(key);
        self.engine.commit(batch).await.map(drop)
    }

    /// Commits the batches that `edit` makes of the pages of a range.
    async fn edit_pages(
        &self,
        pool: PoolId,
        mut range: Range<Key>,
        edit: impl Fn(Key, Value, &mut Batch) -> Result<()>,
    ) -> Result<()> {
        loop {
            let start = range.start.clone();
            let mut batch = self.batch_in(pool).await?;
            let mut bytes = 0;
            let page = self.engine.scan(range.clone(), PAGE).await?;
            let mut is_last = page.len() < PAGE;
            for (key, value) in page {
                if bytes > MAX_BATCH_BYTES / 2 {
                    is_last = false;
                    break;
                }
                bytes += key.len() + value.len();
                range.start = successor(&key);
                edit(key, value, &mut batch)?;
            }
            if !batch.writes.is_empty() && !self.engine.commit(batch).await? {
                range.start = start;
            } else if is_last {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Removes what no pinned era of a volume has: from its history and, if it has been deleted, from its keys.
    async fn prune(&self, pool: PoolId, volume: VolumeId) -> Result<()> {
        let namespace = keys::namespace(volume);
        let deleted =
            self.engine.record::<Volume>(&keys::volume(volume)).await?.filter(|volume| volume.deleting);
        // A later copy is of this era or a later one, or else of an era that is seen to be pinned below.
        let StoredLineage { lineage, value } = StoredLineage::read(&*self.engine, volume).await?;
        let pinned: BTreeSet<u32> = self.pins(volume).await?.iter().map(|pin| pin.era).collect();
        let last_pinned = pinned.last().copied();
        if last_pinned != lineage.last_pinned {
            let mut batch = self.batch_in(pool).await?;
            batch
                .guard(keys::lineage(volume), value)
                .put(keys::lineage(volume), &Lineage { last_pinned, ..lineage });
            self.commit_or_retry(batch).await?;
        }

        let prune_history = |stored: Key, value: Value, batch: &mut Batch| {
            let (key, until) = history::parse(namespace, &stored)?;
            let since = record::stamp_of(&value).unwrap_or(0).min(until);
            if until <= lineage.era && pinned.range(since..until).next().is_none() {
                if let Some(blob) = recorded_blob(&key, &value) {
                    batch.delete(namespace.remembered(keys::BORROWED, blob, until));
                    give_up(namespace.remembered(keys::GARBAGE, blob, until), &value, batch);
                }
                batch.delete(stored);
            }
            Ok(())
        };
        self.edit_pages(pool, keys::under(&namespace.kind(kind::HISTORY)), prune_history).await?;

        let Some(deleted) = deleted.filter(|volume| volume.is_retained) else { return Ok(()) };
        let Some(last_pinned) = last_pinned else {
            let mut batch = Batch::default();
            batch.guard(keys::volume(volume), Some(record::stored(&deleted)));
            batch.put(keys::volume(volume), &Volume { is_retained: false, ..deleted });
            return self.commit_or_retry(batch).await;
        };
        for kind in INHERITED_KINDS {
            let prune_key = |key: Key, value: Value, batch: &mut Batch| {
                if record::stamp_of(&value).is_ok_and(|stamp| stamp > last_pinned) {
                    discard(namespace, key, &value, batch);
                }
                Ok(())
            };
            self.edit_pages(pool, keys::under(&namespace.kind(kind)), prune_key).await?;
        }
        Ok(())
    }

    /// Gives a copy its own key for each that it inherits, and then lets its base go.
    async fn flatten(&self, pool: PoolId, volume: VolumeId) -> Result<()> {
        let namespace = keys::namespace(volume);
        let layers = self.layers(volume).await?;
        if layers.chain().own.lineage.base.is_some() {
            for kind in INHERITED_KINDS {
                self.copy_inherited(pool, &layers, namespace, keys::under(&namespace.kind(kind))).await?;
            }
            self.detach(pool, volume).await?;
        }

        let drop_whiteout = |key: Key, value: Value, batch: &mut Batch| {
            if is_inherited(&key) && is_whiteout(&value) {
                batch.guard(key.clone(), Some(value)).delete(key);
            }
            Ok(())
        };
        for kind in INHERITED_KINDS {
            self.edit_pages(pool, keys::under(&namespace.kind(kind)), drop_whiteout).await?;
        }
        Ok(())
    }

    async fn copy_inherited(
        &self,
        pool: PoolId,
        layers: &Layers,
        namespace: NamespaceKeys,
        mut range: Range<Key>,
    ) -> Result<()> {
        let volume = namespace.volume;
        loop {
            if self.engine.nearly_full() {
                return Err(Error::TooSmall("the metadata engine has no room to flatten a copy".into()));
            }
            let record = self.engine.get(&keys::volume(volume)).await?;
            let is_wanted = |volume: Volume| !volume.deleting;
            if !record.as_deref().map(record::decode).transpose()?.is_some_and(is_wanted) {
                return Err(Error::NoSuchVolume);
            }
            let chain = layers.reload().await?;
            let mut page = layers.scan_base(range.clone(), PAGE).await?;
            let mut bytes = 0;
            page.retain(|(key, value)| {
                bytes += 2 * key.len() + value.len();
                bytes < MAX_BATCH_BYTES / 2
            });
            let Some(next) = page.last().map(|(last, _)| successor(last)) else { return Ok(()) };

            let own = self.engine.get_many(&Vec::from_iter(page.iter().map(|(key, _)| key.clone()))).await?;
            let mut batch = self.batch_in(pool).await?;
            batch.guard(keys::volume(volume), record).guard(keys::lineage(volume), chain.own.value.clone());
            for ((key, value), _) in page.into_iter().zip(own).filter(|(_, own)| own.is_none()) {
                let borrowed = recorded_blob(&key, &value).and_then(|blob| namespace.borrowed(blob));
                batch.writes.extend(borrowed.map(|key| (key, Some(value.clone()))));
                batch.guard(key.clone(), None).writes.insert(key, Some(value));
            }
            if batch.writes.is_empty() || self.engine.commit(batch).await? {
                range.start = next;
            }
        }
    }

    /// Makes a volume no longer a copy.
    async fn detach(&self, pool: PoolId, volume: VolumeId) -> Result<()> {
        loop {
            let StoredLineage { lineage, value } = StoredLineage::read(&*self.engine, volume).await?;
            let Some(base) = lineage.base else { return Ok(()) };
            let mut batch = self.batch_in(pool).await?;
            batch
                .guard(keys::lineage(volume), value)
                .put(keys::lineage(volume), &Lineage { base: None, ..lineage });
            unpin(volume, base, &mut batch);
            if self.engine.commit(batch).await? {
                return Ok(());
            }
        }
    }
}
