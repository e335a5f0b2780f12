//! The processes that run in Kubernetes. The chart and the operator write these command lines.

use std::{net::SocketAddr, os::unix::process::CommandExt, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use millrace_admin::connection::Seed;
use millrace_client_node::daemon;
use millrace_core::{ids::PoolId, size};
use millrace_crds::cluster::{DEFAULT_REBUILD_DELAY, DEFAULT_SCRUB_INTERVAL, DEFAULT_TRASH_RETENTION};
use millrace_csi::server::{NodeConfig, serve_node};
use millrace_metadata::archive::Archive;
use millrace_storage_node::{
    config::{Domain, Sources, Timing},
    node::StorageNode,
};
use millrace_target::select::Selector;
use millrace_telemetry::{access::Access, metrics};
use millrace_transport::{keys::Keys, network, peers::Mode, rdma};
use tokio_util::sync::CancellationToken;

const SECOND: Duration = Duration::from_secs(1);

pub async fn serve_probes(address: SocketAddr, access: Access) -> Result<()> {
    millrace_telemetry::serve(address, access)
        .await
        .with_context(|| format!("cannot serve metrics on {address}"))
}

/// For a process that has no tenants' figures to guard.
pub async fn serve_metrics(address: SocketAddr) -> Result<()> {
    serve_probes(address, Access::Anyone).await
}

#[derive(Args)]
struct Monitoring {
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: SocketAddr,
    /// A file that holds, or soon will, the bearer token that /metrics asks for
    #[arg(long, value_name = "PATH", default_value = "/etc/millrace/metrics/token")]
    metrics_token_file: PathBuf,
}

impl Monitoring {
    async fn serve(&self) -> Result<()> {
        serve_probes(self.metrics_address, Access::Token(self.metrics_token_file.clone())).await
    }
}

pub fn run_near_devices(transport: Mode) {
    if transport != Mode::Tcp
        && let Err(error) = rdma::ports::run_nearby()
    {
        tracing::warn!(%error, "cannot move to the NUMA node of the RDMA devices");
    }
}

#[derive(Args)]
pub struct Operator {
    /// The operator's own namespace, where each cluster's pods go
    #[arg(long)]
    namespace: String,
    /// This replica's name in the leader election
    #[arg(long)]
    identity: String,
    /// The image of the pods that it makes
    #[arg(long)]
    image: String,
    /// Their imagePullPolicy
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// Their RUST_LOG
    #[arg(long, env = "RUST_LOG", default_value = "info")]
    log_level: String,
    /// The host folder that client daemons share with the CSI plugin
    #[arg(long, value_name = "DIR")]
    run_dir: String,
    /// Where to serve the CSI Identity and Controller services
    #[arg(long, value_name = "PATH")]
    csi_socket: PathBuf,
    /// Leave provisioning and resizing to the upstream sidecars
    #[arg(long)]
    sidecars: bool,
    /// For the pods that it makes, as JSON: imagePullSecrets, priorityClassName, and resources by component
    #[arg(long, value_name = "JSON", default_value = "{}")]
    pods: String,
    /// Where to relay its pods' metrics, for `kubectl millrace top` and `profile`
    #[arg(long, value_name = "IP:PORT")]
    relay_address: SocketAddr,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Operator {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let Self {
            namespace,
            identity,
            image,
            image_pull_policy,
            log_level,
            run_dir,
            csi_socket,
            sidecars,
            pods,
            relay_address,
            monitoring,
        } = self;
        monitoring.serve().await?;
        let settings = millrace_operator::Settings {
            namespace,
            identity,
            image,
            image_pull_policy,
            log_level,
            run_dir,
            csi_socket,
            sidecars,
            pods: serde_json::from_str(&pods).context("--pods")?,
        };
        let relay = millrace_operator::RelaySettings {
            address: relay_address,
            token_file: monitoring.metrics_token_file,
        };
        millrace_operator::run(settings, relay, stop.cancelled()).await
    }
}

#[derive(Args)]
pub struct Csi {
    /// This node's name
    #[arg(long)]
    node: String,
    /// The kubelet's folder, at the same path as on the host
    #[arg(long, value_name = "DIR")]
    kubelet_dir: PathBuf,
    /// The folder that holds a folder for each cluster's client daemon
    #[arg(long, value_name = "DIR")]
    run_dir: PathBuf,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Csi {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let Self { node, kubelet_dir, run_dir, monitoring } = self;
        metrics::identify(&node, None);
        monitoring.serve().await?;
        Ok(serve_node(NodeConfig { node, kubelet_dir, run_dir }, stop.cancelled()).await?)
    }
}

#[derive(Args)]
struct Node {
    /// This node's name
    #[arg(long)]
    node: String,
    /// The folder with the cluster's keys
    #[arg(long, value_name = "DIR")]
    keys: PathBuf,
    /// The StorageCluster's name, as a label on every metric
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Auto, RDMA or TCP
    #[arg(long, env = "MILLRACE_TRANSPORT", default_value = "Auto")]
    transport: Mode,
    /// The DSCP of RDMA traffic, for a lossless RoCE fabric [default: the device's]
    #[arg(long, env = "MILLRACE_DSCP", value_parser = clap::value_parser!(u8).range(1..64))]
    dscp: Option<u8>,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Node {
    async fn prepare(&self) -> Result<()> {
        metrics::identify(&self.node, self.cluster.as_deref());
        run_near_devices(self.transport);
        self.dscp.into_iter().for_each(rdma::set_dscp);
        millrace_diagnostics::hardware::watch_node();
        self.monitoring.serve().await
    }
}

#[derive(Args)]
pub struct Storage {
    #[command(flatten)]
    common: Node,
    /// Where to serve shards
    #[arg(long, value_name = "IP:PORT")]
    data_address: SocketAddr,
    /// Also serve shards on the addresses in this range, or of the interfaces that match; clients prefer them
    #[arg(long, value_name = "CIDR|GLOB")]
    storage_network: Vec<network::Selector>,
    /// Serve shards over TCP only inside TLS
    #[arg(long)]
    data_tls: bool,
    /// Where to serve metadata
    #[arg(long, value_name = "IP:PORT")]
    metadata_address: SocketAddr,
    #[command(flatten)]
    engine: crate::engine::Choice,
    #[command(flatten)]
    archive: crate::options::s3::Archive,
    /// Where the host's / is, for the drives' paths
    #[arg(long, value_name = "DIR", default_value = "/")]
    host_root: PathBuf,
    /// Where to mount block devices
    #[arg(long, value_name = "DIR")]
    mount_root: PathBuf,
    /// Use blank block devices whose model matches
    #[arg(long, value_name = "GLOB")]
    drive_model: Option<String>,
    /// Use blank block devices whose path matches
    #[arg(long, value_name = "GLOB")]
    drive_path: Vec<String>,
    /// Pass over smaller block devices
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size::parse)]
    drive_min_size: u64,
    /// Also format blank block devices that are attached over a network
    #[arg(long)]
    network_drives: bool,
    /// Use this folder as a drive
    #[arg(long, value_name = "DIR")]
    drive_directory: Vec<PathBuf>,
    /// A file that holds, or soon will, the name of this node's failure domain [default: the node's name]
    #[arg(long, value_name = "PATH")]
    domain_file: Option<PathBuf>,
    /// Make each drive a failure domain of its own
    #[arg(long, conflicts_with = "domain_file")]
    domain_per_drive: bool,
    /// How long a node may be down before its drives are rebuilt
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_REBUILD_DELAY, value_parser = crate::interval)]
    rebuild_delay: Duration,
    /// How often each drive verifies its shards
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_SCRUB_INTERVAL, value_parser = crate::interval)]
    scrub_interval: Duration,
    /// How long deleted volumes, snapshots and Datasets are kept
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TRASH_RETENTION, value_parser = crate::interval)]
    trash_retention: Duration,
    /// A file that names the pool once there is one. Empty metadata then waits for a restore
    #[arg(long, value_name = "PATH")]
    pool_file: Option<PathBuf>,
    /// Make this pool's drives blank, and then only answer /readyz
    #[arg(long, value_name = "UUID")]
    erase: Option<uuid::Uuid>,
    /// With --erase, delete the pool's archived objects too
    #[arg(long, requires = "erase")]
    erase_archive: bool,
}

impl Storage {
    fn sources(&self) -> Result<Sources> {
        let mut devices = Selector::new(self.drive_model.as_deref(), &self.drive_path, self.drive_min_size)
            .context("spec.storage[].drives")?;
        devices.formats_remote = self.network_drives;
        Ok(Sources {
            devices,
            mount_root: self.mount_root.clone(),
            folders: self.drive_directory.clone(),
            labelled_folders: Vec::new(),
            host_root: self.host_root.clone(),
        })
    }

    async fn start(self) -> Result<StorageNode> {
        let sources = self.sources()?;
        let Node { node, keys, transport, .. } = self.common;
        let storage_addresses = network::addresses(&self.storage_network).context("spec.network.storage")?;
        let domain = match self.domain_file {
            Some(path) => loop {
                match std::fs::read_to_string(&path) {
                    Ok(name) => break Domain::Named(name.trim().into()),
                    Err(error) => {
                        tracing::warn!(path = %path.display(), %error, "waiting to learn this node's failure domain")
                    }
                }
                tokio::time::sleep(5 * SECOND).await;
            },
            None if self.domain_per_drive => Domain::EachDrive,
            None => Domain::Named(node.clone()),
        };
        let keys = Keys::load(&keys)?;
        let engine = self.engine.connect(&keys).await?;
        let pool = self.pool_file.map(std::fs::read_to_string).transpose().context("--pool-file")?;
        let data_address = self.data_address;
        let metadata_address = self.metadata_address;
        let timing = Timing {
            rebuild_delay: self.rebuild_delay,
            scrub_interval: self.scrub_interval,
            trash_retention: self.trash_retention,
            ..Timing::default()
        };
        StorageNode::start(
            millrace_storage_node::config::Config {
                node,
                domain,
                sources,
                data_address,
                storage_addresses,
                metadata_address,
                transport,
                data_tls: self.data_tls,
                timing,
                keys,
                known_pool: pool.filter(|pool| !pool.is_empty()),
                // The pool does not stop for a bad setting: archived files fail, and the alert fires.
                archive: self
                    .archive
                    .open()
                    .inspect_err(|error| tracing::error!("cannot use the archive: {error:#}"))
                    .unwrap_or(None),
            },
            engine,
        )
        .await
    }

    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        self.common.prepare().await?;
        if let Some(pool) = self.erase {
            millrace_storage_node::erase::drives(self.sources()?, pool).await?;
            if self.erase_archive
                && let Some(store) = self.archive.open()?
            {
                let archive = Archive { store, pool: PoolId { uuid: pool, incarnation: 0 } };
                archive.erase().await.context("cannot erase the archive")?;
            }
            self.engine.erase(pool).await?;
            millrace_telemetry::set_ready(true);
            stop.cancelled().await;
            return Ok(());
        }
        let Some(node) = stop.run_until_cancelled(self.start()).await.transpose()? else { return Ok(()) };
        let report = async {
            while !stop.is_cancelled() {
                millrace_telemetry::set_ready(node.membership.current().is_ok());
                let _ = tokio::time::timeout(SECOND, stop.cancelled()).await;
            }
        };
        let orphaned = tokio::select! {
            () = report => None,
            reason = node.orphaned() => Some(reason),
        };
        node.stop().await;
        let Some(reason) = orphaned else { return Ok(()) };
        // Exiting would end a `millrace restore` in this container, and meet the kubelet's back-off.
        tracing::warn!("starting afresh: {reason}");
        Err(Command::new(std::env::current_exe()?)
            .arg0("millrace")
            .args(std::env::args_os().skip(1))
            .exec()
            .into())
    }
}

#[derive(Args)]
pub struct Client {
    #[command(flatten)]
    common: Node,
    /// A metadata server, or a name for all of them
    #[arg(long, value_name = "HOST:PORT")]
    seed: String,
    /// This cluster's folder within the CSI plugin's run folder
    #[arg(long, value_name = "DIR")]
    run_dir: PathBuf,
    /// Where to stage Datasets
    #[arg(long, value_name = "DIR")]
    cache_dir: PathBuf,
    /// The most that staged Datasets may take
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    cache_size: Option<u64>,
    /// How often to check staged files against their digests
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_SCRUB_INTERVAL, value_parser = crate::interval)]
    scrub_interval: Duration,
    /// Delete the staged Datasets and this pool's local tier, and then only answer /readyz
    #[arg(long, value_name = "UUID")]
    erase: Option<uuid::Uuid>,
}

impl Client {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        self.common.prepare().await?;
        if let Some(pool) = self.erase {
            tokio::task::spawn_blocking(move || daemon::erase(&self.cache_dir, pool)).await??;
            millrace_telemetry::set_ready(true);
            stop.cancelled().await;
            return Ok(());
        }
        let Self {
            common: Node { node, keys, transport, .. },
            seed,
            run_dir,
            cache_dir,
            cache_size,
            scrub_interval,
            erase: _,
        } = self;
        let seed = Seed::Name(seed);
        let keys = Keys::load(&keys)?;
        daemon::run(
            daemon::Config {
                node,
                seed,
                keys,
                transport,
                run_dir,
                cache_dir,
                cache_limit_bytes: cache_size,
                scrub_interval,
            },
            stop.cancelled(),
        )
        .await
    }
}
