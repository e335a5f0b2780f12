//! The names and ports of a cluster's objects.

use kube::ResourceExt;
use millrace_crds::cluster::StorageCluster;

/// How many consecutive host ports a cluster uses.
pub const PORT_COUNT: i32 = Port::EtcdMetrics as i32 + 1;

/// A cluster's ports, as offsets from `spec.network.port`.
#[derive(Clone, Copy)]
pub enum Port {
    Data,
    Metadata,
    StorageMetrics,
    ClientMetrics,
    EtcdClient,
    EtcdPeer,
    EtcdMetrics,
}

pub struct Names<'a> {
    pub cluster: String,
    /// The operator's namespace, in which the cluster's pods run.
    pub namespace: &'a str,
    first_port: i32,
}

impl<'a> Names<'a> {
    pub fn of(cluster: &StorageCluster, namespace: &'a str) -> Self {
        Self { cluster: cluster.name_any(), namespace, first_port: cluster.spec.network.port }
    }

    /// The name of one of the cluster's objects.
    pub fn object(&self, part: &str) -> String {
        format!("millrace-{}-{part}", self.cluster)
    }

    /// The name of the Secret that has the cluster's keys.
    pub fn keys(&self) -> String {
        self.object("keys")
    }

    pub fn port(&self, port: Port) -> i32 {
        self.first_port + port as i32
    }

    /// The address of the metadata servers, whose name resolves to every storage node.
    pub fn seed(&self) -> String {
        format!("{}.{}.svc:{}", self.object("metadata"), self.namespace, self.port(Port::Metadata))
    }

    /// The label of the nodes that have etcd's data. Its value is how many they are. It outlives the StorageCluster, so
    /// that applying that again finds the data.
    pub fn member_label(&self) -> String {
        format!("metadata.millrace.dev/{}", self.cluster)
    }
}

/// The name of the StorageCluster that an object was made for.
pub const CLUSTER_LABEL: &str = "millrace.dev/cluster";

impl Names<'_> {
    /// Selects the objects that were made for the cluster.
    pub fn selector(&self) -> kube::api::ListParams {
        kube::api::ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.cluster))
    }
}
