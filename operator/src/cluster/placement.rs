//! Which nodes hold the pool, and which of them run etcd.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use millrace_crds::cluster::{DRIVE_DOMAIN, MetadataMember, NODE_DOMAIN, StorageCluster, StorageSet};

use super::names::PORT_COUNT;
use crate::nodes;

/// Each storage node's failure domain, by the node's name.
pub type Domains = BTreeMap<String, String>;

/// The label of a node that is one of the cluster's storage nodes. A NoSchedule taint keeps a node from becoming one,
/// and does not make it stop being one.
pub fn storage_label(cluster: &StorageCluster) -> String {
    format!("storage.millrace.dev/{}", cluster.name_any())
}

pub fn is_in_set(cluster: &StorageCluster, set: &StorageSet, node: &Node) -> bool {
    match node.labels().contains_key(&storage_label(cluster)) {
        true => nodes::may_stay(node, &set.node_selector, &set.tolerations),
        false => nodes::is_selected(node, &set.node_selector, &set.tolerations),
    }
}

pub fn storage_nodes(cluster: &StorageCluster, nodes: &[Arc<Node>]) -> Result<Domains, String> {
    let mut domains = Domains::new();
    let label = &cluster.spec.protection.failure_domain;
    for set in &cluster.spec.storage {
        for node in nodes.iter().filter(|node| is_in_set(cluster, set, node)) {
            let name = node.name_any();
            let domain = match label.as_str() {
                NODE_DOMAIN | DRIVE_DOMAIN => Some(&name),
                _ => node.labels().get(label),
            };
            let domain = domain.ok_or_else(|| {
                format!(
                    "the storage node {name} has no label {label}, which is spec.protection.failureDomain"
                )
            })?;
            if domains.insert(name.clone(), domain.clone()).is_some() {
                return Err(format!(
                    "the node {name} is in two sets of spec.storage: make their nodeSelectors disjoint"
                ));
            }
        }
    }
    if domains.is_empty() {
        return Err(
            "no node matches a nodeSelector of spec.storage and has only taints that it tolerates".into()
        );
    }
    Ok(domains)
}

pub fn member_on(node: &Node) -> Option<MetadataMember> {
    Some(MetadataMember { node: node.name_any(), address: nodes::internal_address(node)?.into() })
}

/// An older cluster that has some of the same ports on some of the same nodes.
pub fn port_clash(
    cluster: &StorageCluster,
    all: &[Arc<StorageCluster>],
    nodes: &[Arc<Node>],
) -> Option<String> {
    let hosts = |cluster: &StorageCluster| -> BTreeSet<String> {
        let sets = cluster.spec.storage.iter().map(|set| (&set.node_selector, &set.tolerations));
        let sets = sets.chain([(&cluster.spec.clients.node_selector, &cluster.spec.clients.tolerations)]);
        sets.flat_map(|(selector, tolerations)| nodes::selected(nodes, selector, tolerations))
            .map(ResourceExt::name_any)
            .collect()
    };
    let age = |cluster: &StorageCluster| (cluster.creation_timestamp(), cluster.name_any());
    let overlaps = |other: &&Arc<StorageCluster>| {
        (other.spec.network.port - cluster.spec.network.port).abs() < PORT_COUNT
    };
    let other = all
        .iter()
        .filter(overlaps)
        .find(|other| age(other) < age(cluster) && !hosts(other).is_disjoint(&hosts(cluster)))?;
    let name = other.name_any();
    let first = other.spec.network.port;
    Some(format!(
        "StorageCluster {name} has ports {first} to {} on the same nodes: delete this object, and apply it with another spec.network.port",
        first + PORT_COUNT - 1
    ))
}

/// Nodes that held this cluster's metadata before are chosen again. Otherwise the choice waits until the
/// pool could work, and spreads over failure domains.
pub fn choose_members(
    cluster: &StorageCluster,
    label: &str,
    nodes: &[Arc<Node>],
    domains: &Domains,
) -> Result<Vec<MetadataMember>, String> {
    let member = |node: &Arc<Node>| member_on(node);
    let mut earlier: Vec<_> =
        nodes.iter().filter(|node| node.labels().contains_key(label)).filter_map(member).collect();
    earlier.sort_by(|a, b| a.node.cmp(&b.node));
    if let Some(count) = nodes.iter().find_map(|node| node.labels().get(label)) {
        if *count != earlier.len().to_string() {
            return Err(format!(
                "{count} nodes held this cluster's metadata, and {} have the label {label}={count}: put it back on the others, or on their replacements",
                earlier.len()
            ));
        }
        return Ok(earlier);
    }

    let mut by_domain: BTreeMap<&String, Vec<MetadataMember>> = BTreeMap::new();
    for candidate in nodes.iter().filter(|node| nodes::is_ready(node)).filter_map(member) {
        domains
            .get(&candidate.node)
            .into_iter()
            .for_each(|domain| by_domain.entry(domain).or_default().push(candidate.clone()));
    }
    let protection = &cluster.spec.protection;
    let width = protection.data + protection.parity;
    if protection.failure_domain != DRIVE_DOMAIN && by_domain.len() < width as usize {
        let label = &protection.failure_domain;
        let found = by_domain.len();
        return Err(format!(
            "spec.protection needs ready storage nodes with {width} different values of {label}, and there are {found}"
        ));
    }
    by_domain.values_mut().for_each(|members| members.sort_by(|a, b| a.node.cmp(&b.node)));
    let mut ranked: Vec<(usize, MetadataMember)> =
        by_domain.into_values().flat_map(|members| members.into_iter().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    let by_default = [5, 3]
        .into_iter()
        .find(|&count| count <= ranked.len() && count <= 2 * protection.parity.max(1) as usize + 1)
        .unwrap_or(1);
    let count = cluster.spec.metadata.members.map_or(by_default, |count| count as usize);
    if ranked.len() < count {
        return Err(format!(
            "spec.metadata.members needs {count} ready storage nodes with IPv4 addresses, and there are {}",
            ranked.len()
        ));
    }
    Ok(ranked.into_iter().take(count).map(|(_, member)| member).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn nodes(labels: &[Value]) -> Vec<Arc<Node>> {
        let node = |(n, labels)| {
            let status = json!({"addresses": [{"type": "InternalIP", "address": format!("192.0.2.{n}")}], "conditions": [{"type": "Ready", "status": "True"}]});
            Arc::new(
                serde_json::from_value(
                    json!({"metadata": {"name": format!("n{n}"), "labels": labels}, "status": status}),
                )
                .unwrap(),
            )
        };
        labels.iter().enumerate().map(node).collect()
    }

    fn members(spec: Value, nodes: &[Arc<Node>]) -> Result<Vec<String>, String> {
        let cluster = StorageCluster::new("fast", serde_json::from_value(spec).unwrap());
        let chosen = choose_members(&cluster, "held", nodes, &storage_nodes(&cluster, nodes)?)?;
        Ok(chosen.into_iter().map(|member| member.node).collect())
    }

    #[test]
    fn members_match_the_parity_and_spread_over_domains() {
        let racks = nodes(&["a", "a", "b", "b", "c", "c"].map(|rack| json!({"rack": rack})));
        assert_eq!(members(json!({"storage": [{"name": "s"}]}), &racks).unwrap().len(), 5);
        let by_rack = json!({"storage": [{"name": "s"}], "protection": {"data": 2, "parity": 1, "failureDomain": "rack"}});
        assert_eq!(members(by_rack.clone(), &racks).unwrap(), ["n0", "n2", "n4"]);
        assert!(members(by_rack, &racks[..4]).unwrap_err().contains("3 different values of rack"));
    }

    #[test]
    fn a_no_schedule_taint_keeps_a_new_node_out_and_a_storage_node_in() {
        let cluster =
            StorageCluster::new("fast", serde_json::from_value(json!({"storage": [{"name": "s"}]})).unwrap());
        let known = json!({"storage.millrace.dev/fast": "true"});
        let mut all = nodes(&[json!({}), known.clone(), known]);
        for (node, effect) in all.iter_mut().zip(["NoSchedule", "NoSchedule", "NoExecute"]) {
            Arc::make_mut(node).spec =
                serde_json::from_value(json!({"taints": [{"key": "busy", "effect": effect}]})).unwrap();
        }
        assert_eq!(Vec::from_iter(storage_nodes(&cluster, &all).unwrap().into_keys()), ["n1"]);
    }

    #[test]
    fn earlier_members_are_adopted_and_mistakes_are_named() {
        assert!(
            members(json!({"storage": [{"name": "s"}]}), &nodes(&[json!({"held": "3"})]))
                .unwrap_err()
                .contains("put it back")
        );
        let nodes = nodes(&[json!({}), json!({"held": "1"})]);
        assert_eq!(members(json!({"storage": [{"name": "s"}]}), &nodes).unwrap(), ["n1"]);
        assert!(
            members(json!({"storage": [{"name": "s"}, {"name": "t"}]}), &nodes)
                .unwrap_err()
                .contains("two sets")
        );
        assert!(
            members(json!({"storage": [{"name": "s", "nodeSelector": {"x": "y"}}]}), &nodes)
                .unwrap_err()
                .contains("no node matches")
        );
    }
}
