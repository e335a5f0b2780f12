//! A client's connection to a pool: its view of the drives, and its requests to them. All of a process's mounts of one
//! pool share its connections and its memory limits, and each team's mounts share one [`PoolClient`].
//!
//! The view follows a server's, and is made current after failures, so it may always be a little out of date. That is safe: a
//! commit is fenced on the groups that it wrote to, and a reader that finds a shard gone refreshes the view and asks
//! again.

mod latencies;
mod pace;
mod placement;
mod probes;
mod shards;
mod teams;
mod window;

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use lru::LruCache;
use millrace_admin::{connection::MetadataClient, servers::Seed};
use millrace_core::{
    budget::Budget,
    crowd::Sender,
    ids::{BlobId, TargetId, TeamId},
    layout::DEFAULT_CELL_BYTES,
    sizes::Sizes,
};
use millrace_protocol::{error::Error as MetadataError, picture::Wait, view::PoolView};
use millrace_telemetry::metrics::Gauge;
use millrace_transport::{
    keys::Identity,
    peers::{Mode, Peers},
    tcp::Tcp,
};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, sleep},
};

use self::{pace::Pace, teams::NO_TEAM, window::Window};
use crate::error::Result;

/// How long I/O waits for passing trouble before it fails.
pub const DEFAULT_IO_TIMEOUT: Duration = Duration::from_secs(120);
/// The rest after a change, so that a pool that keeps changing costs each client little.
const FOLLOWING_REST: Duration = Duration::from_millis(500);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
const REMEMBERED_REPORTS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");

static FALLBACKS: Gauge<0> =
    Gauge::new("transport_fallbacks", "Addresses that offer RDMA and are reached over TCP", []);

/// A whole shard, which is fetched by the first of the reads that need it.
type SharedShard = Arc<OnceCell<Bytes>>;

#[derive(PartialEq, Eq, Hash)]
struct ShardKey {
    blob: BlobId,
    stripe: u32,
    index: u8,
}

/// What the clients of a process's teams have in common.
struct Common {
    metadata: Arc<MetadataClient>,
    sizes: Sizes,
    peers: Peers,
    view: RwLock<Arc<PoolView>>,
    /// When each target last failed a request, or was late with one.
    suspects: Mutex<HashMap<TargetId, Instant>>,
    /// The blobs that each target has been told it has a bad shard of.
    reported: Mutex<LruCache<(TargetId, BlobId), ()>>,
    /// The latest whole cells of stripes that have lost one.
    shared_shards: Mutex<LruCache<ShardKey, SharedShard>>,
    /// For writes, read-ahead and native calls.
    budgets: [Budget; 3],
    /// How much of those budgets may be used now.
    pace: Pace,
    rebuilds: Semaphore,
    teams: Mutex<BTreeMap<TeamId, Weak<PoolClient>>>,
    /// Starts the task that divides the budgets among the teams.
    dividing: Once,
}

/// One team's connection to a pool's metadata servers and targets.
pub struct PoolClient {
    common: Arc<Common>,
    pub metadata: Arc<MetadataClient>,
    pub sizes: Sizes,
    team: TeamId,
    /// Whether its requests are for maintenance, and not for an application.
    pub(crate) is_background: bool,
    /// For bytes that have been accepted, until their stripes are stored.
    pub(crate) write_budget: Budget,
    pub(crate) read_ahead_budget: Budget,
    /// Each stream that is being read ahead has a clone, so their number is known.
    pub(crate) streams: Arc<()>,
    /// For the bytes of native calls that are on their way to or from their callers.
    pub native_budget: Budget,
    /// How many stripes are being stored, and so will soon give back some of the write budget.
    pub(crate) stripes_in_flight: AtomicUsize,
    /// For reads of cells, for writes of stripes, and for queries and mutations.
    pub(crate) read_window: Window,
    pub(crate) write_window: Window,
    pub(crate) call_window: Window,
}

impl PoolClient {
    /// Connects over the real network, for an application.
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

    /// Connects over the given transports. `is_background` marks all its requests as maintenance.
    pub async fn over(metadata: MetadataClient, peers: Peers, is_background: bool) -> Result<Arc<Self>> {
        let sizes = Sizes::current();
        let cells = sizes.client_bytes / DEFAULT_CELL_BYTES as usize;
        let budgets = [(); 3].map(|()| Budget::new(sizes.client_bytes));
        let common = Arc::new(Common {
            sizes,
            view: metadata.view().await?.into(),
            metadata: Arc::new(metadata),
            peers,
            suspects: Mutex::default(),
            reported: LruCache::new(REMEMBERED_REPORTS).into(),
            shared_shards: LruCache::new(NonZeroUsize::new(cells).expect("a budget has several cells"))
                .into(),
            pace: Pace::new(budgets.to_vec(), sizes.client_bytes),
            budgets,
            rebuilds: Semaphore::new(cells / 4),
            teams: Mutex::default(),
            dividing: Once::new(),
        });
        let pool = Self::of_team(common.clone(), NO_TEAM, is_background);
        common.teams.lock().insert(NO_TEAM, Arc::downgrade(&pool));
        for node in &pool.view().nodes {
            common.peers.set_rails(node.data, &node.rails);
        }
        tokio::spawn(keep_up(Arc::downgrade(&common)));
        Ok(pool)
    }

    fn of_team(common: Arc<Common>, team: TeamId, is_background: bool) -> Arc<Self> {
        let [write_budget, read_ahead_budget, native_budget] =
            common.budgets.each_ref().map(Budget::for_user);
        Arc::new(Self {
            metadata: common.metadata.clone(),
            sizes: common.sizes,
            common,
            team,
            is_background,
            write_budget,
            read_ahead_budget,
            streams: Arc::default(),
            native_budget,
            stripes_in_flight: AtomicUsize::new(0),
            read_window: Window::new(),
            write_window: Window::new(),
            call_window: Window::new(),
        })
    }

    /// What a request that has passed this window says of its team. Maintenance has a pace of its own, and says nothing.
    pub(crate) fn sender(&self, window: &Window) -> Option<Sender> {
        (!self.is_background).then(|| Sender { team: self.team, faring: window.faring() })
    }

    /// Each rebuild has up to a stripe in memory.
    pub(crate) fn rebuilds(&self) -> &Semaphore {
        &self.common.rebuilds
    }

    /// How many stripes are on their way to the drives.
    pub fn stripes_in_flight(&self) -> usize {
        self.stripes_in_flight.load(Ordering::Relaxed)
    }

    /// The latest view that the client has, with no request.
    pub fn view(&self) -> Arc<PoolView> {
        self.common.view.read().clone()
    }

    /// A view no older than this call. Concurrent callers share one request.
    pub async fn refresh(&self) -> Result<Arc<PoolView>> {
        self.metadata.view().await?;
        self.common.adopt_view()
    }

    /// Bounds a wait behind other callers, each of which may take a whole I/O timeout of its own.
    pub(crate) async fn in_time<T>(&self, turn: impl Future<Output = T>) -> Result<T> {
        let waited = tokio::time::timeout(self.metadata.io_timeout, turn).await;
        Ok(waited.map_err(|_| MetadataError::Unavailable("earlier requests are still waiting".into()))?)
    }
}

impl Common {
    /// Takes over the latest view that the metadata client has, unless it is of another pool.
    fn adopt_view(&self) -> Result<Arc<PoolView>> {
        let mut old = self.view.write();
        let new = self.metadata.known_view()?;
        if new.map.pool.uuid != old.map.pool.uuid || new.map.pool.incarnation < old.map.pool.incarnation {
            return Err(MetadataError::Conflict("the servers now belong to another pool".into()).into());
        }
        for (place, node) in new.nodes.iter().enumerate() {
            if old.nodes.get(place).is_none_or(|known| !Arc::ptr_eq(known, node)) {
                self.peers.set_rails(node.data, &node.rails);
            }
        }
        *old = new.clone();
        Ok(new)
    }
}

/// Follows the pool's changes, and tidies up, for as long as the client is in use.
async fn keep_up(client: Weak<Common>) {
    let Some(metadata) = client.upgrade().map(|pool| pool.metadata.clone()) else { return };
    let follow = async {
        loop {
            let changed = metadata.view_after(Wait::ForChange).await;
            let Some(adopted) =
                client.upgrade().map(|pool| changed.map_err(Into::into).and_then(|_| pool.adopt_view()))
            else {
                return;
            };
            if let Err(error) = &adopted {
                tracing::warn!(%error, "cannot follow the pool map");
            }
            sleep(if adopted.is_ok() { FOLLOWING_REST } else { UPKEEP_INTERVAL }).await;
        }
    };
    let tidy = async {
        loop {
            sleep(UPKEEP_INTERVAL).await;
            let Some(pool) = client.upgrade() else { return };
            pool.shared_shards.lock().clear();
            pool.pace.relax();
            FALLBACKS.with([]).set(pool.peers.fallbacks() as f64);
        }
    };
    tokio::select! {
        biased;
        () = follow => {}
        () = tidy => {}
    }
}
