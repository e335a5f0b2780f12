//! Keeping etcd's members on nodes that work. The operator only chooses nodes; each member then does its own
//! joining, as `millrace_engine::etcd::bootstrap` describes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use millrace_crds::cluster::{MetadataMember, StorageCluster};

use super::{fleet::Fleet, objects::ETCD};
use crate::{api::digest, nodes, pods};

pub const NO_QUORUM: &str = "NoQuorum";
pub const RESET_ANNOTATION: &str = "millrace.dev/reset-metadata";

/// What the status records of etcd. A choice is acted on only once it has been read back from there, so that
/// it is made just once.
#[derive(Clone, Default)]
pub struct Choice {
    pub members: Vec<MetadataMember>,
    pub chosen_s: i64,
    pub founding: bool,
    pub resets: i32,
}

impl Choice {
    pub fn ready(&self, fleet: &Fleet) -> usize {
        self.members.iter().filter(|member| fleet.is_ready(ETCD, &member.node)).count()
    }

    pub fn includes(&self, node: &str) -> bool {
        self.members.iter().any(|member| member.node == node)
    }

    /// A cluster on PostgreSQL has no members, and so lacks none.
    pub fn has_quorum(&self, fleet: &Fleet) -> bool {
        self.members.is_empty() || self.ready(fleet) >= majority(self.members.len())
    }

    pub fn next(&self, cluster: &StorageCluster, fleet: &Fleet) -> Self {
        let mut next = self.clone();
        if self.has_quorum(fleet) {
            next.members = mend(cluster, fleet, &self.members);
            next.founding = false;
        } else if reset_token(cluster, self.resets)
            .is_some_and(|token| cluster.annotations().get(RESET_ANNOTATION) == Some(&token))
        {
            next.members = choose_again(cluster, fleet, &self.members);
            next.founding = true;
            next.resets = self.resets + 1;
        }
        if next.members != self.members {
            next.chosen_s = fleet.now_s.max(self.chosen_s + 1);
        }
        next
    }
}

pub fn founding_token(cluster: &StorageCluster, resets: i32) -> String {
    digest(&format!("{}/{resets}", cluster.uid().unwrap_or_default()))
}

/// What a reset must be asked for with. It holds for one outage and one reset, so that an annotation that is
/// left behind does nothing.
pub fn reset_token(cluster: &StorageCluster, resets: i32) -> Option<String> {
    let outage =
        cluster.status.as_ref()?.conditions.iter().find(|condition| condition.reason == NO_QUORUM)?;
    Some(digest(&format!(
        "{}/{}",
        founding_token(cluster, resets),
        outage.last_transition_time.0.as_second()
    )))
}

pub fn is_drained(cluster: &StorageCluster, node: &str) -> bool {
    cluster.spec.drain.iter().any(|drain| drain.node == node && drain.path.is_none())
}

pub fn majority(members: usize) -> usize {
    members / 2 + 1
}

/// The ready storage node whose failure domain has the fewest other members.
fn successor(
    cluster: &StorageCluster,
    fleet: &Fleet,
    members: &[MetadataMember],
    old: &str,
) -> Option<MetadataMember> {
    let is_free = |node: &&Arc<Node>| {
        let name = node.name_any();
        fleet.domains.contains_key(&name)
            && nodes::is_ready(node)
            && !nodes::is_cordoned(node)
            && !is_drained(cluster, &name)
            && members.iter().all(|member| member.node != name)
    };
    let crowding = |new: &MetadataMember| {
        members
            .iter()
            .filter(|member| {
                member.node != old && fleet.domains.get(&member.node) == fleet.domains.get(&new.node)
            })
            .count()
    };
    fleet
        .nodes
        .values()
        .filter(is_free)
        .filter_map(|node| super::placement::member_on(node))
        .min_by_key(crowding)
}

/// The members with at most one changed, and only while the others hold a quorum.
fn mend(cluster: &StorageCluster, fleet: &Fleet, members: &[MetadataMember]) -> Vec<MetadataMember> {
    let delay_s =
        cluster.spec.repair.rebuild_delay.duration().map_or(i64::MAX, |delay| delay.as_secs() as i64);
    let readiness = |member: &MetadataMember| fleet.pod(ETCD, &member.node).map(pods::readiness);
    let mut mended = members.to_vec();
    for (index, member) in members.iter().enumerate() {
        let others = members.iter().filter(|other| *other != member).filter_map(readiness);
        let ready_since: Vec<i64> =
            others.filter_map(|(is_ready, since_s)| is_ready.then_some(since_s)).collect();
        if ready_since.len() < majority(members.len()) {
            continue;
        }
        let node = fleet.nodes.get(&member.node);
        let down_since = match readiness(member) {
            Some((is_ready, since_s)) => (!is_ready).then_some(since_s),
            None => node.and_then(|node| nodes::down_since(node)),
        };
        // After a power cut, the last to boot is not late by the length of the cut.
        let is_overdue = down_since.is_some_and(|since_s| {
            fleet.now_s - ready_since.iter().fold(since_s, |a, b| a.max(*b)) > delay_s
        });
        let is_leaving = !fleet.domains.contains_key(&member.node)
            || is_drained(cluster, &member.node)
            || fleet.is_leaving(&member.node);
        let change = if node.is_none() || is_overdue || (is_leaving && ready_since.len() + 1 == members.len())
        {
            successor(cluster, fleet, members, &member.node)
        } else {
            node.and_then(|node| super::placement::member_on(node)).filter(|now| now != member)
        };
        if let Some(change) = change {
            mended[index] = change;
            break;
        }
    }
    mended
}

/// For a reset: the members whose nodes are down make way, where there are others.
fn choose_again(cluster: &StorageCluster, fleet: &Fleet, members: &[MetadataMember]) -> Vec<MetadataMember> {
    let mut members = members.to_vec();
    for index in 0..members.len() {
        let kept = fleet
            .nodes
            .get(&members[index].node)
            .filter(|node| nodes::is_ready(node))
            .and_then(|node| super::placement::member_on(node));
        if let Some(member) = kept.or_else(|| successor(cluster, fleet, &members, &members[index].node)) {
            members[index] = member;
        }
    }
    members
}
