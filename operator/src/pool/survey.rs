//! One pool's answer about its Datasets and their staged copies.

use kube::ResourceExt;
use millrace_crds::cluster::StorageCluster;
use millrace_protocol::{dataset::cache_report::CacheReport, volume::Volume};

use super::Pools;

pub struct Survey {
    /// The name of the StorageCluster.
    pub cluster: String,
    /// The volumes of the pool's Datasets.
    pub volumes: Vec<Volume>,
    /// What each client node has staged.
    pub reports: Vec<CacheReport>,
}

impl Survey {
    /// Asks the pool, and returns `None` if it does not answer. The StorageCluster's own status says why.
    pub async fn take(pools: &Pools, cluster: &StorageCluster) -> Option<Self> {
        let (_, metadata) = pools.connect(cluster).await.ok()?;
        let (volumes, reports) = tokio::try_join!(metadata.datasets(), metadata.cache_reports()).ok()?;
        Some(Self { cluster: cluster.name_any(), volumes, reports })
    }
}
