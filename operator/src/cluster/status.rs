//! A StorageCluster's status, from what was observed. Its size does not grow with the pool's.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{layout::Protection, size};
use millrace_crds::cluster::{ClusterStatus, DriveStatus, StorageCluster};
use millrace_protocol::{
    dataset::cache_report::CacheReport,
    report::Standing,
    view::{Moving, PoolView, Room},
};

use super::{labels::Component::Etcd, members, observed::Observed, verdicts};
use crate::{
    kube::{conditions::add_progress, is_deleted},
    pool::spec::{self, FailureDomain},
};

const MAX_LISTED_DRIVES: usize = 100;
const MAX_REASON_CHARS: usize = 300;

pub fn plan(cluster: &StorageCluster, protection: Protection, observed: Observed) -> ClusterStatus {
    let earlier = cluster.status.clone().unwrap_or_default();
    // A copy may take over the archive of a pool that is not serving. Erasing stops the pool, and so goes by the last
    // check before the deletion.
    let owns_archive = if is_deleted(cluster) {
        earlier.owns_archive
    } else {
        observed.view.as_deref().and_then(PoolView::archive).map(|check| check.is_ok())
    };
    let mut status = ClusterStatus {
        observed_generation: cluster.metadata.generation,
        health: Some(verdicts::health(&observed).to_string()),
        layout: Some(protection.to_string()),
        pool_id: earlier.pool_id,
        owns_archive,
        locked_until: observed.locked_until_s.map(crate::kube::time_at),
        cache_directory: Some(next_cache_directory(cluster, &observed).into()),
        metadata_members: observed.etcd.members.clone(),
        metadata_chosen_at: observed.etcd.chosen_s,
        metadata_founding: observed.etcd.founding,
        metadata_resets: observed.etcd.resets,
        metadata_moved: earlier.metadata_moved || verdicts::moving(&observed) == Some(&Moving::Done),
        conditions: verdicts::conditions(cluster, &observed, &earlier.conditions),
        ..ClusterStatus::default()
    };
    let is_new_spec = earlier.observed_generation != status.observed_generation;
    add_progress(&mut status.conditions, &earlier.conditions, is_new_spec);
    let Some(view) = &observed.view else { return status };

    // A pool with no groups has no data, and a restore may yet replace it.
    if !view.map.groups.is_empty() {
        status.pool_id = Some(view.map.pool.uuid.to_string());
    }
    let serving = view.nodes.len();
    let Room { total_bytes: all_bytes, free_bytes } = view.raw_room();
    status.progress = view.progress();
    status.nodes = Some(format!("{serving}/{}", observed.fleet.domains.len().max(serving)));
    let all_drives = view.drives_up() + view.drives_down() + verdicts::dead_drives(view);
    status.drives = Some(format!("{}/{all_drives}", view.drives_up()));
    status.usable = Some(size::display(protection.usable(all_bytes)));
    status.used = Some(size::display(protection.usable(all_bytes.saturating_sub(free_bytes))));
    status.can_lose = can_lose(cluster, &observed, view);
    status.transport = transport(&observed.caches).map(String::from);
    list_drives(view, &mut status);
    status
}

/// The cache folder that clients are to use. It follows the spec only once no local tier can be in use.
fn next_cache_directory<'a>(cluster: &'a StorageCluster, observed: &Observed) -> &'a str {
    let are_tiers_idle = observed.view.is_some() && observed.tiered.is_none();
    if are_tiers_idle || !spec::has_served(cluster) {
        &cluster.spec.clients.cache.directory
    } else {
        spec::cache_directory(cluster)
    }
}

/// How many more failure domains can be lost, as in "1 rack".
fn can_lose(cluster: &StorageCluster, observed: &Observed, view: &PoolView) -> Option<String> {
    let domain = spec::failure_domain(cluster);
    let mut count = view.can_lose()?;
    if domain != FailureDomain::Drive && spec::uses_etcd(cluster) && !spec::has_moved(cluster) {
        count = count.min(etcd_margin(observed, view));
    }

    let unit = match domain {
        FailureDomain::Drive => "drive",
        FailureDomain::Node => "node",
        FailureDomain::Label(label) => label.rsplit('/').next().unwrap_or(label),
    };
    Some(format!("{count} {unit}{}", if count == 1 { "" } else { "s" }))
}

/// How many failure domains can go before etcd loses its quorum.
fn etcd_margin(Observed { etcd, fleet, .. }: &Observed, view: &PoolView) -> u32 {
    let mut up_per_domain: BTreeMap<&str, usize> = BTreeMap::new();
    for node in etcd.members.iter().map(|member| &member.node) {
        // The pool misses a dead node well before Kubernetes does.
        let is_missed = fleet.is_storage_node(node) && view.nodes.iter().all(|serving| serving.node != *node);
        if fleet.is_ready(Etcd, node) && !is_missed {
            *up_per_domain.entry(fleet.domain(node)).or_default() += 1;
        }
    }

    let up: usize = up_per_domain.values().sum();
    let spare = up.saturating_sub(members::majority(etcd.members.len()));
    (spare / up_per_domain.into_values().max().unwrap_or(1)) as u32
}

/// What client nodes reach the drives over, once any does.
fn transport(caches: &[CacheReport]) -> Option<&'static str> {
    let kinds: BTreeSet<_> = caches.iter().flat_map(|cache| &cache.transports).collect();
    if kinds.len() > 1 { Some("Mixed") } else { kinds.first().map(|kind| kind.name()) }
}

/// A drive's state as the status writes it.
pub fn state_name(state: Standing) -> String {
    format!("{state:?}")
}

/// Counts the drives in each state, and lists those that have a reason for theirs, the worst first.
fn list_drives(view: &PoolView, status: &mut ClusterStatus) {
    let mut drives = view.drives();
    drives.sort_by_key(|drive| drive.state);
    for drive in drives {
        let state = state_name(drive.state);
        *status.drive_states.entry(state.clone()).or_default() += 1;

        let list = match drive.state {
            Standing::Refused => &mut status.unused_drives,
            _ => &mut status.troubled_drives,
        };
        if let Some(reason) = drive.reason
            && list.len() < MAX_LISTED_DRIVES
        {
            let reason = reason.chars().take(MAX_REASON_CHARS).collect();
            list.push(DriveStatus { node: drive.node, path: drive.path, state, reason });
        }
    }
}
