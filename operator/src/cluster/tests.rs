//! The plans for restarts, drains, etcd members and status, on made-up pools.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::{
    api::core::v1::{Node, Pod},
    jiff::Timestamp,
};
use kube::ResourceExt;
use millrace_core::{
    endpoint::Endpoint,
    ids::{DriveId, PoolId},
    pool_map::PoolMap,
};
use millrace_crds::cluster::{ClusterStatus, StorageCluster};
use millrace_protocol::{
    dataset::cache_report::CacheReport,
    view::{DriveReport, DriveState, NodeReport, Notices, PoolView},
};
use serde_json::{Value, json};

use super::{
    disruption,
    fleet::Fleet,
    labels::{
        Component::{self, Etcd, Guard, Storage},
        INSTANCE_LABEL, TEMPLATE_ANNOTATION, TIER_LABEL,
    },
    members::{self, EtcdChoice},
    observed::Observed,
    placement, status,
};
use crate::{
    kube::{
        build::COMPONENT_LABEL,
        conditions::{self, Reason},
        pods,
    },
    pool::spec::{self, protection},
};

const NOW_S: i64 = 100_000;

/// Nodes `n0` onwards, two to a rack, with a 2+1 pool.
#[derive(Clone, Default)]
struct Scene {
    nodes: usize,
    drives: usize,
    members: Vec<usize>,
    /// The nodes that are down, each with how many seconds ago it went.
    down: Vec<(usize, i64)>,
    /// No pod is ready, and the new ones cannot start.
    is_stalled: bool,
    drained: Vec<usize>,
    incomplete: Vec<usize>,
    outdated: BTreeSet<PodId>,
}

/// A pod's component and node.
type PodId = (Component, String);

fn id(pod: &Pod) -> PodId {
    (Component::of(pod).unwrap(), pods::node(pod).into())
}

/// A disruption plan, in a form that is easy to compare.
#[derive(Debug, Default, PartialEq)]
struct Summary {
    restart: Vec<PodId>,
    /// The nodes that are free to drain, with spaces between them.
    exempt: String,
    blocked_by: String,
}

fn cache_report(node: &str, is_tier_in_use: bool) -> CacheReport {
    CacheReport {
        node: node.into(),
        transports: Vec::new(),
        trees: Vec::new(),
        is_tier_in_use,
        incidents: Vec::new(),
    }
}

fn readiness(is_ready: bool, ago_s: i64) -> Value {
    json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": Timestamp::from_second(NOW_S - ago_s).unwrap().to_string()}])
}

fn pod_metadata(component: Component, version: &str) -> Value {
    let kind = component.name();
    json!({"labels": {COMPONENT_LABEL: kind, INSTANCE_LABEL: kind}, "annotations": {TEMPLATE_ANNOTATION: version}})
}

fn cluster(drain: Value) -> StorageCluster {
    let protection = json!({"data": 2, "parity": 1, "failureDomain": "rack"});
    StorageCluster::new(
        "fast",
        serde_json::from_value(json!({"storage": [{"name": "s"}], "protection": protection, "drain": drain}))
            .unwrap(),
    )
}

impl Scene {
    fn new() -> Self {
        Self { nodes: 8, drives: 1, members: vec![0, 2, 4], ..Self::default() }
    }

    fn outdated(mut self) -> Self {
        self.outdated = self.observe().fleet.pods().map(id).collect();
        self
    }

    fn down_for_s(&self, n: usize) -> Option<i64> {
        self.down.iter().find(|(node, _)| *node == n).map(|(_, ago_s)| *ago_s)
    }

    fn conditions(&self, n: usize) -> Value {
        let down_for_s = self.down_for_s(n);
        readiness(down_for_s.is_none(), down_for_s.unwrap_or(9999))
    }

    fn node(&self, n: usize) -> Arc<Node> {
        let addresses = json!([{"type": "InternalIP", "address": format!("192.0.2.{n}")}]);
        let node = json!({
            "metadata": {"name": format!("n{n}"), "labels": {"rack": format!("r{}", n / 2)}},
            "spec": {"unschedulable": self.drained.contains(&n)},
            "status": {"conditions": self.conditions(n), "addresses": addresses},
        });
        Arc::new(serde_json::from_value(node).unwrap())
    }

    fn pod(&self, component: Component, n: usize) -> Pod {
        let node = format!("n{n}");
        let is_outdated = self.outdated.contains(&(component, node.clone()));
        let status = if self.is_stalled {
            let state = if is_outdated { json!({}) } else { json!({"waiting": {"reason": "ErrImagePull"}}) };
            json!({"conditions": readiness(false, 60), "containerStatuses": [{"state": state}]})
        } else {
            json!({"conditions": self.conditions(n)})
        };
        let pod = json!({
            "metadata": pod_metadata(component, if is_outdated { "old" } else { "new" }),
            "spec": {"nodeName": node, "containers": []},
            "status": status,
        });
        serde_json::from_value(pod).unwrap()
    }

    fn fleet(&self) -> Fleet {
        let mut pods = Vec::new();
        for n in 0..self.nodes {
            pods.push(self.pod(Storage, n));
            if self.members.contains(&n) {
                pods.push(self.pod(Etcd, n));
            }
            if !self.drained.contains(&n) {
                pods.push(self.pod(Guard, n));
            }
        }

        let nodes: Vec<_> = (0..self.nodes).map(|n| self.node(n)).collect();
        let domains = placement::storage_nodes(&cluster(json!([])), &nodes).unwrap();
        let mut fleet = Fleet::new(NOW_S, nodes, domains, pods);
        for component in [Storage, Etcd, Guard] {
            let template = json!({"metadata": pod_metadata(component, "new")});
            fleet.expect(&serde_json::from_value(template).unwrap());
        }
        fleet
    }

    fn view(&self) -> PoolView {
        let mut map = PoolMap::new(PoolId::generate());
        let mut serving = Vec::new();
        let mut incomplete = BTreeSet::new();
        for n in 0..self.nodes {
            let name = format!("n{n}");
            let rack = format!("r{}", n / 2);
            let mut drives = Vec::new();
            for number in 0..self.drives {
                let path = format!("/dev/nvme{number}n1");
                let target = map.admit(DriveId(PoolId::generate().uuid), (&name, &path), &rack, 1 << 40);
                if self.incomplete.contains(&n) {
                    incomplete.insert(target);
                }
                let state = DriveState::Up {
                    target,
                    disk: number as u64,
                    capacity_bytes: 1 << 40,
                    free_bytes: 1 << 39,
                    activity: Default::default(),
                };
                drives.push(DriveReport { path, state });
            }

            if self.down_for_s(n).is_none() {
                let address = ([192, 0, 2, n as u8], 1).into();
                serving.push(NodeReport {
                    node: name,
                    metadata: address,
                    data: Endpoint { address, rdma: false, tls: false },
                    drives,
                    rails: Vec::new(),
                    archive: None,
                    moving: None,
                });
            }
        }

        let protection = protection(&cluster(json!([]))).unwrap();
        map.cover(protection, |_| true).unwrap();
        PoolView::new(
            map,
            serving.into_iter().map(Arc::new).collect(),
            incomplete,
            vec![protection],
            Notices::default(),
        )
    }

    fn observe(&self) -> Observed {
        let members = self.members.iter().map(|n| placement::member_on(&self.node(*n)).unwrap()).collect();
        Observed {
            etcd: EtcdChoice { members, ..EtcdChoice::default() },
            fleet: self.fleet(),
            view: Some(self.view().into()),
            ..Observed::default()
        }
    }

    fn plan(&self) -> Summary {
        let observed = self.observe();
        let plan = disruption::plan(&observed.fleet, &observed.etcd.members, observed.view.as_deref(), &[]);
        Summary {
            restart: plan.restart.into_iter().map(id).collect(),
            exempt: Vec::from_iter(plan.exempt).join(" "),
            blocked_by: plan.blocked_by.unwrap_or_default(),
        }
    }

    fn next_members(&self, drain: Value) -> String {
        let observed = self.observe();
        observed
            .etcd
            .next(&cluster(drain), &observed.fleet)
            .members
            .into_iter()
            .map(|member| member.node)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[test]
fn a_rollout_takes_one_rack_and_one_etcd_member_at_a_time_and_ends() {
    for members in [vec![0, 2, 4], vec![0, 1, 2, 4, 6]] {
        let mut scene = Scene { members, ..Scene::new() }.outdated();
        while !scene.outdated.is_empty() {
            let restart = scene.plan().restart;
            let racks: BTreeSet<_> =
                restart.iter().map(|(_, node)| node[1..].parse::<usize>().unwrap() / 2).collect();
            assert!(
                racks.len() == 1 && restart.iter().filter(|(kind, _)| *kind == Etcd).count() <= 1,
                "{restart:?}"
            );
            scene.outdated.retain(|pod| !restart.contains(pod));
        }
        assert_eq!(scene.plan(), Default::default());
    }
}

#[test]
fn only_the_rack_that_is_already_out_may_be_disturbed() {
    let scenes = [
        (Scene { down: vec![(3, 60)], ..Scene::new() }, "n3 has a drive that is down"),
        (Scene { incomplete: vec![3], ..Scene::new() }, "n3 has shards that await repair"),
        (Scene { drained: vec![3], ..Scene::new() }, "n3 has been drained, and is not yet uncordoned"),
    ];
    for (scene, reason) in scenes {
        let mut scene = scene.outdated();
        let Summary { restart, exempt, blocked_by } = scene.plan();
        assert!(
            !restart.is_empty() && restart.iter().all(|(_, node)| node == "n2" || node == "n3"),
            "{restart:?}"
        );
        assert_eq!([exempt, blocked_by], ["n2 n3", reason]);
        scene.incomplete.push(7);
        let Summary { restart, exempt, .. } = scene.plan();
        assert_eq!((restart, exempt), Default::default());
    }
    let crowded = Scene { members: vec![0, 1, 2], drained: vec![1], ..Scene::new() };
    assert_eq!(crowded.plan().exempt, "n1", "the rack's other member is needed for a quorum");
}

#[test]
fn a_node_that_a_cloud_would_delete_or_whose_tier_is_in_use_is_undrainable_whatever_else_is_allowed() {
    let mut observed = Scene { drained: vec![3], ..Scene::new() }.observe();
    let mut edit = |name: &str, change: Value| {
        let node = Arc::make_mut(observed.fleet.nodes.get_mut(name).unwrap());
        k8s_openapi::DeepMerge::merge_from(node, serde_json::from_value(change).unwrap());
    };
    edit("n2", json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}}));
    edit("n3", json!({"metadata": {"labels": {"cloud.google.com/gke-nodepool": "p"}}}));
    edit("n5", json!({"metadata": {"labels": {"eks.amazonaws.com/nodegroup": "g"}}}));
    edit(
        "n6",
        json!({"spec": {"taints": [{"key": "DeletionCandidateOfClusterAutoscaler", "effect": "PreferNoSchedule"}]}}),
    );
    let caches = [cache_report("n0", false), cache_report("n7", true)];
    let plan = disruption::plan(&observed.fleet, &observed.etcd.members, observed.view.as_deref(), &caches);
    assert_eq!(Vec::from_iter(plan.undrainable), ["n2", "n3", "n5", "n7"]);
    assert!(plan.exempt.is_empty());
    assert_eq!(
        ["n2", "n3", "n5", "n6", "deleted"].map(|node| observed.fleet.is_leaving(node)),
        [true, true, false, false, true]
    );
    assert_eq!(observed.etcd.next(&cluster(json!([])), &observed.fleet).members[1].node, "n6");
}

#[test]
fn a_node_whose_tier_was_in_use_stays_undrainable_while_it_has_no_client_pod() {
    let guard = json!({
        "metadata": {"labels": {COMPONENT_LABEL: Guard.name(), TIER_LABEL: "true"}},
        "spec": {"nodeName": "n7", "containers": []},
    });
    let nodes = Scene::new().observe().fleet.nodes.into_values().collect();
    let fleet = Fleet::new(
        NOW_S,
        nodes,
        Default::default(),
        vec![serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(guard).unwrap()],
    );
    assert_eq!(Vec::from_iter(disruption::plan(&fleet, &[], None, &[]).undrainable), ["n7"]);
}

#[test]
fn nothing_is_disturbed_and_local_tiers_are_still_undrainable_while_the_domains_are_unknown() {
    let mut observed = Scene::new().outdated().observe();
    observed.fleet.domains.clear();
    let report = cache_report("n7", true);
    for view in [observed.view.as_deref(), None] {
        let plan =
            disruption::plan(&observed.fleet, &observed.etcd.members, view, std::slice::from_ref(&report));
        assert!(plan.restart.is_empty() && plan.exempt.is_empty() && plan.blocked_by.is_some());
        assert_eq!(plan.guarded.len(), 8);
        assert_eq!(Vec::from_iter(plan.undrainable), ["n7"]);
    }

    let guards = observed.fleet.pods_of(Guard).cloned().collect();
    let fleet = Fleet::new(NOW_S, observed.fleet.nodes.into_values().collect(), Default::default(), guards);
    assert_eq!(disruption::plan(&fleet, &[], None, &[]).guarded.len(), 8);
}

#[test]
fn the_archive_is_erased_only_if_it_passed_its_check_up_to_the_deletion() {
    let mut cluster = cluster(json!([]));
    let erases = |cluster: &mut StorageCluster, check| {
        let mut observed = Scene::new().observe();
        Arc::make_mut(&mut Arc::make_mut(observed.view.as_mut().unwrap()).nodes[0]).archive = check;
        cluster.status = Some(status::plan(cluster, protection(cluster).unwrap(), observed));
        spec::owns_archive(cluster)
    };
    let checks = [Some(Ok(())), None, Some(Err("claimed".to_owned())), Some(Ok(()))];
    assert_eq!(checks.map(|check| erases(&mut cluster, check)), [true, false, false, true]);
    cluster.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH.into());
    assert!(erases(&mut cluster, None));
}

#[test]
fn a_member_is_replaced_when_it_is_overdue_or_drained_and_the_others_can_spare_it() {
    let with = |down: &[(usize, i64)], drain| Scene { down: down.into(), ..Scene::new() }.next_members(drain);
    assert_eq!(with(&[(2, 500)], json!([])), "n0 n2 n4");
    assert_eq!(with(&[(2, 700)], json!([])), "n0 n3 n4");
    assert_eq!(with(&[(2, 700), (4, 700)], json!([])), "n0 n2 n4");
    assert_eq!(with(&[], json!([{"node": "n2"}, {"node": "n3"}])), "n0 n6 n4");
    assert_eq!(with(&[], json!([{"node": "n2", "path": "/dev/nvme0n1"}])), "n0 n2 n4");
    assert_eq!(with(&[(4, 5)], json!([{"node": "n2"}])), "n0 n2 n4");
}

#[test]
fn a_reset_needs_a_lost_quorum_and_the_current_token() {
    let mut cluster = cluster(json!([]));
    let outage = |cluster: &mut StorageCluster, since_s| {
        let mut ready = conditions::condition("Ready", Err(Reason::NoQuorum.with("")), None, &[]);
        ready.last_transition_time.0 = Timestamp::from_second(since_s).unwrap();
        cluster.status = Some(ClusterStatus { conditions: vec![ready], ..ClusterStatus::default() });
    };
    outage(&mut cluster, NOW_S - 9);
    let token = members::reset_token(&cluster, 0).unwrap();
    cluster.annotations_mut().insert(members::RESET_ANNOTATION.into(), token);
    let whole = Scene::new().observe();
    let broken = Scene { down: vec![(2, 9), (4, 9)], ..Scene::new() }.observe();
    assert_eq!(whole.etcd.next(&cluster, &whole.fleet).resets, 0);
    let reset = broken.etcd.next(&cluster, &broken.fleet);
    assert!(
        reset.founding
            && reset.chosen_s == NOW_S
            && reset.members.iter().all(|member| broken.fleet.is_in_reach(&member.node))
    );
    assert_eq!(reset.next(&cluster, &broken.fleet).resets, 1);
    outage(&mut cluster, NOW_S);
    assert_eq!(broken.etcd.next(&cluster, &broken.fleet).resets, 0, "it was for an earlier outage");
}

#[test]
fn a_lost_quorum_does_not_spread_a_broken_image() {
    let mut scene = Scene { is_stalled: true, ..Scene::new() }.outdated();
    assert!(scene.plan().restart.len() > 8);
    scene.outdated.remove(&(Storage, "n0".into()));
    assert_eq!(scene.plan().restart, []);
}

#[test]
fn status_is_true_and_small_with_thousands_of_drives() {
    let cluster = cluster(json!([]));
    let status = |scene: Scene| status::plan(&cluster, protection(&cluster).unwrap(), scene.observe());
    assert_eq!(status(Scene::new()).can_lose.unwrap(), "1 rack");
    assert_eq!(status(Scene { members: vec![0, 1, 2], ..Scene::new() }).can_lose.unwrap(), "0 racks");
    let large = status(Scene { drives: 260, down: vec![(6, 60), (7, 60)], ..Scene::new() });
    assert_eq!(
        [large.health.clone(), large.drives.clone(), large.can_lose.clone()].map(Option::unwrap),
        ["Degraded", "1560/2080", "0 racks"]
    );
    assert!(large.drive_states["Away"] == 520 && json!(large).to_string().len() < 16_000);
}
