//! Asking the pool how it is, and telling it what the spec wants of it.

use std::collections::BTreeSet;

use kube::ResourceExt;
use millrace_admin::connection::MetadataClient;
use millrace_core::{layout::Protection, pool_map::Target};
use millrace_crds::cluster::{Drain, StorageCluster};
use millrace_protocol::{error::Error, view::PoolView};

use super::{
    members,
    members::{NO_QUORUM, RESET_ANNOTATION},
    status::Observed,
};
use crate::pods;

/// A new pool waits this long for every selected node, so that its first groups spread over all of them.
const GATHERING_SECONDS: i64 = 120;

pub fn names(drain: &Drain, target: &Target) -> bool {
    drain.node == target.node && drain.path.as_ref().is_none_or(|path| *path == target.path)
}

fn is_young(cluster: &StorageCluster, observed: &Observed) -> bool {
    cluster
        .creation_timestamp()
        .is_none_or(|created| observed.fleet.now_s - created.0.as_second() <= GATHERING_SECONDS)
}

fn restoring(cluster: &StorageCluster) -> String {
    let pool = super::pool_id(cluster).unwrap_or_default();
    format!("run `millrace restore --pool {pool}` in a storage pod")
}

/// The pool that refused drives belong to, as much of its UUID as they show.
fn earlier_pool(view: &PoolView) -> Option<String> {
    view.drives().into_iter().find_map(|drive| {
        let reason = drive.reason?;
        let (_, rest) = reason.split_once("another pool, ")?;
        let id = rest.split(|letter: char| !letter.is_ascii_hexdigit() && letter != '-').next()?;
        Some(id.trim_end_matches('-').into())
    })
}

pub async fn observe(
    cluster: &StorageCluster,
    protection: Protection,
    metadata: &MetadataClient,
    observed: &mut Observed,
) {
    let Err(error) = exchange(cluster, protection, metadata, observed).await else { return };
    let Observed { etcd, fleet, .. } = &*observed;
    let has_served = super::pool_id(cluster).is_some();
    let failing = fleet.pods().find_map(pods::trouble);
    let obstacle = match error {
        Error::Halted(reason) => ("PoolStopped", reason),
        Error::TooSmall(message) => match observed.view.as_ref().and_then(earlier_pool) {
            Some(pool) => (
                "RestoreNeeded",
                format!(
                    "the drives hold the pool {pool}, and the metadata does not. To bring it back, run `millrace restore --pool {pool}` \
                     in a storage pod, before adding any drive. For a new pool, {message}"
                ),
            ),
            None => ("TooFewDrives", format!("{message}; see spec.storage[].drives and status.unusedDrives")),
        },
        _ if !etcd.founding && !etcd.has_quorum(fleet) && (has_served || !is_young(cluster, observed)) => {
            let failing = failing.map(|trouble| format!(" ({trouble})")).unwrap_or_default();
            let advice = members::reset_token(cluster, etcd.resets).map(|token| {
                format!("; only if most have lost their data for good, annotate this object {RESET_ANNOTATION}={token} and restore a backup")
            });
            (
                NO_QUORUM,
                format!(
                    "{} of {} etcd members are ready{failing}{}",
                    etcd.ready(fleet),
                    etcd.members.len(),
                    advice.unwrap_or_default()
                ),
            )
        }
        error => match failing {
            Some(trouble) => ("PodFailing", trouble),
            None if cluster.spec.metadata.postgres.is_some() => (
                if has_served { "MetadataUnavailable" } else { "Starting" },
                "waiting for the storage pods: their logs say if PostgreSQL is out of reach, or needs a restore".into(),
            ),
            None if has_served && etcd.resets > 0 && etcd.has_quorum(fleet) => (
                "MetadataUnavailable",
                format!("{error}; if etcd has just been reset, {}", restoring(cluster)),
            ),
            None if has_served => ("MetadataUnavailable", error.to_string()),
            None => ("Starting", "waiting for etcd and the storage pods".into()),
        },
    };
    observed.obstacle.get_or_insert(obstacle);
}

async fn exchange(
    cluster: &StorageCluster,
    protection: Protection,
    metadata: &MetadataClient,
    observed: &mut Observed,
) -> Result<(), Error> {
    let view = metadata.view().await?;
    let is_young = is_young(cluster, observed);
    let known = super::pool_id(cluster);
    if known.is_some_and(|known| known != view.map.pool.uuid.to_string()) {
        let message = format!(
            "the metadata no longer holds the pool, whose drives are untouched: {}",
            restoring(cluster)
        );
        observed.obstacle = Some(("PoolReplaced", message));
        return Ok(());
    }
    let view = observed.view.insert(view);
    let nodes = observed.fleet.nodes.keys();
    let leaving: BTreeSet<_> = nodes.filter(|node| observed.fleet.is_leaving(node)).cloned().collect();
    if leaving != view.leaving {
        metadata.set_leaving(leaving).await?;
    }
    let is_named = |target: &&Target| {
        observed.fleet.is_leaving(&target.node) || cluster.spec.drain.iter().any(|drain| names(drain, target))
    };
    let draining: BTreeSet<_> = view.map.targets.iter().filter(is_named).map(|target| target.id).collect();
    if view.map.targets.iter().any(|target| target.draining != draining.contains(&target.id)) {
        metadata.set_draining(draining).await?;
        *view = metadata.view().await?;
    }
    if view.map.groups_of(protection).next().is_none()
        && (view.nodes.len() >= observed.fleet.domains.len() || !is_young)
    {
        metadata.cover(protection).await?;
        *view = metadata.view().await?;
    }
    observed.caches = metadata.cache_reports().await?;
    Ok(())
}
