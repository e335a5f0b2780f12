//! Keeping the plugin's connections in step with each client daemon's, and the plugin's side of the agreement on who may
//! exit. See `millrace_handover::messages`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use millrace_handover::messages::{Reply, Request};
use millrace_telemetry::metrics::Gauge;
use tokio::task::JoinError;

use super::{
    connections::Connections,
    daemon::{DaemonClient, LOCAL_TIMEOUT},
    invalidations::InvalidationListeners,
    run_dir::RunDir,
};

/// A new daemon gets its connections at the next sync, so pods' calls wait up to this much longer for it.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);

static UNSERVED: Gauge<1> = Gauge::new(
    "csi_unserved_mounts",
    "Mounts on this node whose client daemon does not answer",
    ["storage_cluster"],
);

#[derive(Clone)]
pub struct Syncer {
    run_dir: RunDir,
    connections: Arc<Connections>,
    listeners: Arc<InvalidationListeners>,
}

/// What the plugin tells the daemons of its plans.
#[derive(Clone, Copy, PartialEq)]
enum Intent {
    Stay,
    Leave,
}

/// How a sync with one daemon went.
struct ClusterSync {
    /// Whether the cluster's connections would outlive this process.
    may_leave: bool,
    /// How many of them have no daemon that answers.
    unserved: usize,
}

impl Syncer {
    pub fn new(run_dir: RunDir, connections: Arc<Connections>) -> Self {
        let listeners = InvalidationListeners::new(run_dir.clone(), connections.clone());
        Self { run_dir, connections, listeners }
    }

    pub async fn sync_once(&self) -> Result<(), JoinError> {
        self.sync_in_background(Intent::Stay).await?;
        Ok(())
    }

    /// Syncs a few times a second. It returns only if a sync has panicked.
    pub async fn keep_in_sync(&self) {
        while self.sync_once().await.is_ok() {
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    }

    /// Syncs until every connection is with a daemon that is staying, so that this process may exit.
    pub async fn hand_over(&self) -> Result<(), JoinError> {
        while !self.sync_in_background(Intent::Leave).await? {
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
        Ok(())
    }

    async fn sync_in_background(&self, intent: Intent) -> Result<bool, JoinError> {
        let syncer = self.clone();
        tokio::task::spawn_blocking(move || syncer.sync_all(intent)).await
    }

    /// Syncs with every daemon. Returns whether this process may exit.
    fn sync_all(&self, intent: Intent) -> bool {
        self.connections.forget_ended();
        let mut clusters: BTreeSet<String> = self.run_dir.clusters().collect();
        clusters.extend(self.connections.clusters());
        for cluster in &clusters {
            self.listeners.listen(cluster);
        }

        let mut may_leave = true;
        let mut unserved = Vec::new();
        for cluster in clusters {
            let outcome = self.sync_cluster(&cluster, intent);
            may_leave &= outcome.may_leave;
            unserved.push(([cluster], outcome.unserved as f64));
        }
        UNSERVED.replace(unserved);
        may_leave
    }

    /// Gives one daemon the connections that it lacks, and fetches those that only it has. What fails is left for the
    /// next sync.
    fn sync_cluster(&self, cluster: &str, intent: Intent) -> ClusterSync {
        let ours = self.connections.all_of(cluster);
        let our_ids: Vec<u64> = ours.iter().map(|kept| kept.attachment.id).collect();
        let request = Request::Sync { connections: our_ids.clone(), is_leaving: intent == Intent::Leave };
        let reply = DaemonClient::new(&self.run_dir, cluster).ask(&request, LOCAL_TIMEOUT);
        let Ok(Reply::Synced { connections: their_ids, may_leave }) = reply.map(|reply| reply.message) else {
            return ClusterSync { may_leave: ours.is_empty(), unserved: ours.len() };
        };

        for kept in ours.iter().filter(|kept| !their_ids.contains(&kept.attachment.id)) {
            if self.connections.give(kept).is_ok() {
                tracing::info!(target = %kept.attachment.target.display(), "gave a mount to the client daemon");
            }
        }
        for id in their_ids.into_iter().filter(|id| !our_ids.contains(id)) {
            let _ = self.connections.fetch(cluster, id);
        }
        ClusterSync { may_leave: may_leave || ours.is_empty(), unserved: 0 }
    }
}
