//! The manager's part in freeing space. It changes only the metadata, and each drive's node then deletes the shards.
//!
//! # Before it deletes
//!
//! | What goes | What must be true |
//! |---|---|
//! | A volume's keys | The volume has been marked as being deleted. |
//! | A value in a volume's history | No pinned era has it. |
//! | A blob, to its targets' lists of deletions | Nothing refers to the blob, and the backups have logged that. |
//! | A volume in the trash | Its retention is over. |
//! | The oldest volume in the trash, early | The pool is short of room with nothing else being freed, has been so for longer than freed space takes to be reported, and is still short in a view read just now. |
//! | A Dataset's revision | The Dataset's record lists the revision as retired. |
//! | A drive's lists of orphans and deletions | The drive is down, and the pool does not need it. |
//! | A drive's list of repairs | The drive is also in no group. |

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use millrace_core::{clock::unix_seconds, ids::TargetId};
use millrace_dataset::store;
use millrace_metadata::catalog::{orphans::Location, queues::List, trash::TrashSizes};
use millrace_protocol::{dataset::DatasetUpdate, view::PoolView, volume::Volume};
use tokio::time::Instant;

use super::Manager;

/// How late drives report the space that has been freed.
const DRIVES_REPORT_WITHIN: Duration = Duration::from_secs(3);
/// How late the engine reports the space that has been freed.
const ENGINE_REPORTS_WITHIN: Duration = Duration::from_secs(150);
const BLOBS_PER_PAGE: usize = 1024;

/// What emptying the trash remembers between rounds.
#[derive(Default)]
pub(super) struct Trash {
    /// Since when the pool has been short of room with nothing being freed.
    short_since: Option<Instant>,
    sizes: TrashSizes,
}

impl Manager {
    /// Purges deleted volumes, and sorts garbage into each target's list of deletions, until neither is left.
    pub(super) async fn sort_garbage(&self) -> Result<()> {
        loop {
            // Trouble with one volume must not hold up the rest of the garbage.
            let has_purged = self.catalog.purge_volumes(self.pool).await;
            let has_sorted = self.catalog.sort_garbage(self.pool).await?;
            if !has_purged? && !has_sorted {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    pub(super) async fn prune_histories(&self) -> Result<()> {
        Ok(self.catalog.prune_histories(self.pool).await?)
    }

    pub(super) async fn flatten_copies(&self) -> Result<()> {
        Ok(self.catalog.flatten_copies(self.pool).await?)
    }

    /// Purges the volumes whose time in the trash is over, and the oldest one if the pool needs the room.
    pub(super) async fn empty_trash(&self, Trash { short_since, sizes }: &mut Trash) -> Result<()> {
        let view = self.catalog.known_view()?;
        let Some(oldest) = self.catalog.tend_trash(&view, sizes).await? else {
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
        for known in self.catalog.known_volumes()?.into_iter().filter(Volume::exists) {
            let now_s = unix_seconds();
            if known.dataset.retired.is_empty()
                && known.dataset.spared.values().all(|until_s| *until_s > now_s)
            {
                continue;
            }
            let Some(Volume { id, spec, dataset, .. }) = self.catalog.dataset(known.id).await? else {
                continue;
            };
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
    /// `done` has those that were dropped earlier, each with the serial of the deletions that had been ordered by then.
    pub(super) async fn forget_retired_drives(&self, done: &mut BTreeMap<TargetId, u64>) -> Result<()> {
        let view = self.catalog.view().await?;
        let notice = self.catalog.known_deletion_notice()?;
        let is_retired = |id: &TargetId| view.served(*id).is_none() && !view.is_needed(*id);
        done.retain(|target, serial| {
            is_retired(target) && !notice.concerns(*target, *serial) && !view.incomplete.contains(target)
        });

        for target in view.map.targets.iter().map(|target| target.id).filter(is_retired) {
            if !done.contains_key(&target) {
                self.forget_drive(&view, target).await?;
            }
            done.insert(target, notice.serial);
        }
        Ok(())
    }

    async fn forget_drive(&self, view: &PoolView, target: TargetId) -> Result<()> {
        self.catalog.forget_all_orphans(Location::Drive(target)).await?;
        loop {
            let deletions = self.catalog.deletions(target, BLOBS_PER_PAGE).await?;
            if deletions.blobs.is_empty() {
                break;
            }
            self.catalog.strike_deletions(deletions).await?;
        }

        // A drive that only an unused protection needs may still return, and must then be told what it lacks.
        if view.map.groups.iter().any(|group| group.position_of(target).is_some()) {
            return Ok(());
        }
        loop {
            let blobs = self.catalog.page(List::Repairs(target), None, BLOBS_PER_PAGE).await?;
            self.catalog.strike_repairs(target, &blobs).await?;
            if blobs.is_empty() {
                return Ok(());
            }
        }
    }
}
