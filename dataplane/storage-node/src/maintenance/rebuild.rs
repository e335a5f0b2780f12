//! Making the drive have the shards that the map gives it. Repair, backfill and the scrub all do their work here.
//!
//! Each shard is verified, and if it is not sound, it is copied or rebuilt from other drives.
//!
//! # Before it overwrites
//!
//! 1. The blob's record and the map, read in this turn, give the shard to this drive.
//! 2. The right bytes have been recovered from other drives.
//!
//! The slot may instead have another shard of the stripe, from a position that the drive once had in the group. That
//! may be the last copy. If it reads back whole, it is cleared only when both of these are true:
//!
//! 1. The backups have the map, which shows that the map is not from an old copy of the metadata.
//! 2. The pool has just recovered that shard without this drive, or the shard's own target has just stored it.

use anyhow::Result;
use futures::{StreamExt, stream};
use millrace_client::{blob::repair::recover, error::Error as ClientError};
use millrace_core::{
    blob::Blob,
    buffer::Buffer,
    ids::{BlobId, GroupId, ShardId, TargetId},
    pool_map::PoolMap,
};
use millrace_protocol::{error::Error as MetadataError, target::Error as TargetError};
use millrace_telemetry::metrics::Counter;
use tokio::sync::OnceCell;

use super::Maintenance;

/// A turn takes on no further blob once it has this many bytes of shards.
const BYTES_PER_TURN: u64 = 32 << 20;
const CONCURRENT_SHARDS: usize = 8;

static WRITTEN: Counter<0> =
    Counter::new("storage_rebuilt_bytes", "Shard bytes that drives rebuilt or copied", []);
static VERIFIED: Counter<0> =
    Counter::new("storage_verified_bytes", "Shard bytes that drives checked and found right", []);

/// What is done with a shard that is found to be sound.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfSound {
    Leave,
    /// No writer was told that the shard is durable, so it may not be.
    Flush,
}

/// What one turn did with a list of blobs.
#[derive(Default)]
pub(super) struct Rebuilt {
    /// How many blobs it got through, from the start of the list. This is at least one, unless the list was empty.
    pub count: usize,
    /// Those of them that still lack a shard, in order.
    pub failed: Vec<BlobId>,
    /// Whether the [`Outlook`] of any failure is that it may pass.
    pub may_recover: bool,
    last_error: String,
}

impl Rebuilt {
    /// What to tell the pool's administrator, if any blob failed.
    pub fn stuck_reason(&self) -> Option<String> {
        if self.failed.is_empty() {
            return None;
        }
        let error = &self.last_error;
        Some(format!(
            "some shards cannot be rebuilt yet, and `millrace fsck` names their files ({error:.300})"
        ))
    }
}

#[derive(Debug, thiserror::Error)]
enum ShardError {
    #[error(transparent)]
    Recover(#[from] ClientError),
    #[error(transparent)]
    Drive(#[from] TargetError),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error("cannot hand back the last copy of shard {shard}: {reason}")]
    HandBack { shard: ShardId, reason: String },
}

/// Whether trying a shard again could help. A rebuild may end without a shard only if that shard is lost.
#[derive(PartialEq)]
enum Outlook {
    MayRecover,
    /// The stripe has lost more than its parity covers, and waiting for a drive that is down would not help.
    Lost,
}

impl ShardError {
    fn outlook(&self) -> Outlook {
        match self {
            Self::Recover(ClientError::Unreadable(_)) => Outlook::Lost,
            Self::Recover(_) | Self::Drive(_) | Self::Metadata(_) | Self::HandBack { .. } => {
                Outlook::MayRecover
            }
        }
    }
}

/// What is in the slot of a shard that the drive should have.
enum SlotContents {
    Sound,
    Empty,
    /// Anything else: damage, an error of the drive, or another shard of the stripe.
    Unknown,
}

/// A whole, verified shard that this drive has, and that the map gives to another target.
struct SpareCopy {
    target: TargetId,
    bytes: Buffer,
}

/// The map that a turn goes by.
struct Turn {
    map: PoolMap,
    /// Set once the backups are known to have that map.
    backed_up: OnceCell<()>,
}

impl Maintenance {
    /// Verifies or rewrites this drive's shards of the first of `blobs`, in every group or only in `only_group`.
    /// A blob that has no record needs nothing.
    pub(super) async fn rebuild(
        &self,
        blobs: &[BlobId],
        only_group: Option<GroupId>,
        if_sound: IfSound,
    ) -> Result<Rebuilt> {
        let (records, map) = self.catalog.locate(self.pool, blobs).await?;
        let turn = &Turn { map, backed_up: OnceCell::new() };

        let mut rebuilt = Rebuilt::default();
        let mut work = Vec::new();
        let mut bytes = 0;
        for record in &records {
            if bytes >= BYTES_PER_TURN {
                break;
            }
            rebuilt.count += 1;
            let Some(blob) = record else { continue };
            for shard in blob.shards_on(&turn.map, self.target) {
                let group = blob.group(&turn.map, shard.stripe).map(|group| group.id);
                if only_group.is_none() || group == only_group {
                    bytes += u64::from(blob.shard_len(shard.stripe, shard.index));
                    work.push(
                        async move { (blob.id, self.rebuild_shard(blob, turn, shard, if_sound).await) },
                    );
                }
            }
        }
        debug_assert!(rebuilt.count > 0 || blobs.is_empty(), "a turn must make progress");

        let outcomes: Vec<_> = stream::iter(work).buffer_unordered(CONCURRENT_SHARDS).collect().await;
        for (blob, outcome) in outcomes {
            if let Err(error) = outcome {
                rebuilt.failed.push(blob);
                rebuilt.may_recover |= error.outlook() == Outlook::MayRecover;
                rebuilt.last_error = error.to_string();
            }
        }
        rebuilt.failed.sort();
        rebuilt.failed.dedup();
        Ok(rebuilt)
    }

    async fn rebuild_shard(
        &self,
        blob: &Blob,
        turn: &Turn,
        shard: ShardId,
        if_sound: IfSound,
    ) -> Result<(), ShardError> {
        let len = blob.shard_len(shard.stripe, shard.index);
        match self.slot_contents(blob, shard).await {
            SlotContents::Sound => {
                VERIFIED.with([]).inc_by(len.into());
                if if_sound == IfSound::Flush {
                    self.drive.make_durable(blob.id).await?;
                }
                return Ok(());
            }
            SlotContents::Empty => {}
            SlotContents::Unknown => self.vacate(blob, turn, shard).await?,
        }

        let bytes = recover(&self.client, blob, shard).await?;
        self.drive.replace(shard, blob.layout.cell_bytes, bytes).await?;
        WRITTEN.with([]).inc_by(len.into());
        Ok(())
    }

    async fn slot_contents(&self, blob: &Blob, shard: ShardId) -> SlotContents {
        let len = blob.shard_len(shard.stripe, shard.index);
        match self.drive.check(shard, blob.layout.cell_bytes, len).await {
            Ok(()) => SlotContents::Sound,
            Err(TargetError::NotFound) => SlotContents::Empty,
            Err(_) => SlotContents::Unknown,
        }
    }

    /// Empties the slot of `wanted` if it has another shard of the stripe, once the pool can do without that copy.
    async fn vacate(&self, blob: &Blob, turn: &Turn, wanted: ShardId) -> Result<(), ShardError> {
        let cell_bytes = blob.layout.cell_bytes;
        for shard in blob.shards().filter(|shard| shard.stripe == wanted.stripe && *shard != wanted) {
            let Some(copy) = self.spare_copy(blob, &turn.map, shard).await else { continue };
            // By an old copy of the metadata, the shard that belongs here would look like another target's.
            turn.backed_up.get_or_try_init(|| self.catalog.await_backups(self.pool)).await?;

            let may_be_last_copy = recover(&self.client, blob, shard).await.is_err();
            if may_be_last_copy {
                let sent = self.client.put(copy.target, shard, cell_bytes, copy.bytes.into()).await;
                sent.map_err(|error| ShardError::HandBack { shard, reason: error.to_string() })?;
            }
            self.drive.clear(blob.id, shard.stripe, cell_bytes).await?;
        }
        Ok(())
    }

    /// Sends each spare copy of a blob's shards to its own target, and returns whether they all took it. This drive may
    /// have the last copy, from before it was replaced. It keeps its copies.
    pub(super) async fn hand_back(&self, blob: &Blob, map: &PoolMap) -> bool {
        let mut is_done = true;
        for shard in blob.shards() {
            let Some(SpareCopy { target, bytes }) = self.spare_copy(blob, map, shard).await else { continue };
            if let Err(error) = self.client.put(target, shard, blob.layout.cell_bytes, bytes.into()).await {
                tracing::info!(%shard, to = %target, %error, "cannot hand a shard back yet");
                is_done = false;
            }
        }
        is_done
    }

    async fn spare_copy(&self, blob: &Blob, map: &PoolMap, shard: ShardId) -> Option<SpareCopy> {
        let target = blob.target(map, shard.stripe, shard.index).filter(|target| *target != self.target)?;
        let len = blob.shard_len(shard.stripe, shard.index);
        let (checksums, bytes) = self.drive.get(shard, blob.layout.cell_bytes, 0, len).await.ok()?;
        checksums.matches(shard, 0, &bytes).then_some(SpareCopy { target, bytes })
    }
}
