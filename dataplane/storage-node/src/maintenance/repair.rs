//! Making the drive hold what the map says it should.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream};
use millrace_client::{blob::repair, error::Error as ClientError};
use millrace_core::{
    blob::Blob,
    buffer::Buffer,
    ids::{BlobId, GroupId, ShardId, TargetId},
    pool_map::PoolMap,
};
use millrace_metadata::catalog::queues::List;
use millrace_protocol::{target::Error as TargetError, view::PoolView};
use millrace_telemetry::metrics::Counter;
use tokio::{sync::OnceCell, time::Instant};

use super::Maintenance;

pub const BLOBS_PER_TURN: usize = 128;
const BYTES_PER_TURN: u64 = 32 << 20;
const CONCURRENT_SHARDS: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

static WRITTEN: Counter<0> =
    Counter::new("storage_rebuilt_bytes", "Shard bytes that drives rebuilt or copied", []);
static VERIFIED: Counter<0> =
    Counter::new("storage_verified_bytes", "Shard bytes that drives checked and found right", []);

/// What one turn did with a list of blobs.
pub struct Mended {
    /// How many it got through, from the start of the list.
    pub count: usize,
    pub failed: Vec<BlobId>,
    pub reason: String,
    /// Whether any failed for want of a drive that may yet answer.
    pub may_recover: bool,
}

/// The map that a turn goes by.
struct Turn {
    map: PoolMap,
    /// Set once the backups are known to have that map.
    secured: OnceCell<()>,
}

#[derive(Default)]
pub struct Repair {
    after: Option<BlobId>,
    failures: usize,
    resting_until: Option<Instant>,
}

impl Maintenance {
    /// `flush` is for shards that no writer was told are durable.
    pub(super) async fn mend(&self, blobs: &[BlobId], only: Option<GroupId>, flush: bool) -> Result<Mended> {
        let (records, map) = self.catalog.locate(self.pool_id, blobs).await?;
        let turn = &Turn { map, secured: OnceCell::new() };
        let map = &turn.map;
        let mut work = Vec::new();
        let mut bytes = 0;
        let mut mended = Mended { count: 0, failed: Vec::new(), reason: String::new(), may_recover: false };
        for record in &records {
            if bytes >= BYTES_PER_TURN {
                break;
            }
            mended.count += 1;
            let Some(blob) = record else { continue };
            for shard in blob.shards_on(map, self.target) {
                if only.is_none_or(|only| blob.group(map, shard.stripe).is_some_and(|group| group.id == only))
                {
                    bytes += u64::from(blob.shard_len(shard.stripe, shard.index));
                    work.push(async move { (blob.id, self.mend_shard(blob, turn, shard, flush).await) });
                }
            }
        }
        for (blob, outcome) in
            stream::iter(work).buffer_unordered(CONCURRENT_SHARDS).collect::<Vec<_>>().await
        {
            if let Err(error) = outcome {
                mended.failed.push(blob);
                mended.may_recover |= !matches!(error.downcast_ref(), Some(ClientError::Unreadable(_)));
                mended.reason = error.to_string();
            }
        }
        mended.failed.sort();
        mended.failed.dedup();
        Ok(mended)
    }

    async fn mend_shard(&self, blob: &Blob, turn: &Turn, shard: ShardId, flush: bool) -> Result<()> {
        let cell_bytes = blob.layout.cell_bytes;
        let len = blob.shard_len(shard.stripe, shard.index);
        match self.drive.check(shard, cell_bytes, len).await {
            Ok(()) => {
                VERIFIED.with([]).inc_by(len.into());
                return if flush { Ok(self.drive.make_durable(blob.id).await?) } else { Ok(()) };
            }
            Err(TargetError::NotFound) => {}
            Err(_) => self.vacate(blob, turn, shard).await?,
        }
        self.drive.replace(shard, cell_bytes, repair::recover(&self.pool, blob, shard).await?).await?;
        WRITTEN.with([]).inc_by(len.into());
        Ok(())
    }

    /// Empties the slot of `wanted`, if it still has the shard of a place that the drive once had in the group. That
    /// may be the last copy, so it goes only if the pool can do without it.
    async fn vacate(&self, blob: &Blob, turn: &Turn, wanted: ShardId) -> Result<()> {
        for shard in blob.shards().filter(|shard| shard.stripe == wanted.stripe && *shard != wanted) {
            let Some((holder, bytes)) = self.spare_copy(blob, &turn.map, shard).await else { continue };
            // By an old copy of the metadata, the shard that belongs here would look like another's.
            turn.secured.get_or_try_init(|| self.catalog.await_backups(self.pool_id)).await?;
            if repair::recover(&self.pool, blob, shard).await.is_err() {
                let sent = self.pool.put(holder, shard, blob.layout.cell_bytes, bytes.into()).await;
                sent.map_err(|error| anyhow!("cannot hand back the last copy of shard {shard}: {error}"))?;
            }
            self.drive.clear(blob.id, shard.stripe, blob.layout.cell_bytes).await?;
        }
        Ok(())
    }

    /// Sends other drives whatever this one has of a blob that they cannot rebuild. It may have the last copy, from
    /// before it was replaced. Returns whether they took it all.
    pub(super) async fn hand_back(&self, blob: &Blob, map: &PoolMap) -> bool {
        let mut is_done = true;
        for shard in blob.shards() {
            if let Some((holder, bytes)) = self.spare_copy(blob, map, shard).await
                && let Err(error) = self.pool.put(holder, shard, blob.layout.cell_bytes, bytes.into()).await
            {
                tracing::info!(%shard, %holder, %error, "cannot hand a shard back yet");
                is_done = false;
            }
        }
        is_done
    }

    /// The holder of a shard that is another drive's, and its bytes, if this drive has it whole.
    async fn spare_copy(&self, blob: &Blob, map: &PoolMap, shard: ShardId) -> Option<(TargetId, Buffer)> {
        let holder = blob.target(map, shard.stripe, shard.index).filter(|holder| *holder != self.target)?;
        let len = blob.shard_len(shard.stripe, shard.index);
        let (checksums, bytes) = self.drive.get(shard, blob.layout.cell_bytes, 0, len).await.ok()?;
        checksums.matches(shard, 0, &bytes).then_some((holder, bytes))
    }

    /// Sees to the blobs that readers found damaged, and those that writers had to store without this drive.
    pub(super) async fn repair(&self, state: &mut Repair, view: &PoolView) -> Result<bool> {
        let list = List::Repairs(self.target);
        let damaged = self.drive.take_damaged(BLOBS_PER_TURN);
        if !damaged.is_empty() {
            let mended = self.mend(&damaged, None, false).await?;
            damaged[mended.count..].iter().for_each(|blob| self.drive.note_damage(*blob));
            self.catalog.enlist(list, &mended.failed).await?;
        }
        if !view.incomplete.contains(&self.target) {
            (*state, self.activity.lock().stuck_repair) = Default::default();
        } else if state.resting_until.is_none_or(|until| until < Instant::now()) {
            let blobs = self.catalog.page(list, state.after, BLOBS_PER_TURN).await?;
            let Mended { count, failed, reason, .. } = self.mend(&blobs, None, true).await?;
            let whole: Vec<BlobId> =
                blobs[..count].iter().copied().filter(|blob| !failed.contains(blob)).collect();
            self.catalog.strike(list, &whole).await?;
            state.after = blobs[..count].last().copied();
            if !failed.is_empty() {
                state.failures += 1;
                self.activity.lock().stuck_repair = Some(stuck(&reason));
            }
            if !blobs.is_empty() {
                return Ok(true);
            }
            state.resting_until =
                (std::mem::take(&mut state.failures) > 0).then(|| Instant::now() + RETRY_INTERVAL);
        }
        Ok(!damaged.is_empty())
    }
}

pub fn stuck(reason: &str) -> String {
    format!("some shards cannot be rebuilt yet, and `millrace fsck` names their files ({reason:.300})")
}
