//! A client's connection to a pool: its picture of the drives, and its requests to them. All of a
//! process's mounts of one pool share it, and so share its memory limits.

use std::{
    collections::{BTreeSet, HashMap},
    num::NonZeroUsize,
    sync::{Arc, Weak, atomic::AtomicUsize},
    time::Duration,
};

use bytes::Bytes;
use futures::future::join_all;
use lru::LruCache;
use millrace_admin::connection::{MetadataClient, Seed};
use millrace_core::{
    buffer::{Budget, Buffer},
    checksum::Checksums,
    endpoint::{Endpoint, TransportKind},
    ids::{BlobId, DriveId, GroupId, ShardId, TargetId},
    layout::{Layout, Protection},
    record,
};
use millrace_protocol::{
    error::Error as MetadataError,
    target::{Error as TargetError, Operation, Reply, Request},
    view::PoolView,
};
use millrace_telemetry::metrics::{Counter, Gauge};
use millrace_transport::{
    keys::Identity,
    peers::{Mode, Peers},
    tcp::Tcp,
};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};

use crate::error::Result;

/// How long I/O waits for passing trouble before it fails.
pub const DEFAULT_IO_TIMEOUT: Duration = Duration::from_secs(120);
const TARGET_TIMEOUT: Duration = Duration::from_secs(20);
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// A target that failed a request is avoided for this long.
const SUSPICION: Duration = Duration::from_secs(5);
const WRITE_BUFFER_BYTES: u32 = 128 << 20;
const READ_AHEAD_BYTES: u32 = 128 << 20;
const REMEMBERED_REPORTS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");
const SHARED_SHARDS: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");
const CONCURRENT_REBUILDS: usize = 16;
/// A drive with less room than this gets new stripes only if there is no other.
const NEARLY_FULL_BYTES: u64 = 64 << 20;

static CORRUPT: Counter<0> =
    Counter::new("client_corrupt_shards", "Shard reads that failed their checksum", []);

static FALLBACKS: Gauge<0> =
    Gauge::new("transport_fallbacks", "Addresses that offer RDMA and are reached over TCP", []);

type SharedShard = Arc<OnceCell<Bytes>>;

pub struct PoolClient {
    pub metadata: MetadataClient,
    peers: Peers,
    pub(crate) background: bool,
    view: RwLock<Arc<PoolView>>,
    /// When the last refresh began. Held while refreshing.
    refreshed: tokio::sync::Mutex<Instant>,
    suspects: Mutex<HashMap<TargetId, Instant>>,
    reported: Mutex<LruCache<(TargetId, BlobId), ()>>,
    /// The latest whole cells of stripes that have lost one.
    shared_shards: Mutex<LruCache<(BlobId, u32, u8), SharedShard>>,
    pub(crate) write_budget: Budget,
    pub(crate) read_ahead_budget: Budget,
    pub(crate) rebuilds: Semaphore,
    pub(crate) stripes_in_flight: AtomicUsize,
}

impl PoolClient {
    pub async fn connect(
        seed: Seed,
        identity: &Identity,
        mode: Mode,
        io_timeout: Duration,
    ) -> Result<Arc<Self>> {
        let tls = Arc::new(
            Tcp::tls_client(&identity.authority)
                .map_err(|error| MetadataError::Invalid(error.to_string()))?,
        );
        let peers =
            Peers::new(mode, Arc::new(Tcp::default()), identity.credential.clone()).with_tls(tls.clone());
        Self::over(MetadataClient::over(tls, seed, identity, io_timeout), peers, false).await
    }

    /// `background` marks all its requests as repair's.
    pub async fn over(metadata: MetadataClient, peers: Peers, background: bool) -> Result<Arc<Self>> {
        let pool = Arc::new(Self {
            background,
            refreshed: Instant::now().into(),
            view: Arc::new(metadata.view().await?).into(),
            metadata,
            peers,
            suspects: Mutex::default(),
            reported: LruCache::new(REMEMBERED_REPORTS).into(),
            shared_shards: LruCache::new(SHARED_SHARDS).into(),
            write_budget: Budget::new(WRITE_BUFFER_BYTES),
            read_ahead_budget: Budget::new(READ_AHEAD_BYTES),
            rebuilds: Semaphore::new(CONCURRENT_REBUILDS),
            stripes_in_flight: AtomicUsize::new(0),
        });
        pool.note_rails(&pool.view());
        tokio::spawn(keep_fresh(Arc::downgrade(&pool)));
        Ok(pool)
    }

    fn note_rails(&self, view: &PoolView) {
        view.nodes.iter().for_each(|member| self.peers.set_rails(member.data, &member.rails));
    }

    pub fn view(&self) -> Arc<PoolView> {
        self.view.read().clone()
    }

    /// Bounds a wait behind other callers, each of which may take all of its own patience.
    pub(crate) async fn in_time<T>(&self, turn: impl Future<Output = T>) -> Result<T> {
        let waited = tokio::time::timeout(self.metadata.io_timeout, turn).await;
        Ok(waited.map_err(|_| MetadataError::Unavailable("earlier requests are still waiting".into()))?)
    }

    /// A view no older than this call. Concurrent callers share one request.
    pub async fn refresh(&self) -> Result<Arc<PoolView>> {
        let asked = Instant::now();
        let mut refreshed = self.in_time(self.refreshed.lock()).await?;
        if *refreshed < asked {
            let began = Instant::now();
            let view = self.metadata.view().await?;
            let new = view.map.pool;
            let old = self.view().map.pool;
            if new.uuid != old.uuid || new.incarnation < old.incarnation {
                return Err(MetadataError::Conflict("the servers now belong to another pool".into()).into());
            }
            self.note_rails(&view);
            *self.view.write() = Arc::new(view);
            *refreshed = began;
        }
        Ok(self.view())
    }

    /// Connects to every storage node, and returns the transports chosen, or the first failure if there
    /// are nodes and none can be reached.
    pub async fn reach_all(&self) -> std::result::Result<BTreeSet<TransportKind>, String> {
        let endpoints: Vec<Endpoint> = self.view().nodes.iter().map(|member| member.data).collect();
        let outcomes = join_all(endpoints.iter().map(|endpoint| self.peers.connection(*endpoint))).await;
        match outcomes.first() {
            Some(Err(error)) if outcomes.iter().all(std::result::Result::is_err) => Err(error.to_string()),
            _ => Ok(outcomes.iter().flatten().map(|connection| connection.kind()).collect()),
        }
    }

    /// Sends a storage node so many bytes and has it send so many, past its drives. Returns the transport.
    pub async fn echo(
        &self,
        endpoint: Endpoint,
        sent: u32,
        len: u32,
        limit: Duration,
    ) -> std::result::Result<TransportKind, String> {
        let mut payload = Buffer::new(sent as usize);
        payload.fill(0);
        let head = record::message(&Request {
            drive: DriveId(Default::default()),
            operation: Operation::Echo { len },
            background: true,
        });
        let request =
            millrace_transport::Request { head, payload: Some(payload.into()), reply_capacity: len as usize };
        let reply = self.peers.call(endpoint, request, limit).await.map_err(|error| error.to_string())?;
        record::decode::<Reply>(&reply.head)
            .map_err(|error| error.to_string())?
            .map_err(|error| error.to_string())?;
        Ok(self.peers.connection(endpoint).await.map_err(|error| error.to_string())?.kind())
    }

    pub(crate) fn is_usable(&self, view: &PoolView, target: TargetId) -> bool {
        view.served(target).is_some()
            && self.suspects.lock().get(&target).is_none_or(|since| since.elapsed() > SUSPICION)
    }

    /// Up to `count` open groups at random from among those with the fewest troubled drives, and that number.
    pub(crate) fn choose_groups(
        &self,
        view: &PoolView,
        protection: Protection,
        count: usize,
    ) -> (Vec<GroupId>, usize) {
        let fit = |target| {
            view.served(target)
                .is_some_and(|drive| drive.room_bytes() > NEARLY_FULL_BYTES && !drive.activity.is_slow)
                && view.map.target(target).is_some_and(|drive| !drive.draining)
        };
        let mut rated: Vec<((usize, usize), GroupId)> = Vec::new();
        for group in view.map.groups_of(protection).filter(|group| group.is_open()) {
            let troubled = group.targets.iter().filter(|&&target| !self.is_usable(view, target)).count();
            rated.push(((troubled, group.targets.iter().filter(|&&target| !fit(target)).count()), group.id));
        }
        let best = rated.iter().map(|(rating, _)| *rating).min().unwrap_or_default();
        let mut groups: Vec<GroupId> =
            rated.into_iter().filter(|(rating, _)| *rating == best).map(|(_, id)| id).collect();
        fastrand::shuffle(&mut groups);
        groups.truncate(count);
        (groups, best.0)
    }

    /// The narrower layout that new stripes must have for now, if too many drives are down for this one.
    pub(crate) fn narrowed(&self, layout: Layout) -> Option<Layout> {
        let view = self.view();
        let protection = view.narrowing(layout.protection).filter(|narrow| view.has_whole_group(*narrow))?;
        Some(Layout { protection, ..layout })
    }

    async fn call(
        &self,
        target: TargetId,
        operation: Operation,
        payload: Option<Arc<Buffer>>,
    ) -> std::result::Result<(Checksums, Option<Buffer>), TargetError> {
        let view = self.view();
        let (Some(served), Some(known)) = (view.served(target), view.map.target(target)) else {
            return Err(TargetError::Unavailable("it is down".into()));
        };
        let reply_capacity = if let Operation::Get { len, .. } = operation { len as usize } else { 0 };
        let head = record::message(&Request { drive: known.drive, operation, background: self.background });
        let request = millrace_transport::Request { head, payload, reply_capacity };
        let unavailable = |error: &dyn std::error::Error| TargetError::Unavailable(error.to_string());
        let outcome = match self.peers.call(served.endpoint, request, TARGET_TIMEOUT).await {
            Ok(reply) => match record::decode::<Reply>(&reply.head) {
                Ok(decoded) => decoded.map(|checksums| (checksums, reply.payload)),
                Err(error) => Err(unavailable(&error)),
            },
            Err(error) => Err(unavailable(&error)),
        };
        if let Err(TargetError::Unavailable(_) | TargetError::Full) = outcome {
            self.suspect(target);
        }
        outcome
    }

    pub(crate) fn suspect(&self, target: TargetId) {
        self.suspects.lock().insert(target, Instant::now());
    }

    pub async fn put(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        bytes: Arc<Buffer>,
    ) -> std::result::Result<(), TargetError> {
        let checksums = Checksums::of(shard, 0, &bytes);
        self.call(target, Operation::Put { shard, cell_bytes, checksums }, Some(bytes)).await.map(drop)
    }

    /// The only way that shard bytes enter the client, and they do so only if their checksums match.
    pub(crate) async fn get(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        len: u32,
    ) -> std::result::Result<Buffer, TargetError> {
        let outcome = match self.call(target, Operation::Get { shard, cell_bytes, offset, len }, None).await {
            Ok((checksums, Some(bytes)))
                if bytes.len() == len as usize && checksums.matches(shard, offset, &bytes) =>
            {
                Ok(bytes)
            }
            Ok(_) => Err(TargetError::Corrupt),
            Err(error) => Err(error),
        };
        // Every power of two, so that a rotten drive is noticed without flooding the log.
        if matches!(outcome, Err(TargetError::Corrupt)) && (CORRUPT.with([]).inc() + 1).is_power_of_two() {
            tracing::warn!(%target, %shard, total = CORRUPT.with([]).get(), "a shard failed its checksum");
        }
        outcome
    }

    pub(crate) fn shared_shard(&self, shard: ShardId) -> SharedShard {
        self.shared_shards.lock().get_or_insert((shard.blob, shard.stripe, shard.index), Arc::default).clone()
    }

    /// Has a target verify a shard of this length, and repair it if it is wrong.
    pub(crate) async fn check(
        &self,
        target: TargetId,
        shard: ShardId,
        cell_bytes: u32,
        len: u32,
    ) -> std::result::Result<(), TargetError> {
        self.call(target, Operation::Check { shard, cell_bytes, len }, None).await.map(drop)
    }

    /// Whether to tell a target that a shard of this blob is corrupt or missing. Once for a blob is enough, and repair
    /// finds out for itself.
    pub(crate) fn should_report(&self, target: TargetId, blob: BlobId) -> bool {
        !self.background && self.reported.lock().put((target, blob), ()).is_none()
    }
}

async fn keep_fresh(pool: Weak<PoolClient>) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.shared_shards.lock().clear();
        FALLBACKS.with([]).set(pool.peers.fallbacks() as f64);
        if let Err(error) = pool.refresh().await {
            tracing::warn!(%error, "cannot refresh the pool map");
        }
    }
}
