//! What the tasks of a running daemon share.

use std::sync::Arc;

use millrace_client::{local_tier::Tier, pool::PoolClient};
use millrace_dataset::cache::Cache;
use millrace_fuse::Incidents;
use millrace_handover::run_dir::ClusterFolder;
use tokio::sync::Notify;

use crate::{cache_dir::CacheDir, connections::Connections};

pub struct Daemon {
    /// The node's name in Kubernetes.
    pub node: String,
    pub run_dir: ClusterFolder,
    pub cache_dir: CacheDir,
    pub pool: Arc<PoolClient>,
    pub cache: Arc<Cache>,
    pub tier: Arc<Tier>,
    pub connections: Connections,
    /// Where mounts put what has gone wrong for their pods. The stager reports it.
    pub incidents: Incidents,
    /// Has the stager begin its next round now.
    pub wake_stager: Arc<Notify>,
}
