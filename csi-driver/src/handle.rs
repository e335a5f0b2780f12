//! A volume's id in Kubernetes: `CLUSTER/NAME`, as in a PersistentVolume's `volumeHandle`.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub cluster: String,
    pub name: String,
}

impl Handle {
    /// The cluster's name becomes part of a path, so it must be one that Kubernetes would accept.
    pub fn parse(id: &str) -> Option<Self> {
        let (cluster, name) = id.split_once('/')?;
        let valid = !cluster.is_empty()
            && cluster.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        (valid && !name.is_empty()).then(|| Self { cluster: cluster.into(), name: name.into() })
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster, self.name)
    }
}
