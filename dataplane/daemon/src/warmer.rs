//! Keeps a node's cache in step with the pool's Datasets, and reports what it really holds.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use millrace_client::{error::Error as ClientError, pool::Pool};
use millrace_core::{ids::VolumeId, size};
use millrace_dataset::cache::Cache;
use millrace_meta::{
    engine::Lease,
    error::Error as MetaError,
    protocol::Request,
    volume::{CacheReport, Revision, Usage, Volume},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

const INTERVAL: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(30);
const CONCURRENT_STAGINGS: usize = 2;

#[derive(Default)]
struct Work {
    /// Datasets that a pod here is waiting for, selected or not.
    demanded: HashSet<VolumeId>,
    staging: HashMap<VolumeId, AbortOnDropHandle<()>>,
    failures: HashMap<VolumeId, (String, Instant)>,
}

pub struct Warmer {
    pool: Arc<Pool>,
    cache: Cache,
    node: String,
    limit_bytes: Option<u64>,
    work: Mutex<Work>,
    wake: Notify,
}

impl Warmer {
    pub fn new(pool: Arc<Pool>, cache: Cache, node: String, limit_bytes: Option<u64>) -> Arc<Self> {
        Arc::new(Self { pool, cache, node, limit_bytes, work: Mutex::default(), wake: Notify::new() })
    }

    /// The staged tree, or why there is none yet. Asking starts the staging.
    pub fn demand(&self, volume: &Volume) -> Result<PathBuf, String> {
        let revision = volume.dataset.revision.as_ref().ok_or("the Dataset has not been imported yet")?;
        self.cache.find(volume.id, revision).ok_or_else(|| {
            let mut work = self.work.lock();
            if work.demanded.insert(volume.id) {
                self.wake.notify_one();
            }
            match work.failures.get(&volume.id) {
                Some((reason, _)) => format!("the Dataset cannot be staged on this node: {reason}"),
                None => "the Dataset is being staged on this node".into(),
            }
        })
    }

    /// Returns only if the servers now belong to another pool, which this process must not serve.
    pub async fn run(self: Arc<Self>) -> anyhow::Error {
        let mut lease = None;
        loop {
            match self.round(lease).await {
                Ok(renewed) => lease = Some(renewed),
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(ClientError::Metadata(MetaError::Conflict(_)))
                    ) =>
                {
                    return error;
                }
                Err(error) => tracing::warn!(%error, "cannot check the pool's Datasets"),
            }
            let _ = tokio::time::timeout(INTERVAL, self.wake.notified()).await;
        }
    }

    async fn round(self: &Arc<Self>, lease: Option<Lease>) -> Result<Lease> {
        // Listed before the pool is asked, so that a Dataset made meanwhile is not taken for deleted.
        let cached = self.cache.volumes();
        let volumes: Vec<(Volume, Usage)> = self.pool.metadata.call(Request::ListVolumes).await?;
        // An empty engine lists no volumes either; this fails unless the list was this pool's.
        self.pool.refresh().await?;
        let datasets = self.plan(&volumes);
        for gone in cached.into_iter().filter(|id| volumes.iter().all(|(volume, _)| volume.id != *id)) {
            let warmer = self.clone();
            if let Err(error) = tokio::task::spawn_blocking(move || warmer.cache.remove(gone)).await? {
                tracing::warn!(volume = %gone, %error, "cannot remove a deleted Dataset's tree");
            }
        }
        let transports = self.pool.reach_all().await.unwrap_or_default().into_iter().collect();
        let report = CacheReport { node: self.node.clone(), transports, datasets };
        Ok(self.pool.metadata.call(Request::ReportCache { report, lease }).await?)
    }

    /// Starts what should be staged, and returns what is staged or has failed.
    fn plan(self: &Arc<Self>, volumes: &[(Volume, Usage)]) -> Vec<(VolumeId, Result<String, String>)> {
        let imported =
            volumes.iter().filter_map(|(volume, _)| Some((volume, volume.dataset.revision.as_ref()?)));
        let (staged, absent): (Vec<_>, Vec<_>) =
            imported.partition(|(volume, revision)| self.cache.find(volume.id, revision).is_some());
        let mut work = self.work.lock();
        let is_absent = |id: &VolumeId| absent.iter().any(|(volume, _)| volume.id == *id);
        // A task that has just renamed its tree into place is left to end its session.
        work.staging
            .retain(|id, task| !task.is_finished() && volumes.iter().any(|(volume, _)| volume.id == *id));
        work.failures.retain(|id, _| is_absent(id));
        work.demanded.retain(is_absent);

        let under_way = absent.iter().filter(|(volume, _)| work.staging.contains_key(&volume.id));
        let mut used_bytes = staged
            .iter()
            .chain(under_way)
            .fold(0u64, |sum, (_, revision)| sum.saturating_add(revision.bytes));
        for (volume, revision) in absent {
            let wanted = work.demanded.contains(&volume.id) || volume.dataset.warm_nodes.contains(&self.node);
            let resting = work.failures.get(&volume.id).is_some_and(|(_, at)| at.elapsed() < RETRY_AFTER);
            if !wanted
                || resting
                || work.staging.contains_key(&volume.id)
                || work.staging.len() >= CONCURRENT_STAGINGS
            {
                continue;
            }
            match self
                .limit_bytes
                .and_then(|limit| used_bytes.saturating_add(revision.bytes).checked_sub(limit))
                .filter(|short| *short > 0)
            {
                Some(short) => {
                    let reason = format!(
                        "the cache is {} too small: raise spec.clients.cache.size or delete a Dataset",
                        size::display(short)
                    );
                    work.failures.insert(volume.id, (reason, Instant::now()));
                }
                None => {
                    used_bytes = used_bytes.saturating_add(revision.bytes);
                    work.staging.insert(
                        volume.id,
                        AbortOnDropHandle::new(tokio::spawn(self.clone().stage(volume.id, revision.clone()))),
                    );
                }
            }
        }
        let failed = work.failures.iter().map(|(id, (reason, _))| (*id, Err(reason.clone())));
        let mut report: Vec<_> = staged
            .iter()
            .map(|(volume, revision)| (volume.id, Ok(revision.digest.clone())))
            .chain(failed)
            .collect();
        report.sort();
        report
    }

    async fn stage(self: Arc<Self>, volume: VolumeId, revision: Revision) {
        match self.cache.stage(volume, &revision, |_| ()).await {
            Ok(tree) => tracing::info!(%volume, tree = %tree.display(), "staged a Dataset"),
            Err(error) => {
                tracing::warn!(%volume, "cannot stage a Dataset: {error:#}");
                self.work.lock().failures.insert(volume, (format!("{error:#}"), Instant::now()));
            }
        }
        self.wake.notify_one();
    }
}
