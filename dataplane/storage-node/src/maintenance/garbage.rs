//! Garbage collection on one drive.
//!
//! # Before it deletes
//!
//! 1. The blob is on this target's list of deletions. The manager puts a blob there only once nothing refers to it, and
//!    the backups have logged that.
//! 2. After the list was read, the engine still has this pool, in this incarnation.
//!
//! A blob leaves the list only once its deletion is durable, so a crash repeats a deletion and never forgets one.

use anyhow::Result;
use millrace_telemetry::metrics::Counter;

use super::{Backlog, Maintenance};

const DELETIONS_PER_TURN: usize = 512;

static DELETED: Counter<0> = Counter::new("storage_deleted_files", "Shard files deleted from drives", []);

impl Maintenance {
    /// `seen` is the serial of the last notice of deletions that has been dealt with.
    pub(super) async fn delete_garbage(&self, seen: &mut Option<u64>) -> Result<Backlog> {
        let notice = self.catalog.known_deletion_notice()?;
        if seen.is_none_or(|seen| notice.concerns(self.target, seen)) {
            let deletions = self.catalog.deletions(self.target, DELETIONS_PER_TURN).await?;
            if !deletions.blobs.is_empty() {
                // This fails if the engine now has another pool, whose blobs could have the same ids.
                self.catalog.check_pool(self.pool).await?;
                self.drive.remove(&deletions.blobs).await?;
                DELETED.with([]).inc_by(deletions.blobs.len() as u64);
                self.catalog.strike_deletions(deletions).await?;
                return Ok(Backlog::More);
            }
        }
        *seen = Some(notice.serial);
        Ok(Backlog::Empty)
    }
}
