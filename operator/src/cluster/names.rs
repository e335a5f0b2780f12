//! The names and ports of a cluster's objects.

use kube::ResourceExt;
use millrace_crds::cluster::StorageCluster;

pub const PORT_COUNT: i32 = Port::EtcdMetrics as i32 + 1;

/// Offsets from `spec.network.port`.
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
    pub namespace: &'a str,
    first_port: i32,
}

impl<'a> Names<'a> {
    pub fn of(cluster: &StorageCluster, namespace: &'a str) -> Self {
        Self { cluster: cluster.name_any(), namespace, first_port: cluster.spec.network.port }
    }

    pub fn object(&self, part: &str) -> String {
        format!("millrace-{}-{part}", self.cluster)
    }

    pub fn keys(&self) -> String {
        self.object("keys")
    }

    pub fn port(&self, port: Port) -> i32 {
        self.first_port + port as i32
    }

    /// Resolves to every storage node.
    pub fn seed(&self) -> String {
        format!("{}.{}.svc:{}", self.object("metadata"), self.namespace, self.port(Port::Metadata))
    }

    /// Marks the nodes that hold etcd's data, with their number. It outlives the cluster's object, so that
    /// applying that again finds the data.
    pub fn member_label(&self) -> String {
        format!("metadata.millrace.dev/{}", self.cluster)
    }
}
