//! Lists of blobs for background work: repairs, each group's blobs, and how far scrubs have come. Every
//! step can be repeated, so it does no harm if a process dies in one, or if two managers overlap for a moment.
//!
//! A large blob is in several groups, which a writer chooses side by side. It is listed once for each *band* of 32
//! consecutive groups that it is in, and not once for each group. A group's list is then its own and part of its band's.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use millrace_core::{
    blob::Blob,
    ids::{BlobId, GroupId, PoolId, TargetId, VolumeId, WriterId},
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, Key, Value, decode, successor};
use millrace_protocol::error::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{Catalog, flags::Flag, map::check_same};
use crate::{keys, records::Session};

/// A list of blobs, in order of id.
#[derive(Clone, Copy)]
pub enum List {
    /// Those of which a target lacks shards.
    Repairs(TargetId),
    /// Those with stripes in a group, and perhaps some that have just been deleted.
    Group(GroupId),
}

impl List {
    fn prefix(self) -> Key {
        match self {
            Self::Repairs(target) => keys::repairs(target),
            Self::Group(group) => keys::blobs_in(group),
        }
    }

    pub(crate) fn key(self, blob: BlobId) -> Key {
        keys::with_blob(&self.prefix(), blob)
    }
}

const BAND_GROUPS: u32 = u32::BITS;

/// The entries by which a blob is in the lists of its groups.
pub(crate) fn listings(blob: &Blob) -> BTreeMap<Key, Value> {
    if !blob.is_banded {
        return blob
            .groups()
            .iter()
            .map(|group| (List::Group(*group).key(blob.id), record::stored(&blob.id)))
            .collect();
    }
    let mut bands: BTreeMap<u32, u32> = BTreeMap::new();
    for group in blob.groups() {
        *bands.entry(group.0 / BAND_GROUPS).or_default() |= 1 << (group.0 % BAND_GROUPS);
    }
    let entry =
        |(band, groups)| (keys::with_blob(&keys::blobs_in_band(band), blob.id), record::stored(&groups));
    bands.into_iter().map(entry).collect()
}

/// The keys of a list that come after a blob's.
fn range_after(prefix: &[u8], after: Option<BlobId>) -> Range<Key> {
    let mut range = keys::under(prefix);
    if let Some(after) = after {
        range.start = successor(&keys::with_blob(prefix, after));
    }
    range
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
        let listed = self.engine.records(range_after(&list.prefix(), after), limit).await?;
        let mut blobs: Vec<BlobId> = listed.into_iter().map(|(_, blob)| blob).collect();
        if let List::Group(group) = list {
            let until = blobs.get(limit - 1).copied();
            blobs.extend(self.banded_page(group, after, until, limit).await?);
            blobs.sort_unstable();
            blobs.truncate(limit);
        }
        Ok(blobs)
    }

    /// At least the first `limit` of a group's blobs that are between two others and are listed under its band.
    async fn banded_page(
        &self,
        group: GroupId,
        after: Option<BlobId>,
        until: Option<BlobId>,
        limit: usize,
    ) -> Result<Vec<BlobId>> {
        let prefix = keys::blobs_in_band(group.0 / BAND_GROUPS);
        let mut range = range_after(&prefix, after);
        if let Some(until) = until {
            range.end = keys::with_blob(&prefix, until);
        }
        let mut blobs = Vec::new();
        loop {
            let page = self.engine.records::<u32>(range.clone(), 4 * limit).await?;
            for (key, _) in page.iter().filter(|(_, groups)| groups >> (group.0 % BAND_GROUPS) & 1 == 1) {
                let blob = key[prefix.len()..].try_into().map(BlobId::from_bytes);
                blobs
                    .push(blob.map_err(|_| Error::Damaged("the key of a group's blob is malformed".into()))?);
            }
            match page.get(4 * limit - 1) {
                Some((last, _)) if blobs.len() < limit => range.start = successor(last),
                _ => return Ok(blobs),
            }
        }
    }

    pub async fn count(&self, list: List) -> Result<u64> {
        let mut count = 0;
        let mut after = None;
        while let page @ [.., last] = &self.page(list, after, 1024).await?[..] {
            count += page.len() as u64;
            after = Some(*last);
        }
        Ok(count)
    }

    pub async fn list_repairs(&self, target: TargetId, blobs: &[BlobId]) -> Result<()> {
        let mut batch = Batch::default();
        for blob in blobs {
            batch.put(List::Repairs(target).key(*blob), blob);
            Flag::Incomplete(target).raise(&mut batch);
        }
        self.apply(batch).await.map(drop)
    }

    /// Takes blobs off a target's list of repairs. If that leaves none, the target no longer counts as incomplete.
    pub async fn strike_repairs(&self, target: TargetId, blobs: &[BlobId]) -> Result<()> {
        let writes = blobs.iter().map(|blob| (List::Repairs(target).key(*blob), None)).collect();
        self.apply(Batch { writes, ..Batch::default() }).await?;
        self.lower(Flag::Incomplete(target)).await
    }

    /// Those of the blobs that any target has yet to repair.
    pub async fn awaiting_repair(&self, blobs: &[BlobId]) -> Result<BTreeSet<BlobId>> {
        let mut found = BTreeSet::new();
        for (flag, _) in self.engine.scan(keys::under(keys::INCOMPLETE), u32::MAX as usize).await? {
            let Some(target) = keys::id_in(&flag, keys::INCOMPLETE).map(TargetId) else { continue };
            let keys: Vec<Key> = blobs.iter().map(|blob| List::Repairs(target).key(*blob)).collect();
            let listed = blobs.iter().zip(self.engine.get_many(&keys).await?);
            found.extend(listed.filter_map(|(blob, entry)| entry.and(Some(*blob))));
        }
        Ok(found)
    }

    /// Each blob's record, if the volume that it was written to has it, or any copy does. In that order: a volume gains
    /// a blob only while another holds it, so one that neither read finds is gone for good.
    pub(super) async fn records(&self, blobs: &[BlobId]) -> Result<Vec<Option<Blob>>> {
        self.stored_records(blobs).await?.iter().map(|value| decode(value.as_deref())).collect()
    }

    /// The same, not decoded.
    pub(super) async fn stored_records(&self, blobs: &[BlobId]) -> Result<Vec<Option<Value>>> {
        if blobs.is_empty() {
            return Ok(Vec::new());
        }
        let homes = self
            .engine
            .get_many(&Vec::from_iter(blobs.iter().map(|blob| keys::namespace(blob.volume).blob(*blob))))
            .await?;
        let away = blobs.iter().zip(&homes).filter(|(_, home)| home.is_none());
        let scans =
            Vec::from_iter(away.map(|(blob, _)| (keys::under(&keys::with_blob(keys::BORROWED, *blob)), 1)));
        let has_copies =
            !scans.is_empty() && !self.engine.scan(keys::under(keys::BORROWED), 1).await?.is_empty();
        let mut borrowed =
            if has_copies { self.engine.scan_many(&scans).await? } else { Vec::new() }.into_iter();
        Ok(homes.into_iter().map(|home| home.or_else(|| Some(borrowed.next()?.pop()?.1))).collect())
    }

    /// Each blob's record if it has one, and a map that is no older. Empty or restored metadata would have
    /// no record of live blobs, so this fails unless the engine still holds `pool` afterwards.
    pub async fn locate(&self, pool: PoolId, blobs: &[BlobId]) -> Result<(Vec<Option<Blob>>, PoolMap)> {
        let records = self.records(blobs).await?;
        let map = self.map().await?;
        check_same(map.pool, pool)?;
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
