//! A StorageCluster's status, from what was observed.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{layout::Protection, size};
use millrace_crds::cluster::{
    ClusterStatus, DRIVE_DOMAIN, MetadataMember, NODE_DOMAIN, StorageCluster, UnusedDrive,
};
use millrace_meta::{
    dataset::CacheReport,
    view::{DriveState, Health, PoolView},
};

use super::placement::Domains;
use crate::conditions::{Verdict, condition};

const MAX_UNUSED_DRIVES: usize = 100;

#[derive(Default)]
pub struct Observed {
    pub members: Vec<MetadataMember>,
    pub members_ready: usize,
    pub domains: Domains,
    pub view: Option<PoolView>,
    pub caches: Vec<CacheReport>,
    /// The first thing that is in the way, as a reason and a message.
    pub obstacle: Option<(&'static str, String)>,
}

impl Observed {
    /// How many failure domains can go before etcd loses its quorum.
    fn metadata_margin(&self) -> u32 {
        let mut per_domain: BTreeMap<&String, usize> = BTreeMap::new();
        self.members.iter().for_each(|member| {
            *per_domain.entry(self.domains.get(&member.node).unwrap_or(&member.node)).or_default() += 1
        });
        (self.members_ready.saturating_sub(self.members.len() / 2 + 1)
            / per_domain.into_values().max().unwrap_or(1)) as u32
    }

    fn trouble(&self, view: &PoolView) -> Option<String> {
        let absent: Vec<&str> = self
            .domains
            .keys()
            .filter(|node| view.members.iter().all(|member| member.node != **node))
            .map(|node| &**node)
            .collect();
        let nodes = (!absent.is_empty())
            .then(|| format!("storage is not running on {}", absent[..absent.len().min(5)].join(", ")));
        let etcd = (self.members_ready < self.members.len())
            .then(|| format!("{} of {} etcd members are ready", self.members_ready, self.members.len()));
        [view.trouble(), nodes, etcd].into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
    }
}

pub fn plan(cluster: &StorageCluster, protection: Protection, observed: Observed) -> ClusterStatus {
    let earlier = cluster.status.clone().unwrap_or_default();
    let mut status = ClusterStatus {
        health: Some(Health::Unavailable.to_string()),
        layout: Some(protection.to_string()),
        pool_id: earlier.pool_id,
        metadata_members: observed.members.clone(),
        ..ClusterStatus::default()
    };
    let obstacle =
        || observed.obstacle.clone().unwrap_or(("Starting", "waiting for the storage pods".into()));
    let (mut ready, mut healthy): (Verdict, Verdict) =
        (Err(obstacle()), Err(("NotReady", "the pool is not serving".into())));
    if let Some(view) = &observed.view {
        describe(cluster, protection, &observed, view, &mut status);
        match (view.health(), observed.trouble(view)) {
            (Health::Unavailable, _) if view.map.groups.is_empty() => {}
            (Health::Unavailable, trouble) => ready = Err(("DataUnavailable", trouble.unwrap_or_default())),
            (_, trouble) => {
                status.health =
                    Some(if trouble.is_some() { Health::Degraded } else { Health::Healthy }.to_string());
                ready = observed.obstacle.clone().map_or(Ok(("Serving", "volumes can be used".into())), Err);
                healthy = trouble.map_or(Ok(("Healthy", "every drive and node is up".into())), |trouble| {
                    Err(("Degraded", trouble))
                });
            }
        }
    }
    let conditions = [("Ready", ready), ("Healthy", healthy)];
    status.conditions = conditions
        .map(|(kind, verdict)| condition(kind, verdict, cluster.metadata.generation, &earlier.conditions))
        .into();
    status
}

fn describe(
    cluster: &StorageCluster,
    protection: Protection,
    observed: &Observed,
    view: &PoolView,
    status: &mut ClusterStatus,
) {
    let (all, free) = view.raw_bytes();
    status.pool_id = Some(view.map.pool.uuid.to_string());
    status.nodes = Some(format!("{}/{}", view.members.len(), observed.domains.len().max(view.members.len())));
    status.drives = Some(format!("{}/{}", view.drives_up(), view.map.targets.len()));
    status.usable = Some(size::display(protection.usable(all)));
    status.used = Some(size::display(protection.usable(all.saturating_sub(free))));
    status.can_lose = view.can_lose().map(|margin| {
        let (count, unit) = match cluster.spec.protection.failure_domain.as_str() {
            DRIVE_DOMAIN => (margin, "drive"),
            NODE_DOMAIN => (margin.min(observed.metadata_margin()), "node"),
            label => (margin.min(observed.metadata_margin()), label.rsplit('/').next().unwrap_or(label)),
        };
        format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
    });
    let transports: BTreeSet<_> = observed.caches.iter().flat_map(|cache| &cache.transports).collect();
    status.transport =
        transports.first().map(|kind| if transports.len() > 1 { "Mixed" } else { kind.name() }.into());
    let drives =
        view.members.iter().flat_map(|member| member.drives.iter().map(|drive| (&member.node, drive)));
    let unused = drives.filter_map(|(node, drive)| match &drive.state {
        DriveState::Failed { reason } | DriveState::Refused { reason } => {
            Some(UnusedDrive { node: node.clone(), path: drive.path.clone(), reason: reason.clone() })
        }
        DriveState::Up { .. } => None,
    });
    status.unused_drives = unused.take(MAX_UNUSED_DRIVES).collect();
}
