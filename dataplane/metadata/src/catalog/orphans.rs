//! Blobs that a drive or the archive has, and the metadata does not.
//!
//! Such an *orphan* is most likely what a crashed writer left, but the metadata could be wrong. So it is only listed,
//! and stays where it is: if its record comes back, it reads as before. It is deleted once a grace period has passed, a
//! full backup has been made since, and it has been found to be an orphan a second time.

use std::time::Duration;

use millrace_core::{
    blob::Blob,
    clock::unix_seconds,
    ids::{BlobId, PoolId, TargetId},
    pool_map::PoolMap,
};
use millrace_engine::{Batch, Key, successor};
use millrace_protocol::error::Result;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::keys;

const PAGE: usize = 256;

/// What has the orphans.
#[derive(Clone, Copy)]
pub enum Location {
    Drive(TargetId),
    Archive,
}

impl Location {
    fn prefix(self) -> Key {
        match self {
            Self::Drive(target) => keys::with(keys::ORPHAN_SHARDS, target.0.into()),
            Self::Archive => keys::ORPHAN_OBJECTS.to_vec(),
        }
    }

    fn key(self, blob: BlobId) -> Key {
        keys::with_blob(&self.prefix(), blob)
    }
}

#[derive(Serialize, Deserialize)]
struct SetAside {
    blob: BlobId,
    unix_s: u64,
    /// The last backup that had been asked for then.
    backup: u64,
}

/// What the metadata says of a blob that a drive or the archive has.
pub enum Standing {
    Recorded(Blob),
    /// It may yet be committed, or is from before a restore.
    Unknown,
    Orphan,
}

/// A page of a location's orphans.
pub struct Expired {
    /// Those that may now be deleted, and must then be passed to `forget_orphans`.
    pub blobs: Vec<BlobId>,
    /// Where the next page begins, if there may be one.
    pub last: Option<BlobId>,
    /// Whether the page had no orphans at all, due or not.
    pub is_empty: bool,
}

impl Catalog {
    /// Whether one of the first orphans has been set aside since the backup of this serial was asked for.
    pub async fn has_orphans_since(&self, backup: u64) -> Result<bool> {
        for prefix in [keys::ORPHAN_SHARDS, keys::ORPHAN_OBJECTS] {
            let page = self.engine.records::<SetAside>(keys::under(prefix), PAGE).await?;
            if page.iter().any(|(_, entry)| entry.backup >= backup) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Each blob's standing, and a map that is no older.
    pub async fn standings(&self, pool: PoolId, blobs: &[BlobId]) -> Result<(Vec<Standing>, PoolMap)> {
        let (records, map) = self.locate(pool, blobs).await?;
        let unrecorded: Vec<BlobId> =
            blobs.iter().zip(&records).filter(|(_, record)| record.is_none()).map(|(id, _)| *id).collect();
        if unrecorded.is_empty() {
            return Ok((records.into_iter().flatten().map(Standing::Recorded).collect(), map));
        }
        let writers = self.live_writers(unrecorded.iter().map(|blob| blob.volume).collect()).await?;
        // A blob whose record has only just gone is garbage, or is left for the next look.
        let may_commit = |id: &BlobId| writers.get(&id.volume).is_none_or(|live| live.contains(&id.writer));
        self.standings_given(pool, blobs, may_commit).await
    }

    /// The same for the blobs of a writer that is known to have crashed.
    pub async fn standings_after_crash(
        &self,
        pool: PoolId,
        blobs: &[BlobId],
    ) -> Result<(Vec<Standing>, PoolMap)> {
        self.standings_given(pool, blobs, |_| false).await
    }

    /// `is_live` must tell from before this call whether a blob's writer id was live: a blob that has no record after
    /// its writer id has ended never will.
    async fn standings_given(
        &self,
        pool: PoolId,
        blobs: &[BlobId],
        is_live: impl Fn(&BlobId) -> bool,
    ) -> Result<(Vec<Standing>, PoolMap)> {
        let (records, map) = self.locate(pool, blobs).await?;
        let standing = |(id, record): (&BlobId, Option<Blob>)| {
            let may_commit = id.incarnation == map.pool.incarnation && is_live(id);
            let is_swept = (map.sweeps_from..=map.pool.incarnation).contains(&id.incarnation);
            match record {
                Some(blob) => Standing::Recorded(blob),
                None if is_swept && !may_commit => Standing::Orphan,
                None => Standing::Unknown,
            }
        };
        Ok((blobs.iter().zip(records).map(standing).collect(), map))
    }

    /// Starts the grace period of those that are not listed yet, and returns how many they are.
    pub async fn set_aside(&self, location: Location, orphans: &[BlobId]) -> Result<usize> {
        if orphans.is_empty() {
            return Ok(0);
        }
        let backup = self.engine.record(keys::BACKUP_WANTED).await?.unwrap_or(0);
        let listed =
            self.engine.get_many(&Vec::from_iter(orphans.iter().map(|blob| location.key(*blob)))).await?;
        let mut batch = Batch::default();
        for (&blob, _) in orphans.iter().zip(listed).filter(|(_, listed)| listed.is_none()) {
            batch.put(location.key(blob), &SetAside { blob, unix_s: unix_seconds(), backup });
        }
        let count = batch.writes.len();
        self.apply(batch).await.map(|_| count)
    }

    /// Looks at one page of the list. Blobs that are no longer orphans leave it.
    pub async fn expired_orphans(
        &self,
        pool: PoolId,
        location: Location,
        grace: Duration,
        after: Option<BlobId>,
    ) -> Result<Expired> {
        let mut range = keys::under(&location.prefix());
        if let Some(after) = after {
            range.start = successor(&location.key(after));
        }
        let page = self.engine.records::<SetAside>(range, PAGE).await?;
        let mut expired = Expired {
            blobs: Vec::new(),
            last: page.get(PAGE - 1).map(|(_, entry)| entry.blob),
            is_empty: page.is_empty(),
        };
        let mut due: Vec<SetAside> = page.into_iter().map(|(_, entry)| entry).collect();
        due.retain(|entry| entry.unix_s + grace.as_secs() <= unix_seconds());
        if due.is_empty() {
            return Ok(expired);
        }
        let backed_up = self.view().await?.backup().map_or(0, |stamp| stamp.serial);
        let due: Vec<BlobId> =
            due.iter().filter(|entry| entry.backup < backed_up).map(|entry| entry.blob).collect();
        let mut spared = Vec::new();
        for (&blob, standing) in due.iter().zip(self.standings(pool, &due).await?.0) {
            match standing {
                Standing::Orphan => expired.blobs.push(blob),
                Standing::Recorded(_) | Standing::Unknown => spared.push(blob),
            }
        }
        self.forget_orphans(location, &spared).await?;
        if !expired.blobs.is_empty() {
            self.await_backups(pool).await?;
        }
        Ok(expired)
    }

    /// For a drive that the pool has given up. Should it return, its orphans' grace begins again.
    pub async fn forget_all_orphans(&self, location: Location) -> Result<()> {
        loop {
            let page = self.engine.scan(keys::under(&location.prefix()), PAGE).await?;
            let writes = page.into_iter().map(|(key, _)| (key, None)).collect();
            if !self.apply(Batch { writes, ..Batch::default() }).await? {
                return Ok(());
            }
        }
    }

    pub async fn forget_orphans(&self, location: Location, blobs: &[BlobId]) -> Result<()> {
        let writes = blobs.iter().map(|blob| (location.key(*blob), None)).collect();
        self.apply(Batch { writes, ..Batch::default() }).await.map(drop)
    }
}
