//! Knowing when the metadata cannot be trusted, and stopping the pool then.
//!
//! An engine can go back in time: a saved copy is put back, or a database fails over to a standby that lagged. It
//! then lacks the records of later blobs, so nothing may run on it. Each drive therefore keeps a count that is also in
//! its [`Witness`] here. The engine's copy is raised first, and never by more than one past the drive's, so a crash
//! between the two writes looks like neither an old engine nor an old drive.
//!
//! A *halt* takes the pool map's head out of its place, which stops every server and all deleting. Only a restore, or
//! putting the right metadata back, ends it.

use std::{cmp::Ordering, collections::BTreeSet};

use millrace_core::ids::{PoolId, TargetId};
use millrace_engine::{Batch, MAX_BATCH_WRITES, Value, decode};
use millrace_protocol::{
    error::{Error, Result},
    picture::Head,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Catalog;
use crate::keys;

/// What the metadata knows of a drive. Only the drive's own node writes it, and backups leave it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witness {
    pub count: u64,
    /// Freeing need not wait for this drive, up to this value of the [barrier](super::barrier).
    pub barrier: u64,
    /// The drive was found to be an old copy, and has not been scrubbed since.
    pub is_unverified: bool,
}

/// Which of a drive and the metadata has gone back in time, if either has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Testimony {
    Agrees,
    OldMetadata,
    OldDrive,
}

impl Witness {
    pub fn against(&self, drive_count: u64) -> Testimony {
        match self.count.cmp(&drive_count) {
            Ordering::Less => Testimony::OldMetadata,
            Ordering::Greater if self.count > drive_count + 1 => Testimony::OldDrive,
            _ => Testimony::Agrees,
        }
    }
}

/// A witness, and the stored value that an update of it is guarded on.
pub struct StoredWitness {
    pub witness: Witness,
    value: Option<Value>,
}

/// A pool that has been stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halt {
    pub pool: Uuid,
    pub cause: String,
}

impl Catalog {
    /// Fails unless the engine still holds `pool` afterwards.
    pub async fn witness(&self, pool: PoolId, target: TargetId) -> Result<StoredWitness> {
        let value = self.engine.get(&keys::witness(target)).await?;
        self.check_pool(pool).await?;
        Ok(StoredWitness { witness: decode(value.as_deref())?.unwrap_or_default(), value })
    }

    pub async fn set_witness(&self, target: TargetId, old: StoredWitness, new: &Witness) -> Result<()> {
        let mut batch = Batch::default();
        batch.guard(keys::witness(target), old.value).guard(keys::RESTORE.to_vec(), None);
        batch.put(keys::witness(target), new);
        match self.engine.commit(batch).await? {
            true => Ok(()),
            false => Err(Error::Unavailable("the drive's record changed meanwhile".into())),
        }
    }

    /// Stops the pool, unless the engine no longer holds it.
    pub async fn halt(&self, pool: PoolId, cause: &str) -> Result<()> {
        loop {
            let stored = self.engine.get(keys::POOL).await?;
            if stored.as_deref().map(Head::decode).transpose()?.is_none_or(|head| head.pool != pool) {
                return Ok(());
            }
            let mut batch = Batch::default();
            // Owners that this leaves out stop with their nodes, a moment later.
            for (owner, _) in self.engine.scan(keys::under(keys::OWNERS), MAX_BATCH_WRITES / 2).await? {
                batch.delete(owner);
            }
            batch.writes.insert(keys::HALTED_POOL.to_vec(), stored.clone());
            batch
                .guard(keys::POOL.to_vec(), stored)
                .delete(keys::POOL.to_vec())
                .put(keys::HALT.to_vec(), &cause);
            if self.engine.commit(batch).await? {
                tracing::error!("stopped the pool, since {cause}");
                return Ok(());
            }
        }
    }

    pub async fn halted(&self) -> Result<Option<Halt>> {
        let Some(cause) = self.engine.record(keys::HALT).await? else { return Ok(None) };
        let head = self.engine.get(keys::HALTED_POOL).await?.as_deref().map(Head::decode).transpose()?;
        Ok(head.map(|head| Halt { pool: head.pool.uuid, cause }))
    }

    /// Whether a node with these keys belongs to the cluster that runs the pool. `has_drive` is asked only if the
    /// keys are new: a node that has one of the pool's drives is the pool's, whatever its keys.
    pub async fn admits(
        &self,
        fingerprints: BTreeSet<String>,
        has_drive: impl AsyncFn() -> bool,
    ) -> Result<bool> {
        loop {
            let stored = self.engine.get(keys::CLUSTER_KEYS).await?;
            let is_stranger = match decode::<BTreeSet<String>>(stored.as_deref())? {
                Some(known) if known.is_superset(&fingerprints) => return Ok(true),
                Some(known) => known.is_disjoint(&fingerprints),
                None => !self.map().await?.targets.is_empty(),
            };
            if is_stranger && !has_drive().await {
                return Ok(false);
            }
            let mut batch = Batch::default();
            batch.guard(keys::CLUSTER_KEYS.to_vec(), stored).put(keys::CLUSTER_KEYS.to_vec(), &fingerprints);
            if self.engine.commit(batch).await? {
                return Ok(true);
            }
        }
    }
}
