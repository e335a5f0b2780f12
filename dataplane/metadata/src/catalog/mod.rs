//! What is pool-wide: the map, the list of volumes, what nodes report, and the lists of background work.
//!
//! The catalog keeps nothing in memory, so any server can read it and change it. A change that depends on a record is
//! guarded on that record, and is tried again if another got there first. Every change to the map writes the map's
//! fence in the same batch. That is slower than a volume's owner, and needs no election.

pub mod barrier;
pub mod bundling;
pub mod compaction;
pub mod device_lock;
pub mod orphans;
pub mod queues;
pub mod restore;
pub mod trash;
pub mod trust;

mod datasets;
mod garbage;
mod volumes;

use std::{collections::BTreeSet, sync::Arc};

use millrace_core::{
    ids::{PoolId, TargetId},
    layout::Protection,
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, Engine, decode, decode_all, successor};
use millrace_protocol::{
    error::{Error, Result},
    view::{NodeReport, Notices, PoolView},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::keys;

/// The pool-wide records in an engine. The files of this folder add its operations, one subject to a file.
#[derive(Clone)]
pub struct Catalog {
    pub engine: Arc<dyn Engine>,
}

impl Catalog {
    /// Changes one record. `change` may run more than once, and may add other writes to the batch.
    pub(crate) async fn update<T, R>(
        &self,
        key: &[u8],
        missing: Error,
        change: impl Fn(&mut T, &mut Batch) -> Result<R>,
    ) -> Result<R>
    where
        T: Serialize + DeserializeOwned,
    {
        loop {
            let old = self.engine.get(key).await?.ok_or_else(|| missing.clone())?;
            let mut value = record::decode(&old)?;
            let mut batch = Batch::default();
            let outcome = change(&mut value, &mut batch)?;
            if record::stored(&value) == old {
                return Ok(outcome);
            }
            batch.guard(key.to_vec(), Some(old)).put(key.to_vec(), &value);
            if self.engine.commit(batch).await? {
                return Ok(outcome);
            }
        }
    }

    pub async fn find_map(&self) -> Result<Option<PoolMap>> {
        self.engine.record(keys::POOL).await
    }

    pub async fn map(&self) -> Result<PoolMap> {
        self.find_map().await?.ok_or_else(no_pool)
    }

    /// An empty engine gets a pool with a new id, which no existing drive will match. `None` while a
    /// restore is under way, or the pool is halted.
    pub async fn open_pool(&self) -> Result<Option<PoolId>> {
        let mut batch = Batch::default();
        batch
            .guard(keys::POOL.to_vec(), None)
            .guard(keys::RESTORE.to_vec(), None)
            .guard(keys::HALT.to_vec(), None);
        batch.put(keys::POOL.to_vec(), &PoolMap::new(PoolId::generate())).put(keys::FENCE.to_vec(), &0u64);
        self.engine.commit(batch).await?;
        Ok(self.find_map().await?.map(|map| map.pool))
    }

    pub async fn update_map<R>(&self, change: impl Fn(&mut PoolMap) -> Result<R>) -> Result<R> {
        let fenced = |map: &mut PoolMap, batch: &mut Batch| {
            let outcome = change(map)?;
            batch.put(keys::FENCE.to_vec(), &map.fence());
            Ok(outcome)
        };
        self.update(keys::POOL, no_pool(), fenced).await
    }

    /// Sets one of the notices that are numbers, unless it has this value.
    pub(crate) async fn give_notice(&self, key: &[u8], value: u64) -> Result<()> {
        if self.engine.record(key).await?.unwrap_or(0u64) != value {
            let mut batch = Batch::default();
            batch.put(key.to_vec(), &value);
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    /// Gives a protection its first groups, on the drives that are up.
    pub async fn cover(&self, protection: Protection) -> Result<()> {
        let view = self.view().await?;
        self.update_map(|map| {
            if map.groups_of(protection).next().is_some() {
                return Ok(());
            }
            map.cover(protection, |target| view.served(target).is_some())
                .map_err(|error| Error::TooSmall(error.to_string()))
        })
        .await
    }

    pub async fn set_draining(&self, wanted: &BTreeSet<TargetId>) -> Result<()> {
        self.update_map(|map| {
            for target in &mut map.targets {
                target.draining = wanted.contains(&target.id);
            }
            Ok(())
        })
        .await
    }

    pub async fn set_leaving(&self, nodes: &BTreeSet<String>) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(keys::LEAVING.to_vec(), nodes);
        self.engine.commit(batch).await.map(drop)
    }

    pub async fn reclaim(&self) -> Result<()> {
        self.update_map(|map| {
            map.sweeps_from = 0;
            Ok(())
        })
        .await
    }

    pub async fn ask_for_backup(&self) -> Result<u64> {
        loop {
            let old = self.engine.get(keys::BACKUP_WANTED).await?;
            let serial = decode::<u64>(old.as_deref())?.unwrap_or(0) + 1;
            let mut batch = Batch::default();
            batch.guard(keys::BACKUP_WANTED.to_vec(), old).put(keys::BACKUP_WANTED.to_vec(), &serial);
            if self.engine.commit(batch).await? {
                return Ok(serial);
            }
        }
    }

    /// The pool as it is now.
    ///
    /// Every daemon asks for this every few seconds, so a healthy pool's takes one request. The map is read last, so
    /// that it has every target that the rest names.
    pub async fn view(&self) -> Result<PoolView> {
        let scans = [
            (keys::under(keys::STORAGE_NODES), u32::MAX as usize),
            (keys::under(keys::NOTICES), 8),
            (keys::under(keys::REPAIRS), 1),
            (keys::LEAVING.to_vec()..successor(keys::LEAVING), 1),
            (keys::POOL.to_vec()..successor(keys::POOL), 1),
        ];
        let [nodes, notices, repairs, leaving, map] =
            <[_; 5]>::try_from(self.engine.scan_many(&scans).await?)
                .map_err(|_| Error::Unavailable("the engine left a scan unanswered".into()))?;
        let nodes: Vec<NodeReport> = decode_all(nodes)?.into_iter().map(|(_, node)| node).collect();
        let notices = decode_all::<u64>(notices)?;
        let notice =
            |wanted: &[u8]| notices.iter().find(|(key, _)| key == wanted).map_or(0, |(_, value)| *value);
        let notices = Notices {
            backup_wanted: notice(keys::BACKUP_WANTED),
            last_crash: notice(keys::LAST_CRASH),
            trash_bytes: notice(keys::TRASH_BYTES),
            is_freeing: notice(keys::IS_FREEING) != 0,
            is_metadata_full: self.engine.nearly_full(),
        };
        let (incomplete, map) = if repairs.is_empty() {
            (BTreeSet::new(), decode_all::<PoolMap>(map)?.pop().ok_or_else(no_pool)?.1)
        } else {
            (self.targets_with_repairs().await?, self.map().await?)
        };
        // The pool's first protection counts even while no volume has it.
        let mut in_use = Vec::from_iter(map.groups.first().map(|group| group.protection));
        for protection in map.protections() {
            if !in_use.contains(&protection)
                && !self.engine.scan(keys::under(&keys::users_of(protection)), 1).await?.is_empty()
            {
                in_use.push(protection);
            }
        }
        let mut view = PoolView::new(map, nodes, incomplete, in_use, notices);
        view.leaving = decode_all(leaving)?.pop().map(|(_, names)| names).unwrap_or_default();
        Ok(view)
    }
}

fn no_pool() -> Error {
    Error::Unavailable("the engine holds no pool".into())
}
