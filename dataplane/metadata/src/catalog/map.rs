//! Reading and changing the pool map.
//!
//! A change writes only the targets and groups that it alters, and the head, on which it is guarded. A change that is
//! too large for one batch takes several. Each of those leaves a sound map, since targets come before the groups that
//! name them, and no group's change depends on another's.

use std::{collections::BTreeSet, time::Duration};

use millrace_core::{
    ids::{PoolId, TargetId},
    layout::Protection,
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_WRITES, Value};
use millrace_protocol::{
    error::{Error, Result},
    picture::{Head, Picture, digest, no_pool},
};

use super::Catalog;
use crate::keys;

/// A target's record can have a few long names, so this many also fit a batch's bytes.
pub(super) const ROWS_PER_BATCH: usize = MAX_BATCH_WRITES / 2;
/// Those who lose a race for the head rest for a random time, of up to this at first and then twice as long each time.
const FIRST_REST: Duration = Duration::from_millis(4);
const LONGEST_REST: Duration = Duration::from_secs(2);

/// A map, and the head that the engine has for it.
pub(super) struct StoredMap {
    pub map: PoolMap,
    pub head: Head,
}

impl StoredMap {
    fn of(picture: &Picture) -> Result<Option<Self>> {
        Ok(picture.map()?.zip(picture.head()?).map(|(map, head)| Self { map, head }))
    }

    /// An empty batch that applies only while the map is still this one.
    pub fn batch(&self) -> Batch {
        guarded_on(&self.head)
    }
}

fn guarded_on(head: &Head) -> Batch {
    Batch { guards: vec![(keys::POOL.to_vec(), Some(record::stored(head)))], ..Batch::default() }
}

/// The record of a target or a group that has changed.
pub(super) struct Row {
    pub key: Key,
    pub value: Value,
    /// What the change adds to the head's digest.
    pub difference: u64,
}

/// The records that take `old` to `new`, in the order in which they may be written.
pub(super) fn changed_rows(old: &PoolMap, new: &PoolMap) -> Vec<Row> {
    let row = |key, value: Value, old: Option<Value>| Row {
        difference: digest(&value).wrapping_sub(old.as_deref().map_or(0, digest)),
        key,
        value,
    };
    let targets = new.targets.changed_since(&old.targets).map(|target| {
        row(keys::target(target.id), record::stored(target), old.target(target.id).map(record::stored))
    });
    let groups = new.groups.changed_since(&old.groups).map(|group| {
        row(keys::group(group.id), record::stored(group), old.group(group.id).map(record::stored))
    });
    targets.chain(groups).collect()
}

impl Catalog {
    /// The map's head, unless the engine holds no pool. It costs one small read.
    pub async fn head(&self) -> Result<Option<Head>> {
        self.engine.get(keys::POOL).await?.map(|value| Head::decode(&value)).transpose()
    }

    /// Fails unless the engine still holds `pool`.
    pub async fn check_pool(&self, pool: PoolId) -> Result<()> {
        check_same(self.head().await?.ok_or_else(no_pool)?.pool, pool)
    }

    /// An empty batch that cannot apply to another pool than this, nor after a restore. It also fails if the map changes.
    pub(super) async fn batch_in(&self, pool: PoolId) -> Result<Batch> {
        let head = self.head().await?.ok_or_else(no_pool)?;
        check_same(head.pool, pool).map(|()| guarded_on(&head))
    }

    /// A mirror that has the engine's head has the engine's map, so this seldom needs another node.
    pub(super) async fn stored_map(&self) -> Result<Option<StoredMap>> {
        if self.mirror.is_none() {
            return self.look(StoredMap::of).await;
        }
        let Some(head) = self.head().await? else { return Ok(None) };
        if let Ok(Some(known)) = self.known(StoredMap::of)
            && known.head == head
        {
            return Ok(Some(known));
        }
        match self.look(StoredMap::of).await? {
            Some(known) if known.head.pool == head.pool && known.head.epoch < head.epoch => {
                Err(Error::Unavailable("this node's copy of the pool map is behind the engine's".into()))
            }
            known => Ok(known),
        }
    }

    pub async fn find_map(&self) -> Result<Option<PoolMap>> {
        Ok(self.stored_map().await?.map(|stored| stored.map))
    }

    pub async fn map(&self) -> Result<PoolMap> {
        self.find_map().await?.ok_or_else(no_pool)
    }

    pub fn known_map(&self) -> Result<PoolMap> {
        self.known(Picture::map)?.ok_or_else(no_pool)
    }

    /// An empty engine gets a pool with a new id, which no existing drive will match. `None` while a
    /// restore is under way, or the pool is halted.
    pub async fn open_pool(&self) -> Result<Option<PoolId>> {
        if let Some(head) = self.head().await? {
            return Ok(Some(head.pool));
        }
        let mut batch = Batch::default();
        batch
            .guard(keys::POOL.to_vec(), None)
            .guard(keys::RESTORE.to_vec(), None)
            .guard(keys::HALT.to_vec(), None);
        batch.put(keys::POOL.to_vec(), &Head::of(&PoolMap::new(PoolId::generate()), 0));
        self.engine.commit(batch).await?;
        Ok(self.head().await?.map(|head| head.pool))
    }

    /// Changes the map. `change` may run more than once, and perhaps on a map that has part of its change.
    pub async fn update_map<R>(&self, change: impl Fn(&mut PoolMap) -> Result<R>) -> Result<R> {
        let mut rest = FIRST_REST;
        loop {
            let old = self.stored_map().await?.ok_or_else(no_pool)?;
            let mut map = old.map.clone();
            let outcome = change(&mut map)?;
            if map == old.map || self.write_map(&old, &map).await? {
                return Ok(outcome);
            }
            tokio::time::sleep(rest.mul_f64(fastrand::f64())).await;
            rest = LONGEST_REST.min(2 * rest);
        }
    }

    /// Returns false if another has changed the map first.
    async fn write_map(&self, old: &StoredMap, new: &PoolMap) -> Result<bool> {
        let mut rows = changed_rows(&old.map, new).into_iter().peekable();
        let mut head = old.head;
        loop {
            let mut batch = guarded_on(&head);
            head = Head::of(new, head.digest);
            for row in rows.by_ref().take(ROWS_PER_BATCH) {
                head.digest = head.digest.wrapping_add(row.difference);
                batch.writes.insert(row.key, Some(row.value));
            }
            batch.put(keys::POOL.to_vec(), &head);
            let is_applied = self.engine.commit(batch).await?;
            if !is_applied || rows.peek().is_none() {
                return Ok(is_applied);
            }
        }
    }

    /// Writes the records of a whole map, in batches that `fenced` makes, and returns the head that they add up to.
    pub(super) async fn write_rows(&self, map: &PoolMap, fenced: impl Fn() -> Batch) -> Result<Head> {
        let rows = changed_rows(&PoolMap::new(map.pool), map);
        for rows in rows.chunks(ROWS_PER_BATCH) {
            let writes = rows.iter().map(|row| (row.key.clone(), Some(row.value.clone()))).collect();
            self.commit_or_retry(Batch { writes, ..fenced() }).await?;
        }
        Ok(Head::of(map, rows.iter().map(|row| row.difference).fold(0, u64::wrapping_add)))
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
            for target in map.targets.iter_mut() {
                target.draining = wanted.contains(&target.id);
            }
            Ok(())
        })
        .await
    }

    pub async fn reclaim(&self) -> Result<()> {
        self.update_map(|map| {
            map.sweeps_from = 0;
            Ok(())
        })
        .await
    }
}

pub(super) fn check_same(found: PoolId, expected: PoolId) -> Result<()> {
    if found == expected { Ok(()) } else { Err(Error::Conflict("the engine now holds another pool".into())) }
}
