//! Deleting the archive's objects whose blobs have no record, by the rule that drives follow for orphan shards.
//!
//! The sweep only sets such an object aside. Keys that do not name one of this pool's blobs are never touched.
//!
//! # Before it deletes
//!
//! 1. The object was set aside at least the trash's retention ago.
//! 2. A full backup that was asked for after that has been made.
//! 3. A second look has found that the blob still has no record, and that its writer id is not live.
//! 4. After that look, the backup drives have vouched that the metadata is not an old copy.
//! 5. The ownership token has just been renewed, so the archive is this pool's and not a copy's.
//!
//! `Catalog::expired_orphans` checks the first four.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use millrace_core::ids::BlobId;
use millrace_metadata::{
    archive::Archive,
    catalog::orphans::{Location, Standing},
};

use super::archiver::{Archiver, CONCURRENT_REQUESTS};

const BLOBS_PER_LOOKUP: usize = 256;

impl Archiver<'_> {
    /// Lists the archive, and sets its orphans aside.
    pub async fn sweep(&self) -> Result<()> {
        let Some(archive) = self.archive_in_use().await? else { return Ok(()) };
        let mut after = None;
        loop {
            let (page, last) = archive.blobs(after.as_deref()).await?;
            for blobs in page.chunks(BLOBS_PER_LOOKUP) {
                self.set_orphans_aside(archive, blobs).await?;
            }

            after = last;
            if after.is_none() {
                return Ok(());
            }
        }
    }

    async fn set_orphans_aside(&self, archive: &Archive, blobs: &[BlobId]) -> Result<()> {
        let (standings, _) = self.catalog.standings(archive.pool, blobs).await?;
        let mut orphans = Vec::new();
        for (&blob, standing) in blobs.iter().zip(standings) {
            match standing {
                Standing::Orphan => orphans.push(blob),
                Standing::Recorded(_) | Standing::Unknown => {}
            }
        }
        self.catalog.set_aside(Location::Archive, &orphans).await?;
        Ok(())
    }

    /// Deletes the objects that the sweep set aside, once their grace period is over.
    pub async fn delete_expired(&self) -> Result<()> {
        let Some(archive) = self.archive else { return Ok(()) };
        let grace = self.timing.trash_retention;
        let mut after = None;
        loop {
            let expired = self.catalog.expired_orphans(archive.pool, Location::Archive, grace, after).await?;
            if !expired.blobs.is_empty() {
                self.renew_token(archive).await?;
                delete_objects(archive, &expired.blobs).await?;
                self.catalog.forget_orphans(Location::Archive, &expired.blobs).await?;
            }

            after = expired.last;
            if after.is_none() {
                return Ok(());
            }
        }
    }
}

async fn delete_objects(archive: &Archive, blobs: &[BlobId]) -> std::io::Result<()> {
    let keys: Vec<String> = blobs.iter().map(|blob| archive.key(*blob)).collect();
    let deletions: Vec<_> = keys.iter().map(|key| archive.store.delete(key)).collect();
    stream::iter(deletions).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await
}
