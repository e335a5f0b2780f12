//! `millrace doctor`: checking one machine, or each node of a cluster from inside its pod.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use millrace_diagnostics::{Finding, Level, machine::Machine, network};
use millrace_transport::{peers::Mode, rdma, rdma::ports};

use crate::{
    kubectl::{Kubectl, Pod},
    output::Output,
    place::{Place, is_in_pod},
};

const PATIENCE: Duration = Duration::from_secs(10);
const NODE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct Doctor {
    /// Only this node of the cluster; can be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    node: Vec<String>,
    /// On this machine: the kubelet's folder
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// On this machine: where Datasets are staged
    #[arg(long, value_name = "DIR", default_value = "/var/lib/millrace/cache")]
    cache_dir: PathBuf,
    /// On this machine: how to reach the drives: Auto, RDMA or TCP
    #[arg(long, env = "MILLRACE_TRANSPORT", default_value = "Auto")]
    transport: Mode,
    /// On this machine: the DSCP to measure RDMA with [default: the device's]
    #[arg(long, env = "MILLRACE_DSCP", value_parser = clap::value_parser!(u8).range(1..64))]
    dscp: Option<u8>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    place: Place,
}

/// The plugin's container starts only if its mounts can reach the host.
fn propagation(plugin: Option<&Pod>) -> Finding {
    match plugin {
        Some(pod) if pod.is_ready => Finding::ok(
            "propagation",
            "the CSI plugin is registered, and its mounts are shared with the host",
        ),
        Some(pod) => Finding::error(
            "propagation",
            format!("the CSI plugin {} is not ready: {}", pod.name, pod.trouble),
            "set the chart's csi.kubeletDir to the kubelet's --root-dir, and on the node run `mount --make-rshared /`",
        ),
        None => Finding::warning(
            "propagation",
            "no CSI plugin runs here, so pods cannot mount",
            "widen the chart's csi.nodeSelector or csi.tolerations",
        ),
    }
}

impl Doctor {
    async fn here(&self) -> Vec<Finding> {
        let machine = Machine {
            root: "/".into(),
            kubelet_dir: (!is_in_pod()).then(|| self.kubelet_dir.clone()),
            cache_dir: self.cache_dir.clone(),
            may_use_rdma: self.transport != Mode::Tcp,
        };
        let mut findings = machine.examine();
        if self.place.remote().is_some() {
            findings.push(Finding::skipped(
                "network",
                "give --state DIR for a local pool, or --cluster NAME for one in Kubernetes",
            ));
            return findings;
        }
        self.dscp.into_iter().for_each(rdma::set_dscp);
        let wants_rdma = machine.may_use_rdma && !ports::all(&machine.root).is_empty();
        match self.place.connect_over(self.transport, PATIENCE).await {
            Ok(pool) => findings.extend(network::examine(&pool, wants_rdma).await),
            Err(error) => findings.push(Finding::error(
                "network",
                format!("{error:#}"),
                "see `millrace status`, and check DNS and the way to the metadata port",
            )),
        }
        findings
    }

    /// One node at a time, so that their measurements do not share links.
    async fn everywhere(&self, kubectl: &Kubectl) -> Result<Vec<Finding>> {
        let storage = kubectl.storage_pods().await?;
        let mut clients = kubectl.pods("client").await.unwrap_or_default();
        let plugins = kubectl.pods("csi").await.unwrap_or_default();
        clients.retain(|pod| pod.cluster == storage[0].cluster);
        let mut nodes: BTreeMap<&String, &Pod> = storage
            .iter()
            .chain(&clients)
            .filter(|pod| !pod.node.is_empty())
            .map(|pod| (&pod.node, pod))
            .collect();
        for name in &self.node {
            ensure!(nodes.contains_key(name), "no storage or client pod is on a node named {name}");
        }
        nodes.retain(|name, _| self.node.is_empty() || self.node.contains(name));
        let mut findings = Vec::new();
        for (node, pod) in nodes {
            eprintln!("checking {node}");
            let mut own: Vec<Finding> = kubectl.ask(pod, &["doctor", "--cache-dir=/cache"], NODE_TIMEOUT).await.unwrap_or_else(|error| {
                vec![Finding::error("pod", format!("cannot check from {} ({}): {error:#}", pod.name, pod.trouble), "see `kubectl describe` of the node and the pod; or run `millrace doctor` on the node")]
            });
            let is_client = clients.iter().any(|client| client.node == *node);
            own.retain(|finding| is_client || finding.check != "gpudirect");
            own.extend(is_client.then(|| propagation(plugins.iter().find(|plugin| plugin.node == *node))));
            findings.extend(own.into_iter().map(|finding| Finding { node: node.clone(), ..finding }));
        }
        Ok(findings)
    }

    pub async fn run(self) -> Result<()> {
        let findings =
            match self.place.remote().filter(|_| self.place.names_kubernetes() || !self.node.is_empty()) {
                Some(kubectl) => self.everywhere(kubectl).await?,
                None => self.here().await,
            };
        self.output.show(&findings, || {
            let line = |Finding { node, check, level, message, fix }: &Finding| {
                let start = format!(
                    "{node}{}{:8} {check:12} ",
                    if node.is_empty() { "" } else { "  " },
                    format!("{level:?}")
                );
                let fix =
                    fix.as_ref().map(|fix| format!("{:1$}fix: {fix}\n", "", start.len())).unwrap_or_default();
                format!("{start}{message}\n{fix}")
            };
            findings.iter().map(line).collect()
        })?;
        let errors = findings.iter().filter(|finding| finding.level == Level::Error).count();
        ensure!(errors == 0, "errors found: {errors}");
        Ok(())
    }
}
