//! A volume's id in Kubernetes: `CLUSTER/NAME`, as in a PersistentVolume's `volumeHandle`.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// The StorageCluster's name.
    pub cluster: String,
    /// The name in the pool of a volume, a snapshot, or a Dataset's claim.
    pub name: String,
}

impl Handle {
    /// Parses an id, unless it is malformed. The cluster's name becomes part of a path, so it may have only lower-case
    /// letters, digits and hyphens.
    pub fn parse(id: &str) -> Option<Self> {
        let (cluster, name) = id.split_once('/')?;
        let is_safe_in_path = !cluster.is_empty()
            && cluster.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        (is_safe_in_path && !name.is_empty()).then(|| Self { cluster: cluster.into(), name: name.into() })
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster, self.name)
    }
}
