//! A StorageCluster's status, from what was observed.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{layout::Protection, size};
use millrace_crds::cluster::{ClusterStatus, DRIVE_DOMAIN, DriveStatus, NODE_DOMAIN, StorageCluster};
use millrace_protocol::{
    dataset::cache_report::CacheReport,
    report::Standing,
    view::{Health, PoolView},
};

use super::{
    fleet::{Fleet, component},
    members,
    members::Choice,
    objects::{CLIENT, ETCD, GUARD},
    pool,
};
use crate::conditions::{Verdict, condition};

const MAX_LISTED_DRIVES: usize = 100;

#[derive(Default)]
pub struct Observed {
    pub etcd: Choice,
    pub fleet: Fleet,
    pub view: Option<PoolView>,
    pub caches: Vec<CacheReport>,
    /// The first thing that is in the way, as a reason and a message.
    pub obstacle: Option<(&'static str, String)>,
    /// Why no further storage node may be drained or restarted.
    pub blocked_by: Option<String>,
    /// The nodes that are being removed, and still have something that the pool needs.
    pub leaving: Vec<String>,
    /// One of the nodes whose local tier is in use.
    pub tiered: Option<String>,
    pub is_rotating: bool,
    pub erasing: Option<Verdict>,
}

impl Observed {
    /// How many failure domains can go before etcd loses its quorum.
    fn metadata_margin(&self, view: &PoolView) -> u32 {
        if self.etcd.members.is_empty() {
            return u32::MAX;
        }
        let mut per_domain: BTreeMap<&String, usize> = BTreeMap::new();
        // The pool misses a dead node well before Kubernetes does.
        let is_up = |node: &&String| {
            self.fleet.is_ready(ETCD, node)
                && (!self.fleet.domains.contains_key(*node)
                    || view.nodes.iter().any(|member| member.node == **node))
        };
        for node in self.etcd.members.iter().map(|member| &member.node).filter(is_up) {
            *per_domain.entry(self.fleet.domains.get(node).unwrap_or(node)).or_default() += 1;
        }
        let spare =
            per_domain.values().sum::<usize>().saturating_sub(members::majority(self.etcd.members.len()));
        (spare / per_domain.into_values().max().unwrap_or(1)) as u32
    }

    fn trouble(&self, view: &PoolView) -> Option<String> {
        // Once all of a node's drives have been rebuilt or drained, its absence costs nothing.
        let is_missed = |node: &&str| {
            let mut own = view.map.targets.iter().filter(|target| target.node == *node).peekable();
            view.nodes.iter().all(|member| member.node != *node)
                && (own.peek().is_none() || own.any(|target| view.is_needed(target.id)))
        };
        let absent: Vec<&str> =
            self.fleet.domains.keys().map(String::as_str).filter(is_missed).take(5).collect();
        let nodes = (!absent.is_empty()).then(|| format!("storage is not running on {}", absent.join(", ")));
        let ready = self.etcd.ready(&self.fleet);
        let all = self.etcd.members.len();
        let etcd = (ready < all).then(|| format!("{ready} of {all} etcd members are ready"));
        let metadata = view.unwritable().filter(|_| view.notices.is_metadata_full);
        [view.trouble(), metadata, nodes, etcd]
            .into_iter()
            .flatten()
            .reduce(|all, next| format!("{all}; {next}"))
    }

    fn nodes_emptied(&self, view: &PoolView) -> Verdict {
        let names = self.leaving[..self.leaving.len().min(5)].join(", ");
        let progress = view
            .progress()
            .unwrap_or("waiting for a local tier to drain, or for an etcd member to move".into());
        Err(("Emptying", format!("{names} must not be deleted yet: {progress}")))
    }

    fn up_to_date(&self, cluster: &StorageCluster) -> Verdict {
        if let Some(node) = &self.tiered
            && super::cache_directory(cluster) != cluster.spec.clients.cache.directory
        {
            return Err((
                "CacheInUse",
                format!(
                    "spec.clients.cache.directory changes once no local tier is in use, as that of {node} is"
                ),
            ));
        }
        let mut stale: Vec<_> = self.fleet.pods_in_reach().filter(|pod| self.fleet.is_stale(pod)).collect();
        stale
            .retain(|pod| component(pod) != GUARD || self.fleet.domains.contains_key(crate::pods::node(pod)));
        let mut message = format!("{} pods are outdated", stale.len());
        if let Some(blocked_by) =
            self.blocked_by.as_ref().filter(|_| stale.iter().any(|pod| component(pod) != CLIENT))
        {
            message += &format!(", and wait while {blocked_by}");
        }
        match stale.len() {
            _ if self.is_rotating => Err(("RotatingKeys", message)),
            0 => Ok(("UpToDate", "every pod on a ready node has the current image, spec and keys".into())),
            _ => Err(("RollingOut", message)),
        }
    }

    fn drain_allowed(&self) -> Verdict {
        self.blocked_by.as_ref().map_or(
            Ok((
                "Allowed",
                "any one storage node can be drained, once it is empty if its cloud would delete it".into(),
            )),
            |blocked_by| {
                Err(("Waiting", format!("a drain in any other failure domain waits while {blocked_by}")))
            },
        )
    }

    fn drained(&self, cluster: &StorageCluster, view: &PoolView) -> Verdict {
        let mut left = 0;
        for (number, drain) in cluster.spec.drain.iter().enumerate() {
            let named: Vec<_> = view.map.targets.iter().filter(|target| pool::names(drain, target)).collect();
            if named.is_empty() && (drain.path.is_some() || !self.fleet.domains.contains_key(&drain.node)) {
                return Err((
                    "NoSuchDrive",
                    format!(
                        "spec.drain[{number}] names none of the pool's drives: `kubectl millrace drives` lists them"
                    ),
                ));
            }
            left += named.iter().filter(|target| view.is_needed(target.id)).count();
        }
        if left > 0 {
            return Err((
                "Draining",
                format!("{left} drives still hold shards; {}", view.progress().unwrap_or_default()),
            ));
        }
        match self.etcd.members.iter().find(|member| members::is_drained(cluster, &member.node)) {
            Some(member) if self.etcd.members.len() == 1 => {
                Err(("OnlyMember", format!("{} has the only etcd member, which cannot move", member.node)))
            }
            Some(member) => Err((
                "Draining",
                format!(
                    "the etcd member on {} moves once the others are ready and a storage node has none",
                    member.node
                ),
            )),
            None if self.etcd.ready(&self.fleet) < self.etcd.members.len() => {
                Err(("Draining", "waiting for every etcd member".into()))
            }
            None => Ok(("Drained", "all that spec.drain names can be removed".into())),
        }
    }
}

fn writable(view: &PoolView) -> Verdict {
    view.unwritable()
        .map_or(Ok(("Writable", "the pool takes writes".into())), |reason| Err(("WritesFail", reason)))
}

fn archive_ready(view: &PoolView) -> Verdict {
    match view.archive() {
        Some(Ok(())) => Ok(("Working", "the storage nodes can use the archive".into())),
        Some(Err(reason)) => Err(("Failing", reason)),
        None => Err(("Starting", "no storage pod has checked the archive yet".into())),
    }
}

pub fn plan(cluster: &StorageCluster, protection: Protection, observed: Observed) -> ClusterStatus {
    let earlier = cluster.status.clone().unwrap_or_default();
    let may_move_caches = earlier.pool_id.is_none() || (observed.view.is_some() && observed.tiered.is_none());
    // A copy may claim the archive of a pool that is not serving. Erasing stops the pool, and goes by the check before.
    let owns_archive = match cluster.metadata.deletion_timestamp {
        Some(_) => earlier.owns_archive,
        None => observed.view.as_ref().and_then(PoolView::archive).map(|outcome| outcome.is_ok()),
    };
    let mut status = ClusterStatus {
        health: Some(Health::Unavailable.to_string()),
        layout: Some(protection.to_string()),
        pool_id: earlier.pool_id,
        owns_archive,
        cache_directory: Some(
            if may_move_caches {
                &cluster.spec.clients.cache.directory
            } else {
                super::cache_directory(cluster)
            }
            .into(),
        ),
        metadata_members: observed.etcd.members.clone(),
        metadata_chosen_at: observed.etcd.chosen_s,
        metadata_founding: observed.etcd.founding,
        metadata_resets: observed.etcd.resets,
        ..ClusterStatus::default()
    };
    let obstacle =
        || observed.obstacle.clone().unwrap_or(("Starting", "waiting for the storage pods".into()));
    let mut ready: Verdict = Err(obstacle());
    let mut healthy: Verdict = Err(("NotReady", "the pool is not serving".into()));
    if let Some(view) = &observed.view {
        describe(cluster, protection, &observed, view, &mut status);
        match (view.health(), observed.trouble(view)) {
            (Health::Unavailable, _) if view.map.groups.is_empty() => {}
            (Health::Unavailable, trouble) => ready = Err(("DataUnavailable", trouble.unwrap_or_default())),
            (_, trouble) => {
                status.health =
                    Some(if trouble.is_some() { Health::Degraded } else { Health::Healthy }.to_string());
                ready = observed.obstacle.clone().map_or(Ok(("Serving", "volumes can be used".into())), Err);
                healthy = trouble
                    .map_or(Ok(("Healthy", "all that the pool needs is up".into())), |trouble| {
                        Err(("Degraded", trouble))
                    });
            }
        }
    }
    let when_serving = |verdict: &dyn Fn(&PoolView) -> Verdict| {
        observed.view.as_ref().map_or(Err(("NotReady", "the pool is not serving".into())), verdict)
    };
    let conditions = [
        ("Ready", Some(ready)),
        ("Healthy", Some(healthy)),
        ("Writable", Some(when_serving(&writable))),
        (
            "NodesEmptied",
            (!observed.leaving.is_empty()).then(|| when_serving(&|view| observed.nodes_emptied(view))),
        ),
        ("UpToDate", Some(when_serving(&|_| observed.up_to_date(cluster)))),
        ("DrainAllowed", Some(when_serving(&|_| observed.drain_allowed()))),
        (
            "Drained",
            (!cluster.spec.drain.is_empty()).then(|| when_serving(&|view| observed.drained(cluster, view))),
        ),
        ("ArchiveReady", cluster.spec.archive.as_ref().map(|_| when_serving(&archive_ready))),
        ("Erasing", observed.erasing.clone()),
    ];
    let conditions = conditions.into_iter().filter_map(|(kind, verdict)| {
        Some(condition(kind, verdict?, cluster.metadata.generation, &earlier.conditions))
    });
    status.conditions = conditions.collect();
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
    // A pool with no groups holds nothing, and a restore may yet take its place.
    if !view.map.groups.is_empty() {
        status.pool_id = Some(view.map.pool.uuid.to_string());
    }
    status.progress = view.progress();
    status.nodes =
        Some(format!("{}/{}", view.nodes.len(), observed.fleet.domains.len().max(view.nodes.len())));
    status.drives = Some(format!("{}/{}", view.drives_up(), view.drives_up() + view.drives_down()));
    status.usable = Some(size::display(protection.usable(all)));
    status.used = Some(size::display(protection.usable(all.saturating_sub(free))));
    status.can_lose = view.can_lose().map(|margin| {
        let (count, unit) = match cluster.spec.protection.failure_domain.as_str() {
            DRIVE_DOMAIN => (margin, "drive"),
            NODE_DOMAIN => (margin.min(observed.metadata_margin(view)), "node"),
            label => (margin.min(observed.metadata_margin(view)), label.rsplit('/').next().unwrap_or(label)),
        };
        format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
    });
    let transports: BTreeSet<_> = observed.caches.iter().flat_map(|cache| &cache.transports).collect();
    status.transport =
        transports.first().map(|kind| if transports.len() > 1 { "Mixed" } else { kind.name() }.into());
    let mut drives = view.drives();
    drives.sort_by_key(|drive| drive.state);
    for drive in drives {
        let state = format!("{:?}", drive.state);
        *status.drive_states.entry(state.clone()).or_default() += 1;
        let list = if drive.state == Standing::Refused {
            &mut status.unused_drives
        } else {
            &mut status.troubled_drives
        };
        if let Some(reason) = drive.reason.filter(|_| list.len() < MAX_LISTED_DRIVES) {
            list.push(DriveStatus {
                node: drive.node,
                path: drive.path,
                state,
                reason: format!("{reason:.300}"),
            });
        }
    }
}
