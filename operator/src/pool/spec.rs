//! What a StorageCluster's spec and status say of its pool.

use millrace_core::{
    layout::{InvalidProtection, Protection},
    pool_map::Target,
};
use millrace_crds::cluster::{DRIVE_DOMAIN, Drain, NODE_DOMAIN, StorageCluster};

/// What fails independently in a pool.
#[derive(Clone, Copy, PartialEq)]
pub enum FailureDomain<'a> {
    Drive,
    Node,
    /// The nodes that have one value of this label.
    Label(&'a str),
}

pub fn failure_domain(cluster: &StorageCluster) -> FailureDomain<'_> {
    match cluster.spec.protection.failure_domain.as_str() {
        DRIVE_DOMAIN => FailureDomain::Drive,
        NODE_DOMAIN => FailureDomain::Node,
        label => FailureDomain::Label(label),
    }
}

pub fn protection(cluster: &StorageCluster) -> Result<Protection, InvalidProtection> {
    let wanted = &cluster.spec.protection;
    Protection::new(wanted.data as u8, wanted.parity as u8)
}

/// Whether the pool has etcd members, or is to have them. An empty list of members does not tell, since the list is also
/// empty until they have been chosen.
pub fn uses_etcd(cluster: &StorageCluster) -> bool {
    cluster.spec.metadata.postgres.is_none()
        || cluster.status.as_ref().is_some_and(|status| !status.metadata_members.is_empty())
}

/// Whether the metadata is known to have moved from etcd to PostgreSQL.
pub fn has_moved(cluster: &StorageCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.metadata_moved)
}

/// Whether the pool's nodes may have etcd's data.
pub fn has_used_etcd(cluster: &StorageCluster) -> bool {
    uses_etcd(cluster) || has_moved(cluster)
}

/// The pool's UUID, or `None` until the pool has served.
pub fn pool_id(cluster: &StorageCluster) -> Option<&str> {
    cluster.status.as_ref()?.pool_id.as_deref()
}

/// Whether the pool has ever served.
pub fn has_served(cluster: &StorageCluster) -> bool {
    pool_id(cluster).is_some()
}

/// Whether the pool had groups, and could read all its data, at the last reconciliation.
pub fn is_serving(cluster: &StorageCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.can_lose.is_some())
}

/// Where clients keep their caches now. A change of the spec waits for their local tiers.
pub fn cache_directory(cluster: &StorageCluster) -> &str {
    let current = cluster.status.as_ref().and_then(|status| status.cache_directory.as_deref());
    current.unwrap_or(&cluster.spec.clients.cache.directory)
}

/// Whether the archive is known to be this pool's. A copy of a pool must leave the archive to the original.
pub fn owns_archive(cluster: &StorageCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.owns_archive == Some(true))
}

/// Whether an entry of `spec.drain` names the target's drive, or its whole node.
pub fn names_target(drain: &Drain, target: &Target) -> bool {
    drain.node == target.node && drain.path.as_ref().is_none_or(|path| *path == target.path)
}

/// Whether `spec.drain` names the whole node.
pub fn drains_node(cluster: &StorageCluster, node: &str) -> bool {
    cluster.spec.drain.iter().any(|drain| drain.node == node && drain.path.is_none())
}
