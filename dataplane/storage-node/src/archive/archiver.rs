//! The manager's work on the archive tier: moving unused files there, indexing and scrubbing them, and deleting
//! objects that nothing refers to.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use millrace_client::{
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{blob::Blob, clock::unix_seconds, frames, ids::VolumeId};
use millrace_metadata::{
    archive::{Archive, Scrubbed},
    catalog::{
        Catalog,
        orphans::{Location, Standing},
    },
    membership::Membership,
};
use millrace_protocol::{error::Error as MetadataError, metadata::ARCHIVER, volume::VolumeInfo};
use millrace_telemetry::metrics::Counter;
use tokio::time::{Instant, sleep};

use crate::config::Timing;

const CONCURRENT_FILES: usize = 2;
const CONCURRENT_REQUESTS: usize = 8;
const OBJECTS_PER_TURN: usize = 256;
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const CLAIM_INTERVAL: Duration = Duration::from_mins(5);
const INDEX_INTERVAL: Duration = Duration::from_mins(5);
const LONGEST_REST: Duration = Duration::from_hours(1);

static ARCHIVED: Counter<0> =
    Counter::new("archive_moved_bytes", "Bytes moved from the pool to the archive", []);
static FAILURES: Counter<0> =
    Counter::new("archive_failures", "Passes over a volume that left unused files in the pool", []);

/// On every node, since each reads the archive for its clients.
pub async fn keep_checking(archive: Archive, catalog: Catalog, membership: Arc<Membership>) {
    loop {
        if let Ok(scrubbed) = catalog.archive_scrub().await {
            let outcome =
                archive.check(&catalog).await.map_err(|error| format!("{:.500}", error.to_string()));
            let outcome = outcome.and(scrubbed.damage.map_or(Ok(()), Err));
            membership
                .set_archive(outcome.inspect_err(|error| tracing::warn!("cannot use the archive: {error}")));
        }
        sleep(CHECK_INTERVAL).await;
    }
}

pub struct Archiver<'a> {
    pub catalog: &'a Catalog,
    pub pool: &'a Arc<PoolClient>,
    pub archive: Option<&'a Archive>,
    pub timing: Timing,
    /// Held while one duty claims the archive, so that another does not fail for it.
    pub claiming: tokio::sync::Mutex<()>,
    /// Whether files have been archived since the index was last written.
    pub has_moved: AtomicBool,
}

impl Archiver<'_> {
    /// `due` is when each volume is next to be looked at.
    pub async fn move_due(&self, due: &mut BTreeMap<VolumeId, Instant>) -> Result<bool> {
        let volumes = self.catalog.volumes().await?;
        due.retain(|_, at| *at > Instant::now());
        for VolumeInfo { volume, .. } in volumes {
            let Some(after_s) = volume.spec.tiers.archive_after_s.filter(|_| !due.contains_key(&volume.id))
            else {
                continue;
            };
            let mut fs = None;
            let outcome = self.pass(volume.id, after_s, &mut fs).await;
            // Ending the session lets the sweep delete what it did not commit.
            if let Some(fs) = fs {
                let _ = fs.unmount().await;
            }
            if let Err(error) = outcome {
                FAILURES.with([]).inc();
                tracing::warn!(volume = volume.spec.name, "cannot archive: {error:#}");
            }
            due.insert(volume.id, Instant::now() + LONGEST_REST.min(Duration::from_secs(after_s / 8)));
        }
        Ok(false)
    }

    async fn pass(&self, volume: VolumeId, after_s: u64, fs: &mut Option<Arc<FileSystem>>) -> Result<()> {
        let archive =
            self.archive.ok_or_else(|| anyhow::anyhow!("the pool has no archive: set spec.archive"))?;
        let mut after = None;
        let mut failure = Ok(());
        loop {
            let (files, last) = self.catalog.cold_files(volume, after_s, after).await?;
            if fs.is_none() && !files.is_empty() {
                self.claim(archive).await?;
                let options = Options { client: ARCHIVER.into(), journal: None };
                *fs = Some(FileSystem::mount(self.pool.clone(), volume, options).await?);
            }
            let moves: Vec<_> = fs
                .iter()
                .flat_map(|fs| files.iter().map(|inode| fs.archive(*inode, &*archive.store, archive.pool)))
                .collect();
            let mut moves = stream::iter(moves).buffer_unordered(CONCURRENT_FILES);
            while let Some(outcome) = moves.next().await {
                use millrace_client::error::Error::{Metadata, Unreadable};
                match outcome {
                    Ok(bytes) => {
                        ARCHIVED.with([]).inc_by(bytes);
                        self.has_moved.fetch_or(bytes > 0, Ordering::Relaxed);
                    }
                    // It has been opened, changed or removed meanwhile.
                    Err(Metadata(MetadataError::Errno(_) | MetadataError::LocallyOwned { .. })) => {}
                    Err(error @ Unreadable(_)) => failure = Err(error.into()),
                    Err(error) => return Err(error.into()),
                }
            }
            after = last;
            if after.is_none() {
                return failure;
            }
        }
    }

    async fn claim(&self, archive: &Archive) -> Result<()> {
        let _alone = self.claiming.lock().await;
        Ok(archive.claim(self.catalog).await?)
    }

    /// The vault, if anything may have been put there.
    async fn archive_in_use(&self) -> Result<Option<&Archive>> {
        Ok(match self.archive {
            Some(archive) if self.catalog.has_archived().await? => Some(archive),
            _ => None,
        })
    }

    /// Renews the claim, so that a copy of the pool that is started later finds the archive taken.
    pub async fn keep_claim(&self, due: &mut Instant) -> Result<bool> {
        if *due <= Instant::now()
            && let Some(archive) = self.archive_in_use().await?
        {
            self.claim(archive).await?;
            *due = Instant::now() + CLAIM_INTERVAL;
        }
        Ok(false)
    }

    /// Writes the index hourly, and soon after files have been archived.
    pub async fn keep_index(&self, last: &mut Option<Instant>) -> Result<bool> {
        let has_moved = self.has_moved.load(Ordering::Relaxed);
        let rest = if has_moved { self.timing.scrub_interval.min(INDEX_INTERVAL) } else { LONGEST_REST };
        if last.is_some_and(|last| last.elapsed() < rest) {
            return Ok(false);
        }
        let Some(archive) = self.archive_in_use().await? else { return Ok(false) };
        self.claim(archive).await?;
        self.has_moved.store(false, Ordering::Relaxed);
        let mut volumes = BTreeSet::new();
        // A clone of an archived volume has objects too, whatever its own class.
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            if volume.spec.tiers.archive_after_s.is_some()
                || (volume.origin.is_some() && self.has_objects(volume.id).await?)
            {
                volumes.insert(volume.id);
            }
        }
        *last = None;
        archive.write_index(self.catalog, &volumes).await?;
        *last = Some(Instant::now());
        Ok(false)
    }

    async fn has_objects(&self, volume: VolumeId) -> Result<bool> {
        let mut after = None;
        while let page @ [.., last] = &self.catalog.blobs_of(volume, after).await?[..] {
            if page.iter().any(|blob| blob.is_archived()) {
                return Ok(true);
            }
            after = Some(last.id);
        }
        Ok(false)
    }

    /// By the rule that drives follow for their shards.
    pub async fn sweep(&self) -> Result<bool> {
        let Some(archive) = self.archive_in_use().await? else { return Ok(false) };
        let mut after = None;
        loop {
            let (page, last) = archive.blobs(after.as_deref()).await?;
            for blobs in page.chunks(OBJECTS_PER_TURN) {
                let (standings, _) = self.catalog.standings(archive.pool, blobs).await?;
                let orphans =
                    blobs.iter().zip(standings).filter(|(_, standing)| matches!(standing, Standing::Orphan));
                self.catalog
                    .set_aside(Location::Archive, &Vec::from_iter(orphans.map(|(id, _)| *id)))
                    .await?;
            }
            after = last;
            if after.is_none() {
                return Ok(false);
            }
        }
    }

    /// Deletes the objects that the sweep set aside, once their grace period is over.
    pub async fn delete_expired(&self) -> Result<bool> {
        let Some(archive) = self.archive else { return Ok(false) };
        let mut after = None;
        loop {
            let expired = self
                .catalog
                .expired_orphans(archive.pool, Location::Archive, self.timing.trash_retention, after)
                .await?;
            if !expired.blobs.is_empty() {
                self.claim(archive).await?;
                let keys: Vec<String> = expired.blobs.iter().map(|blob| archive.key(*blob)).collect();
                let deletions: Vec<_> = keys.iter().map(|key| archive.store.delete(key)).collect();
                stream::iter(deletions).buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
                self.catalog.forget_orphans(Location::Archive, &expired.blobs).await?;
            }
            after = expired.last;
            if after.is_none() {
                return Ok(false);
            }
        }
    }

    /// Checks every object that a file needs, once in each scrub interval, and hourly while any is damaged.
    pub async fn scrub(&self) -> Result<bool> {
        let Some(archive) = self.archive_in_use().await? else { return Ok(false) };
        let last = self.catalog.archive_scrub().await?;
        let interval = self.timing.scrub_interval;
        let interval = if last.damage.is_some() { interval.min(LONGEST_REST) } else { interval };
        if unix_seconds() < last.unix_s + interval.as_secs() {
            return Ok(false);
        }
        // At a wrong URL, every object would look lost.
        archive.check(self.catalog).await?;
        let mut damage = None;
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            let mut count = 0;
            let mut after = None;
            while let page @ [.., last] = &self.catalog.blobs_of(volume.id, after).await?[..] {
                let checks: Vec<_> = page
                    .iter()
                    .filter(|blob| blob.is_archived())
                    .map(|blob| is_sound(archive, blob))
                    .collect();
                let verdicts: Vec<bool> =
                    stream::iter(checks).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await?;
                count += verdicts.iter().filter(|is_sound| !**is_sound).count();
                after = Some(last.id);
            }
            if count > 0 {
                damage.get_or_insert(format!(
                    "{count} objects of the volume {} are missing or damaged, and `millrace fsck` names files that lack theirs: put the objects back, from the bucket's versions or a replica",
                    volume.spec.name
                ));
            }
        }
        self.catalog.set_archive_scrub(&Scrubbed { unix_s: unix_seconds(), damage }).await?;
        Ok(false)
    }
}

/// Verifies an object's last frame and one more at random. Reading all of it would cost as much as a recall.
async fn is_sound(archive: &Archive, blob: &Blob) -> std::io::Result<bool> {
    for offset in [blob.len - 1, fastrand::u64(..blob.len)] {
        let range = offset..offset + 1;
        let span = frames::span(blob.len, &range);
        match archive.store.get(&archive.key(blob.id), span.start, span.end - span.start).await {
            Ok(stored) if frames::decode(blob.id, &range, &stored).is_some() => {}
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error),
            _ => return Ok(false),
        }
    }
    Ok(true)
}
