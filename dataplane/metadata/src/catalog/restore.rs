//! Filling an engine from a backup.
//!
//! While the `restore` key exists there is no pool, so nothing serves and nothing is collected. Each
//! storage node says what its drives hold; whoever asked for the restore chooses; the chosen node loads its
//! backup; and the last batch puts the pool in the key's place.

use futures::{Stream, TryStreamExt};
use millrace_core::{
    ids::DriveId,
    pool_map::{FORMAT, PoolMap},
    record,
};
use millrace_engine::{Batch, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes, decode};
use millrace_protocol::error::{Error, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Catalog;
use crate::{
    keys::{self, kind},
    records::Totals,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub pool: Uuid,
    pub choice: Option<Choice>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub node: String,
    pub backup: Cut,
    /// Shards may have moved since the backup, so this is the newest on any drive, with a new incarnation.
    pub map: PoolMap,
}

/// The instant that a backup and its log restore the metadata to. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    pub incarnation: u32,
    /// See [`super::barrier`]. Zero for a backup of format 1, which has no log.
    pub barrier: u64,
    /// The serial number of the full backup.
    pub serial: u64,
    /// When its last change was logged. Only for people: it decides nothing between backups that differ.
    pub unix_s: u64,
}

/// Whether two UUIDs name one pool. A block device shows only the first half of its pool's.
pub fn is_same_pool(a: Uuid, b: Uuid) -> bool {
    a.as_u64_pair().0 == b.as_u64_pair().0
}

/// The best that one node's drives have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    pub node: String,
    pub drives: Vec<DriveId>,
    pub incarnation: u32,
    pub backup: Option<Cut>,
    pub map: Option<PoolMap>,
    /// Those of the drives whose backup cannot be read.
    #[serde(default)]
    pub damaged: Vec<DriveId>,
}

/// The pool map, if a page of a backup has it.
pub fn map_in(page: &Writes) -> Option<PoolMap> {
    record::decode(page.get(keys::POOL)?.as_ref()?).ok()
}

impl Choice {
    pub fn among(offers: &[Offer]) -> Option<Self> {
        let backups = offers.iter().filter_map(|offer| Some((offer.backup?, offer)));
        let (backup, offer) = backups.max_by_key(|(cut, _)| (cut.incarnation, cut.barrier, cut.serial))?;
        let mut map = offers.iter().filter_map(|offer| offer.map.clone()).max_by_key(PoolMap::edition)?;
        map.pool.incarnation = offers.iter().map(|offer| offer.incarnation).max()? + 1;
        map.sweeps_from = map.pool.incarnation;
        map.format = FORMAT;
        for group in &mut map.groups {
            group.moves.clear();
            group.generation += 1;
        }
        Some(Self { node: offer.node.clone(), backup, map })
    }
}

impl Catalog {
    pub async fn restore(&self) -> Result<Option<Restore>> {
        self.engine.record(keys::RESTORE).await
    }

    /// Starts one, or starts over. The engine may hold a halted pool, or the empty one that nodes make when they
    /// find none.
    pub async fn begin_restore(&self, pool: Uuid) -> Result<()> {
        let earlier = self.engine.get(keys::RESTORE).await?;
        let map = self.engine.get(keys::POOL).await?;
        let last_volume = self.engine.get(keys::LAST_VOLUME).await?;
        if let Some(existing) = decode::<PoolMap>(map.as_deref())?
            .filter(|existing| is_same_pool(existing.pool.uuid, pool) || last_volume.is_some())
        {
            return Err(Error::Conflict(format!(
                "the engine holds the pool {}, and a restore would replace it: restore only into metadata \
                 that is empty, or that has stopped the pool",
                existing.pool.uuid
            )));
        }
        if let Some(halt) = self.halted().await?.filter(|halt| !is_same_pool(halt.pool, pool)) {
            return Err(Error::Conflict(format!(
                "the engine holds the pool {0}: give --pool {0}",
                halt.pool
            )));
        }
        let mut batch = Batch::default();
        batch
            .guard(keys::RESTORE.to_vec(), earlier)
            .guard(keys::POOL.to_vec(), map)
            .guard(keys::LAST_VOLUME.to_vec(), last_volume);
        batch.writes.extend(
            self.engine.scan(keys::under(keys::OFFERS), 4000).await?.into_iter().map(|(key, _)| (key, None)),
        );
        batch.delete(keys::POOL.to_vec()).put(keys::RESTORE.to_vec(), &Restore { pool, choice: None });
        self.commit_or_retry(batch).await
    }

    async fn commit_or_retry(&self, batch: Batch) -> Result<()> {
        let changed = || Error::Unavailable("the restore changed meanwhile".into());
        self.engine.commit(batch).await?.then_some(()).ok_or_else(changed)
    }

    fn during(restore: &Restore) -> Batch {
        Batch { guards: vec![(keys::RESTORE.to_vec(), Some(record::stored(restore)))], ..Batch::default() }
    }

    pub async fn offer(&self, restore: &Restore, offer: &Offer) -> Result<()> {
        let key = [keys::OFFERS, offer.node.as_bytes()].concat();
        let mut batch = Self::during(restore);
        if self.engine.get(&key).await? == Some(record::stored(offer)) {
            return Ok(());
        }
        batch.put(key, offer);
        self.commit_or_retry(batch).await
    }

    pub async fn offers(&self) -> Result<Vec<Offer>> {
        self.engine.all(keys::under(keys::OFFERS)).await
    }

    pub async fn choose(&self, pool: Uuid, choice: Choice) -> Result<Restore> {
        let mut batch = Self::during(&Restore { pool, choice: None });
        let restore = Restore { pool, choice: Some(choice) };
        batch.put(keys::RESTORE.to_vec(), &restore);
        self.commit_or_retry(batch).await.map(|()| restore)
    }

    /// Loads the pages of a backup and of its log, in order. It can be repeated until it has succeeded.
    pub async fn load(&self, restore: &Restore, pages: impl Stream<Item = Result<Writes>>) -> Result<()> {
        let choice =
            restore.choice.as_ref().ok_or_else(|| Error::Invalid("no backup has been chosen".into()))?;
        // Nodes keep their disks mounted throughout, and so their locks.
        let locks = keys::under(keys::DEVICE_LOCKS);
        for range in [vec![0]..locks.start, locks.end..vec![0xff]] {
            loop {
                let mut batch = Self::during(restore);
                let old = self.engine.scan(range.clone(), 512).await?.into_iter().map(|(key, _)| key);
                batch.writes.extend(old.filter(|key| key != keys::RESTORE).map(|key| (key, None)));
                if batch.writes.is_empty() {
                    break;
                }
                self.commit_or_retry(batch).await?;
            }
        }
        let mut pages = std::pin::pin!(pages);
        let mut batch = Self::during(restore);
        let mut bytes = 0;
        while let Some(page) = pages.try_next().await? {
            for (key, value) in page.into_iter().filter(|(key, _)| is_restored(key)) {
                let value =
                    value.map(|value| leap(&key, value, choice.map.pool.incarnation.into())).transpose()?;
                bytes += key.len() + value.as_ref().map_or(0, Vec::len);
                batch.writes.insert(key, value);
                if batch.writes.len() == MAX_BATCH_WRITES / 2 || bytes > MAX_BATCH_BYTES / 4 {
                    self.commit_or_retry(std::mem::replace(&mut batch, Self::during(restore))).await?;
                    bytes = 0;
                }
            }
        }
        self.commit_or_retry(batch).await?;
        let mut batch = Self::during(restore);
        batch
            .delete(keys::RESTORE.to_vec())
            .put(keys::POOL.to_vec(), &choice.map)
            .put(keys::FENCE.to_vec(), &choice.map.fence());
        self.commit_or_retry(batch).await
    }
}

/// Owners, sessions and witnesses end with the metadata that they belonged to.
fn is_restored(key: &[u8]) -> bool {
    !matches!(keys::namespace_kind(key), Some(kind::SESSION | kind::REQUEST_SLOT | kind::DELEGATION))
        && ![keys::POOL, keys::RESTORE, keys::HALT, keys::HALTED_POOL].contains(&key)
        && ![keys::OWNERS, keys::WITNESSES].iter().any(|prefix| key.starts_with(prefix))
}

/// Counters leap, past whatever was handed out after the backup.
fn leap(key: &[u8], value: Value, incarnation: u64) -> Result<Value> {
    Ok(match keys::namespace_kind(key) {
        Some(kind::TOTALS) => {
            let mut totals: Totals = record::decode(&value)?;
            totals.last_writer += incarnation << 40;
            totals.last_inode += incarnation << 36;
            record::stored(&totals)
        }
        _ if key == keys::LAST_VOLUME => {
            record::stored(&(record::decode::<u64>(&value)? + (incarnation << 24)))
        }
        _ => value,
    })
}
