//! The operator's connections to each pool's metadata servers, and the keys that they use.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client, ResourceExt,
    api::ObjectMeta,
    runtime::reflector::{ObjectRef, Store},
};
use millrace_admin::{connection::MetadataClient, servers::Seed};
use millrace_crds::cluster::StorageCluster;
use millrace_transport::keys::Keys;
use parking_lot::Mutex;

use super::names::Names;
use crate::kube::{
    conditions::{Finding, Reason},
    error::describe,
};

/// It is short, since a reconciler would rather report and come back than wait.
const IO_TIMEOUT: Duration = Duration::from_secs(3);

/// Why no StorageCluster answers to a name, or to the lack of one.
#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("there is no StorageCluster named {0}")]
    Unknown(String),
    #[error("there is no StorageCluster yet")]
    NoneYet,
    #[error("there are several StorageClusters, so one must be named as the cluster")]
    Several,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error("StorageCluster {cluster} has not started")]
    NotStarted { cluster: String },
    #[error("the Secret {secret} is damaged; delete it to have new keys made")]
    DamagedKeys { secret: String, source: io::Error },
    #[error(transparent)]
    Tls(io::Error),
}

/// A cluster's keys, and the metadata of the Secret that they were read from.
pub struct StoredKeys {
    pub keys: Keys,
    pub secret: ObjectMeta,
}

/// A StorageCluster, and the way to its pool.
pub struct Reached {
    pub cluster: Arc<StorageCluster>,
    pub keys: Keys,
    pub metadata: Arc<MetadataClient>,
}

struct Connection {
    /// The certificates that the connection trusts. It is replaced when the keys have others.
    ca_pem: String,
    metadata: Arc<MetadataClient>,
}

pub struct Pools {
    client: Client,
    /// The operator's namespace, which has each cluster's keys and Service.
    namespace: String,
    pub clusters: Store<StorageCluster>,
    /// By the name of the StorageCluster.
    connections: Mutex<HashMap<String, Connection>>,
}

impl Pools {
    pub fn new(client: Client, namespace: String, clusters: Store<StorageCluster>) -> Self {
        Self { client, namespace, clusters, connections: Mutex::default() }
    }

    /// The named StorageCluster, or with no name the only one.
    pub fn cluster(&self, name: Option<&str>) -> Result<Arc<StorageCluster>, LookupError> {
        if let Some(name) = name {
            return self.clusters.get(&ObjectRef::new(name)).ok_or_else(|| LookupError::Unknown(name.into()));
        }
        match &self.clusters.state()[..] {
            [only] => Ok(only.clone()),
            [] => Err(LookupError::NoneYet),
            _ => Err(LookupError::Several),
        }
    }

    /// Reads the cluster's keys. It returns `None` if their Secret is missing, or is left from an earlier object of the
    /// same name.
    pub async fn keys(&self, cluster: &StorageCluster) -> Result<Option<StoredKeys>, ConnectError> {
        let name = Names::of(cluster, &self.namespace).keys();
        let secret = Api::<Secret>::namespaced(self.client.clone(), &self.namespace).get_opt(&name).await?;
        let is_ours = |secret: &Secret| {
            secret.owner_references().iter().any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref())
        };
        let Some(Secret { data: Some(data), metadata, .. }) = secret.filter(is_ours) else { return Ok(None) };

        let read = |file: &str| match data.get(file) {
            Some(bytes) => Ok(String::from_utf8_lossy(&bytes.0).into()),
            None => Err(io::Error::other(format!("it has no {file}"))),
        };
        let keys =
            Keys::from_files(read).map_err(|source| ConnectError::DamagedKeys { secret: name, source })?;
        Ok(Some(StoredKeys { keys, secret: metadata }))
    }

    /// The connection that uses these keys. It is made on first use, and shared from then on.
    pub fn connection(
        &self,
        cluster: &StorageCluster,
        keys: &Keys,
    ) -> Result<Arc<MetadataClient>, ConnectError> {
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(&cluster.name_any())
            && connection.ca_pem == keys.ca_pem
        {
            return Ok(connection.metadata.clone());
        }

        let seed = Seed::Name(Names::of(cluster, &self.namespace).seed());
        let metadata =
            Arc::new(MetadataClient::new(seed, &keys.identity(), IO_TIMEOUT).map_err(ConnectError::Tls)?);
        let connection = Connection { ca_pem: keys.ca_pem.clone(), metadata: metadata.clone() };
        connections.insert(cluster.name_any(), connection);
        Ok(metadata)
    }

    /// Connects to the cluster of a name. The error is for the status of whatever needs it.
    pub async fn reach(&self, name: &str) -> Result<Reached, Finding> {
        let cluster =
            self.cluster(Some(name)).map_err(|error| Reason::ClusterNotReady.with(error.to_string()))?;
        let (keys, metadata) =
            self.connect(&cluster).await.map_err(|error| Reason::ClusterNotReady.with(describe(&error)))?;
        Ok(Reached { cluster, keys, metadata })
    }

    /// The connection that was last made to a cluster, at no cost to the API server.
    pub fn known_connection(&self, cluster: &str) -> Option<Arc<MetadataClient>> {
        self.connections.lock().get(cluster).map(|connection| connection.metadata.clone())
    }

    /// Reads the cluster's keys, and returns them with the connection that uses them.
    pub async fn connect(
        &self,
        cluster: &StorageCluster,
    ) -> Result<(Keys, Arc<MetadataClient>), ConnectError> {
        let Some(StoredKeys { keys, .. }) = self.keys(cluster).await? else {
            return Err(ConnectError::NotStarted { cluster: cluster.name_any() });
        };
        let metadata = self.connection(cluster, &keys)?;
        Ok((keys, metadata))
    }
}
