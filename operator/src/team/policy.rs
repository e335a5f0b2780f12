//! What a StorageCluster's `spec.namespaces` means for the pool, for a Dataset and for a lock.

use kube::ResourceExt;
use millrace_core::clock::{date, unix_seconds};
use millrace_crds::{cluster::StorageCluster, team::NamespacePolicy};
use millrace_protocol::{dataset::Standing, teams::TeamLimits, volume::Rates};

const LEAST_BYTES_PER_SECOND: u64 = 1 << 20;

fn policy(cluster: &StorageCluster, namespace: &str) -> NamespacePolicy {
    NamespacePolicy::of(&cluster.spec.namespaces, namespace)
}

pub fn limits(cluster: &StorageCluster) -> TeamLimits {
    let rates = |entry: &NamespacePolicy| {
        let NamespacePolicy { name, max_bandwidth, max_iops, .. } = policy(cluster, &entry.name);
        let bytes = max_bandwidth.and_then(|rate| rate.bytes().ok());
        let bytes_per_second = bytes.map(|bytes| bytes.max(LEAST_BYTES_PER_SECOND));
        (name, Rates { bytes_per_second, requests_per_second: max_iops.map(i64::unsigned_abs) })
    };
    TeamLimits(cluster.spec.namespaces.iter().map(rates).collect())
}

/// How a Dataset of this priority stands against those of other namespaces.
pub fn standing(cluster: &StorageCluster, namespace: &str, priority: i32) -> Standing {
    let policy = policy(cluster, namespace);
    Standing {
        team: namespace.into(),
        precedence: priority.min(policy.max_priority.unwrap_or(0)),
        cache_bytes: policy.cache_size.and_then(|size| size.bytes().ok()),
    }
}

/// The error is for the namespace's users.
pub fn check_pin(cluster: &StorageCluster, namespace: &str) -> Result<(), String> {
    match policy(cluster, namespace).may_pin {
        Some(false) => Err(format!(
            "StorageCluster {} does not let this namespace pin, so the Dataset is warm but not pinned: remove \
             spec.warm.pinned, or ask for mayPin in the StorageCluster's spec.namespaces",
            cluster.name_any()
        )),
        _ => Ok(()),
    }
}

/// The error is for the namespace's users.
pub fn check_lock(cluster: &StorageCluster, namespace: &str, until_s: u64) -> Result<(), String> {
    let longest_s = policy(cluster, namespace).longest_lock().as_secs();
    if until_s <= unix_seconds() + longest_s {
        return Ok(());
    }
    Err(format!(
        "{} is more than {}h ahead, so nothing was locked: give an earlier time, or ask for a longer longestLock in \
         spec.namespaces of StorageCluster {}",
        date(until_s),
        longest_s / 3600,
        cluster.name_any()
    ))
}
