//! Lists of background work: garbage, deletions, repairs, scrubs and deleted volumes. Every step can be
//! repeated, so it does no harm if a process dies in one, or if two managers overlap for a moment.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use millrace_core::{
    blob::Blob,
    ids::{BlobId, GroupId, PoolId, TargetId, VolumeId, WriterId},
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_WRITES, Value, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    volume::{Origin, Volume},
};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{keys, namespace::Session};

const PAGE: usize = 512;
/// How many pages of garbage share one wait for the backups.
const PAGES_PER_BARRIER: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Garbage {
    pub blob: Blob,
    /// Targets that may have it besides those that the map gives it.
    pub holders: BTreeSet<TargetId>,
}

/// A list of blobs, in order of id.
#[derive(Clone, Copy)]
pub enum List {
    /// Those that a target has yet to delete.
    Deletions(TargetId),
    /// Those of which a target lacks shards.
    Repairs(TargetId),
    /// Those with stripes in a group, and perhaps some that have just been deleted.
    Group(GroupId),
}

impl List {
    fn prefix(self) -> Key {
        match self {
            Self::Deletions(target) => keys::deletions(target),
            Self::Repairs(target) => keys::repairs(target),
            Self::Group(group) => keys::blobs_in(group),
        }
    }

    pub(crate) fn key(self, blob: BlobId) -> Key {
        keys::with_blob(&self.prefix(), blob)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scrub {
    /// Since then, in seconds since the Unix epoch.
    Resting(u64),
    Checking {
        group: GroupId,
        after: Option<BlobId>,
    },
}

impl Scrub {
    pub const START: Self = Self::Checking { group: GroupId(0), after: None };
}

impl Catalog {
    pub(crate) async fn apply(&self, batch: Batch) -> Result<bool> {
        if batch.writes.is_empty() { Ok(false) } else { self.engine.commit(batch).await }
    }

    /// Turns garbage into deletions for each target, so that a target that is down holds up only its own. A blob
    /// goes only once the backups know that nothing holds it. Returns whether there was any garbage.
    pub async fn sort_garbage(&self, pool: PoolId) -> Result<bool> {
        let mut range = keys::under(keys::GARBAGE);
        let mut found = Vec::new();
        for _ in 0..PAGES_PER_BARRIER {
            let page = self.engine.records::<Garbage>(range.clone(), PAGE).await?;
            let Some((last, _)) = page.last() else { break };
            range.start = successor(last);
            let ids: Vec<BlobId> = page.iter().map(|(_, garbage)| garbage.blob.id).collect();
            found.extend(page.into_iter().zip(self.records(&ids).await?));
        }
        if found.is_empty() {
            return Ok(false);
        }
        self.await_backups(pool).await?;
        // Read after the garbage, so that it shows every move that could have copied some of it.
        let (_, map) = self.locate(pool, &[]).await?;
        // Read after the map, so that it shows the drives that those moves have left.
        let view = self.view().await?;
        let has_several_protections = map.protections().len() > 1;
        let mut batch = Batch::default();
        for ((key, Garbage { blob, holders }), held) in found {
            let mut targets = &blob.targets(&map) | &holders;
            targets.extend(view.former_members(blob.groups()));
            if batch.writes.len() + targets.len() + blob.groups().len() + 2 > MAX_BATCH_WRITES {
                self.order_deletions(std::mem::take(&mut batch), &map).await?;
            }
            batch.delete(key);
            if held.is_some() {
                continue;
            }
            batch.writes.extend(blob.groups().iter().map(|group| (List::Group(*group).key(blob.id), None)));
            if has_several_protections {
                batch.delete(keys::narrow(&blob));
            }
            for target in targets {
                batch.put(List::Deletions(target).key(blob.id), &blob.id);
            }
        }
        self.order_deletions(batch, &map).await.map(|()| true)
    }

    /// A restore moves the fence, so a manager that was paused across one orders nothing in the restored metadata.
    async fn order_deletions(&self, mut batch: Batch, map: &PoolMap) -> Result<()> {
        batch.guard(keys::FENCE.to_vec(), Some(record::stored(&map.fence())));
        match self.engine.commit(batch).await? {
            true => Ok(()),
            false => Err(Error::Unavailable("the pool map has changed".into())),
        }
    }

    pub async fn page(&self, list: List, after: Option<BlobId>, limit: usize) -> Result<Vec<BlobId>> {
        let mut range = keys::under(&list.prefix());
        if let Some(after) = after {
            range.start = successor(&list.key(after));
        }
        Ok(self.engine.records(range, limit).await?.into_iter().map(|(_, blob)| blob).collect())
    }

    pub async fn count(&self, list: List) -> Result<u64> {
        let mut count = 0;
        let mut after = None;
        while let page @ [.., last] = &self.page(list, after, 4096).await?[..] {
            count += page.len() as u64;
            after = Some(*last);
        }
        Ok(count)
    }

    pub async fn enlist(&self, list: List, blobs: &[BlobId]) -> Result<()> {
        let mut batch = Batch::default();
        for blob in blobs {
            batch.put(list.key(*blob), blob);
        }
        self.apply(batch).await.map(drop)
    }

    pub async fn strike(&self, list: List, blobs: &[BlobId]) -> Result<()> {
        let writes = blobs.iter().map(|blob| (list.key(*blob), None)).collect();
        self.apply(Batch { writes, ..Batch::default() }).await.map(drop)
    }

    pub(crate) async fn targets_with_repairs(&self) -> Result<BTreeSet<TargetId>> {
        let mut found = BTreeSet::new();
        let mut next = 0;
        while let Some((key, _)) = self.engine.scan(keys::from(keys::REPAIRS, next), 1).await?.pop() {
            let number = key[keys::REPAIRS.len()..].first_chunk().map(|bytes| u64::from_be_bytes(*bytes));
            let target = number.and_then(|number| u32::try_from(number).ok());
            let target = target.ok_or_else(|| Error::Damaged("a repair's key is malformed".into()))?;
            found.insert(TargetId(target));
            next = u64::from(target) + 1;
        }
        Ok(found)
    }

    /// Those of the blobs that any target has yet to repair.
    pub async fn awaiting_repair(&self, blobs: &[BlobId]) -> Result<BTreeSet<BlobId>> {
        let mut found = BTreeSet::new();
        for target in self.targets_with_repairs().await? {
            let keys: Vec<Key> = blobs.iter().map(|blob| List::Repairs(target).key(*blob)).collect();
            let listed = blobs.iter().zip(self.engine.get_many(&keys).await?);
            found.extend(listed.filter_map(|(blob, entry)| entry.and(Some(*blob))));
        }
        Ok(found)
    }

    /// Each blob's record, if the volume that it was written to has it, or any copy does. In that order: a volume gains
    /// a blob only while another holds it, so one that neither read finds is gone for good.
    async fn records(&self, blobs: &[BlobId]) -> Result<Vec<Option<Blob>>> {
        if blobs.is_empty() {
            return Ok(Vec::new());
        }
        let homes = self
            .engine
            .get_many(&Vec::from_iter(blobs.iter().map(|blob| keys::Namespace(blob.volume).blob(*blob))))
            .await?;
        let has_copies =
            homes.contains(&None) && !self.engine.scan(keys::under(keys::BORROWED), 1).await?.is_empty();
        let record = async |(blob, home): (&BlobId, Option<Value>)| match home {
            None if has_copies => {
                let borrowed =
                    self.engine.records(keys::under(&keys::with_blob(keys::BORROWED, *blob)), 1).await?;
                Ok(borrowed.into_iter().next().map(|(_, blob)| blob))
            }
            home => decode(home.as_deref()),
        };
        try_join_all(blobs.iter().zip(homes).map(record)).await
    }

    /// Has an unfinished copy deleted, unless it has been finished meanwhile.
    pub(crate) async fn abandon(&self, copy: &Volume) -> Result<()> {
        let mut batch = Batch::default();
        batch
            .guard(keys::volume(copy.id), Some(record::stored(copy)))
            .put(keys::volume(copy.id), &Volume { deleting: true, ..copy.clone() });
        self.engine.commit(batch).await.map(drop)
    }

    /// Each blob's record if it has one, and a map that is no older. Empty or restored metadata would have
    /// no record of live blobs, so this fails unless the engine still holds `pool` afterwards.
    pub async fn locate(&self, pool: PoolId, blobs: &[BlobId]) -> Result<(Vec<Option<Blob>>, PoolMap)> {
        let records = self.records(blobs).await?;
        let map = self.map().await?;
        if map.pool != pool {
            return Err(Error::Conflict("the engine now holds another pool".into()));
        }
        match records.iter().flatten().find(|blob| !blob.fits(&map)) {
            Some(blob) => Err(Error::Damaged(format!("blob {} does not fit the pool", blob.id))),
            None => Ok((records, map)),
        }
    }

    /// The leases under which blobs can still be committed.
    pub(crate) async fn live_writers(
        &self,
        volumes: BTreeSet<VolumeId>,
    ) -> Result<BTreeMap<VolumeId, BTreeSet<WriterId>>> {
        let mut writers = BTreeMap::new();
        for volume in volumes {
            let sessions =
                self.engine.all::<Session>(keys::under(&keys::Namespace(volume).sessions())).await?;
            writers.insert(volume, sessions.iter().map(|session| session.tenure.writer).collect());
        }
        Ok(writers)
    }

    pub async fn scrub(&self, target: TargetId) -> Result<Option<Scrub>> {
        self.engine.record(&keys::scrub(target)).await
    }

    pub async fn set_scrub(&self, target: TargetId, scrub: Scrub) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(keys::scrub(target), &scrub);
        self.apply(batch).await.map(drop)
    }

    /// Does one batch of the work of removing a deleted volume. Returns whether there was any.
    pub async fn purge_volumes(&self) -> Result<bool> {
        let volumes = self.engine.all::<Volume>(keys::under(keys::VOLUMES)).await?;
        for copy in volumes.iter().filter(|volume| !volume.deleting) {
            if let Some(Origin { source, fence: Some(fence), .. }) = &copy.origin
                && self.engine.get(&keys::owner(*source)).await?.as_deref() != Some(fence)
            {
                self.abandon(copy).await?;
            }
        }
        let Some(volume) = volumes.into_iter().find(|volume| volume.deleting) else { return Ok(false) };
        let namespace = keys::Namespace(volume.id);
        let mut batch = Batch::default();
        for (key, blob) in self.engine.records::<Blob>(keys::under(&namespace.blobs()), PAGE).await? {
            batch.writes.extend(namespace.borrowed(blob.id).map(|key| (key, None)));
            batch.delete(key).put(namespace.garbage(blob.id), &Garbage { blob, holders: BTreeSet::new() });
        }
        if batch.writes.is_empty() {
            let rest = self.engine.scan(keys::under(&namespace.all()), PAGE).await?;
            batch.writes.extend(rest.into_iter().map(|(key, _)| (key, None)));
        }
        if batch.writes.is_empty() {
            batch.delete(keys::volume(volume.id));
        }
        self.apply(batch).await
    }
}
