//! The manager: the one elected storage node that does the pool's background work.
//!
//! It plans moves, sorts garbage, empties the trash, compacts, bundles and archives files, and asks for backups. It
//! touches no drive itself: it edits the metadata, or reads and writes files as any client would. A manager learns that
//! it has been deposed only from its mirror, so two may overlap for a while, and every task must be safe all the same.
//!
//! Its tasks look at the node's mirror, and at the heads of a few lists, so an idle pool of any size costs it the same.
//! A task's state is only in memory, and starts afresh with each term of office.

mod backups;
mod bundler;
mod compactor;
mod gauges;
mod planner;
mod reclaim;
mod usages;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::ids::{PoolId, TargetId};
use millrace_metadata::{
    catalog::{Catalog, crashes::Crash},
    membership::Membership,
    mirror::Mirror,
    server::{Examined, Server},
};
use tokio::time::{Instant, sleep};

use self::{bundler::Bundler, compactor::Compactor, planner::Planner, reclaim::Trash, usages::Usages};
use crate::{
    archive::{Archiver, DueVolumes},
    config::Timing,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(60);
const MEASURING_INTERVAL: Duration = Duration::from_secs(10);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(10);
const ARCHIVING_INTERVAL: Duration = Duration::from_secs(5);
/// How often the archive's ownership token and its index are looked at. Each has a longer schedule of its own.
const ARCHIVE_POLL_INTERVAL: Duration = Duration::from_secs(10);
const ARCHIVE_SWEEP_INTERVAL: Duration = Duration::from_hours(1);
/// A drive that is cut off for longer than this finds a crash's orphans only in its next sweep.
const CRASHES_KEPT_FOR: Duration = Duration::from_mins(5);

/// Runs a task for ever, with a rest after each run. A function would have to take an async closure, whose future the
/// compiler cannot prove to be `Send`.
macro_rules! repeat {
    ($what:literal, $interval:expr, $task:expr) => {
        async {
            loop {
                rest_after($what, $interval, $task.await).await;
            }
        }
    };
}

/// A storage node's candidacy for manager, and what its tasks share while it is elected.
pub(crate) struct Manager {
    pub catalog: Catalog,
    pub mirror: Arc<Mirror>,
    pub membership: Arc<Membership>,
    pub server: Arc<Server>,
    pub client: Arc<PoolClient>,
    pub timing: Timing,
    pub pool: PoolId,
}

impl Manager {
    /// Does the manager's work whenever this node is elected. It never returns.
    pub async fn run(self) {
        loop {
            self.membership.until_elected(&self.mirror).await;
            tokio::select! {
                biased;
                () = self.membership.until_deposed(&self.mirror) => {}
                () = self.run_tasks() => unreachable!("they never end"),
            }
            gauges::withdraw();
        }
    }

    /// Runs every task side by side, so that trouble with one delays no other.
    async fn run_tasks(&self) {
        let timing = self.timing;
        let mut planner = Planner::new(timing.rebuild_delay);
        let compactor = Compactor { catalog: &self.catalog, client: &self.client };
        let mut bundler = Bundler::new(&self.catalog, &self.client, timing);
        let archiver = Archiver::new(&self.catalog, &self.client, self.server.archive.get(), timing);
        let mut trash = Trash::default();
        let mut upkeep = Upkeep::default();
        let mut usages = Usages::default();
        let mut due_volumes = DueVolumes::new();
        let mut token_due = Instant::now();
        let mut indexed_at = None;

        let sweep_interval = timing.sweep_interval.min(ARCHIVE_SWEEP_INTERVAL);
        let scrub_interval = timing.scrub_interval.min(MAINTENANCE_INTERVAL);
        let expiry_interval = timing.trash_retention.clamp(POLL_INTERVAL, MAINTENANCE_INTERVAL);

        tokio::join!(
            repeat!("plan moves", POLL_INTERVAL, planner.plan(&self.catalog)),
            repeat!("sort garbage", POLL_INTERVAL, self.sort_garbage()),
            repeat!("prune histories", POLL_INTERVAL, self.prune_histories()),
            repeat!("flatten copies", POLL_INTERVAL, self.flatten_copies()),
            repeat!("empty the trash", POLL_INTERVAL, self.empty_trash(&mut trash)),
            repeat!("compact files", COMPACTION_INTERVAL, compactor.pass()),
            repeat!("bundle small files", timing.bundling_delay / 3, bundler.pass()),
            repeat!("remove old revisions", POLL_INTERVAL, self.remove_old_revisions()),
            repeat!("maintain metadata", MAINTENANCE_INTERVAL, self.maintain_metadata(&mut upkeep)),
            repeat!("retire protections", POLL_INTERVAL, self.retire_protections()),
            repeat!("back up metadata", POLL_INTERVAL, self.back_up()),
            repeat!("archive files", ARCHIVING_INTERVAL, archiver.move_due(&mut due_volumes)),
            repeat!("sweep the archive", sweep_interval, archiver.sweep()),
            repeat!(
                "renew the archive's ownership token",
                ARCHIVE_POLL_INTERVAL,
                archiver.renew_token_if_due(&mut token_due)
            ),
            repeat!("scrub the archive", scrub_interval, archiver.scrub_if_due()),
            repeat!("delete archived orphans", expiry_interval, archiver.delete_expired()),
            repeat!("index the archive", ARCHIVE_POLL_INTERVAL, archiver.index_if_due(&mut indexed_at)),
            repeat!("measure volumes", MEASURING_INTERVAL, usages.measure(&self.catalog)),
        );
    }

    async fn maintain_metadata(&self, upkeep: &mut Upkeep) -> Result<()> {
        self.server.adopt_abandoned(&mut upkeep.examined).await?;
        self.catalog.release_pins().await?;
        self.forget_retired_drives(&mut upkeep.retired).await?;
        self.forget_old_crashes(&mut upkeep.crashes).await?;
        self.catalog.engine.maintain().await?;
        Ok(())
    }

    async fn retire_protections(&self) -> Result<()> {
        Ok(self.catalog.retire_protections().await?)
    }

    async fn forget_old_crashes(&self, seen: &mut BTreeMap<Crash, Instant>) -> Result<()> {
        let since = |crash| (crash, seen.get(&crash).copied().unwrap_or_else(Instant::now));
        *seen = self.catalog.known_crashes()?.into_iter().map(since).collect();
        let old =
            seen.iter().filter(|(_, since)| since.elapsed() > CRASHES_KEPT_FOR).map(|(crash, _)| *crash);
        Ok(self.catalog.forget_crashes(&Vec::from_iter(old)).await?)
    }
}

/// What the maintenance of the metadata remembers, so that it does nothing twice.
#[derive(Default)]
struct Upkeep {
    examined: Examined,
    /// The drives whose lists have been dropped, each with the serial of the deletions that had been ordered by then.
    retired: BTreeMap<TargetId, u64>,
    /// When each crash's notice was first seen.
    crashes: BTreeMap<Crash, Instant>,
}

/// Logs the failure of the task named `what`, if it failed, and waits for its next run.
async fn rest_after(what: &'static str, interval: Duration, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("the manager will try again to {what}: {error:#}");
    }
    sleep(interval).await;
}
