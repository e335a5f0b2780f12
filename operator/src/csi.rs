//! What the CSI Controller service needs of Kubernetes.

use std::sync::Arc;

use kube::{Client, ResourceExt};
use millrace_csi::{
    controller::{Cluster, Clusters, Holders},
    error::Error,
};
use millrace_protocol::volume::{Label, Volume, VolumeInfo};

use crate::{
    kube::{error::describe, volumes},
    pool::{Pools, spec},
    team::{self, Quotas},
};

pub struct KnownClusters {
    pub client: Client,
    pub pools: Arc<Pools>,
    pub quotas: Arc<Quotas>,
}

#[tonic::async_trait]
impl Clusters for KnownClusters {
    fn names(&self) -> Vec<String> {
        self.pools.clusters.state().iter().map(|cluster| cluster.name_any()).collect()
    }

    async fn holders(&self, volume_id: &str) -> Result<Holders, String> {
        volumes::holders(&self.client, volume_id).await.map_err(|error| describe(&error))
    }

    async fn find(&self, name: Option<&str>) -> Result<Cluster, String> {
        let cluster = self.pools.cluster(name).map_err(|error| error.to_string())?;
        let (_, metadata) = self.pools.connect(&cluster).await.map_err(|error| describe(&error))?;
        let protection = spec::protection(&cluster).map_err(|error| error.to_string())?;
        Ok(Cluster { name: cluster.name_any(), protection, metadata })
    }

    async fn take_snapshot(
        &self,
        cluster: &Cluster,
        source: &Volume,
        name: String,
        label: Label,
    ) -> Result<VolumeInfo, Error> {
        let taken = self.quotas.take_snapshot(&cluster.name, &cluster.metadata, source, name, label).await;
        taken.map_err(|error| match error {
            team::Error::Metadata(error) => error.into(),
            team::Error::Exceeded(shortfall) => Error::OverQuota(shortfall.to_string()),
            error => Error::Operator(describe(&error)),
        })
    }
}
