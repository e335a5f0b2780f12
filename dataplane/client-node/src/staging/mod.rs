//! Keeps a node's cache in step with the pool's Datasets, and reports its staged copies.
//!
//! The [`Stager`] works in rounds. Each round lists the pool's Datasets, sets a goal for each revision (`plan`), gives
//! each tree its next task (`progress`, `task`), removes the trees that have no goal, and sends a report. Long work runs
//! in the background, so that the reports keep coming.
//!
//! # Invariants
//!
//! - A tree is removed only if it was on the disk before this pool gave a list that lacks its revision.
//! - An old revision's tree stays until the needed trees of the same Dataset have linked the files that they share.
//! - A report says that a copy is whole only if the disk said so in the same round.
//!
//! # Trade-offs
//!
//! The stager waits for a Dataset to change, but looks at the disk anew every few seconds. It so notices a wiped cache
//! and needs no state of its own. An idle node costs the engine only the renewal of its report.

mod plan;
mod progress;
mod task;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use millrace_admin::catalog::Datasets;
use millrace_client::{local_tier::Tier, pool::PoolClient};
use millrace_core::ids::VolumeId;
use millrace_dataset::cache::{Cache, Key, Tree};
use millrace_fuse::Incidents;
use millrace_protocol::{
    dataset::{
        cache_report::{CacheReport, StagedCopy},
        node_key,
    },
    error::Error as MetadataError,
    lease::Lease,
    picture::Wait,
};
use tokio::{sync::Notify, task::JoinHandle, time::Instant};

use self::{
    plan::{Goal, plan},
    progress::{Circumstances, TreeProgress},
    task::{Assignment, Task},
};

/// The least time between rounds, and the time after one that failed.
const SHORTEST_REST: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How often a report that has not changed is renewed. It lasts for 20 s.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// How many trees stage at once with no limit on their rate. Those with a limit take no turn, since they could keep the
/// rest waiting for days.
const MAX_UNLIMITED_STAGINGS: usize = 2;

pub struct Stager {
    pool: Arc<PoolClient>,
    cache: Arc<Cache>,
    tier: Option<Arc<Tier>>,
    incidents: Incidents,
    node: String,
    scrub_interval: Duration,
    /// The goal for each revision that the pool last listed.
    goals: BTreeMap<Key, Goal>,
    /// Only revisions that have goals are here. Removing an entry stops its task.
    progress: HashMap<Key, TreeProgress>,
    /// The last clean-up that was started.
    clean_up: Option<JoinHandle<()>>,
    published: Option<Published>,
    /// Whether staging has moved room between trees, so that those which did not fit may now, or may lack more.
    has_room_moved: bool,
}

/// The node's last report.
struct Published {
    report: CacheReport,
    lease: Lease,
    at: Instant,
}

/// A tree that is needed or is on the disk, with its goal.
struct PlannedTree {
    tree: Arc<Tree>,
    goal: Goal,
}

#[derive(Debug, thiserror::Error)]
enum RoundError {
    /// The servers now belong to another pool, which this process must not serve.
    #[error("the servers now belong to another pool")]
    PoolReplaced,
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error(transparent)]
    Cache(#[from] anyhow::Error),
}

impl Stager {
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
            goals: BTreeMap::new(),
            progress: HashMap::new(),
            clean_up: None,
            published: None,
            has_room_moved: false,
        }
    }

    /// The list of incidents that travels in the node's reports.
    pub(crate) fn incidents(&self) -> Incidents {
        self.incidents.clone()
    }

    /// Runs a round every few seconds, and whenever `wake` is notified. It returns only if the servers now belong to
    /// another pool.
    pub async fn run(mut self, wake: Arc<Notify>) -> anyhow::Error {
        let mut known = None;
        loop {
            let rest = match self.round(&wake, known.take()).await {
                Ok(()) => SHORTEST_REST,
                Err(error @ RoundError::PoolReplaced) => return error.into(),
                Err(error) => {
                    tracing::warn!(%error, "cannot check the pool's Datasets");
                    // The cache must keep to its limits even so. But before the first report, nothing is known of what
                    // is pinned.
                    if self.published.is_some() {
                        self.start_clean_up(Vec::new(), &[]);
                    }
                    RETRY_INTERVAL
                }
            };
            let change = async {
                tokio::time::sleep(rest).await;
                self.pool.metadata.datasets_after(Wait::ForChange).await.ok()
            };
            tokio::select! {
                () = wake.notified() => {}
                datasets = change => known = datasets,
            }
        }
    }

    /// `known` is the pool's list of Datasets as of a moment ago, if there is one.
    async fn round(&mut self, wake: &Arc<Notify>, known: Option<Datasets>) -> Result<(), RoundError> {
        // The disk is listed before the pool is asked, so that a revision made meanwhile is not taken for removed.
        let on_disk = self.cache.survey();
        let known_goals = known.map(|datasets| self.plan(datasets)).transpose()?;
        let goals = match known_goals.filter(|goals| on_disk.iter().all(|tree| goals.contains_key(&tree.key)))
        {
            Some(goals) => goals,
            None => self.plan(self.pool.metadata.datasets_after(Wait::UntilCurrent).await?)?,
        };

        let may_refit = std::mem::take(&mut self.has_room_moved) || goals != self.goals;
        self.goals = goals;
        self.progress.retain(|key, _| self.goals.contains_key(key));

        let trees = self.rank_trees(&on_disk)?;
        let mut copies = Vec::new();
        for PlannedTree { tree, goal } in &trees {
            let progress = self.progress.entry(tree.key.clone()).or_default();
            if may_refit {
                progress.allow_refit();
            }
            if let Some(copy) = self.advance(tree, goal, wake).await {
                let Key { volume, digest } = tree.key.clone();
                copies.push((volume, digest, copy));
            }
        }
        self.start_clean_up(on_disk, &trees);

        let report = CacheReport {
            node: self.node.clone(),
            transports: self.pool.reach_nodes().await.unwrap_or_default().into_iter().collect(),
            trees: copies,
            incidents: self.incidents.recent(),
            is_tier_in_use: self.tier.as_ref().is_some_and(|tier| tier.is_in_use()),
        };
        self.publish(report).await
    }

    /// The goals for a list of Datasets. An empty engine would list none, so the list must be this pool's.
    fn plan(&self, Datasets { pool, volumes }: Datasets) -> Result<BTreeMap<Key, Goal>, RoundError> {
        let own = self.pool.view().map.pool;
        if pool.uuid != own.uuid || pool.incarnation < own.incarnation {
            return Err(RoundError::PoolReplaced);
        }
        Ok(plan(&volumes, node_key(&self.node), &self.cache.referenced_trees()))
    }

    async fn publish(&mut self, report: CacheReport) -> Result<(), RoundError> {
        let last = self.published.as_ref();
        if last.is_none_or(|last| last.report != report || last.at.elapsed() > RENEWAL_INTERVAL) {
            let at = Instant::now();
            let lease = self.pool.metadata.report_cache(report.clone(), last.map(|last| last.lease)).await?;
            self.published = Some(Published { report, lease, at });
        }
        Ok(())
    }

    /// Tells the cache every tree's rank, and returns the trees to work on, the highest rank first.
    fn rank_trees(&self, on_disk: &[Arc<Tree>]) -> anyhow::Result<Vec<PlannedTree>> {
        let mut trees = Vec::new();
        for (key, goal) in &self.goals {
            if goal.needs_tree() || on_disk.iter().any(|tree| tree.key == *key) {
                let tree = self.cache.tree(key.volume, &goal.revision)?;
                trees.push(PlannedTree { tree, goal: goal.clone() });
            }
        }

        self.cache.set_ranks(|key| self.goals.get(key).map(|goal| goal.rank).unwrap_or_default());
        trees.sort_by_key(|planned| Reverse((planned.goal.rank.precedence, planned.goal.rank.order())));
        Ok(trees)
    }

    /// Collects the tree's last task and starts its next. Returns what there is to report of the tree.
    async fn advance(&mut self, tree: &Arc<Tree>, goal: &Goal, wake: &Arc<Notify>) -> Option<StagedCopy> {
        let may_stage = goal.bytes_per_second.is_some()
            || self.count_running(Task::UNLIMITED_STAGING) < MAX_UNLIMITED_STAGINGS;
        let may_scrub = self.count_running(Task::ROUTINE_SCRUB) == 0;
        let progress = self.progress.get_mut(&tree.key)?;
        let spare_bytes = self.cache.spare_bytes();

        self.has_room_moved |= progress.collect(tree, spare_bytes).await;
        if !goal.needs_tree() {
            progress.forget_inheritance();
        }
        let is_whole = tree.is_whole();
        progress.stop_unwanted_task(tree, goal);

        let now = Circumstances {
            is_whole,
            spare_bytes,
            may_stage,
            may_scrub,
            scrub_interval: self.scrub_interval,
        };
        if let Some(task) = progress.next_task(tree, goal, &now) {
            let inherits = goal.needs_tree() && !progress.has_inherited() && !task.is_scrub();
            let assignment =
                Assignment { task, tree: tree.clone(), revision: goal.revision.clone(), inherits };
            progress.note_started(assignment.spawn(self.cache.clone(), wake.clone()));
        }

        if is_whole {
            Some(StagedCopy::Whole)
        } else if goal.rank.warm {
            progress.setback().cloned()
        } else {
            None
        }
    }

    fn count_running(&self, task: Task) -> usize {
        self.progress.values().filter(|progress| progress.is_running(task)).count()
    }

    /// Removes those of `on_disk` that have no goal, and then brings the cache within its limits. That runs in the
    /// background, since removing a large tree takes longer than a report lasts. One clean-up runs at a time.
    fn start_clean_up(&mut self, on_disk: Vec<Arc<Tree>>, trees: &[PlannedTree]) {
        if self.clean_up.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }

        let heirs = trees.iter().filter(|planned| self.has_yet_to_inherit(planned));
        let inheriting: Vec<VolumeId> = heirs.map(|planned| planned.tree.key.volume).collect();
        let mut unwanted = on_disk;
        unwanted.retain(|tree| !self.goals.contains_key(&tree.key) && !inheriting.contains(&tree.key.volume));

        let cache = self.cache.clone();
        self.clean_up = Some(tokio::task::spawn_blocking(move || {
            for tree in unwanted {
                if let Err(error) = cache.remove(&tree) {
                    tracing::warn!(volume = %tree.key.volume, %error, "cannot remove an old revision's tree");
                }
            }
            cache.relieve();
        }));
    }

    fn has_yet_to_inherit(&self, PlannedTree { tree, goal }: &PlannedTree) -> bool {
        goal.needs_tree()
            && !tree.is_whole()
            && self.progress.get(&tree.key).is_some_and(|progress| !progress.has_inherited())
    }
}
