//! A drive's upkeep, done by its own node: deleting, repairing, filling, scrubbing and sweeping.
//!
//! One task does them in turns, so none can undo another, and nobody else deletes or overwrites on the
//! drive. A paused or deposed manager therefore cannot harm it. Every decision rests on records read
//! within the same turn, and on a map read after them.

mod backfill;
mod repair;
mod scrub;
mod sweep;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::ids::{PoolId, TargetId};
use millrace_metadata::catalog::{Catalog, queues::List};
use millrace_protocol::view::Activity;
use millrace_target::drive::Drive;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{backup::files::Files, config::Timing};

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A turn that took long because the node was paused or cut off has earned no long rest.
const MAX_REST: Duration = Duration::from_secs(10);
const DELETIONS_PER_TURN: usize = 512;

static DELETED: Counter<0> = Counter::new("storage_deleted_files", "Shard files deleted from drives", []);

pub(crate) struct Maintenance {
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
    pub target: TargetId,
    pub pool_id: PoolId,
    pub catalog: Catalog,
    pub pool: Arc<PoolClient>,
    pub timing: Timing,
    pub activity: Arc<Mutex<Activity>>,
}

#[derive(Clone, Copy, Debug)]
enum Task {
    Delete,
    Repair,
    Fill,
    Sweep,
    Expire,
    Scrub,
}

impl Task {
    /// How long it rests after a turn, as a multiple of that turn.
    fn rest(self, clients_are_busy: bool) -> u32 {
        match (self, clients_are_busy) {
            (Self::Scrub, true) => 19,
            (Self::Scrub, false) => 1,
            (Self::Delete, _) | (_, false) => 0,
            (Self::Sweep | Self::Expire, true) => 9,
            (Self::Repair | Self::Fill, true) => 3,
        }
    }
}

impl Maintenance {
    pub async fn run(self) {
        let (mut repair, mut fill, mut sweep, mut scrub) = Default::default();
        let mut expiry = sweep::Expiry::default();
        let mut tasks = [Task::Delete, Task::Repair, Task::Fill, Task::Sweep, Task::Expire, Task::Scrub]
            .map(|task| (Instant::now(), task));
        while let Some((due, task)) = tasks.iter_mut().min_by_key(|(due, _)| *due) {
            tokio::time::sleep_until(*due).await;
            let began = Instant::now();
            let view = self.pool.view();
            // Each says whether it has more to do.
            let outcome = match task {
                _ if view.served(self.target).is_none() => Ok(false),
                Task::Delete => self.delete().await,
                Task::Repair => self.repair(&mut repair, &view).await,
                Task::Fill => self.fill(&mut fill, &view).await,
                Task::Sweep => self.sweep(&mut sweep, &view).await,
                Task::Expire => self.expire(&mut expiry).await,
                Task::Scrub => self.scrub(&mut scrub, &view).await,
            };
            // The scrub of an old copy is a repair, and as urgent as one.
            let pace = if self.activity.lock().is_unverified { Task::Repair } else { *task };
            *due = Instant::now()
                + match outcome {
                    Ok(true) => MAX_REST
                        .min(began.elapsed() * pace.rest(view.activities().any(|activity| activity.is_busy))),
                    Ok(false) => IDLE_INTERVAL,
                    Err(error) => {
                        tracing::info!(target = %self.target, ?task, "will try again: {error:#}");
                        2 * IDLE_INTERVAL
                    }
                };
        }
    }

    async fn delete(&self) -> Result<bool> {
        let list = List::Deletions(self.target);
        let blobs = self.catalog.page(list, None, DELETIONS_PER_TURN).await?;
        if blobs.is_empty() {
            return Ok(false);
        }
        // Another pool's blobs could have the same ids.
        self.catalog.locate(self.pool_id, &[]).await?;
        self.drive.backend().remove(&blobs).await?;
        DELETED.with([]).inc_by(blobs.len() as u64);
        self.catalog.strike(list, &blobs).await?;
        Ok(true)
    }
}
