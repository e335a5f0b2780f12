//! Finding the primary, and sharing a few connections to it among all of a process's requests.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures::{StreamExt, stream::FuturesUnordered};
use millrace_protocol::error::{Error, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, sleep, timeout},
};

use super::{
    CONNECT_TIMEOUT, Outcome, REQUEST_TIMEOUT, connection::Connection, failed, failover, schema,
    settings::Settings,
};
use crate::unavailable;

const CONNECTIONS: usize = 4;
/// How long a host has to itself before the next is tried beside it. A frozen server accepts a connection, and then
/// says nothing.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long a host has to show that it is the primary.
const HOST_TIMEOUT: Duration = Duration::from_secs(4);
/// A connection that has been unused for this long is closed, so an idle process keeps only one.
const MAX_IDLE: Duration = Duration::from_secs(10);

struct Idle {
    connection: Connection,
    since: Instant,
}

pub(super) struct Connections {
    pub settings: Settings,
    /// The one that was used last comes last.
    idle: Mutex<Vec<Idle>>,
    permits: Semaphore,
    /// A renewal must not queue behind other work.
    renewing: Semaphore,
    /// The place in the URI of the host that was last found to be the primary.
    primary: AtomicUsize,
    /// Only the first connection may make the tables, and others wait for it, so that tables that vanish while this
    /// process runs are not made again.
    has_tables: Mutex<Arc<OnceCell<()>>>,
    /// When the server of the newest connection started.
    newest_server: Mutex<Option<SystemTime>>,
}

impl Connections {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            idle: Mutex::default(),
            permits: Semaphore::new(CONNECTIONS),
            renewing: Semaphore::new(1),
            primary: AtomicUsize::new(0),
            has_tables: Mutex::default(),
            newest_server: Mutex::default(),
        }
    }

    /// Has the next request begin as a new process's would.
    pub fn start_afresh(&self) {
        self.idle.lock().clear();
        *self.has_tables.lock() = Arc::default();
    }

    /// Whether a later connection has found another server. A deposed primary may go on answering reads.
    pub fn is_superseded(&self, connection: &Connection) -> bool {
        *self.newest_server.lock() != Some(connection.started)
    }

    /// Connects to whichever host first shows that it is the primary.
    async fn find_primary(&self) -> Result<Connection> {
        let access = self.settings.read().map_err(unavailable)?;
        let first = self.primary.load(Ordering::Relaxed);
        let attempt = async |turn: usize| {
            let place = (first + turn) % access.hosts.len();
            if turn > 0 {
                sleep(HEAD_START * turn as u32).await;
            }
            let opening = Connection::open(&access, &access.hosts[place], self.settings.quoted_schema());
            let opened = timeout(HOST_TIMEOUT, opening).await;
            (place, opened.unwrap_or_else(|_| Err(unavailable("PostgreSQL does not answer"))))
        };

        let mut attempts: FuturesUnordered<_> = (0..access.hosts.len()).map(attempt).collect();
        let mut failures = Vec::new();
        while let Some((place, outcome)) = attempts.next().await {
            match outcome {
                Ok(connection) => {
                    self.primary.store(place, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(Error::Unavailable(cause)) => failures.push(format!("{}: {cause}", access.hosts[place])),
                Err(error) => return Err(error),
            }
        }
        Err(unavailable(failures.join("; ")))
    }

    /// A new connection, for the caller alone.
    pub async fn connect(&self) -> Result<Connection> {
        let connecting = async {
            let mut first = None;
            let create = async {
                let connection = first.insert(self.find_primary().await?);
                schema::create_or_upgrade(&connection.client, &connection.schema).await
            };
            let has_tables = self.has_tables.lock().clone();
            has_tables.get_or_try_init(|| create).await?;
            let connection = match first {
                Some(connection) => connection,
                None => self.find_primary().await?,
            };
            schema::check(&connection.client, &connection.schema).await?;
            failover::check(&connection, self.settings.accepts_asynchronous_failover).await?;
            *self.newest_server.lock() = Some(connection.started);
            Ok(connection)
        };
        timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| unavailable("PostgreSQL does not answer"))?
    }

    pub async fn call<T>(&self, request: impl AsyncFnOnce(&Connection) -> Outcome<T>) -> Result<T> {
        self.call_in(&self.permits, request).await
    }

    /// Makes a request that renews a lease.
    pub async fn call_to_renew<T>(&self, request: impl AsyncFnOnce(&Connection) -> Outcome<T>) -> Result<T> {
        self.call_in(&self.renewing, request).await
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        idle.retain(|idle| !idle.connection.client.is_closed() && idle.since.elapsed() < MAX_IDLE);
        idle.pop().map(|idle| idle.connection)
    }

    /// Makes a request once `lane` has a permit. After any error the connections are made afresh, which
    /// also finds a new primary.
    async fn call_in<T>(
        &self,
        lane: &Semaphore,
        request: impl AsyncFnOnce(&Connection) -> Outcome<T>,
    ) -> Result<T> {
        let late = |_| unavailable("PostgreSQL did not answer in time");
        let _permit = timeout(REQUEST_TIMEOUT, lane.acquire()).await.map_err(late)?;
        let connection = match self.take_idle() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let outcome = timeout(REQUEST_TIMEOUT, request(&connection))
            .await
            .map_err(late)
            .and_then(|done| done.map_err(failed));
        match outcome {
            Ok(_) => self.idle.lock().push(Idle { connection, since: Instant::now() }),
            Err(_) => self.idle.lock().clear(),
        }
        outcome
    }
}
