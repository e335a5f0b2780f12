//! Real storage nodes and real clients in one process, over loopback, with no kernel involved.
#![cfg(test)]

mod cache_grants;
mod copies;
mod datasets;
mod decoders;
mod failures;
mod healing;
mod model;
mod namespace;
mod page_cache;
mod restoring;
mod scale;
mod simulation;
mod space;
mod tiers;
mod trash;

use std::{
    ops::Range,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use millrace_admin::connection::Seed;
use millrace_client::{
    error::Result,
    fs::{Context, FileSystem, Options, Placement},
    pool::PoolClient,
};
use millrace_core::{
    endpoint::Endpoint,
    ids::{InodeId, SessionId, VolumeId, WriterId},
    record,
};
use millrace_engine::{Batch, Changes, Engine, Key, Position, Value, embedded::Embedded};
use millrace_metadata::catalog::{Catalog, barrier::is_barrier};
use millrace_protocol::{
    error::{Error as MetadataError, Result as MetadataResult},
    inode::Attr,
    lease::Lease,
    metadata::{Call, Request, Response, Tenure},
    volume::VolumeSpec,
};
use millrace_storage_node::{
    config::{Config, Domain, Sources, Timing},
    node::StorageNode,
};
use millrace_transport::{
    keys::Keys,
    peers::{Mode, Peers},
    tcp::Tcp,
};

const CELL_BYTES: usize = 64 << 10;

/// A real engine that, on request, leaves a volume's owner in doubt about one commit in so many.
struct Doubtful {
    engine: Embedded,
    one_in: AtomicU32,
    commits: AtomicU32,
    is_full: AtomicBool,
    /// While this is set the barrier cannot be raised, so no drive vouches for the metadata.
    is_unvouched: AtomicBool,
    /// While this is locked, commits of a volume stall.
    stall: tokio::sync::RwLock<()>,
}

#[async_trait]
impl Engine for Doubtful {
    async fn commit(&self, batch: Batch) -> MetadataResult<bool> {
        if self.is_unvouched.load(Ordering::Relaxed) && batch.writes.keys().any(|key| is_barrier(key)) {
            return Err(MetadataError::Unavailable("nothing vouches for it".into()));
        }
        let is_doubted = |(key, value): (&Key, &Option<Value>)| match key[0] {
            b'M' => value
                .as_ref()
                .is_some_and(|member| member.windows(DOUBTED.len()).any(|it| it == DOUBTED.as_bytes())),
            kind => kind == b'v',
        };
        if !batch.writes.iter().any(is_doubted) {
            return self.engine.commit(batch).await;
        }
        let _going = self.stall.read().await;
        let one_in = self.one_in.load(Ordering::Relaxed);
        if one_in == 0 {
            return self.engine.commit(batch).await;
        }
        match self.commits.fetch_add(1, Ordering::Relaxed) % (2 * one_in) {
            0 => self
                .engine
                .commit(batch)
                .await
                .and(Err(MetadataError::Unavailable("applied, and not said".into()))),
            turn if turn == one_in => Err(MetadataError::Unavailable("not applied".into())),
            _ => self.engine.commit(batch).await,
        }
    }
    async fn get(&self, key: &[u8]) -> MetadataResult<Option<Value>> {
        self.engine.get(key).await
    }
    async fn scan(&self, range: Range<Key>, limit: usize) -> MetadataResult<Vec<(Key, Value)>> {
        self.engine.scan(range, limit).await
    }
    async fn grant(&self, ttl: Duration) -> MetadataResult<Lease> {
        self.engine.grant(ttl).await
    }
    async fn renew(&self, lease: Lease) -> MetadataResult<bool> {
        self.engine.renew(lease).await
    }
    async fn revoke(&self, lease: Lease) -> MetadataResult<()> {
        self.engine.revoke(lease).await
    }
    async fn export(&self, pages: tokio::sync::mpsc::Sender<Vec<(Key, Value)>>) -> MetadataResult<()> {
        self.engine.export(pages).await
    }
    async fn position(&self) -> MetadataResult<Position> {
        self.engine.position().await
    }
    async fn changes(&self, after: &Position) -> MetadataResult<Option<Changes>> {
        self.engine.changes(after).await
    }
    async fn maintain(&self) -> MetadataResult<()> {
        self.engine.maintain().await
    }
    fn nearly_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed) || self.engine.nearly_full()
    }
}

/// Makes files, given as `path=text;path=text`.
/// The name of the one node whose reports [`Doubtful`] fails, as it does changes to volumes.
const DOUBTED: &str = "doubted";

/// Nodes of one drive each.
struct Bed {
    nodes: Vec<Option<StorageNode>>,
    engine: Arc<Doubtful>,
    catalog: Catalog,
    keys: Keys,
    timing: Timing,
    volume: VolumeId,
    dir: tempfile::TempDir,
}

async fn eventually(what: &str, check: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !check().await {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

impl Bed {
    async fn new(nodes: usize, protection: &str, quota_bytes: Option<u64>) -> Self {
        Self::timed(nodes, protection, quota_bytes, Timing::default()).await
    }

    async fn timed(nodes: usize, protection: &str, quota_bytes: Option<u64>, timing: Timing) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let engine = Arc::new(Doubtful {
            engine: Embedded::open(&dir.path().join("db")).unwrap(),
            one_in: 0.into(),
            commits: 0.into(),
            is_full: false.into(),
            is_unvouched: false.into(),
            stall: Default::default(),
        });
        let catalog = Catalog { engine: engine.clone() };
        let keys = Keys::generate(&[]).unwrap();
        let mut bed = Self {
            nodes: (0..nodes).map(|_| None).collect(),
            engine,
            catalog,
            keys,
            timing: Timing { session_timeout: Duration::from_secs(600), ..timing },
            volume: VolumeId(0),
            dir,
        };
        for node in 0..nodes {
            std::fs::create_dir(bed.drive(node)).unwrap();
            bed.start(node).await;
        }
        let mut spec = VolumeSpec::new("test", protection.parse().unwrap());
        spec.layout.cell_bytes = CELL_BYTES as u32;
        bed.volume = bed.catalog.create_volume(spec, quota_bytes).await.unwrap().volume.id;
        bed
    }

    fn drive(&self, node: usize) -> PathBuf {
        self.dir.path().join(node.to_string())
    }

    fn seed(&self) -> Seed {
        Seed::File(self.dir.path().join("seed"))
    }

    fn publish_seed(&self) {
        let address = self.nodes.iter().flatten().next().unwrap().metadata_address;
        std::fs::write(self.dir.path().join("seed"), address.to_string()).unwrap();
    }

    async fn config(&self, node: usize) -> Config {
        let name = node.to_string();
        let address = "127.0.0.1:0".parse().unwrap();
        let sources =
            Sources { folders: vec![self.drive(node)], host_root: "/".into(), ..Sources::default() };
        // A stopped node's last requests may hold its drive for a moment.
        eventually("the drive is free", async || {
            std::fs::File::open(self.drive(node)).unwrap().try_lock().is_ok()
        })
        .await;
        Config {
            node: name.clone(),
            domain: Domain::Named(name),
            sources,
            data_address: address,
            storage_addresses: Vec::new(),
            metadata_address: address,
            transport: Mode::Tcp,
            // A mixed pool, as during a change of the setting.
            data_tls: node == 1,
            timing: self.timing,
            archive: None,
            known_pool: None,
            keys: self.keys.clone(),
        }
    }

    async fn start(&mut self, node: usize) {
        self.nodes[node] =
            Some(StorageNode::start(self.config(node).await, self.engine.clone()).await.unwrap());
        self.publish_seed();
    }

    async fn stop(&mut self, node: usize) {
        self.nodes[node].take().unwrap().stop().await;
        self.publish_seed();
    }

    async fn pool(&self, io_timeout: Duration) -> Arc<PoolClient> {
        PoolClient::connect(self.seed(), &self.keys.identity(), Mode::Tcp, io_timeout).await.unwrap()
    }

    async fn client(&self, name: &str) -> Client {
        self.client_with(name, None, Duration::from_secs(60)).await
    }

    async fn client_with(&self, name: &str, journal: Option<PathBuf>, io_timeout: Duration) -> Client {
        Client(
            FileSystem::mount(
                self.pool(io_timeout).await,
                self.volume,
                Options { client: name.into(), journal },
            )
            .await
            .unwrap(),
        )
    }

    /// The node that owns the volume, as the others say.
    async fn owner(&self) -> usize {
        let identity = self.keys.identity();
        let head = record::message(&Request::Namespace(
            self.volume,
            Call::Close(Tenure { session: SessionId(0), writer: WriterId(0) }),
        ));
        let tls = Tcp::tls_server(&self.keys).unwrap();
        let peers = Peers::new(Mode::Tcp, Arc::new(tls), identity.credential);
        let mut address = self.nodes.iter().flatten().next().unwrap().metadata_address;
        let request = millrace_transport::Request { head, ..Default::default() };
        let reply = peers
            .call(Endpoint { address, rdma: false, tls: false }, request, Duration::from_secs(60))
            .await
            .unwrap();
        if let Err(MetadataError::NotOwner(owner)) = record::decode::<Response>(&reply.head).unwrap().reply {
            address = owner;
        }
        self.nodes
            .iter()
            .position(|node| node.as_ref().is_some_and(|node| node.metadata_address == address))
            .unwrap()
    }

    fn shard_files(&self) -> usize {
        let count = |node| {
            walkdir::WalkDir::new(self.drive(node).join("shards")).min_depth(2).into_iter().flatten().count()
        };
        (0..self.nodes.len()).map(count).sum()
    }

    async fn back_up(&self) {
        let serial = self.catalog.ask_for_backup().await.unwrap();
        eventually("it is backed up", async || {
            self.catalog.view().await.unwrap().backup().is_some_and(|stamp| stamp.serial >= serial)
        })
        .await;
    }

    async fn expect_no_shards(&self) {
        eventually("every shard is deleted", async || self.shard_files() == 0).await;
    }
}

/// Files of the root directory, by name.
struct Client(Arc<FileSystem>);

fn cx() -> Context {
    Context::default()
}

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Client {
    async fn create(&self, name: &str) -> Result<Attr> {
        self.0.create(&mut cx(), (InodeId::ROOT, name.as_bytes()), (0o100_644, 0, 0), 0, None).await
    }

    async fn stat(&self, name: &str) -> Result<Attr> {
        self.0.lookup(&mut cx(), InodeId::ROOT, name.as_bytes()).await
    }

    async fn open(&self, name: &str) -> Result<u64> {
        Ok(self.0.open(self.stat(name).await?.id, true).await?.handle)
    }

    async fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(&mut cx(), InodeId::ROOT, name.as_bytes(), false).await
    }

    async fn write(&self, handle: u64, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(&mut cx(), handle, Placement::At(offset as u64), bytes).await
    }

    async fn read(&self, handle: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            match self.0.read(handle, bytes.len() as u64, 300_000).await?.concat() {
                more if more.is_empty() => return Ok(bytes),
                more => bytes.extend(more),
            }
        }
    }

    async fn save(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.create(name).await?;
        let handle = self.open(name).await?;
        let written = self.write(handle, 0, bytes).await;
        self.0.release(handle).await.and(written)
    }

    async fn load(&self, name: &str) -> Result<Vec<u8>> {
        let handle = self.0.open(self.stat(name).await?.id, false).await?.handle;
        let bytes = self.read(handle).await;
        self.0.release(handle).await.and(bytes)
    }
}
