//! Lists of blobs for background work: deletions, repairs, each group's blobs, and how far scrubs have come. Every
//! step can be repeated, so it does no harm if a process dies in one, or if two managers overlap for a moment.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use millrace_core::{
    blob::Blob,
    ids::{BlobId, GroupId, PoolId, TargetId, VolumeId, WriterId},
    pool_map::PoolMap,
};
use millrace_engine::{Batch, Key, Value, decode, successor};
use millrace_protocol::error::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{keys, records::Session};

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
    pub(super) async fn records(&self, blobs: &[BlobId]) -> Result<Vec<Option<Blob>>> {
        if blobs.is_empty() {
            return Ok(Vec::new());
        }
        let homes = self
            .engine
            .get_many(&Vec::from_iter(blobs.iter().map(|blob| keys::namespace(blob.volume).blob(*blob))))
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

    /// The writer ids under which blobs can still be committed.
    pub(crate) async fn live_writers(
        &self,
        volumes: BTreeSet<VolumeId>,
    ) -> Result<BTreeMap<VolumeId, BTreeSet<WriterId>>> {
        let mut writers = BTreeMap::new();
        for volume in volumes {
            let sessions =
                self.engine.all::<Session>(keys::under(&keys::namespace(volume).sessions())).await?;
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
}
