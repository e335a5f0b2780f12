//! The client daemon: it serves the FUSE connections that the CSI plugin hands it, and keeps the cache.

use std::{
    collections::HashMap,
    fs,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::join_all;
use millrace_admin::connection::Seed;
use millrace_client::{
    fs::{BaselineFolder, FileSystem, LocalTier, Options},
    local_tier::Tier,
    persist::persist,
    pool::{DEFAULT_IO_TIMEOUT, PoolClient},
};
use millrace_core::ids::VolumeId;
use millrace_dataset::{
    cache,
    cache::{Cache, Limits},
};
use millrace_fuse::{
    Plugin, Served, Settings,
    pods::{Incidents, Pods},
};
use millrace_handover::{
    bind,
    connection::Connection,
    pod_mounts::{PodMount, PodMounts},
    socket,
    socket::{Attachment, Description, Reply, Request, Socket},
};
use millrace_protocol::volume::{Usage, Volume, VolumeInfo};
use millrace_telemetry::metrics::Gauge;
use millrace_transport::{keys::Keys, peers::Mode};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{local_tier::open_tier, staging::Warmer};

/// How long a request from the plugin waits on the pool.
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// The cache may share a disk with etcd and the kubelet, which by default evicts pods when the disk of its images
/// has 15% free.
pub const CACHE_DISK_FREE_PERCENT: u64 = 17;
const TIER_FOLDER: &str = "local-tier";
/// In the cache folder: one folder for each connection.
const BASELINES_FOLDER: &str = "baselines";
const FLUSH_WITHIN: Duration = Duration::from_secs(60);

static MOUNTS: Gauge<0> = Gauge::new("client_mounts", "FUSE connections that this daemon holds", []);

pub struct Config {
    pub node: String,
    pub seed: Seed,
    pub keys: Keys,
    pub transport: Mode,
    /// This cluster's folder in the node's run directory, which the CSI plugin sees too.
    pub run_dir: PathBuf,
    pub cache_dir: PathBuf,
    pub cache_limit_bytes: Option<u64>,
    pub scrub_interval: Duration,
}

struct Mount {
    attachment: Attachment,
    connection: Connection,
    served: OnceLock<Arc<Served>>,
    pods: OnceLock<Arc<Pods>>,
}

#[derive(Default)]
struct Held {
    mounts: HashMap<u64, Arc<Mount>>,
    wants_to_leave: bool,
}

struct Daemon {
    node: String,
    run_dir: PathBuf,
    journals: PathBuf,
    incidents: Incidents,
    pool: Arc<PoolClient>,
    cache: Arc<Cache>,
    tier: Arc<Tier>,
    cache_dir: PathBuf,
    wake_warmer: Arc<Notify>,
    held: Mutex<Held>,
    /// Cancelled, under the lock, once this daemon relies on the plugin to hold the connections.
    leaving: CancellationToken,
}

/// Deletes this pool's staged Datasets and spools. It blocks.
pub fn erase(cache_dir: &Path, pool: uuid::Uuid) -> Result<()> {
    for folder in [cache::FOLDER, TIER_FOLDER].map(|folder| cache_dir.join(folder).join(pool.to_string())) {
        if folder.try_exists()? {
            fs::remove_dir_all(&folder).with_context(|| format!("cannot erase {}", folder.display()))?;
        }
    }
    Ok(())
}

/// Serves until `stop` completes and the plugin holds every connection, and then flushes.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<()> {
    let Config { node, seed, keys, transport, run_dir, cache_dir, cache_limit_bytes, scrub_interval } =
        config;
    let journals = run_dir.join("mounts");
    let private = |path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    private(&journals).with_context(|| format!("cannot create {}", journals.display()))?;
    let lock = File::open(&run_dir)?;
    lock.try_lock().ok().with_context(|| format!("another client daemon is using {}", run_dir.display()))?;

    let mut stop = std::pin::pin!(stop);
    let identity = keys.identity();
    let connect = persist("reach the pool", async || {
        Ok(PoolClient::connect(seed.clone(), &identity, transport, DEFAULT_IO_TIMEOUT).await?)
    });
    let pool = tokio::select! {
        pool = connect => pool?,
        () = &mut stop => return Ok(()),
    };
    let limits = Limits { size_bytes: cache_limit_bytes, free_percent: CACHE_DISK_FREE_PERCENT };
    let settings = cache::Settings {
        folder: cache_dir.clone(),
        node: node.clone(),
        limits,
        loans: Some(run_dir.join(socket::MOUNT_REFERENCES)),
    };
    let cache = private(&cache_dir).and_then(|()| Cache::open(pool.clone(), settings));
    let cache = cache.with_context(|| format!("cannot use the cache {}", cache_dir.display()))?;
    let tier =
        open_tier(&pool, &cache_dir.join(TIER_FOLDER), Some(run_dir.join(socket::BACKLOG)), node.clone())
            .await?;
    let wake_warmer = Arc::new(Notify::new());
    let warmer = Warmer::new(pool.clone(), cache.clone(), Some(tier.clone()), node.clone(), scrub_interval);
    let incidents = warmer.incidents.clone();
    let replaced = tokio::spawn(warmer.run(wake_warmer.clone()));
    // The journals go when the node restarts, and the disk keeps these.
    for baselines in fs::read_dir(cache_dir.join(BASELINES_FOLDER)).into_iter().flatten().flatten() {
        if !journals.join(baselines.file_name()).exists() {
            let _ = fs::remove_dir_all(baselines.path());
        }
    }
    let daemon = Arc::new(Daemon {
        node,
        run_dir: run_dir.clone(),
        journals,
        incidents,
        pool,
        cache,
        tier,
        cache_dir,
        wake_warmer,
        held: Mutex::default(),
        leaving: CancellationToken::new(),
    });
    daemon.clone().listen(Socket::listen(&run_dir.join(socket::SOCKET))?);
    millrace_telemetry::set_ready(true);

    tokio::select! {
    () = stop => {}
    error = replaced => return Err(error?),
    }
    {
        let mut held = daemon.held.lock();
        held.wants_to_leave = true;
        if held.mounts.is_empty() {
            daemon.leaving.cancel();
        }
    }
    tracing::info!("stopping once the CSI plugin holds every mount");
    daemon.leaving.cancelled().await;
    let served: Vec<Arc<Served>> =
        daemon.held.lock().mounts.values().filter_map(|mount| mount.served.get().cloned()).collect();
    let flushed =
        tokio::time::timeout(FLUSH_WITHIN, join_all(served.iter().map(|served| served.hand_over()))).await;
    flushed
        .context("writes could not be flushed in time; their writers will be told")?
        .into_iter()
        .collect::<Result<(), _>>()?;
    // The journals belong to this process until it is gone.
    std::mem::forget(lock);
    Ok(())
}

impl Daemon {
    fn listen(self: Arc<Self>, listener: Socket) {
        let runtime = tokio::runtime::Handle::current();
        std::thread::spawn(move || {
            loop {
                let Ok(peer) = listener.accept() else {
                    std::thread::sleep(Duration::from_millis(100));
                    continue;
                };
                let daemon = self.clone();
                let handle = runtime.clone();
                runtime.spawn_blocking(move || {
                    let (request, descriptor) = peer.receive()?;
                    let answered = handle.block_on(daemon.answer(request, descriptor));
                    let (reply, descriptor) =
                        answered.unwrap_or_else(|error| (Reply::Unavailable(format!("{error:#}")), None));
                    peer.send(&reply, descriptor.as_ref().map(AsFd::as_fd))
                });
            }
        });
    }

    async fn answer(
        self: &Arc<Self>,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        Ok(match request {
            Request::Sync { held, leaving } => (self.sync(&held, leaving), None),
            Request::Attach(attachment) => {
                (self.attach(*attachment, descriptor.context("no descriptor came with the mount")?), None)
            }
            Request::Fetch(id) => match self.held.lock().mounts.get(&id) {
                Some(mount) => (
                    Reply::Attached(mount.attachment.clone().into()),
                    Some(mount.connection.device.try_clone()?),
                ),
                None => (Reply::NotFound, None),
            },
            Request::Describe(name) => (in_time(self.describe(&name)).await?, None),
            Request::Lend { volume, claim, target, guarded } => {
                self.lend(volume, &claim, &target, guarded).await?
            }
        })
    }

    /// If both want to go, the plugin goes first.
    fn sync(&self, theirs: &[u64], plugin_is_leaving: bool) -> Reply {
        let held = self.held.lock();
        if held.wants_to_leave && !plugin_is_leaving && held.mounts.keys().all(|id| theirs.contains(id)) {
            self.leaving.cancel();
        }
        let may_leave = !self.leaving.is_cancelled() && theirs.iter().all(|id| held.mounts.contains_key(id));
        Reply::Synced { held: held.mounts.keys().copied().collect(), may_leave }
    }

    fn attach(self: &Arc<Self>, attachment: Attachment, device: OwnedFd) -> Reply {
        let mut held = self.held.lock();
        if self.leaving.is_cancelled() {
            return Reply::Unavailable("the client daemon is restarting".into());
        }
        let mount = held.mounts.entry(attachment.id).or_insert_with(|| {
            let connection = Connection { device, init: attachment.init.clone() };
            let mount =
                Arc::new(Mount { attachment, connection, served: OnceLock::new(), pods: OnceLock::new() });
            MOUNTS.with([]).inc();
            tokio::spawn(self.clone().keep(mount.clone()));
            mount
        });
        if let Some(pods) = mount.pods.get() {
            pods.refresh();
        }
        Reply::Done
    }

    /// The folders of a connection's journal and of its baselines.
    fn folders(&self, connection: u64) -> [PathBuf; 2] {
        let name = format!("{connection:016x}");
        [self.journals.join(&name), self.cache_dir.join(BASELINES_FOLDER).join(name)]
    }

    /// Reads no request once the daemon is leaving, since it would not be handed over.
    fn begin(&self, mount: &Mount, serve: impl FnOnce() -> io::Result<Served>) -> Result<Arc<Served>> {
        let _held = self.held.lock();
        anyhow::ensure!(!self.leaving.is_cancelled(), "the client daemon is restarting");
        let served = Arc::new(serve()?);
        Ok(mount.served.get_or_init(|| served).clone())
    }

    /// Returns when the connection ends.
    async fn serve(&self, mount: &Mount) -> Result<()> {
        let Attachment { id, pool, volume, ref target, group, ref revision, ref subject, .. } =
            mount.attachment;
        let [journal, baselines] = self.folders(id);
        anyhow::ensure!(
            pool == self.pool.view().map.pool,
            "it belongs to another pool, {}: recreate its pod",
            pool.uuid
        );
        if let Some(revision) = revision {
            let contents = self.cache.contents(&self.cache.tree(volume, revision)?, revision).await?;
            self.begin(mount, || Served::dataset(&mount.connection, &journal, contents, subject))?
                .ended()
                .await;
            return Ok(());
        }
        let options = Options { client: format!("{}:{id:016x}", self.node), journal: Some(journal.clone()) };
        let fs = FileSystem::mount(self.pool.clone(), volume, options).await?;
        let _user = fs.local_tier_bytes().map(|_| self.tier.add_user());
        if let Some(limit_bytes) = fs.local_tier_bytes() {
            fs.use_tier(LocalTier { tier: self.tier.clone(), limit_bytes });
        }
        let pods = mount.pods.get_or_init(|| {
            let first = PodMount { target: target.clone(), subject: subject.clone() };
            Pods::new(first, Some(PodMounts::of(&self.run_dir, id)), self.incidents.clone())
        });
        let settings = Settings {
            group,
            pods: pods.clone(),
            baselines: BaselineFolder::Lasting(baselines),
            plugin: Some(Plugin { socket: self.run_dir.join(socket::PLUGIN_SOCKET), connection: id }),
        };
        let served =
            self.begin(mount, || Served::volume(&mount.connection, Some(&journal), fs.clone(), settings))?;
        tracing::info!(%volume, target = %target.display(), "serving a mount");
        served.ended().await;
        Ok(fs.unmount().await?)
    }

    /// Serves a connection for as long as it lives.
    async fn keep(self: Arc<Self>, mount: Arc<Mount>) {
        let Attachment { id, volume, ref target, .. } = mount.attachment;
        while mount.connection.is_alive() && mount.served.get().is_none() {
            if let Err(error) = self.serve(&mount).await {
                tracing::warn!(%volume, target = %target.display(), "cannot serve a mount: {error:#}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
        if !mount.connection.is_alive() {
            for folder in self.folders(id) {
                let _ = fs::remove_dir_all(folder);
            }
        }
        let mut held = self.held.lock();
        held.mounts.remove(&id);
        MOUNTS.with([]).dec();
        if held.wants_to_leave && held.mounts.is_empty() {
            self.leaving.cancel();
        }
    }

    async fn describe(&self, name: &str) -> Result<Reply> {
        let metadata = &self.pool.metadata;
        let mut found = metadata.find_volume(name).await?;
        if found.is_none() {
            let datasets = metadata.datasets().await?;
            found = datasets
                .into_iter()
                .find(|volume| volume.dataset.claim(name).is_some())
                .map(|volume| VolumeInfo { volume, usage: Usage::default() });
        }
        let Some(VolumeInfo { volume, usage }) = found else { return Ok(Reply::NotFound) };
        let view = self.pool.view();
        let (total_bytes, used_bytes, free_bytes, inodes) =
            match volume.dataset.claim(name).and_then(|claim| volume.dataset.served(claim)) {
                Some(revision) => (revision.bytes, revision.bytes, 0, revision.files),
                None => {
                    let (total_bytes, free_bytes) = view.space(volume.spec.layout.protection, usage);
                    (total_bytes, usage.stored_bytes, free_bytes, usage.inodes)
                }
            };
        let id = volume.id;
        let is_dataset = volume.spec.is_dataset;

        Ok(Reply::Described(Description {
            pool: view.map.pool,
            id,
            is_dataset,
            total_bytes,
            used_bytes,
            free_bytes,
            inodes,
            trouble: view.trouble(),
            can_share: !is_dataset,
        }))
    }

    async fn lend(
        &self,
        id: VolumeId,
        claim: &str,
        target: &Path,
        guarded: bool,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        let VolumeInfo { volume: Volume { dataset, .. }, .. } =
            in_time(async { Ok(self.pool.metadata.volume(id).await?) }).await?;
        let revision = dataset
            .claim(claim)
            .filter(|claim| claim.closed_s.is_none())
            .and_then(|claim| dataset.served(claim));
        let revision = revision
            .context("the Dataset is changing its revision, or is no longer shared: see its conditions")?;
        let tree = self.cache.tree(id, revision)?;
        let is_whole = self.cache.lend(&tree, &socket::reference_name(target))?;
        self.wake_warmer.notify_one();
        let empty = self.cache_dir.join("empty");
        let mount = is_whole.then(|| match guarded {
            true => {
                fs::create_dir_all(&empty).and_then(|()| bind::detached_unwritable(&tree.files(), &empty))
            }
            false => bind::detached_read_only(&tree.files()),
        });
        // FUSE serves the same files.
        let mount = mount.and_then(|mount| {
            mount.inspect_err(|error| tracing::warn!(%error, guarded, "cannot mount a staged tree")).ok()
        });
        Ok((Reply::Lent(revision.clone()), mount))
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_WITHIN, work)
        .await
        .ok()
        .context("the pool's metadata servers do not answer")?
}
