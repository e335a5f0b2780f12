//! Deciding whether the tier takes a file or a write, and making room for it.
//!
//! A volume's spools, copies included, must fit both the volume's limit and the disk. Copies give way first, the least
//! recently used before the rest.

use std::{sync::Arc, time::Duration};

use millrace_core::ids::{InodeId, VolumeId};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};

use super::{
    metrics::OVERFLOWS,
    names::SpoolName,
    spool::{Spool, Stage},
    tier::Tier,
};
use crate::error::{Error, Result, Unwritable};

/// The most spools that one volume may have.
const MAX_SPOOLS: usize = 10_000;
/// The most of them that may be open for writing. Each has a segment in memory.
const MAX_WRITING: usize = 128;
/// Room is promised to a spool in steps of this, or of a 64th of a smaller limit.
const MAX_STEP_BYTES: u64 = 16 << 20;
/// How long a write waits for the backups, before it goes to the pool in place of dropping a copy.
const BACKUP_TIMEOUT: Duration = Duration::from_secs(5);
const WAIT_INTERVAL: Duration = Duration::from_millis(20);

/// A mount's use of its node's tier.
pub struct LocalTier {
    pub tier: Arc<Tier>,
    /// The most that the volume may have there.
    pub limit_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Room {
    Enough,
    /// Only files that cannot drain yet, or copies that must stay, are in the way.
    Lacking,
}

/// What becomes of a copy whose room is needed.
enum CopyFate {
    /// No restore can bring its local ownership back.
    Remove,
    /// The backups are behind, so after a restore it could be the file's only copy.
    Keep,
}

impl LocalTier {
    /// Begins a spool for an empty file, or returns `None` if the file is to go to the pool.
    pub(crate) async fn begin(
        &self,
        writer: Option<&str>,
        volume: VolumeId,
        inode: InodeId,
        data_version: u64,
    ) -> Result<Option<Arc<Spool>>> {
        let tier = &self.tier;
        let writing =
            tier.contents.lock().of_volume(volume).filter(|spool| spool.stage() == Stage::Writing).count();
        if writing >= MAX_WRITING || tier.is_leaving() {
            return Ok(None);
        }
        if self.make_room(volume, self.step_bytes()).await? == Room::Lacking {
            return Ok(None);
        }

        let token = fastrand::u64(1..);
        let serial = tier.contents.lock().next_serial();
        let name = SpoolName {
            volume,
            inode,
            data_version,
            token,
            serial,
            writer: writer.unwrap_or("local").into(),
        };
        let spool = Spool::empty(tier.spool_folder.clone(), name);
        let created = tier.spool_folder.create(&spool.file).await;
        if let Err(error) = created.and_then(|()| tier.spool_folder.mark(&spool.file, true)) {
            tracing::warn!(%error, "cannot use the local tier; writing to the pool");
            OVERFLOWS.with([]).inc();
            return Ok(None);
        }

        tier.add(&mut tier.contents.lock(), vec![spool.clone()]);
        Ok(Some(spool))
    }

    /// Waits until the spool may be given `len` more bytes, and returns a turn to write them, or `None` if it never
    /// may.
    pub(crate) async fn admit(&self, spool: &Spool, len: u64) -> Result<Option<OwnedSemaphorePermit>> {
        let Some(shortfall) = spool.shortfall(len) else { return Ok(None) };
        if shortfall > 0 {
            let more = shortfall.max(self.step_bytes());
            if self.make_room(spool.name.volume, more).await? == Room::Lacking {
                return Ok(None);
            }
            spool.promise_room(more);
        }
        Ok(self.tier.writes.clone().acquire_owned().await.ok())
    }

    fn step_bytes(&self) -> u64 {
        MAX_STEP_BYTES.min(self.limit_bytes / 64)
    }

    /// Drops copies, and then waits for the drain, until the volume can have `more` bytes. It fails if the drain gets
    /// nowhere for a whole I/O timeout.
    async fn make_room(&self, volume: VolumeId, more: u64) -> Result<Room> {
        let tier = &self.tier;
        let began = Instant::now();
        loop {
            let mut in_the_way = tier.of_volume(volume);
            let used: u64 = in_the_way.iter().map(|spool| spool.room_bytes()).sum();
            if used + more <= self.limit_bytes && in_the_way.len() < MAX_SPOOLS {
                if more <= tier.spool_folder.room_bytes() {
                    return Ok(Room::Enough);
                }
                // It is the disk that is full, so any volume's spools can make room.
                in_the_way = tier.all();
            }

            let copies = in_the_way.iter().filter(|spool| !spool.is_backlog());
            if let Some(oldest) = copies.min_by_key(|spool| (spool.last_used(), spool.name.serial)) {
                match self.fate_of(oldest).await {
                    // A restore has made it backlog again meanwhile.
                    CopyFate::Remove if oldest.is_backlog() => {}
                    CopyFate::Remove => tier.discard(oldest).await,
                    CopyFate::Keep => break,
                }
                continue;
            }

            if !in_the_way.iter().any(|spool| self.will_drain(spool)) {
                break;
            }
            let stalled_for = began.max(*tier.progressed.lock()).elapsed();
            if stalled_for > tier.pool.metadata.io_timeout {
                return Err(Error::Unwritable(Unwritable::LocalTierFull { volume }));
            }
            sleep(WAIT_INTERVAL).await;
        }
        OVERFLOWS.with([]).inc();
        Ok(Room::Lacking)
    }

    async fn fate_of(&self, copy: &Spool) -> CopyFate {
        let incarnation = self.tier.contents.lock().incarnation;
        match timeout(BACKUP_TIMEOUT, self.tier.await_backups(incarnation, copy.drained_at())).await {
            Ok(Ok(())) => CopyFate::Remove,
            Ok(Err(_)) | Err(_) => CopyFate::Keep,
        }
    }

    fn will_drain(&self, spool: &Spool) -> bool {
        matches!(spool.stage(), Stage::Sealed { .. })
            && !self.tier.contents.lock().trashed.contains(&spool.name.volume)
    }
}
