//! The operator's connections to each cluster's metadata servers.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client, ResourceExt,
    api::ObjectMeta,
    runtime::reflector::{ObjectRef, Store},
};
use millrace_admin::connection::{MetadataClient, Seed};
use millrace_crds::cluster::StorageCluster;
use millrace_csi::controller::{Cluster, Clusters, Holders};
use millrace_transport::keys::Keys;
use parking_lot::Mutex;

use crate::cluster::names::Names;

/// A reconciler would rather report and come back than wait.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Pools {
    client: Client,
    namespace: String,
    pub clusters: Store<StorageCluster>,
    /// By cluster, with the authority that each connection trusts.
    connections: Mutex<HashMap<String, (String, Arc<MetadataClient>)>>,
}

impl Pools {
    pub fn new(client: Client, namespace: String, clusters: Store<StorageCluster>) -> Self {
        Self { client, namespace, clusters, connections: Mutex::default() }
    }

    /// The named cluster, or with no name the only one.
    pub fn cluster(&self, name: Option<&str>) -> Result<Arc<StorageCluster>, String> {
        match (name, &self.clusters.state()[..]) {
            (Some(name), _) => self
                .clusters
                .get(&ObjectRef::new(name))
                .ok_or_else(|| format!("there is no StorageCluster named {name}")),
            (None, [only]) => Ok(only.clone()),
            (None, []) => Err("there is no StorageCluster yet".into()),
            (None, _) => Err("there are several StorageClusters, so one must be named as the cluster".into()),
        }
    }

    /// `None` if the Secret is missing, or is left from an earlier object of the same name.
    pub async fn keys(&self, cluster: &StorageCluster) -> Result<Option<(Keys, ObjectMeta)>> {
        let name = Names::of(cluster, &self.namespace).keys();
        let secret = Api::<Secret>::namespaced(self.client.clone(), &self.namespace).get_opt(&name).await?;
        let ours = |secret: &Secret| {
            secret.owner_references().iter().any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref())
        };
        let Some(Secret { data: Some(data), metadata, .. }) = secret.filter(ours) else { return Ok(None) };
        let read = |file: &str| {
            data.get(file)
                .map(|bytes| String::from_utf8_lossy(&bytes.0).into())
                .ok_or_else(|| io::Error::other(format!("it has no {file}")))
        };
        Keys::from_files(read)
            .map(|keys| Some((keys, metadata)))
            .with_context(|| format!("the Secret {name} is damaged; delete it to have new keys made"))
    }

    pub fn connection(&self, cluster: &StorageCluster, keys: &Keys) -> Result<Arc<MetadataClient>> {
        let mut connections = self.connections.lock();
        if let Some((_, metadata)) =
            connections.get(&cluster.name_any()).filter(|(authority, _)| *authority == keys.ca_pem)
        {
            return Ok(metadata.clone());
        }
        let metadata = Arc::new(MetadataClient::new(
            Seed::Name(Names::of(cluster, &self.namespace).seed()),
            &keys.identity(),
            PATIENCE,
        )?);
        connections.insert(cluster.name_any(), (keys.ca_pem.clone(), metadata.clone()));
        Ok(metadata)
    }

    pub async fn connect(&self, cluster: &StorageCluster) -> Result<(Keys, Arc<MetadataClient>)> {
        let (keys, _) = self
            .keys(cluster)
            .await?
            .with_context(|| format!("StorageCluster {} has not started", cluster.name_any()))?;
        let metadata = self.connection(cluster, &keys)?;
        Ok((keys, metadata))
    }
}

#[tonic::async_trait]
impl Clusters for Pools {
    fn names(&self) -> Vec<String> {
        self.clusters.state().iter().map(|cluster| cluster.name_any()).collect()
    }

    async fn holders(&self, volume_id: &str) -> Result<Holders, String> {
        crate::volume::holders(&self.client, volume_id).await.map_err(|error| format!("{error:#}"))
    }

    async fn find(&self, name: Option<&str>) -> Result<Cluster, String> {
        let cluster = self.cluster(name)?;
        let (_, metadata) = self.connect(&cluster).await.map_err(|error| format!("{error:#}"))?;
        Ok(Cluster { name: cluster.name_any(), protection: crate::cluster::protection(&cluster)?, metadata })
    }
}
