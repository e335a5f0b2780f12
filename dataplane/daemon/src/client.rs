//! The client daemon: it serves the FUSE connections that the CSI plugin hands it, and keeps the cache.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::join_all;
use millrace_client::{
    fs::{FileSystem, Options},
    metadata::Seed,
    pool::{DEFAULT_PATIENCE, Pool},
};
use millrace_core::ids::VolumeId;
use millrace_dataset::{cache::Cache, freeze};
use millrace_meta::{
    protocol::Request as MetaRequest,
    volume::{Usage, Volume},
};
use millrace_mount::{
    Served, bind,
    connection::Connection,
    handover::{self, Attachment, Description, Reply, Request, Socket},
};
use millrace_telemetry::metrics::Gauge;
use millrace_transport::{keys::Keys, peers::Mode};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{storage::persist, warmer::Warmer};

/// How long a request from the plugin waits on the pool, or on staging.
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// The cache may share a disk with etcd and the kubelet, which by default evicts pods at 10% free.
const CACHE_DISK_RESERVE_PERCENT: u64 = 11;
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
}

struct Mount {
    attachment: Attachment,
    connection: Connection,
    served: OnceLock<Arc<Served>>,
}

#[derive(Default)]
struct Held {
    mounts: HashMap<u64, Arc<Mount>>,
    wants_to_leave: bool,
}

struct Daemon {
    node: String,
    journals: PathBuf,
    pool: Arc<Pool>,
    warmer: Arc<Warmer>,
    held: Mutex<Held>,
    /// Cancelled, under the lock, once this daemon relies on the plugin to hold the connections.
    leaving: CancellationToken,
}

/// Serves until `stop` completes and the plugin holds every connection, and then flushes.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<()> {
    let Config { node, seed, keys, transport, run_dir, cache_dir, cache_limit_bytes } = config;
    let journals = run_dir.join("mounts");
    let private = |path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    private(&journals).with_context(|| format!("cannot create {}", journals.display()))?;
    let lock = File::open(&run_dir)?;
    lock.try_lock().ok().with_context(|| format!("another client daemon is using {}", run_dir.display()))?;

    let mut stop = std::pin::pin!(stop);
    let identity = keys.identity();
    let connect = persist("reach the pool", async || {
        Ok(Pool::connect(seed.clone(), &identity, transport, DEFAULT_PATIENCE).await?)
    });
    let pool = tokio::select! {
        pool = connect => pool?,
        () = &mut stop => return Ok(()),
    };
    let cache = private(&cache_dir)
        .and_then(|()| Cache::open(&cache_dir, pool.clone(), &node, CACHE_DISK_RESERVE_PERCENT));
    let warmer = Warmer::new(
        pool.clone(),
        cache.with_context(|| format!("cannot use the cache {}", cache_dir.display()))?,
        node.clone(),
        cache_limit_bytes,
    );
    let replaced = tokio::spawn(warmer.clone().run());
    let daemon = Arc::new(Daemon {
        node,
        journals,
        pool,
        warmer,
        held: Mutex::default(),
        leaving: CancellationToken::new(),
    });
    daemon.clone().listen(Socket::listen(&run_dir.join(handover::SOCKET))?);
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
        tokio::time::timeout(FLUSH_WITHIN, join_all(served.iter().map(|served| served.quiesce()))).await;
    flushed
        .context("writes could not be flushed in time; their writers will be told")?
        .into_iter()
        .collect::<Result<(), _>>()?;
    // Requests that are still being read belong to this process until it is gone.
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
                let (daemon, handle) = (self.clone(), runtime.clone());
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
                (self.attach(attachment, descriptor.context("no descriptor came with the mount")?), None)
            }
            Request::Fetch(id) => match self.held.lock().mounts.get(&id) {
                Some(mount) => {
                    (Reply::Attached(mount.attachment.clone()), Some(mount.connection.device.try_clone()?))
                }
                None => (Reply::NotFound, None),
            },
            Request::Describe(name) => (in_time(self.describe(&name)).await?, None),
            Request::Tree { volume, guarded } => (Reply::Done, Some(self.tree(volume, guarded).await?)),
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
        held.mounts.entry(attachment.id).or_insert_with(|| {
            let connection = Connection { device, init: attachment.init.clone() };
            let mount = Arc::new(Mount { attachment, connection, served: OnceLock::new() });
            MOUNTS.with([]).inc();
            tokio::spawn(self.clone().keep(mount.clone()));
            mount
        });
        Reply::Done
    }

    /// Serves a connection for as long as it lives.
    async fn keep(self: Arc<Self>, mount: Arc<Mount>) {
        let Attachment { id, pool, volume, ref target, group, .. } = mount.attachment;
        let journal = self.journals.join(format!("{id:016x}"));
        while mount.connection.is_alive() {
            let serve = async {
                anyhow::ensure!(
                    pool == self.pool.view().map.pool,
                    "it belongs to another pool, {}: recreate its pod",
                    pool.uuid
                );
                let options =
                    Options { client: format!("{}:{id:016x}", self.node), journal: Some(journal.clone()) };
                let fs = FileSystem::mount(self.pool.clone(), volume, options).await?;
                let (served, ended) = mount.connection.serve(fs.clone(), group, &journal)?;
                let _ = mount.served.set(served);
                tracing::info!(%volume, target = %target.display(), "serving a mount");
                let _ = ended.await;
                anyhow::Ok(fs.unmount().await?)
            };
            if let Err(error) = serve.await {
                tracing::warn!(%volume, target = %target.display(), "cannot serve a mount: {error:#}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            if mount.served.get().is_some() {
                break;
            }
        }
        if !mount.connection.is_alive() {
            let _ = fs::remove_dir_all(journal);
        }
        let mut held = self.held.lock();
        held.mounts.remove(&id);
        MOUNTS.with([]).dec();
        if held.wants_to_leave && held.mounts.is_empty() {
            self.leaving.cancel();
        }
    }

    async fn describe(&self, name: &str) -> Result<Reply> {
        let Some((volume, usage)) = self.pool.metadata.find_volume(name).await? else {
            return Ok(Reply::NotFound);
        };
        let view = self.pool.view();
        let (total_bytes, free_bytes) = view.space(volume.spec.layout.protection, usage);
        let (id, is_dataset) = (volume.id, volume.spec.is_dataset);
        let inodes = volume.dataset.revision.map_or(usage.inodes, |revision| revision.files);
        Ok(Reply::Described(Description {
            pool: view.map.pool,
            id,
            is_dataset,
            total_bytes,
            used_bytes: usage.stored_bytes,
            free_bytes,
            inodes,
            trouble: view.trouble(),
        }))
    }

    /// Waits a little, so that a small Dataset mounts at the kubelet's first attempt.
    async fn tree(&self, id: VolumeId, guarded: bool) -> Result<OwnedFd> {
        let deadline = Instant::now() + ANSWER_WITHIN;
        let (volume, _): (Volume, Usage) =
            in_time(async { Ok(self.pool.metadata.call(MetaRequest::GetVolume(id)).await?) }).await?;
        loop {
            match self.warmer.demand(&volume) {
                Ok(tree) => {
                    if guarded && !freeze::is_frozen(&tree) {
                        freeze::set(&tree, true).context(
                            "the cache cannot be made immutable: set readOnly: true on the pod's volume",
                        )?;
                    }
                    return bind::detached_read_only(&tree)
                        .with_context(|| format!("cannot bind {}", tree.display()));
                }
                Err(reason) if Instant::now() > deadline => anyhow::bail!(reason),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_WITHIN, work)
        .await
        .ok()
        .context("the pool's metadata servers do not answer")?
}
