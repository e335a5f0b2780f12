//! The manager's part in freeing space. It changes only the metadata, and each drive's node then deletes the shards.
//!
//! # Before it deletes
//!
//! | What goes | What must be true |
//! |---|---|
//! | A volume's keys | The volume has been marked as being deleted. |
//! | A blob, to its targets' lists of deletions | Nothing refers to the blob, and the backups have logged that. |
//! | A volume in the trash | Its retention is over. |
//! | The oldest volume in the trash, early | The pool is short of room with nothing else being freed, has been so for longer than freed space takes to be reported, and is still short in a view read just now. |
//! | A Dataset's revision | The Dataset's record lists the revision as retired. |
//! | A drive's lists of orphans and deletions | The drive is down, and the pool does not need it. |
//! | A drive's list of repairs | The drive is also in no group. |

use std::time::Duration;

use anyhow::Result;
use millrace_core::{clock::unix_seconds, ids::TargetId};
use millrace_dataset::store;
use millrace_metadata::catalog::{orphans::Location, queues::List};
use millrace_protocol::{dataset::DatasetUpdate, volume::Volume};
use tokio::time::Instant;

use super::Manager;

/// How late drives report the space that has been freed.
const DRIVES_REPORT_WITHIN: Duration = Duration::from_secs(3);
/// How late the engine reports the space that has been freed.
const ENGINE_REPORTS_WITHIN: Duration = Duration::from_secs(150);
const BLOBS_PER_PAGE: usize = 1024;

impl Manager {
    /// Purges deleted volumes, and sorts garbage into each target's list of deletions, until neither is left.
    pub(super) async fn sort_garbage(&self) -> Result<()> {
        loop {
            let has_purged = self.catalog.purge_volumes().await?;
            let has_sorted = self.catalog.sort_garbage(self.pool).await?;
            if !has_purged && !has_sorted {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Purges the volumes whose time in the trash is over, and the oldest one if the pool needs the room.
    /// `short_since` is since when the pool has been short of room with nothing being freed.
    pub(super) async fn empty_trash(&self, short_since: &mut Option<Instant>) -> Result<()> {
        let view = self.client.view();
        let Some(oldest) = self.catalog.tend_trash(&view).await? else {
            *short_since = None;
            return Ok(());
        };

        // What was purged last may already have been enough.
        let delay = if view.is_short_of_room() { DRIVES_REPORT_WITHIN } else { ENGINE_REPORTS_WITHIN };
        let has_waited = short_since.get_or_insert_with(Instant::now).elapsed() >= delay;
        if has_waited && self.catalog.view().await?.is_short() {
            *short_since = None;
            self.catalog.give_way(&oldest, "the pool needs the room").await?;
        }
        Ok(())
    }

    /// Ends the reprieve of revisions whose time is up, and removes the files of those that are retired.
    pub(super) async fn remove_old_revisions(&self) -> Result<()> {
        for Volume { id, spec, dataset, .. } in self.catalog.datasets().await? {
            let now_s = unix_seconds();
            // With no claim of its own, a Dataset is on its way to the trash or back, and keeps all that it has.
            let has_own_claim = dataset.claim(&spec.name).is_some();
            if has_own_claim && dataset.spared.values().any(|until_s| *until_s <= now_s) {
                self.catalog.update_dataset(id, DatasetUpdate::Lapse { now_s }).await?;
            }

            for name in dataset.retired {
                if let Err(error) = store::remove_retired(&self.client, id, &name).await {
                    tracing::warn!(volume = %id, "cannot remove an old revision yet: {error:#}");
                }
            }
        }
        Ok(())
    }

    /// Drops the lists of drives that are down and not needed. Should one return, its first sweep finds what it has.
    pub(super) async fn forget_retired_drives(&self) -> Result<()> {
        let view = self.catalog.view().await?;
        let is_retired = |id: &TargetId| view.served(*id).is_none() && !view.is_needed(*id);
        for target in view.map.targets.iter().map(|target| target.id).filter(is_retired) {
            self.catalog.forget_all_orphans(Location::Drive(target)).await?;
            self.clear_list(List::Deletions(target)).await?;

            // A drive that only an unused protection needs may still return, and must then be told what it lacks.
            let is_in_no_group = view.map.groups.iter().all(|group| group.position_of(target).is_none());
            if is_in_no_group {
                self.clear_list(List::Repairs(target)).await?;
            }
        }
        Ok(())
    }

    async fn clear_list(&self, list: List) -> Result<()> {
        loop {
            let blobs = self.catalog.page(list, None, BLOBS_PER_PAGE).await?;
            if blobs.is_empty() {
                return Ok(());
            }
            self.catalog.strike(list, &blobs).await?;
        }
    }
}
