//! Copying a source into the pool, by any number of workers, any of which may die.
//!
//! Workers meet only in the Dataset's volume:
//!
//! 1. The first to acquire the root's lock lists the source, and writes a *plan* in a new directory, the *workspace*.
//!    The plan's pages are its *parts*.
//! 2. Each worker locks a part, writes the part's bytes to a pack, and then writes the page again with its locations.
//! 3. A worker that finds all parts done acquires the root's lock, joins the pages into the manifest, and publishes.
//!    The workspace is then the revision's directory.
//!
//! A dead worker's locks end with its session, and its finished parts stay. A later plan reuses whatever the newest
//! revision or an abandoned workspace has that is still what the source lists. It goes by sizes and versions, so a
//! refresh reads only what has changed, and misses a change that leaves both as they were.

mod confirm;
mod fetch;
mod finish;
mod pack;
mod parts;
mod plan;
mod planning;
mod reuse;
mod room;
mod sha256;
mod work;
mod workspace;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::{DatasetState, DatasetUpdate, Progress, Revision};

use self::workspace::{Workspace, plan_changed};
use crate::{
    source::{Changed, Filter, Source},
    store::Directory,
};

/// The file in the volume's root whose first byte is locked to plan, and to publish.
const LOCK: &str = "lock";
/// How often a worker looks for what others, or the operator, have done.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a worker says how far the import has come.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// After a slow report, the next waits this many times as long as it took, so that reports stay a small load.
const REPORT_BACKOFF: u32 = 20;
/// How many times one run lists a source that keeps changing under it.
const MAX_ATTEMPTS: u32 = 3;

/// One worker's part in an import.
pub struct Import<'a> {
    pub pool: &'a Arc<PoolClient>,
    pub volume: VolumeId,
    /// The name under which the import was requested.
    pub run: &'a str,
    /// The worker's name. Each worker has its own, and one that restarts keeps it.
    pub worker: &'a str,
    pub source: Arc<dyn Source>,
    pub filter: Filter,
    /// Whether it publishes only after the operator has found that no pod or Job writes to the source.
    pub needs_clearance: bool,
    pub on_progress: &'a (dyn Fn(Progress) + Sync),
}

/// Records a failure in the catalog, from which the Dataset's status is read. A failure to do so is ignored.
pub async fn report_failure(pool: &PoolClient, volume: VolumeId, run: &str, error: &anyhow::Error) {
    let update = DatasetUpdate::Failed { run: run.into(), reason: format!("{error:#}") };
    let _: Result<(), _> = pool.metadata.update_dataset(volume, update).await;
}

async fn pause_after_report(began: Instant) {
    tokio::time::sleep(REPORT_INTERVAL.max(REPORT_BACKOFF * began.elapsed())).await;
}

/// What a failure means for the plan. The packs and the finished parts stay in either case.
#[derive(Clone, Copy, PartialEq)]
enum PlanFate {
    /// The plan still stands, and any worker can go on with it.
    Keep,
    /// The plan no longer matches the source, so it is voided and the source is listed again.
    Void,
}

impl PlanFate {
    fn after(error: &anyhow::Error) -> Self {
        if error.is::<Changed>() { Self::Void } else { Self::Keep }
    }
}

impl Import<'_> {
    /// Works until this run has been published, by whichever worker, and returns the newest revision.
    pub async fn run(self) -> Result<Revision> {
        for attempt in 1.. {
            let state = self.state().await?;
            if state.has_imported(self.run) {
                break;
            }
            // A worker that is no longer wanted must not end the session of its successor, which has its name.
            self.check_wanted(&state)?;

            // A new session releases whatever the last attempt had locked.
            let root = Directory::root(self.pool, self.volume, format!("import:{}", self.worker)).await?;
            let outcome = self.attempt(&root).await;
            root.close().await;

            let Err(error) = outcome else { break };
            if self.state().await?.has_imported(self.run) {
                break;
            }
            if PlanFate::after(&error) == PlanFate::Keep || attempt >= MAX_ATTEMPTS {
                return Err(error);
            }
            tracing::warn!("listing again: {error:#}");
        }
        self.state().await?.revisions.into_iter().next().context("the Dataset has no revision")
    }

    async fn attempt(&self, root: &Directory) -> Result<()> {
        let lock = root.open_or_create(LOCK).await?;
        lock.lock(0).await?;
        let Some(workspace) = self.join_or_plan(root).await? else { return Ok(()) };
        lock.unlock(0).await?;

        workspace.directory().remove_drafts().await?;
        let mut outcome = tokio::select! {
            worked = self.work(&workspace) => worked,
            failed = self.report_progress(&workspace) => failed,
        };

        lock.lock(0).await?;
        // Another worker may have published this plan, or replaced it. It is then not this worker's to void.
        if self.state().await?.importing.as_ref() != Some(&workspace.name) {
            return Err(plan_changed().into());
        }
        if outcome.is_ok() {
            outcome = self.confirm(&workspace).await;
        }
        if let Err(error) = outcome {
            match PlanFate::after(&error) {
                PlanFate::Void => workspace.void_plan().await?,
                PlanFate::Keep if room::is_lacking(&error) => self.give_up_room(&workspace).await?,
                PlanFate::Keep => {}
            }
            return Err(error);
        }
        self.finish(root, &workspace).await
    }

    /// The workspace of the plan that is under way, or of a new one. `None` if there is nothing to do.
    async fn join_or_plan(&self, root: &Directory) -> Result<Option<Workspace>> {
        let state = self.state().await?;
        self.check_wanted(&state)?;
        if let Some(name) = &state.importing
            && let Some(directory) = root.child(name).await?
            && let Some(workspace) = Workspace::open(name.clone(), directory).await?
        {
            return Ok(Some(workspace));
        }
        self.plan(root, &state).await
    }

    async fn state(&self) -> Result<DatasetState> {
        Ok(self.pool.metadata.volume(self.volume).await?.volume.dataset)
    }

    async fn update(&self, update: DatasetUpdate) -> Result<()> {
        Ok(self.pool.metadata.update_dataset(self.volume, update).await?)
    }

    fn check_wanted(&self, state: &DatasetState) -> Result<()> {
        ensure!(
            state.requested.as_deref() == Some(self.run),
            "another import of the Dataset has been asked for"
        );
        Ok(())
    }
}
