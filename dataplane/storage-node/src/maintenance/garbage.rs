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
use millrace_metadata::catalog::queues::List;
use millrace_telemetry::metrics::Counter;

use super::{Backlog, Maintenance};

const DELETIONS_PER_TURN: usize = 512;

static DELETED: Counter<0> = Counter::new("storage_deleted_files", "Shard files deleted from drives", []);

impl Maintenance {
    pub(super) async fn delete_garbage(&self) -> Result<Backlog> {
        let list = List::Deletions(self.target);
        let blobs = self.catalog.page(list, None, DELETIONS_PER_TURN).await?;
        if blobs.is_empty() {
            return Ok(Backlog::Empty);
        }
        // This fails if the engine now has another pool, whose blobs could have the same ids.
        self.catalog.locate(self.pool, &[]).await?;

        self.drive.remove(&blobs).await?;
        DELETED.with([]).inc_by(blobs.len() as u64);
        self.catalog.strike(list, &blobs).await?;
        Ok(Backlog::More)
    }
}
