//! The one node that directs garbage collection and repair.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::join_all;
use millrace_client::{pool::Pool, repair};
use millrace_core::ids::{BlobId, TargetId};
use millrace_dataset::store;
use millrace_meta::{catalog::Catalog, membership::Membership, server::Server, volume::Volume};
use millrace_target::protocol::MAX_DELETES;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(60);

static DELETED: Counter<0> = Counter::new("manager_deleted_files", "Shard files deleted from drives", []);
static REPAIRED: Counter<0> =
    Counter::new("manager_repaired_blobs", "Blobs whose missing shards were rewritten", []);

pub struct Manager {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub server: Arc<Server>,
    pub pool: Arc<Pool>,
    pub removing: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Manager {
    pub async fn run(self) {
        let (mut maintained, mut repair_cursor) = (None, None);
        loop {
            let round = self.round(&mut maintained, &mut repair_cursor).await;
            if !round
                .inspect_err(|error| tracing::warn!("the manager will try again: {error:#}"))
                .unwrap_or(false)
            {
                tokio::time::sleep(IDLE_INTERVAL).await;
            }
        }
    }

    /// Returns whether there may be more to do at once. Repair and deletion take turns, so that a repair
    /// cannot put back a shard of a blob that has just been deleted.
    async fn round(
        &self,
        maintained: &mut Option<Instant>,
        repair_cursor: &mut Option<BlobId>,
    ) -> Result<bool> {
        if !self.membership.is_manager().await? {
            return Ok(false);
        }
        // No trouble with the rest may hold up repair.
        let (repaired, tidied) = (self.repair(repair_cursor).await, self.tidy(maintained).await);
        Ok(repaired? | tidied?)
    }

    async fn tidy(&self, maintained: &mut Option<Instant>) -> Result<bool> {
        if maintained.is_none_or(|at| at.elapsed() > MAINTENANCE_INTERVAL) {
            *maintained = Some(Instant::now());
            self.catalog.engine.maintain().await?;
            self.server.adopt_abandoned().await?;
        }
        let mut busy = self.catalog.purge_volumes().await? | self.catalog.sort_garbage().await?;
        self.remove_retired().await?;
        let view = self.pool.view();
        let up =
            view.map.targets.iter().map(|target| target.id).filter(|target| view.served(*target).is_some());
        for outcome in join_all(up.map(|target| self.delete_on(target))).await {
            busy |= outcome?;
        }
        Ok(busy)
    }

    /// In the background, since a volume's owner may be out of reach for a while.
    async fn remove_retired(&self) -> Result<()> {
        if self.removing.lock().as_ref().is_some_and(|task| !task.is_finished()) {
            return Ok(());
        }
        let (datasets, pool) = (self.catalog.datasets().await?, self.pool.clone());
        let remove = async move {
            for Volume { id, dataset, .. } in datasets {
                for name in dataset.retired {
                    if let Err(error) = store::remove_retired(&pool, id, &name).await {
                        tracing::warn!(volume = %id, "cannot remove an old revision yet: {error:#}");
                    }
                }
            }
            tokio::time::sleep(IDLE_INTERVAL).await;
        };
        *self.removing.lock() = Some(AbortOnDropHandle::new(tokio::spawn(remove)));
        Ok(())
    }

    async fn delete_on(&self, target: TargetId) -> Result<bool> {
        let blobs = self.catalog.deletions(target, MAX_DELETES).await?;
        if blobs.is_empty() {
            return Ok(false);
        }
        if let Err(error) = self.pool.delete(target, blobs.clone()).await {
            tracing::debug!(%target, %error, "deletions wait for the drive");
            return Ok(false);
        }
        DELETED.with([]).inc_by(blobs.len() as u64);
        self.catalog.finish_deletions(target, &blobs).await?;
        Ok(true)
    }

    async fn repair(&self, cursor: &mut Option<BlobId>) -> Result<bool> {
        let page = self.catalog.repairs(*cursor).await?;
        *cursor = page.last().map(|written| written.blob.id);
        let mut repaired = false;
        for written in page {
            match repair::fill_missing(&self.pool, &written).await {
                Ok(true) => {
                    self.catalog.finish_repair(written.blob.id).await?;
                    REPAIRED.with([]).inc();
                    repaired = true;
                }
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "a repair will be tried again"),
            }
        }
        Ok(repaired)
    }
}
