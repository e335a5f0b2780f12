//! From Kubernetes' names and ids to the pool's volumes.

use millrace_protocol::volume::Volume;

use super::clusters::{Cluster, Clusters};
use crate::{call::required, error::Error, handle::Handle};

/// With a cluster's name, this keeps an id within the 128 bytes that the specification allows.
const MAX_PLAIN_NAME_BYTES: usize = 80;

/// What an id is meant to name. Volumes and snapshots have ids of one form, and neither passes for the other.
#[derive(Clone, Copy, PartialEq)]
pub enum IdKind {
    Volume,
    Snapshot,
}

impl IdKind {
    fn of(volume: &Volume) -> Self {
        if volume.is_snapshot() { Self::Snapshot } else { Self::Volume }
    }

    /// What a request calls such an id.
    fn field(self) -> &'static str {
        match self {
            Self::Volume => "volume id",
            Self::Snapshot => "snapshot id",
        }
    }
}

/// A volume or a snapshot, and the cluster that it is in.
pub struct Found {
    pub cluster: Cluster,
    pub volume: Volume,
}

/// Finds what an id names. It fails with [`Error::NoSuchVolume`] if the id is malformed, or its pool has no such thing.
pub async fn find(clusters: &dyn Clusters, kind: IdKind, id: &str) -> Result<Found, Error> {
    let missing = || Error::NoSuchVolume(id.into());
    let handle = Handle::parse(required(kind.field(), id)?).ok_or_else(missing)?;
    let cluster = clusters.find(Some(&handle.cluster)).await.map_err(Error::Operator)?;
    match cluster.metadata.find_volume(&handle.name).await? {
        Some(found) if IdKind::of(&found.volume) == kind => Ok(Found { cluster, volume: found.volume }),
        _ => Err(missing()),
    }
}

/// The name in the pool for a volume or a snapshot that Kubernetes calls `name`. A long name is hashed.
pub fn name_in_pool(name: &str) -> Result<String, Error> {
    let name = required("name", name)?;
    if name.len() > MAX_PLAIN_NAME_BYTES {
        Ok(blake3::hash(name.as_bytes()).to_string())
    } else {
        Ok(name.into())
    }
}
