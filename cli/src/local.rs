//! The commands for a pool on one machine.

use std::{
    net::{IpAddr, SocketAddr},
    os::{
        linux::net::SocketAddrExt,
        unix::{net, net::UnixListener},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, value_parser};
use millrace_client::{fs, fs::FileSystem, pool::DEFAULT_IO_TIMEOUT};
use millrace_client_node::local_tier::open_tier;
use millrace_core::layout::Protection;
use millrace_fuse::foreground;
use millrace_local::{DEFAULT_VOLUME, DriveChoice, LocalPool, MAX_DRIVES, Options, StateDir};
use millrace_metadata::server::DEFAULT_SESSION_TIMEOUT;
use millrace_protocol::{
    inode::cookie,
    volume::{VolumeInfo, VolumeSpec, parse_local_tier},
};
use millrace_storage_node::config::Timing;
use millrace_transport::peers::Mode;
use tokio_util::sync::CancellationToken;

use crate::place::local_name;

#[derive(Args)]
struct Client {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// How to reach the drives: Auto, RDMA or TCP
    #[arg(long, default_value = "Auto")]
    transport: Mode,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// Write new files to this folder first, and drain them to the pool; until then it has their only copy
    #[arg(long, value_name = "DIR")]
    local_tier: Option<PathBuf>,
    /// The most that the volume may have there
    #[arg(long, value_name = "SIZE", default_value = "100Gi", value_parser = parse_local_tier, requires = "local_tier")]
    local_tier_size: u64,
}

/// Where a path leads, through links and `..`, even if its end does not exist yet.
fn resolved(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == std::path::Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// A name for the session of a mount on this folder, and a socket that reserves it while the process lives.
///
/// A restart gets the same name, which ends the earlier session and frees its locks at once. A process that is still
/// serving a lazily unmounted folder keeps its own.
fn session_name(target: &Path) -> Result<(String, UnixListener)> {
    let place = format!("{}:{}", std::fs::read_link("/proc/self/ns/mnt")?.display(), target.display());
    let mut name = place.clone();
    let mut taken = 0;
    loop {
        let address = net::SocketAddr::from_abstract_name(format!(
            "millrace-session-{:016x}",
            cookie(name.as_bytes())
        ))?;
        match UnixListener::bind_addr(&address) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => taken += 1,
            reserved => return Ok((name, reserved?)),
        }
        name = format!("{place}#{taken}");
    }
}

impl Client {
    async fn prepare(&self, mount: &Path) -> Result<PathBuf> {
        let target =
            foreground::prepare(mount).with_context(|| format!("cannot mount on {}", mount.display()))?;
        let state = resolved(&self.state)?;
        let hides = state.starts_with(&target)
            || ["drives", "keys", "cache"].iter().any(|part| target.starts_with(state.join(part)));
        ensure!(
            !hides,
            "a mount on {} would hide the pool's own files: choose separate folders",
            mount.display()
        );
        let tier = self.local_tier.as_deref().map(resolved).transpose()?;
        ensure!(tier.is_none_or(|tier| !tier.starts_with(&target)), "--local-tier must be outside the mount");
        if let Some(address) = self.metrics_address {
            crate::daemons::serve_metrics(address).await?;
            millrace_diagnostics::hardware::watch_node();
        }
        crate::daemons::run_near_devices(self.transport);
        Ok(target)
    }

    async fn mount(&self, name: &str, target: &Path, stop: CancellationToken) -> Result<()> {
        let state = StateDir(self.state.clone());
        let pool = state.connect(self.transport, DEFAULT_IO_TIMEOUT).await?;
        let transports =
            pool.reach_all().await.map_err(|reason| anyhow!("cannot reach the drives: {reason}"))?;
        let spec = VolumeSpec::new(name, state.protection()?);
        let VolumeInfo { volume, .. } = match pool.metadata.find_volume(name).await? {
            Some(found) => found,
            None => {
                if let Some(hint) = crate::trash::hint(&pool, name).await? {
                    tracing::warn!("making a new, empty volume {name}; {hint}");
                }
                pool.metadata.create_volume(spec, None).await?
            }
        };
        let (client, _reserved) = session_name(target)?;
        let fs = FileSystem::mount(pool.clone(), volume.id, fs::Options { client, journal: None }).await?;
        let mut tier = None;
        if let Some(folder) = &self.local_tier {
            let node = std::path::absolute(folder)?.display().to_string();
            let tier = tier.insert(open_tier(&pool, folder, None, node).await?).clone();
            fs.use_tier(fs::LocalTier { tier, limit_bytes: self.local_tier_size });
        }
        let announce = || {
            millrace_telemetry::set_ready(true);
            let view = pool.view();
            let transport = transports.first().map_or("no transport", |kind| kind.name());
            let trouble = view.trouble().map(|trouble| format!(" ({trouble})")).unwrap_or_default();
            eprintln!(
                "mounted volume {name} at {} over {transport}; the pool is {}{trouble}",
                target.display(),
                view.health()
            );
        };
        let pool_name = local_name(&pool);
        if let Err(error) = millrace_telemetry::scrape::offer(&pool_name) {
            tracing::warn!(%error, "`millrace top` will not see this mount");
        }
        foreground::serve(
            fs,
            &format!("{pool_name}/{name}"),
            name,
            target,
            self.state.clone(),
            announce,
            stop.cancelled(),
        )
        .await
        .with_context(|| format!("the mount on {}", target.display()))?;
        if let Some((tier, (files @ 1.., _))) = tier.as_ref().map(|tier| (tier, tier.backlog())) {
            eprintln!(
                "draining {files} files from the local tier; after an interrupt, the next mount with it goes on"
            );
            while tier.backlog().0 > 0 {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Local {
    #[command(flatten)]
    client: Client,
    /// Where to mount the volume "default"
    #[arg(long, value_name = "MNT")]
    mount: PathBuf,
    /// How many drive folders the pool has, each its own failure domain; raise it to add some [default: 6]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DRIVES)))]
    drives: Option<u32>,
    /// A new pool's data and parity cells in a stripe [default: 4+2]
    #[arg(long, value_name = "DATA+PARITY")]
    protection: Option<Protection>,
    /// In place of folders, format and use the blank block devices whose model matches
    #[arg(long, value_name = "GLOB", conflicts_with = "drives")]
    drive_model: Option<String>,
    /// In place of folders, format and use the blank block devices whose path matches
    #[arg(long, value_name = "GLOB", conflicts_with = "drives")]
    drive_path: Vec<String>,
    /// The address to serve on; RDMA needs that of an RDMA device
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    address: IpAddr,
    /// Encrypt the shards that travel over TCP
    #[arg(long)]
    data_tls: bool,
    /// How long a silent client keeps its locks and open files
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SESSION_TIMEOUT.as_secs(), value_parser = value_parser!(u64).range(3..=3600))]
    session_timeout: u64,
    /// How often each drive verifies its shards
    #[arg(long, value_name = "DURATION", default_value = millrace_crds::cluster::DEFAULT_SCRUB_INTERVAL, value_parser = crate::interval)]
    scrub_interval: Duration,
    /// How long deleted volumes, snapshots and Datasets are kept
    #[arg(long, value_name = "DURATION", default_value = millrace_crds::cluster::DEFAULT_TRASH_RETENTION, value_parser = crate::interval)]
    trash_retention: Duration,
    #[command(flatten)]
    archive: crate::options::s3::Archive,
}

impl Local {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let target = self.client.prepare(&self.mount).await?;
        let has_devices = self.drive_model.is_some() || !self.drive_path.is_empty();
        let devices =
            has_devices.then_some(DriveChoice::Devices { model: self.drive_model, paths: self.drive_path });
        let options = Options {
            drives: self.drives.map(DriveChoice::Folders).or(devices),
            protection: self.protection,
            address: self.address,
            transport: self.client.transport,
            data_tls: self.data_tls,
            archive: self.archive.open()?,
            timing: Timing {
                session_timeout: Duration::from_secs(self.session_timeout),
                scrub_interval: self.scrub_interval,
                trash_retention: self.trash_retention,
                ..Timing::default()
            },
        };
        let state = StateDir(self.client.state.clone());
        let Some(pool) = stop.run_until_cancelled(LocalPool::start(&state, options)).await.transpose()?
        else {
            return Ok(());
        };
        crate::exit_on_panic();
        let mut mount = std::pin::pin!(self.client.mount(DEFAULT_VOLUME, &target, stop));
        let outcome = tokio::select! {
            outcome = &mut mount => outcome,
            reason = pool.orphaned() => Err(reason),
        };
        pool.stop().await;
        outcome
    }
}

#[derive(Args)]
pub struct Mount {
    #[command(flatten)]
    client: Client,
    /// Where to mount
    #[arg(value_name = "MNT")]
    mount: PathBuf,
    /// The volume, which is made if it does not exist
    #[arg(long, value_name = "NAME", default_value = DEFAULT_VOLUME, value_parser = volume_name)]
    volume: String,
}

pub fn volume_name(name: &str) -> Result<String, &'static str> {
    let valid = (1..=253).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if valid { Ok(name.into()) } else { Err("use 1 to 253 letters, digits, dashes, dots and underscores") }
}

impl Mount {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        StateDir(self.client.state.clone()).protection()?;
        let target = self.client.prepare(&self.mount).await?;
        self.client.mount(&self.volume, &target, stop).await
    }
}
