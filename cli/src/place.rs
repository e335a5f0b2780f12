//! Which pool a command is for: a local one, that of the pod that it runs in, or one that `kubectl` reaches.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use millrace_admin::connection::Seed;
use millrace_client::pool::PoolClient;
use millrace_local::StateDir;
use millrace_transport::{keys::Keys, peers::Mode};

use crate::kubectl::Kubectl;

fn from_pod(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name}, which Millrace's pods have"))
}

pub fn is_in_pod() -> bool {
    from_pod("MILLRACE_KEYS").is_ok()
}

pub fn pod_keys() -> Result<Keys> {
    Ok(Keys::load(from_pod("MILLRACE_KEYS")?.as_ref())?)
}

#[derive(Args)]
pub struct Place {
    /// A local pool's folder [default: the pool in Kubernetes]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub state: Option<PathBuf>,
    #[command(flatten)]
    pub kubectl: Kubectl,
}

impl Place {
    /// `None` if `connect` reaches the pool.
    pub fn remote(&self) -> Option<&Kubectl> {
        (self.state.is_none() && !is_in_pod()).then_some(&self.kubectl)
    }

    /// Whether the user has said that Kubernetes is meant, and not merely left out --state.
    pub fn names_kubernetes(&self) -> bool {
        let is_plugin = std::env::args_os()
            .next()
            .is_some_and(|program| Path::new(&program).ends_with("kubectl-millrace"));
        is_plugin
            || self.kubectl.cluster.is_some()
            || self.kubectl.context.is_some()
            || self.kubectl.kubeconfig.is_some()
    }

    pub async fn connect_over(&self, transport: Mode, io_timeout: Duration) -> Result<Arc<PoolClient>> {
        match self.state.clone() {
            Some(state) => StateDir(state).connect(transport, io_timeout).await,
            None => Ok(PoolClient::connect(
                Seed::Name(from_pod("MILLRACE_SEED")?),
                &pod_keys()?.identity(),
                transport,
                io_timeout,
            )
            .await?),
        }
    }

    pub async fn connect(&self, io_timeout: Duration) -> Result<Arc<PoolClient>> {
        self.connect_over(Mode::Tcp, io_timeout).await
    }
}

/// What a local pool's mounts have as their source, before the volume's name, and offer their metrics under.
pub fn local_name(pool: &PoolClient) -> String {
    format!("millrace-{:.8}", pool.view().map.pool.uuid.to_string())
}
