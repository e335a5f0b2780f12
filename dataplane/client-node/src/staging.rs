//! Keeps a node's cache in step with the pool's Datasets, and reports what it really holds.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use millrace_client::{error::Error as ClientError, local_tier::Tier, pool::PoolClient};
use millrace_dataset::cache::{Cache, Key, Pace, Rank, Tree};
use millrace_fuse::pods::Incidents;
use millrace_protocol::{
    dataset::{
        Revision,
        cache_report::{CacheReport, StagedCopy},
        node_key,
    },
    error::Error as MetadataError,
    lease::Lease,
    volume::Volume,
};
use tokio::{sync::Notify, task::JoinHandle};
use tokio_util::task::AbortOnDropHandle;

const INTERVAL: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A tree that did not fit is tried again after this long, or sooner once there may be room.
const REFIT_AFTER: Duration = Duration::from_secs(600);
const REFIT_BYTES: u64 = 64 << 20;
/// Of those with no bandwidth limit, which could otherwise hold up the rest for days.
const CONCURRENT_FILLS: usize = 2;
const SCRUB_BYTES_PER_SECOND: u64 = 256 << 20;

/// What this node should do about one revision that the pool keeps.
#[derive(Clone, Debug, PartialEq)]
struct Want {
    revision: Revision,
    rank: Rank,
    bytes_per_second: Option<u64>,
}

/// A node warms both what a claim's pods get now and what they will get next, and whatever a pod has
/// bind-mounted, since nothing else could bring that pod a missing file.
fn plan(datasets: &[Volume], node: u64, lent: &HashMap<Key, bool>) -> BTreeMap<Key, Want> {
    let mut wants = BTreeMap::new();
    for Volume { id, dataset, .. } in datasets {
        for revision in &dataset.revisions {
            let key = (*id, revision.digest.clone());
            let claims = dataset.claims.iter().filter(|claim| {
                [dataset.served(claim), dataset.revision(claim.policy.revision.as_deref())]
                    .contains(&Some(revision))
            });
            let warming =
                claims.clone().map(|claim| &claim.policy).filter(|policy| policy.warm_nodes.contains(&node));
            let is_bound = lent.get(&key) == Some(&true);
            let rank = Rank {
                pinned: warming.clone().any(|policy| policy.pinned),
                priority: claims.map(|claim| claim.policy.priority).max(),
                in_use: lent.contains_key(&key),
                warm: is_bound || warming.clone().next().is_some(),
            };
            let fastest =
                warming.map(|policy| policy.bytes_per_second).max_by_key(|rate| rate.unwrap_or(u64::MAX));
            wants.insert(
                key,
                Want {
                    revision: revision.clone(),
                    rank,
                    bytes_per_second: fastest.flatten().filter(|_| !is_bound),
                },
            );
        }
    }
    wants
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Job {
    /// Urgent if the tree cannot be used until it is done.
    Scrub {
        urgent: bool,
    },
    Fill {
        bytes_per_second: Option<u64>,
    },
    /// Sees whether use has made the tree whole.
    Settle,
}

/// How a tree's last job ended, if it left something undone.
struct Setback {
    holding: StagedCopy,
    at: Instant,
    spare_bytes: u64,
}

#[derive(Default)]
struct Work {
    running: Option<(Job, Instant, AbortOnDropHandle<Result<u64>>)>,
    setback: Option<Setback>,
    has_inherited: bool,
    settle_after: Option<Instant>,
    may_refit: bool,
}

pub struct Warmer {
    pool: Arc<PoolClient>,
    cache: Arc<Cache>,
    tier: Option<Arc<Tier>>,
    /// They travel in its reports.
    pub incidents: Incidents,
    node: String,
    scrub_interval: Duration,
    wants: BTreeMap<Key, Want>,
    work: HashMap<Key, Work>,
    tidying: Option<JoinHandle<()>>,
    lease: Option<Lease>,
    /// A fill has changed who holds what, so trees that did not fit may now, or may lack more.
    has_room_moved: bool,
}

async fn perform(
    job: Job,
    cache: Arc<Cache>,
    tree: Arc<Tree>,
    revision: Revision,
    inherit: bool,
) -> Result<u64> {
    let contents = cache.contents(&tree, &revision).await?;
    if inherit {
        contents.inherit().await?;
    }
    match job {
        Job::Scrub { urgent } => {
            contents.scrub(&Pace::new((!urgent).then_some(SCRUB_BYTES_PER_SECOND), |_| ())).await.map(|()| 0)
        }
        Job::Fill { bytes_per_second } => contents.fill(&Pace::new(bytes_per_second, |_| ())).await,
        Job::Settle => contents.settle().await.map(|()| 0),
    }
}

impl Warmer {
    pub fn new(
        pool: Arc<PoolClient>,
        cache: Arc<Cache>,
        tier: Option<Arc<Tier>>,
        node: String,
        scrub_interval: Duration,
    ) -> Self {
        Self {
            pool,
            cache,
            tier,
            node,
            scrub_interval,
            incidents: Incidents::default(),
            wants: BTreeMap::new(),
            work: HashMap::new(),
            tidying: None,
            lease: None,
            has_room_moved: false,
        }
    }

    /// Returns only if the servers now belong to another pool, which this process must not serve.
    pub async fn run(mut self, wake: Arc<Notify>) -> anyhow::Error {
        loop {
            match self.round(&wake).await {
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(ClientError::Metadata(MetadataError::Conflict(_)))
                    ) =>
                {
                    return error;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot check the pool's Datasets");
                    // Before the first report, nothing is known of what is pinned.
                    self.lease.is_some().then(|| self.tidy(Vec::new(), &[]));
                }
                Ok(()) => {}
            }
            let _ = tokio::time::timeout(INTERVAL, wake.notified()).await;
        }
    }

    async fn round(&mut self, wake: &Arc<Notify>) -> Result<()> {
        // Listed before the pool is asked, so that a revision made meanwhile is not taken for removed.
        let on_disk = self.cache.survey();
        let datasets = self.pool.metadata.datasets().await?;
        // An empty engine lists no Datasets either; this fails unless the list was this pool's.
        self.pool.refresh().await?;
        let wants = plan(&datasets, node_key(&self.node), &self.cache.lent());
        let has_changed = std::mem::take(&mut self.has_room_moved) || wants != self.wants;
        self.wants = wants;
        self.work.retain(|key, _| self.wants.contains_key(key));

        let mut trees = Vec::new();
        for (key, want) in &self.wants {
            if want.rank.warm || want.rank.in_use || on_disk.iter().any(|tree| tree.key == *key) {
                trees.push((self.cache.tree(key.0, &want.revision)?, want.clone()));
            }
        }
        self.cache.set_ranks(|key| self.wants.get(key).map(|want| want.rank).unwrap_or_default());
        trees.sort_by_key(|(_, want)| std::cmp::Reverse(want.rank));
        let mut holdings = Vec::new();
        for (tree, want) in &trees {
            self.work.entry(tree.key.clone()).or_default().may_refit |= has_changed;
            let holding = self.tend(tree, want, wake).await;
            holdings.extend(holding.map(|holding| (tree.key.0, tree.key.1.clone(), holding)));
        }
        self.tidy(on_disk, &trees);

        let transports = self.pool.reach_all().await.unwrap_or_default().into_iter().collect();
        let report = CacheReport {
            node: self.node.clone(),
            transports,
            trees: holdings,
            incidents: self.incidents.recent(),
            is_tier_in_use: self.tier.as_ref().is_some_and(|tier| tier.is_in_use()),
        };
        self.lease = Some(self.pool.metadata.report_cache(report, self.lease).await?);
        Ok(())
    }

    fn count_running(&self, counts: impl Fn(Job) -> bool) -> usize {
        self.work
            .values()
            .filter_map(|work| work.running.as_ref())
            .filter(|(job, _, task)| counts(*job) && !task.is_finished())
            .count()
    }

    /// Collects the tree's last job and starts its next. Returns what there is to report of it.
    async fn tend(&mut self, tree: &Arc<Tree>, want: &Want, wake: &Arc<Notify>) -> Option<StagedCopy> {
        let fill = Job::Fill { bytes_per_second: want.bytes_per_second };
        let scrub = Job::Scrub { urgent: false };
        let may_fill =
            want.bytes_per_second.is_some() || self.count_running(|job| job == fill) < CONCURRENT_FILLS;
        let may_scrub = self.count_running(|job| job == scrub) == 0;
        let work = self.work.get_mut(&tree.key)?;
        let spare_bytes = self.cache.spare_bytes();

        if let Some((job, began, task)) = work.running.take_if(|(.., task)| task.is_finished()) {
            let holding = match task.await.map_err(anyhow::Error::from).flatten() {
                Ok(0) => None,
                Ok(lacking) => Some(StagedCopy::Short(lacking)),
                Err(error) => {
                    tracing::warn!(volume = %tree.key.0, ?job, "cannot keep a Dataset staged: {error:#}");
                    Some(StagedCopy::Failed(format!("{:.300}", format!("{error:#}"))))
                }
            };
            self.has_room_moved |= matches!(job, Job::Fill { .. })
                && (holding.is_none() || holding.as_ref() != work.setback.as_ref().map(|last| &last.holding));
            work.has_inherited |=
                !matches!(job, Job::Scrub { .. }) && !matches!(holding, Some(StagedCopy::Failed(_)));
            work.setback = holding.map(|holding| Setback { holding, at: Instant::now(), spare_bytes });
            work.settle_after = (job == Job::Settle).then(|| Instant::now() + began.elapsed());
        }
        work.has_inherited &= want.rank.warm || want.rank.in_use;
        // A fill goes on only as it is now wanted, and a routine scrub gives way to one.
        let is_whole = tree.is_whole();
        work.running.take_if(|(job, ..)| match job {
            Job::Fill { .. } => !want.rank.warm || *job != fill,
            _ => *job == scrub && want.rank.warm && !tree.exists(),
        });

        let (is_failed, is_short) = match &work.setback {
            Some(Setback { holding: StagedCopy::Short(lacking), at, spare_bytes: then }) => (
                false,
                !work.may_refit
                    && at.elapsed() < REFIT_AFTER
                    && spare_bytes < then + REFIT_BYTES.min(*lacking),
            ),
            other => (other.as_ref().is_some_and(|setback| setback.at.elapsed() < RETRY_AFTER), false),
        };
        let is_due = || tree.exists() && tree.scrubbed().elapsed().is_ok_and(|age| age > self.scrub_interval);
        let job = match () {
            _ if work.running.is_some() || is_failed => None,
            _ if !tree.is_trusted() => Some(Job::Scrub { urgent: true }),
            _ if !is_whole && want.rank.warm && !is_short => may_fill.then_some(fill),
            _ if !is_whole
                && !want.rank.warm
                && work.settle_after.is_none_or(|at| at < Instant::now())
                && (want.rank.in_use || tree.exists())
                && tree.take_grown() =>
            {
                Some(Job::Settle)
            }
            _ => (may_scrub && is_due()).then_some(scrub),
        };
        if let Some(job) = job {
            let inherit = !work.has_inherited
                && !matches!(job, Job::Scrub { .. })
                && (want.rank.warm || want.rank.in_use);
            let performing = perform(job, self.cache.clone(), tree.clone(), want.revision.clone(), inherit);
            let wake = wake.clone();
            let task = tokio::spawn(async move {
                let outcome = performing.await;
                (job == fill).then(|| wake.notify_one());
                outcome
            });
            work.running = Some((job, Instant::now(), AbortOnDropHandle::new(task)));
            work.may_refit = work.may_refit && job != fill;
        }
        if is_whole {
            Some(StagedCopy::Whole)
        } else {
            work.setback.as_ref().filter(|_| want.rank.warm).map(|setback| setback.holding.clone())
        }
    }

    /// In the background, since removing a large tree takes longer than a report lasts.
    fn tidy(&mut self, mut unwanted: Vec<Arc<Tree>>, trees: &[(Arc<Tree>, Want)]) {
        if self.tidying.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        let is_heir = |(tree, want): &&(Arc<Tree>, Want)| {
            (want.rank.warm || want.rank.in_use)
                && !tree.is_whole()
                && self.work.get(&tree.key).is_some_and(|work| !work.has_inherited)
        };
        let awaited: Vec<_> = trees.iter().filter(is_heir).map(|(tree, _)| tree.key.0).collect();
        unwanted.retain(|tree| !self.wants.contains_key(&tree.key) && !awaited.contains(&tree.key.0));
        let cache = self.cache.clone();
        self.tidying = Some(tokio::task::spawn_blocking(move || {
            for tree in unwanted {
                if let Err(error) = cache.remove(&tree) {
                    tracing::warn!(volume = %tree.key.0, %error, "cannot remove an old revision's tree");
                }
            }
            cache.relieve();
        }));
    }
}
