//! Reading the daemons' metrics.

use super::commands::{sh, try_sh};
use crate::shell::must;

pub fn metrics_token() -> String {
    sh(
        "kubectl -n millrace-system get secret/millrace-metrics -o go-template='{{.data.token | base64decode}}'",
    )
}

/// Asks a process for `/metrics`, from another machine.
pub fn scrape(address: &str, token: &str) -> Result<String, String> {
    try_sh(&format!(
        "cluster on control busybox wget -qO- --header 'Authorization: Bearer {token}' http://{address}/metrics"
    ))
}

/// The first series of a metric of the node's client daemon. A metric appears when it is first used.
pub fn try_client_metric(node: u32, name: &str) -> Option<u64> {
    let text = must(scrape(&format!("10.200.0.{}:7403", 10 + node), &metrics_token()));
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.rsplit(' ').next()?.parse::<f64>().ok());
    value.map(|value| value as u64)
}

/// The first series of a metric, which the node's client daemon must export.
pub fn client_metric(node: u32, name: &str) -> u64 {
    try_client_metric(node, name).unwrap_or_else(|| panic!("node-{node} does not export {name}"))
}
