//! Keeping etcd within its quota: watching its size, compacting its history and defragmenting its members.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client};
use millrace_protocol::error::Result;

use super::{members::Members, program::QUOTA_BYTES};
use crate::unavailable;

const MIN_WASTE_BYTES: i64 = 64 << 20;
/// A member is sent a snapshot when it is 5,000 entries behind.
const MAX_LAG_ENTRIES: u64 = 1000;
const DEFRAGMENT_TIMEOUT: Duration = Duration::from_secs(300);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The size of one member's database.
struct MemberSize {
    client: Client,
    file_bytes: i64,
    used_bytes: i64,
}

impl MemberSize {
    fn is_wasteful(&self) -> bool {
        self.file_bytes - self.used_bytes > self.used_bytes.clamp(MIN_WASTE_BYTES, QUOTA_BYTES / 10)
    }
}

/// Whether no member lags far behind, given the index of the last entry that each has applied.
fn in_step(applied: &[u64]) -> bool {
    applied
        .iter()
        .min()
        .zip(applied.iter().max())
        .is_some_and(|(last, first)| first - last <= MAX_LAG_ENTRIES)
}

/// Whether a compaction failed because its revision is compacted already.
///
/// Only the message tells: etcd gives the same code, `OutOfRange`, for a revision that it has not reached.
fn is_already_compacted(error: &etcd_client::Error) -> bool {
    matches!(error, etcd_client::Error::GRpcStatus(status) if status.message().contains("has been compacted"))
}

impl Members {
    /// Forgets the history before a revision, and gives back the space.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let compact = async |mut client: Client| match client.compact(revision, None).await {
            Err(error) if is_already_compacted(&error) => Ok(()),
            other => other.map(drop),
        };
        self.call(compact).await?;
        self.shrink().await
    }

    /// Defragments at most one member, since it answers nothing meanwhile, and only if all are up and in step.
    async fn shrink(&self) -> Result<()> {
        let mut sizes = Vec::new();
        let mut progress = Vec::new();
        for mut client in self.clients.iter().cloned() {
            let Ok(Ok(status)) = tokio::time::timeout(self.timeout, client.status()).await else {
                return Ok(());
            };
            sizes.push(MemberSize {
                client,
                file_bytes: status.db_size(),
                used_bytes: status.raft_used_db_size(),
            });
            progress.push(status.raft_applied_index());
        }
        if !in_step(&progress) {
            return Ok(());
        }

        if let Some(member) = sizes.iter_mut().find(|size| size.is_wasteful()) {
            tracing::info!("defragmenting an etcd member");
            let done = tokio::time::timeout(DEFRAGMENT_TIMEOUT, member.client.defragment()).await;
            return done.map_err(unavailable)?.map(drop).map_err(unavailable);
        }
        if sizes.iter().all(|size| size.file_bytes < QUOTA_BYTES / 10 * 9) {
            self.clear_space_alarms().await?;
        }
        Ok(())
    }

    /// Lets an etcd that was full take writes again. It stays read-only until its alarms are cleared.
    async fn clear_space_alarms(&self) -> Result<()> {
        let raised =
            self.call(async |mut client| client.alarm(AlarmAction::Get, AlarmType::None, None).await).await?;
        for alarm in raised.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member_id());
            self.call(async |mut client| {
                client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options)).await
            })
            .await?;
        }
        Ok(())
    }

    /// Keeps the size and the split keys up to date, for ever.
    pub async fn watch_size(self: Arc<Self>) {
        loop {
            if let Ok(status) = self.call(async |mut client| client.status().await).await {
                // A full etcd refuses even the batch that deletes a file.
                let used = status.raft_used_db_size();
                let limit = QUOTA_BYTES / 5 * 4;
                self.nearly_full.store(used > limit, Ordering::Relaxed);
                crate::USED.with([]).set(used as f64);
                crate::LIMIT.with([]).set(limit as f64);
                // Stale split keys only make scans slower.
                let _ = self.load_split_keys().await;
                // A full etcd grants no lease, so there may be no manager to do this.
                if status.errors().iter().any(|error| error.contains("NOSPACE"))
                    && let Err(error) =
                        self.compact(status.header().map_or(0, |header| header.revision())).await
                {
                    tracing::warn!(%error, "etcd is full, and cannot be compacted yet");
                }
            }
            tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_in_step_unless_one_lags_far_behind() {
        assert!(in_step(&[90_000, 90_400, 89_900]) && !in_step(&[90_000, 85_000, 90_000]));
    }
}
