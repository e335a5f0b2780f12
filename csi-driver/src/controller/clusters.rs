//! What the Controller service needs to know from Kubernetes. The operator provides it.

use std::sync::Arc;

use millrace_admin::connection::MetadataClient;
use millrace_core::layout::Protection;
use millrace_protocol::volume::{Label, Volume, VolumeInfo};

use crate::error::Error;

/// A StorageCluster whose pool can be reached.
#[derive(Clone)]
pub struct Cluster {
    pub name: String,
    /// The protection of a volume whose StorageClass names none.
    pub protection: Protection,
    pub metadata: Arc<MetadataClient>,
}

/// What the PersistentVolumes that name a volume say about deleting it.
#[derive(Default)]
pub struct Holders {
    /// The name of one that is not being deleted. If there is one, the volume must stay.
    pub remaining: Option<String>,
    /// The claim that one of the others had, as NAMESPACE/NAME.
    pub last_claim: Option<String>,
}

#[tonic::async_trait]
pub trait Clusters: Send + Sync {
    /// The named cluster, or with no name the only one. The error says why there is none.
    async fn find(&self, name: Option<&str>) -> Result<Cluster, String>;

    /// Takes a snapshot, provided that the quota of the source's namespace has room for it.
    async fn take_snapshot(
        &self,
        cluster: &Cluster,
        source: &Volume,
        name: String,
        label: Label,
    ) -> Result<VolumeInfo, Error>;

    fn names(&self) -> Vec<String>;

    /// Looks up the PersistentVolumes of a volume that is to be deleted. The error says why they are not known.
    async fn holders(&self, volume_id: &str) -> Result<Holders, String>;
}
