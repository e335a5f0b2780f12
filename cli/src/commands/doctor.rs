//! `millrace doctor`: checks this machine, or each node of a cluster.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use millrace_core::sizes::Sizes;
use millrace_diagnostics::{Finding, Level, machine::Machine, network};
use millrace_transport::{peers::Mode, rdma};

use crate::{
    options::{location::Location, pod},
    output::Output,
};

const IO_TIMEOUT: Duration = Duration::from_secs(10);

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
    pub transport: Mode,
    /// On this machine: the DSCP to measure RDMA with [default: the device's]
    #[arg(long, env = "MILLRACE_DSCP", value_parser = clap::value_parser!(u8).range(1..64))]
    dscp: Option<u8>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    location: Location,
}

/// A finding's line, and its fix beneath its message.
fn text(Finding { node, check, level, message, fix }: &Finding) -> String {
    let gap = if node.is_empty() { "" } else { "  " };
    let level = format!("{level:?}");
    let start = format!("{node}{gap}{level:8} {check:12} ");
    let indent = " ".repeat(start.len());
    let fix = fix.as_ref().map(|fix| format!("{indent}fix: {fix}\n")).unwrap_or_default();
    format!("{start}{message}\n{fix}")
}

impl Doctor {
    async fn examine_network(&self, machine: &Machine) -> Vec<Finding> {
        if self.location.is_remote() {
            let reason = "give --state DIR for a local pool, or --cluster NAME for one in Kubernetes";
            return vec![Finding::skipped("network", reason)];
        }
        if let Some(dscp) = self.dscp {
            rdma::set_dscp(dscp);
        }
        match self.location.connect_over(self.transport, IO_TIMEOUT).await {
            Ok(pool) => network::examine(&pool, machine.wants_rdma()).await,
            Err(error) => vec![Finding::error(
                "network",
                format!("{error:#}"),
                "see `millrace status`, and check DNS and the way to the metadata port",
            )],
        }
    }

    async fn examine_this_machine(&self) -> Vec<Finding> {
        let machine = Machine {
            root: "/".into(),
            kubelet_dir: (!pod::is_in_pod()).then(|| self.kubelet_dir.clone()),
            cache_dir: self.cache_dir.clone(),
            may_use_rdma: self.transport != Mode::Tcp,
            sizes: Sizes::current(),
        };
        let mut findings = machine.examine();
        findings.extend(self.examine_network(&machine).await);
        findings
    }

    pub async fn run(self) -> Result<()> {
        let means_cluster = self.location.names_kubernetes() || !self.node.is_empty();
        let findings = if self.location.is_remote() && means_cluster {
            let cluster = self.location.cluster().await?;
            millrace_plugin::doctor::examine(&cluster, &self.node, |node| eprintln!("checking {node}"))
                .await?
        } else {
            self.examine_this_machine().await
        };

        self.output.show(&findings, || findings.iter().map(text).collect())?;
        let errors = findings.iter().filter(|finding| finding.level == Level::Error).count();
        ensure!(errors == 0, "errors found: {errors}");
        Ok(())
    }
}
