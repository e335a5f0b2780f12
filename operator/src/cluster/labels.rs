//! The labels and annotations by which the operator knows a cluster's pods again.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::kube::build::COMPONENT_LABEL;
pub use crate::pool::names::CLUSTER_LABEL;

/// The name of a pod's workload: its DaemonSet, or the cluster's guards.
pub const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
/// Marks the guard of a node whose local tier was in use when the node last reported.
pub const TIER_LABEL: &str = "millrace.dev/local-tier";

/// A digest of the whole template that a pod was made from.
pub const TEMPLATE_ANNOTATION: &str = "millrace.dev/template";
/// A digest of the keys that a pod was started with.
pub const KEYS_ANNOTATION: &str = "millrace.dev/keys";
/// A digest of the first ancestor of those keys.
pub const LINEAGE_ANNOTATION: &str = "millrace.dev/key-lineage";
/// The format that a storage pod keeps the pool in. Pods of format 1 have none.
pub const FORMAT_ANNOTATION: &str = "millrace.dev/format";

/// The kinds of pod that a cluster has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    Storage,
    Etcd,
    Client,
    Guard,
}

impl Component {
    /// The value of the component label, which is also the name of the pod's container and of its subcommand.
    pub fn name(self) -> &'static str {
        match self {
            Self::Storage => "storage",
            Self::Etcd => "etcd",
            Self::Client => "client",
            Self::Guard => "guard",
        }
    }

    pub fn of(pod: &Pod) -> Option<Self> {
        let label = pod.labels().get(COMPONENT_LABEL)?;
        [Self::Storage, Self::Etcd, Self::Client, Self::Guard].into_iter().find(|kind| kind.name() == label)
    }

    pub fn includes(self, pod: &Pod) -> bool {
        Self::of(pod) == Some(self)
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
