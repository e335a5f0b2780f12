//! Copying a source into the pool, by any number of workers, any of which may die.
//!
//! Workers meet only in the Dataset's volume. The first to take the root's lock lists the source and writes
//! a *plan*, whose pages are *parts*. Each locks a part, packs it, and writes the page again with its places
//! filled. Whoever finds all parts done joins them into the manifest, and publishes. A dead worker's locks end
//! with its session, and its finished parts stay.

mod confirm;
mod finish;
mod pack;
mod parts;
mod plan;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use futures::{TryStreamExt, stream};
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::{DatasetState, DatasetUpdate, Progress, Revision};

use self::plan::{PLAN, Plan};
use crate::{
    source::{Changed, Filter, Source},
    store::{Directory, Packs},
};

const LOCK: &str = "lock";
const CONCURRENT_PARTS: usize = 4;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How often one run lists again a source that changes under it.
const ATTEMPTS: u32 = 3;

pub struct Import<'a> {
    pub pool: &'a Arc<PoolClient>,
    pub volume: VolumeId,
    /// The name under which the import was requested.
    pub run: &'a str,
    /// Each worker has its own, and one that restarts keeps it.
    pub worker: &'a str,
    pub source: Arc<dyn Source>,
    pub filter: Filter,
    /// Whether it publishes only after the operator has found that no pod or Job writes to the source.
    pub needs_clearance: bool,
    pub on_progress: &'a (dyn Fn(Progress) + Sync),
}

/// Records a failure where the Dataset's status is read from.
pub async fn report_failure(pool: &PoolClient, volume: VolumeId, run: &str, error: &anyhow::Error) {
    let update = DatasetUpdate::Failed { run: run.into(), reason: format!("{error:#}") };
    let _: Result<(), _> = pool.metadata.update_dataset(volume, update).await;
}

fn done_name(part: usize) -> String {
    format!("done-{part}")
}

/// The directory in which a revision is being put together.
struct Site {
    name: String,
    packs: Arc<Packs>,
    plan: Plan,
}

impl Site {
    fn directory(&self) -> &Directory {
        &self.packs.directory
    }

    /// The parts that are not done, with their bytes.
    async fn left(&self) -> Result<HashMap<usize, u64>> {
        let mut left: HashMap<usize, u64> = self
            .plan
            .parts
            .iter()
            .map(|part| part.bytes_to_do)
            .enumerate()
            .filter(|part| part.1 > 0)
            .collect();
        let names = self.directory().names().await?;
        ensure!(names.iter().any(|name| name == PLAN), Changed("the import's plan".into()));
        for part in names.iter().filter_map(|name| name.strip_prefix("done-")?.parse().ok()) {
            left.remove(&part);
        }
        Ok(left)
    }
}

impl Import<'_> {
    /// Returns the newest revision. Only what has changed since the last one is read.
    pub async fn run(self) -> Result<Revision> {
        for attempt in 1.. {
            let state = self.state().await?;
            if state.has_imported(self.run) {
                break;
            }
            // Or this would end the session of its successor.
            self.check_wanted(&state)?;
            // A new session frees whatever the last attempt had locked.
            let root = Directory::root(self.pool, self.volume, format!("import:{}", self.worker)).await?;
            let outcome = self.attempt(&root).await;
            root.close().await;
            match outcome {
                Err(_) if self.state().await?.has_imported(self.run) => break,
                Err(error) if error.is::<Changed>() && attempt < ATTEMPTS => {
                    tracing::warn!("listing again: {error:#}")
                }
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        self.state().await?.revisions.into_iter().next().context("the Dataset has no revision")
    }

    async fn update(&self, update: DatasetUpdate) -> Result<()> {
        Ok(self.pool.metadata.update_dataset(self.volume, update).await?)
    }

    async fn state(&self) -> Result<DatasetState> {
        let volume = self.pool.metadata.volume(self.volume).await?.volume;
        Ok(volume.dataset)
    }

    fn check_wanted(&self, state: &DatasetState) -> Result<()> {
        ensure!(
            state.requested.as_deref() == Some(self.run),
            "another import of the Dataset has been asked for"
        );
        Ok(())
    }

    async fn attempt(&self, root: &Directory) -> Result<()> {
        let lock = root.open_or_create(LOCK).await?;
        lock.lock(0).await?;
        let Some(site) = self.join(root).await? else { return Ok(()) };
        lock.unlock(0).await?;
        site.directory().remove_drafts().await?;
        let worked = tokio::select! {
            worked = self.work(&site) => worked,
            failed = self.report(&site) => failed,
        };
        lock.lock(0).await?;
        if self.state().await?.importing.as_ref() != Some(&site.name) {
            return Err(Changed("the import's plan".into()).into());
        }
        let worked = match worked {
            Ok(()) => self.confirm(&site).await,
            failed => failed,
        };
        if worked.as_ref().is_err_and(|error| error.is::<Changed>()) {
            site.directory().remove(PLAN).await?;
        }
        worked?;
        self.finish(root, &site).await
    }

    /// The plan that is under way, or a new one. `None` if there is nothing to do.
    async fn join(&self, root: &Directory) -> Result<Option<Site>> {
        let state = self.state().await?;
        self.check_wanted(&state)?;
        if let Some(name) = &state.importing
            && let Some(directory) = root.child(name).await?
            && let Some(plan) = Plan::open(&directory).await?
        {
            return Ok(Some(Site { name: name.clone(), packs: Arc::new(Packs::new(directory)), plan }));
        }
        self.plan(root, &state).await
    }

    /// Returns once every part is done, by whomever.
    async fn work(&self, site: &Site) -> Result<()> {
        loop {
            let mut left: Vec<usize> = site.left().await?.into_keys().collect();
            if left.is_empty() {
                return Ok(());
            }
            // Workers that start at different places seldom meet.
            left.sort_unstable();
            let start = fastrand::usize(..left.len());
            left.rotate_left(start);
            let busy = std::sync::atomic::AtomicBool::new(false);
            let try_part = async |part: usize| {
                if !site.plan.file.try_lock(part as u64).await? {
                    busy.store(true, std::sync::atomic::Ordering::Relaxed);
                    return Ok(());
                }
                if site.directory().stat(&done_name(part)).await?.is_none() {
                    pack::pack(&self.source, site, part).await?;
                }
                site.plan.file.unlock(part as u64).await
            };
            stream::iter(left.into_iter().map(Ok))
                .try_for_each_concurrent(CONCURRENT_PARTS, try_part)
                .await?;
            if busy.into_inner() {
                tokio::time::sleep(REPORT_INTERVAL).await;
            }
        }
    }

    /// Returns only on failure, which includes that another import has been asked for.
    async fn report(&self, site: &Site) -> Result<()> {
        let began = Instant::now();
        let mut first = None;
        let Revision { files, bytes, .. } = site.plan.revision;
        loop {
            let asked = Instant::now();
            let done_bytes = bytes.saturating_sub(site.left().await?.values().sum());
            let gained = done_bytes.saturating_sub(*first.get_or_insert(done_bytes));
            let progress = Progress {
                files,
                bytes,
                done_bytes,
                bytes_per_second: (gained as f64 / began.elapsed().as_secs_f64()) as u64,
            };
            (self.on_progress)(progress);
            self.update(DatasetUpdate::Progress { run: self.run.into(), progress }).await?;
            tokio::time::sleep(REPORT_INTERVAL.max(20 * asked.elapsed())).await;
        }
    }
}
