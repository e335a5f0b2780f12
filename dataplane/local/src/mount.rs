//! Mounting a local pool's volume in the foreground, and telling later which volume a mount has.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    path::{Component, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use millrace_admin::trash;
use millrace_client::{
    fs::{self, FileSystem},
    local_tier::Tier,
    pool::{DEFAULT_IO_TIMEOUT, PoolClient},
};
use millrace_client_node::local_tier::open_tier;
use millrace_core::ids::VolumeId;
use millrace_fuse::foreground;
use millrace_handover::mount_table::mount_at;
use millrace_protocol::{inode::cookie, volume::VolumeSpec};
use millrace_transport::peers::Mode;
use tokio_util::sync::CancellationToken;

use crate::state_dir::StateDir;

const BACKLOG_INTERVAL: Duration = Duration::from_millis(100);

/// The name that a pool's mounts have as their source, before the volume's, and offer their metrics under.
pub fn pool_name(pool: &PoolClient) -> String {
    format!("millrace-{:.8}", pool.view().map.pool.uuid.to_string())
}

/// A file, by its volume and its path from that volume's root.
pub struct VolumePath {
    pub volume: String,
    pub path: PathBuf,
}

impl VolumePath {
    /// Finds the volume of a path on one of the pool's mounts.
    pub fn on_mount(pool: &PoolClient, path: &Path) -> Result<Self> {
        let hint = "give a file on one of the pool's mounts, or --volume and its path from the volume's root";
        let resolved = path.canonicalize().with_context(|| format!("{hint}: {}", path.display()))?;
        let (root, mount) =
            resolved.ancestors().find_map(|folder| Some((folder, mount_at(folder).ok()??))).context(hint)?;
        let volume = mount
            .source
            .strip_prefix(pool_name(pool))
            .ok()
            .with_context(|| format!("{} is on another file system: {hint}", path.display()))?;
        Ok(Self { volume: volume.display().to_string(), path: resolved.strip_prefix(root)?.into() })
    }
}

/// Where a path leads, through links and `..`, even if its end does not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// The name of the session of a mount on one folder.
///
/// A restart gets the same name, which ends the earlier session and frees its locks at once. A process that is still
/// serving a lazily unmounted folder keeps its own.
struct SessionName {
    name: String,
    /// Reserves the name until it is dropped, or the process ends.
    _reservation: UnixListener,
}

impl SessionName {
    fn reserve(target: &Path) -> Result<Self> {
        let first = format!("{}:{}", std::fs::read_link("/proc/self/ns/mnt")?.display(), target.display());
        let mut name = first.clone();
        let mut taken = 0;
        loop {
            let address =
                SocketAddr::from_abstract_name(format!("millrace-session-{:016x}", cookie(name.as_bytes())))?;
            match UnixListener::bind_addr(&address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => taken += 1,
                reservation => return Ok(Self { name, _reservation: reservation? }),
            }
            name = format!("{first}#{taken}");
        }
    }
}

async fn find_or_create(pool: &PoolClient, spec: VolumeSpec) -> Result<VolumeId> {
    let name = &spec.name;
    if let Some(found) = pool.metadata.find_volume(name).await? {
        return Ok(found.volume.id);
    }
    if trash::has_volume(&pool.metadata, name).await? {
        tracing::warn!("making a new, empty volume {name}; {}", trash::NAMESAKE_HINT);
    }
    Ok(pool.metadata.create_volume(spec, None).await?.volume.id)
}

async fn wait_until_drained(tier: &Tier) {
    let backlog_files = || tier.backlog().files;
    let files = backlog_files();
    if files == 0 {
        return;
    }
    eprintln!(
        "draining {files} files from the local tier; after an interrupt, the next mount with it goes on"
    );
    while backlog_files() > 0 {
        tokio::time::sleep(BACKLOG_INTERVAL).await;
    }
}

/// The folder that takes a mount's writes first.
pub struct LocalTier {
    pub folder: PathBuf,
    /// The most that the volume may have there.
    pub limit_bytes: u64,
}

/// A folder that is ready to be mounted on.
pub struct MountPoint {
    state: StateDir,
    target: PathBuf,
    local_tier: Option<LocalTier>,
}

impl MountPoint {
    /// Clears away any dead mount on `folder`. It fails if a mount there would hide the pool's files or the local tier.
    pub fn prepare(state: StateDir, folder: &Path, local_tier: Option<LocalTier>) -> Result<Self> {
        let target =
            foreground::prepare(folder).with_context(|| format!("cannot mount on {}", folder.display()))?;
        let root = resolve(&state.0)?;
        let hides_pool = root.starts_with(&target)
            || ["drives", "keys", "cache"].iter().any(|part| target.starts_with(root.join(part)));
        ensure!(
            !hides_pool,
            "a mount on {} would hide the pool's own files: choose separate folders",
            folder.display()
        );
        if let Some(tier) = &local_tier {
            ensure!(!resolve(&tier.folder)?.starts_with(&target), "--local-tier must be outside the mount");
        }
        Ok(Self { state, target, local_tier })
    }

    /// Serves a volume, which is made if it does not exist, until `stop` or an unmount. It then waits for the local
    /// tier to drain.
    pub async fn serve(&self, volume: &str, transport: Mode, stop: CancellationToken) -> Result<()> {
        let Self { state, target, local_tier } = self;
        let pool = state.connect(transport, DEFAULT_IO_TIMEOUT).await?;
        let transports =
            pool.reach_nodes().await.map_err(|reason| anyhow!("cannot reach the drives: {reason}"))?;
        let id = find_or_create(&pool, VolumeSpec::new(volume, state.protection()?)).await?;

        let session = SessionName::reserve(target)?;
        let options = fs::Options { client: session.name.clone(), journal: None };
        // With no namespaces, each volume is a team.
        let fs = FileSystem::mount(pool.for_team(volume), id, options).await?;
        let mut tier = None;
        if let Some(LocalTier { folder, limit_bytes }) = local_tier {
            let node = std::path::absolute(folder)?.display().to_string();
            let opened = open_tier(&pool, folder, None, node).await?;
            fs.use_tier(fs::LocalTier { tier: opened.clone(), limit_bytes: *limit_bytes });
            tier = Some(opened);
        }

        let announce = || {
            millrace_telemetry::set_ready(true);
            let view = pool.view();
            let transport = transports.first().map_or("no transport", |kind| kind.name());
            let trouble = view.trouble().map(|trouble| format!(" ({trouble})")).unwrap_or_default();
            eprintln!(
                "mounted volume {volume} at {} over {transport}; the pool is {}{trouble}",
                target.display(),
                view.health()
            );
        };
        let pool_name = pool_name(&pool);
        if let Err(error) = millrace_telemetry::socket::offer(&pool_name) {
            tracing::warn!(%error, "`millrace top` and `profile` will not see this mount");
        }
        let source = format!("{pool_name}/{volume}");
        foreground::serve(fs, &source, volume, target, state.0.clone(), announce, stop.cancelled())
            .await
            .with_context(|| format!("the mount on {}", target.display()))?;

        if let Some(tier) = &tier {
            wait_until_drained(tier).await;
        }
        Ok(())
    }
}
