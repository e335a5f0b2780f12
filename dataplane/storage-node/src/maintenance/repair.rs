//! Repairing the blobs that readers found damaged, and those that writers had to store without this drive.
//!
//! The drive remembers damage only in memory, so a damaged blob that cannot be repaired at once joins the target's list
//! of repairs in the metadata. A blob leaves that list only once its shards are durable.

use std::time::Duration;

use anyhow::Result;
use millrace_core::ids::BlobId;
use millrace_metadata::catalog::queues::List;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::{BLOBS_PER_TURN, Backlog, Maintenance, rebuild::IfSound};

/// The rest after a pass over the list in which some repair failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Where a pass over the target's list of repairs has come to.
#[derive(Default)]
pub(super) struct Repair {
    after: Option<BlobId>,
    has_failures: bool,
    resting_until: Option<Instant>,
}

impl Maintenance {
    pub(super) async fn repair(&self, state: &mut Repair, view: &PoolView) -> Result<Backlog> {
        let damaged = self.repair_damaged().await?;

        if !view.incomplete.contains(&self.target) {
            *state = Repair::default();
            self.activity.lock().stuck_repair = None;
            return Ok(damaged);
        }
        if state.resting_until.is_some_and(|until| until >= Instant::now()) {
            return Ok(damaged);
        }
        match self.repair_listed(state).await? {
            Backlog::More => Ok(Backlog::More),
            Backlog::Empty => Ok(damaged),
        }
    }

    /// Repairs some of the blobs in which the drive has noted damage.
    async fn repair_damaged(&self) -> Result<Backlog> {
        let damaged = self.drive.take_damaged(BLOBS_PER_TURN);
        if damaged.is_empty() {
            return Ok(Backlog::Empty);
        }

        let rebuilt = self.rebuild(&damaged, None, IfSound::Leave).await?;
        for not_reached in &damaged[rebuilt.count..] {
            self.drive.note_damage(*not_reached);
        }
        self.catalog.list_repairs(self.target, &rebuilt.failed).await?;
        Ok(Backlog::More)
    }

    /// Repairs the next page of the target's list.
    async fn repair_listed(&self, state: &mut Repair) -> Result<Backlog> {
        let list = List::Repairs(self.target);
        let blobs = self.catalog.page(list, state.after, BLOBS_PER_TURN).await?;
        let rebuilt = self.rebuild(&blobs, None, IfSound::Flush).await?;

        let reached = &blobs[..rebuilt.count];
        let whole: Vec<BlobId> =
            reached.iter().copied().filter(|blob| !rebuilt.failed.contains(blob)).collect();
        self.catalog.strike_repairs(self.target, &whole).await?;
        state.after = reached.last().copied();
        if let Some(reason) = rebuilt.stuck_reason() {
            state.has_failures = true;
            self.activity.lock().stuck_repair = Some(reason);
        }
        if !blobs.is_empty() {
            return Ok(Backlog::More);
        }

        state.resting_until = state.has_failures.then(|| Instant::now() + RETRY_INTERVAL);
        state.has_failures = false;
        Ok(Backlog::Empty)
    }
}
