//! Filling an engine from a backup.
//!
//! While the `restore` key exists there is no pool, so nothing serves and nothing is collected. Each
//! storage node says what its drives hold; whoever asked for the restore chooses; the chosen node loads its
//! backup; and the last batch puts the pool in the key's place.

use std::ops::Range;

use futures::{Stream, TryStreamExt};
use millrace_core::{
    ids::DriveId,
    pool_map::{Edition, FORMAT, PoolMap},
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    picture::Head,
};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};
use uuid::Uuid;

use super::Catalog;
use crate::{
    keys::{self, kind},
    records::Totals,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub pool: Uuid,
    /// Whether the offers to any earlier restore have been cleared away, so that nodes may make new ones.
    pub is_open: bool,
    pub choice: Option<Chosen>,
}

/// A [`Choice`] as it is stored. Its map is stored in pieces, under the empty name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chosen {
    pub node: String,
}

/// The latest map that any node has set out to offer. Only that node sends its map, which can be large.
#[derive(Serialize, Deserialize)]
struct Best {
    edition: Edition,
    node: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// The edition of their latest map.
    pub edition: Option<Edition>,
    /// That map. Of the offers that are read from the engine, only one has it.
    #[serde(skip)]
    pub map: Option<PoolMap>,
    /// Those of the drives whose backup cannot be read.
    #[serde(default)]
    pub damaged: Vec<DriveId>,
}

/// Whether a key is part of the pool map.
pub fn is_of_map(key: &[u8]) -> bool {
    key == keys::POOL || key.starts_with(keys::GROUPS) || key.starts_with(keys::TARGETS)
}

fn pieces_of(node: &str) -> Key {
    [keys::RESTORE_MAPS, node.as_bytes(), &[0]].concat()
}

impl Choice {
    pub fn among(offers: &[Offer]) -> Option<Self> {
        let backups = offers.iter().filter_map(|offer| Some((offer.backup?, offer)));
        let (backup, offer) = backups.max_by_key(|(cut, _)| (cut.incarnation, cut.barrier, cut.serial))?;
        let mut map = offers.iter().filter_map(|offer| offer.map.clone()).max_by_key(PoolMap::edition)?;
        if offers.iter().any(|offer| offer.edition > Some(map.edition())) {
            return None;
        }
        map.pool.incarnation = offers.iter().map(|offer| offer.incarnation).max()? + 1;
        map.sweeps_from = map.pool.incarnation;
        map.format = FORMAT;
        for group in map.groups.iter_mut() {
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
        if let Some(existing) = map
            .as_deref()
            .map(Head::decode)
            .transpose()?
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
        batch
            .delete(keys::POOL.to_vec())
            .put(keys::RESTORE.to_vec(), &Restore { pool, choice: None, is_open: false });
        self.commit_or_retry(batch).await?;

        let clearing = Restore { pool, choice: None, is_open: false };
        for range in [keys::under(keys::OFFERS), successor(keys::RESTORE)..keys::under(keys::RESTORE).end] {
            self.clear(&clearing, range).await?;
        }
        let mut batch = Self::during(&clearing);
        batch.put(keys::RESTORE.to_vec(), &Restore { is_open: true, ..clearing });
        self.commit_or_retry(batch).await
    }

    pub(super) async fn commit_or_retry(&self, batch: Batch) -> Result<()> {
        let changed = || Error::Unavailable("the metadata changed meanwhile".into());
        self.engine.commit(batch).await?.then_some(()).ok_or_else(changed)
    }

    async fn clear(&self, restore: &Restore, range: Range<Key>) -> Result<()> {
        loop {
            let mut batch = Self::during(restore);
            batch
                .writes
                .extend(self.engine.scan(range.clone(), 512).await?.into_iter().map(|(key, _)| (key, None)));
            if batch.writes.is_empty() {
                return Ok(());
            }
            self.commit_or_retry(batch).await?;
        }
    }

    async fn write_pieces(&self, restore: &Restore, node: &str, map: &PoolMap) -> Result<()> {
        self.clear(restore, keys::under(&pieces_of(node))).await?;
        for (number, piece) in (0..).zip(record::stored(map).chunks(MAX_BATCH_BYTES / 4)) {
            let mut batch = Self::during(restore);
            batch.put(keys::with(&pieces_of(node), number), &Bytes::new(piece));
            self.commit_or_retry(batch).await?;
        }
        Ok(())
    }

    async fn read_pieces(&self, node: &str) -> Result<PoolMap> {
        let pieces: Vec<ByteBuf> = self.engine.all(keys::under(&pieces_of(node))).await?;
        Ok(record::decode(&pieces.into_iter().flatten().collect::<Vec<u8>>())?)
    }

    fn during(restore: &Restore) -> Batch {
        Batch { guards: vec![(keys::RESTORE.to_vec(), Some(record::stored(restore)))], ..Batch::default() }
    }

    pub async fn has_offered(&self, node: &str) -> Result<bool> {
        Ok(self.engine.get(&[keys::OFFERS, node.as_bytes()].concat()).await?.is_some())
    }

    /// Makes a node's offer, with its map unless another node has set out to offer one that is as late.
    pub async fn offer(&self, restore: &Restore, offer: &Offer) -> Result<()> {
        if let Some(map) = &offer.map {
            let stored = self.engine.get(keys::RESTORE_BEST).await?;
            let best = decode::<Best>(stored.as_deref())?;
            if best.is_none_or(|best| best.edition < map.edition() || best.node == offer.node) {
                let mut batch = Self::during(restore);
                let best = Best { edition: map.edition(), node: offer.node.clone() };
                batch.guard(keys::RESTORE_BEST.to_vec(), stored).put(keys::RESTORE_BEST.to_vec(), &best);
                self.commit_or_retry(batch).await?;
                self.write_pieces(restore, &offer.node, map).await?;
            }
        }
        let mut batch = Self::during(restore);
        batch.put([keys::OFFERS, offer.node.as_bytes()].concat(), offer);
        self.commit_or_retry(batch).await
    }

    pub async fn offers(&self) -> Result<Vec<Offer>> {
        let mut offers: Vec<Offer> = self.engine.all(keys::under(keys::OFFERS)).await?;
        if let Some(best) = self.engine.record::<Best>(keys::RESTORE_BEST).await?
            && let Some(offer) = offers.iter_mut().find(|offer| offer.node == best.node)
        {
            offer.map = Some(self.read_pieces(&best.node).await?);
        }
        Ok(offers)
    }

    pub async fn choose(&self, pool: Uuid, choice: Choice) -> Result<Restore> {
        let open = Restore { pool, is_open: true, choice: None };
        self.write_pieces(&open, "", &choice.map).await?;
        let mut batch = Self::during(&open);
        let restore = Restore { choice: Some(Chosen { node: choice.node }), ..open };
        batch.put(keys::RESTORE.to_vec(), &restore);
        self.commit_or_retry(batch).await.map(|()| restore)
    }

    /// Loads the pages of a backup and of its log, in order. It can be repeated until it has succeeded.
    pub async fn load(&self, restore: &Restore, pages: impl Stream<Item = Result<Writes>>) -> Result<()> {
        if restore.choice.is_none() {
            return Err(Error::Invalid("no backup has been chosen".into()));
        }
        let map = self.read_pieces("").await?;
        // Nodes keep their disks mounted throughout, and so their locks.
        let locks = keys::under(keys::DEVICE_LOCKS);
        let own = keys::under(keys::RESTORE);
        for range in [vec![0]..locks.start, locks.end..own.start.clone(), own.end.clone()..vec![0xff]] {
            self.clear(restore, range).await?;
        }
        let mut pages = std::pin::pin!(pages);
        let mut batch = Self::during(restore);
        let mut bytes = 0;
        while let Some(page) = pages.try_next().await? {
            for (key, value) in page.into_iter().filter(|(key, _)| is_restored(key)) {
                let value = value.map(|value| leap(&key, value, map.pool.incarnation.into())).transpose()?;
                bytes += key.len() + value.as_ref().map_or(0, Vec::len);
                batch.writes.insert(key, value);
                if batch.writes.len() == MAX_BATCH_WRITES / 2 || bytes > MAX_BATCH_BYTES / 4 {
                    self.commit_or_retry(std::mem::replace(&mut batch, Self::during(restore))).await?;
                    bytes = 0;
                }
            }
        }
        self.commit_or_retry(batch).await?;

        let mut last = self.install_map(&map, || Self::during(restore)).await?;
        last.writes.extend(
            self.engine.scan(own, MAX_BATCH_WRITES / 2).await?.into_iter().map(|(key, _)| (key, None)),
        );
        self.commit_or_retry(last).await
    }
}

/// Owners, sessions and witnesses end with the metadata that they belonged to.
fn is_restored(key: &[u8]) -> bool {
    !matches!(keys::namespace_kind(key), Some(kind::SESSION | kind::REQUEST_SLOT | kind::DELEGATION))
        && !is_of_map(key)
        && ![keys::HALT, keys::HALTED_POOL].contains(&key)
        && ![keys::RESTORE, keys::OWNERS, keys::WITNESSES, keys::CRASHES]
            .iter()
            .any(|prefix| key.starts_with(prefix))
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
