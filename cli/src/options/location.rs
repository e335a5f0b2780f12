//! Which pool a command is for: a local one, that of the pod that it runs in, or one in a Kubernetes cluster.
//!
//! The first two are connected to directly. For the third, the plugin runs the same command again in a storage pod.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{Args, ValueHint};
use millrace_client::pool::PoolClient;
use millrace_local::StateDir;
use millrace_plugin::{Cluster, Settings};
use millrace_transport::peers::Mode;

use super::pod;

/// How long a command that only reports waits for the pool.
pub const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a command that maintains the pool waits for any one call.
pub const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(next_help_heading = "In Kubernetes")]
struct Kubernetes {
    /// The StorageCluster, if there are several
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    cluster: Option<String>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    context: Option<String>,
    /// The kubeconfig file
    #[arg(long, value_name = "FILE", conflicts_with = "state")]
    kubeconfig: Option<PathBuf>,
    /// Where the chart is installed
    #[arg(long, value_name = "NAME", env = "MILLRACE_NAMESPACE", default_value = "millrace-system")]
    system_namespace: String,
}

#[derive(Args)]
pub struct Location {
    /// A local pool's folder [default: the pool in Kubernetes]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state: Option<PathBuf>,
    #[command(flatten)]
    kubernetes: Kubernetes,
}

impl Location {
    /// The folder of the pool, if it is a local one.
    pub fn state_dir(&self) -> Option<StateDir> {
        self.state.clone().map(StateDir)
    }

    pub fn is_local(&self) -> bool {
        self.state.is_some()
    }

    /// Whether the pool can be reached only through Kubernetes.
    pub fn is_remote(&self) -> bool {
        !self.is_local() && !pod::is_in_pod()
    }

    /// Whether the user has said that Kubernetes is meant, and not merely left out --state.
    pub fn names_kubernetes(&self) -> bool {
        let Kubernetes { cluster, context, kubeconfig, .. } = &self.kubernetes;
        let is_plugin = std::env::args_os()
            .next()
            .is_some_and(|program| Path::new(&program).ends_with("kubectl-millrace"));
        is_plugin || cluster.is_some() || context.is_some() || kubeconfig.is_some()
    }

    /// The Kubernetes cluster that the flags and the kubeconfig name.
    pub async fn cluster(&self) -> Result<Cluster> {
        let Kubernetes { cluster, context, kubeconfig, system_namespace } = &self.kubernetes;
        let settings = Settings {
            kubeconfig: kubeconfig.clone(),
            context: context.clone(),
            system_namespace: system_namespace.clone(),
            storage_cluster: cluster.clone(),
        };
        Cluster::connect(settings).await
    }

    /// The cluster in which to change a pool, or `None` if [`Self::connect`] reaches the pool. A change must not reach
    /// Kubernetes just because --state was left out, so this fails unless the user has said so.
    pub async fn cluster_to_change(&self) -> Result<Option<Cluster>> {
        if !self.is_remote() {
            return Ok(None);
        }
        ensure!(self.names_kubernetes(), "say where: --state DIR, or --cluster NAME");
        Ok(Some(self.cluster().await?))
    }

    /// Connects to a pool that is not remote.
    pub async fn connect_over(&self, transport: Mode, io_timeout: Duration) -> Result<Arc<PoolClient>> {
        match self.state_dir() {
            Some(state) => state.connect(transport, io_timeout).await,
            None => {
                Ok(PoolClient::connect(pod::seed()?, &pod::keys()?.identity(), transport, io_timeout).await?)
            }
        }
    }

    /// Connects over TCP to a pool that is not remote.
    pub async fn connect(&self, io_timeout: Duration) -> Result<Arc<PoolClient>> {
        self.connect_over(Mode::Tcp, io_timeout).await
    }
}
