//! Filling an engine from a backup.
//!
//! While the `restore` key exists there is no pool, so nothing serves and nothing is collected. Each
//! storage node says what its drives hold; whoever asked for the restore chooses; the chosen node loads its
//! backup; and the last batch puts the pool in the key's place.

use millrace_core::{ids::DriveId, pool_map::PoolMap, record};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    catalog::Catalog,
    engine::{Batch, Key, Value, decode},
    error::{Error, Result},
    keys,
    view::Stamp,
    volume::Totals,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub pool: Uuid,
    pub choice: Option<Choice>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub node: String,
    pub backup: Stamp,
    /// Shards may have moved since the backup, so this is the newest on any drive, with a new incarnation.
    pub map: PoolMap,
}

/// The best that one node's drives have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    pub node: String,
    pub drives: Vec<DriveId>,
    pub incarnation: u32,
    pub backup: Option<Stamp>,
    pub map: Option<PoolMap>,
}

/// The pool map, if a page of an export has it.
pub fn map_in(page: &[(Key, Value)]) -> Option<PoolMap> {
    record::decode(&page.iter().find(|(key, _)| key == keys::POOL)?.1).ok()
}

impl Choice {
    pub fn among(offers: &[Offer]) -> Option<Self> {
        let (backup, offer) =
            offers.iter().filter_map(|offer| Some((offer.backup?, offer))).max_by_key(|(stamp, _)| *stamp)?;
        let mut map = offers.iter().filter_map(|offer| offer.map.clone()).max_by_key(PoolMap::edition)?;
        map.pool.incarnation = offers.iter().map(|offer| offer.incarnation).max()? + 1;
        map.sweeps_from = map.pool.incarnation;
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

    /// Starts one, or starts over. The engine may hold the empty pool that nodes make when they find none.
    pub async fn begin_restore(&self, pool: Uuid) -> Result<()> {
        let (earlier, map) = (self.engine.get(keys::RESTORE).await?, self.engine.get(keys::POOL).await?);
        let last_volume = self.engine.get(keys::LAST_VOLUME).await?;
        if let Some(held) =
            decode::<PoolMap>(map.as_deref())?.filter(|held| held.pool.uuid == pool || last_volume.is_some())
        {
            return Err(Error::Conflict(format!(
                "the engine holds the pool {}, and a restore would replace it: restore only into empty metadata",
                held.pool.uuid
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
        let (key, mut batch) = ([keys::OFFERS, offer.node.as_bytes()].concat(), Self::during(restore));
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
        let (mut batch, restore) =
            (Self::during(&Restore { pool, choice: None }), Restore { pool, choice: Some(choice) });
        batch.put(keys::RESTORE.to_vec(), &restore);
        self.commit_or_retry(batch).await.map(|()| restore)
    }

    /// Loads the pages of an export. It can be repeated until it has succeeded.
    pub async fn load(
        &self,
        restore: &Restore,
        pages: impl Iterator<Item = Result<Vec<(Key, Value)>>>,
    ) -> Result<()> {
        let choice =
            restore.choice.as_ref().ok_or_else(|| Error::Invalid("no backup has been chosen".into()))?;
        loop {
            let (mut batch, old) = (Self::during(restore), self.engine.scan(vec![0]..vec![0xff], 512).await?);
            batch
                .writes
                .extend(old.into_iter().filter(|(key, _)| key != keys::RESTORE).map(|(key, _)| (key, None)));
            if batch.writes.is_empty() {
                break;
            }
            self.commit_or_retry(batch).await?;
        }
        for page in pages {
            let mut batch = Self::during(restore);
            for (key, value) in page? {
                let value = carry_over(&key, value, choice.map.pool.incarnation.into())?;
                batch.writes.extend(value.map(|value| (key, Some(value))));
            }
            self.commit_or_retry(batch).await?;
        }
        let mut batch = Self::during(restore);
        batch
            .delete(keys::RESTORE.to_vec())
            .put(keys::POOL.to_vec(), &choice.map)
            .put(keys::FENCE.to_vec(), &choice.map.fence());
        self.commit_or_retry(batch).await
    }
}

/// Owners and sessions end. Counters leap, past whatever was handed out after the backup.
fn carry_over(key: &[u8], value: Value, incarnation: u64) -> Result<Option<Value>> {
    Ok(match keys::namespace_kind(key) {
        Some(b's' | b'q') => None,
        Some(b't') => {
            let mut totals: Totals = record::decode(&value)?;
            totals.last_lease += incarnation << 24;
            totals.last_inode += incarnation << 36;
            Some(record::stored(&totals))
        }
        _ if key == keys::LAST_VOLUME => {
            Some(record::stored(&(record::decode::<u64>(&value)? + (incarnation << 24))))
        }
        _ if key == keys::POOL || key.starts_with(keys::OWNERS) => None,
        _ => Some(value),
    })
}
