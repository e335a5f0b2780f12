//! What is pool-wide: the map, the list of volumes, what nodes report, and the lists of background work.
//!
//! Any server can read the catalog and change it. A change that depends on a record is guarded on that record, and is
//! tried again if another got there first. That is slower than a volume's owner, and needs no election.
//!
//! On a storage node, what describes the pool is read through the node's [`Mirror`]. A method that is named `known_`
//! takes the mirror as it is, at no cost. Every other sees all that was committed before it was called.

pub mod barrier;
pub mod bundling;
pub mod compaction;
pub mod crashes;
pub mod deletions;
pub mod device_lock;
pub mod orphans;
pub mod queues;
pub mod restore;
pub mod trash;
pub mod trust;
pub mod volumes;

pub(crate) mod flags;
pub(crate) mod lineage;

mod datasets;
mod garbage;
mod map;
mod purge;
mod snapshots;
mod teams;
mod upgrade;

use std::{collections::BTreeSet, sync::Arc};

use millrace_core::record;
use millrace_engine::{Batch, Engine, decode};
use millrace_protocol::{
    error::{Error, Result},
    picture::Picture,
    view::PoolView,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{keys, mirror::Mirror};

/// The pool-wide records in an engine. The files of this folder add its operations, one subject to a file.
#[derive(Clone)]
pub struct Catalog {
    pub engine: Arc<dyn Engine>,
    mirror: Option<Arc<Mirror>>,
}

impl Catalog {
    /// A catalog that reads everything from the engine, as suits a command.
    pub fn new(engine: Arc<dyn Engine>) -> Self {
        Self { engine, mirror: None }
    }

    pub fn mirrored(&self, mirror: Arc<Mirror>) -> Self {
        Self { engine: self.engine.clone(), mirror: Some(mirror) }
    }

    /// Looks at a picture of the pool as it is now. With no mirror, it has only what a view is made of.
    async fn look<T>(&self, look: impl FnOnce(&Picture) -> Result<T>) -> Result<T> {
        if let Some(mirror) = &self.mirror {
            mirror.make_current().await?;
            return mirror.read(look);
        }
        // The map is read last, so that it has every target that the nodes name.
        let scans =
            [keys::under(keys::STORAGE_NODES), keys::LEAVING.to_vec()..keys::under(keys::TARGETS).end];
        let found = self.engine.scan_many(&scans.map(|range| (range, u32::MAX as usize))).await?;
        look(&Picture::of(found.into_iter().flatten(), self.engine.nearly_full()))
    }

    /// Looks at the mirror as it is.
    pub(crate) fn known<T>(&self, look: impl FnOnce(&Picture) -> Result<T>) -> Result<T> {
        self.mirror
            .as_ref()
            .ok_or_else(|| Error::Unavailable("this process has no mirror".into()))?
            .read(look)
    }

    /// The pool as it is now.
    pub async fn view(&self) -> Result<Arc<PoolView>> {
        self.look(Picture::view).await
    }

    pub fn known_view(&self) -> Result<Arc<PoolView>> {
        self.known(Picture::view)
    }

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

    /// Sets one of the notices that are numbers, unless it has this value.
    pub(crate) async fn give_notice(&self, key: &[u8], value: u64) -> Result<()> {
        if self.known(|picture| picture.record(key))?.unwrap_or(0u64) != value {
            let mut batch = Batch::default();
            batch.put(key.to_vec(), &value);
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    pub async fn set_leaving(&self, nodes: &BTreeSet<String>) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(keys::LEAVING.to_vec(), nodes);
        self.engine.commit(batch).await.map(drop)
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
}
