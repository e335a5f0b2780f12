//! What a client node reports of its Dataset cache, its local tier and its pods.

use millrace_core::ids::VolumeId;
use serde::{Deserialize, Serialize};

/// What one client node has in its cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheReport {
    pub node: String,
    /// The transports over which it reaches the targets.
    pub transports: Vec<millrace_core::endpoint::TransportKind>,
    /// By volume and digest. Revisions that are on their way are left out.
    pub trees: Vec<(VolumeId, String, StagedCopy)>,
    /// Whether its local tier has a backlog, or a mount that may add to one.
    #[serde(default)]
    pub is_tier_in_use: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<Incident>,
}

/// Why a pod on the node has lately had an error from its volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incident {
    pub namespace: String,
    pub pod: String,
    pub uid: String,
    pub message: String,
    /// In seconds since the Unix epoch.
    pub at_s: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StagedCopy {
    Whole,
    Failed(String),
    /// There is no room for this many of its bytes.
    Short(u64),
}

impl CacheReport {
    pub fn staged_copy(&self, volume: VolumeId, digest: &str) -> Option<&StagedCopy> {
        self.trees.iter().find(|tree| (tree.0, &*tree.1) == (volume, digest)).map(|tree| &tree.2)
    }
}
