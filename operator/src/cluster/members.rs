//! Keeping etcd's members on nodes that work. The operator only chooses nodes; each member then does its own
//! joining, as `millrace_engine::etcd::bootstrap` describes.
//!
//! One member is replaced at a time, and only while the others have a quorum. Without a quorum nothing changes, unless
//! an administrator asks for a reset, which founds an empty etcd.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use millrace_crds::cluster::{ClusterStatus, MetadataMember, StorageCluster};

use super::{
    fleet::Fleet,
    labels::Component::{Etcd, Storage},
    placement::member_on,
};
use crate::{
    kube::{
        conditions::{Reason, has_reason},
        digest, nodes, pods,
    },
    pool::spec::{drains_node, has_moved},
};

/// The annotation with which an administrator asks for a reset. Its value must be the [`reset_token`].
pub const RESET_ANNOTATION: &str = "millrace.dev/reset-metadata";

/// What the status records of etcd. A choice is acted on only once it has been read back from there, so that
/// it is made just once.
#[derive(Clone, Default)]
pub struct EtcdChoice {
    /// It is empty for a pool on PostgreSQL, and until the first choice.
    pub members: Vec<MetadataMember>,
    /// When the members last changed, in seconds since the Unix epoch. Every change raises it.
    pub chosen_s: i64,
    /// Whether the members may start an empty etcd.
    pub founding: bool,
    pub resets: i32,
}

impl EtcdChoice {
    pub fn recorded_in(status: &ClusterStatus) -> Self {
        Self {
            members: status.metadata_members.clone(),
            chosen_s: status.metadata_chosen_at,
            founding: status.metadata_founding,
            resets: status.metadata_resets,
        }
    }

    /// How many members are ready.
    pub fn ready(&self, fleet: &Fleet) -> usize {
        self.members.iter().filter(|member| fleet.is_ready(Etcd, &member.node)).count()
    }

    pub fn includes(&self, node: &str) -> bool {
        self.members.iter().any(|member| member.node == node)
    }

    /// Whether most members are ready. With no members, none is lacking.
    pub fn has_quorum(&self, fleet: &Fleet) -> bool {
        self.members.is_empty() || self.ready(fleet) >= majority(self.members.len())
    }

    /// The choice that should follow this one, which is usually the same.
    pub fn next(&self, cluster: &StorageCluster, fleet: &Fleet) -> Self {
        let mut next = self.clone();
        if has_moved(cluster) {
            // An outdated storage pod that restarts still asks etcd where the metadata is.
            let is_done_with = fleet
                .pods_of(Storage)
                .all(|pod| !fleet.is_outdated(pod) || !fleet.is_in_reach(pods::node(pod)));
            return if is_done_with { Self::default() } else { next };
        }
        if self.has_quorum(fleet) {
            next.members = change_one(cluster, fleet, &self.members);
            next.founding = false;
        } else if self.is_reset_requested(cluster) {
            next.members = choose_again(cluster, fleet, &self.members);
            next.founding = true;
            next.resets = self.resets + 1;
        }

        debug_assert_eq!(next.members.len(), self.members.len(), "the nodes' label has the member count");
        if next.members != self.members {
            next.chosen_s = fleet.now_s.max(self.chosen_s + 1);
        }
        next
    }

    fn is_reset_requested(&self, cluster: &StorageCluster) -> bool {
        let given = cluster.annotations().get(RESET_ANNOTATION);
        reset_token(cluster, self.resets).is_some_and(|token| given == Some(&token))
    }
}

/// A name for one founding of etcd, which is new for each object and each reset.
pub fn founding_token(cluster: &StorageCluster, resets: i32) -> String {
    digest(&format!("{}/{resets}", cluster.uid().unwrap_or_default()))
}

/// What a reset must be asked for with, once the status shows a lost quorum. It is valid for one outage and one reset,
/// so that an annotation that is left behind does nothing.
pub fn reset_token(cluster: &StorageCluster, resets: i32) -> Option<String> {
    let conditions = &cluster.status.as_ref()?.conditions;
    let outage = conditions.iter().find(|condition| has_reason(condition, &[Reason::NoQuorum]))?;
    let began_s = outage.last_transition_time.0.as_second();
    Some(digest(&format!("{}/{began_s}", founding_token(cluster, resets))))
}

pub fn majority(members: usize) -> usize {
    members / 2 + 1
}

/// A member to replace the one on the node `old`. It is on the ready storage node whose failure domain has the fewest
/// other members.
fn successor(
    cluster: &StorageCluster,
    fleet: &Fleet,
    members: &[MetadataMember],
    old: &str,
) -> Option<MetadataMember> {
    let is_free = |node: &Node| {
        let name = node.name_any();
        let is_usable = fleet.is_storage_node(&name) && nodes::is_ready(node) && !nodes::is_cordoned(node);
        is_usable && !drains_node(cluster, &name) && members.iter().all(|member| member.node != name)
    };
    let neighbours = |new: &MetadataMember| {
        let others = members.iter().filter(|member| member.node != old);
        others.filter(|member| fleet.domains.get(&member.node) == fleet.domains.get(&new.node)).count()
    };
    fleet
        .nodes
        .values()
        .filter(|node| is_free(node))
        .filter_map(|node| member_on(node))
        .min_by_key(neighbours)
}

/// The members, with the first that needs it changed.
fn change_one(cluster: &StorageCluster, fleet: &Fleet, members: &[MetadataMember]) -> Vec<MetadataMember> {
    let mut changed = members.to_vec();
    for member in &mut changed {
        if let Some(new) = replacement(cluster, fleet, members, member) {
            *member = new;
            break;
        }
    }
    changed
}

/// What should take a member's place, if anything: a member on another node, or the same one at its node's new address.
fn replacement(
    cluster: &StorageCluster,
    fleet: &Fleet,
    members: &[MetadataMember],
    member: &MetadataMember,
) -> Option<MetadataMember> {
    let others = members.iter().filter(|other| *other != member);
    let others_ready_since: Vec<i64> = others
        .filter_map(|other| fleet.pod(Etcd, &other.node).map(pods::readiness))
        .filter_map(|readiness| readiness.is_ready.then_some(readiness.since_s))
        .collect();
    if others_ready_since.len() < majority(members.len()) {
        return None;
    }
    let Some(node) = fleet.nodes.get(&member.node) else {
        return successor(cluster, fleet, members, &member.node);
    };

    let delay_s =
        cluster.spec.repair.rebuild_delay.duration().map_or(i64::MAX, |delay| delay.as_secs() as i64);
    let is_overdue = down_since(fleet, node).is_some_and(|down_s| {
        // After a power cut, the last to boot is not late by the length of the cut.
        let missed_since_s = others_ready_since.iter().copied().fold(down_s, i64::max);
        fleet.now_s - missed_since_s > delay_s
    });
    let must_leave =
        !fleet.is_storage_node(&member.node) || drains_node(cluster, &member.node) || nodes::is_leaving(node);
    let are_all_others_ready = others_ready_since.len() + 1 == members.len();

    if is_overdue || (must_leave && are_all_others_ready) {
        successor(cluster, fleet, members, &member.node)
    } else {
        member_on(node).filter(|current| current != member)
    }
}

/// When the member on a node went down, in seconds since the Unix epoch. With no pod, the node's state counts.
fn down_since(fleet: &Fleet, node: &Node) -> Option<i64> {
    match fleet.pod(Etcd, &node.name_any()).map(pods::readiness) {
        Some(readiness) => (!readiness.is_ready).then_some(readiness.since_s),
        None => nodes::down_since(node),
    }
}

/// The members for a reset. Those whose nodes are down make way, where there are other nodes.
fn choose_again(cluster: &StorageCluster, fleet: &Fleet, members: &[MetadataMember]) -> Vec<MetadataMember> {
    let mut members = members.to_vec();
    for index in 0..members.len() {
        let old = &members[index].node;
        let kept = fleet.nodes.get(old).filter(|node| nodes::is_ready(node)).and_then(|node| member_on(node));
        if let Some(member) = kept.or_else(|| successor(cluster, fleet, &members, old)) {
            members[index] = member;
        }
    }
    members
}
