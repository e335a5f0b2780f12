//! One address of a peer, and the connection to it.

use std::{sync::Arc, time::Duration};

use millrace_core::endpoint::{Endpoint, TransportKind};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::dialer::Dialer;
use crate::{Connection, Error};

/// After a failed attempt, callers get the same error for this long rather than each waiting in turn.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// How often a rail that is down is tried again in the background.
const REDIAL_INTERVAL: Duration = Duration::from_secs(5);

static CONNECTIONS: Counter<1> =
    Counter::new("transport_connections", "Connections made to peers", ["transport"]);

/// A rail, or a peer's own address. It has one connection at most.
pub struct Rail {
    pub endpoint: Endpoint,
    connection: Mutex<Option<Arc<dyn Connection>>>,
    /// The last attempt that failed. It is locked while connecting, so that attempts take turns.
    last_failure: tokio::sync::Mutex<Option<Failure>>,
    /// When the last attempt in the background began.
    redialled: Mutex<Option<Instant>>,
}

struct Failure {
    at: Instant,
    error: Error,
}

impl Rail {
    pub fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            connection: Mutex::default(),
            last_failure: tokio::sync::Mutex::default(),
            redialled: Mutex::default(),
        })
    }

    /// The connection, if there is one and it is open.
    pub fn open(&self) -> Option<Arc<dyn Connection>> {
        self.connection.lock().clone().filter(|connection| !connection.is_closed())
    }

    /// Whether the address offers RDMA, and is connected over TCP.
    pub fn has_fallen_back(&self) -> bool {
        self.endpoint.rdma && self.open().is_some_and(|open| open.kind() == TransportKind::Tcp)
    }

    /// The open connection. If there is none, this connects in the background, so that no call waits for a rail while
    /// there is another way.
    pub fn open_or_redial(self: &Arc<Self>, dialer: &Arc<Dialer>) -> Option<Arc<dyn Connection>> {
        let open = self.open();
        let mut redialled = self.redialled.lock();
        if open.is_none() && redialled.is_none_or(|at| at.elapsed() > REDIAL_INTERVAL) {
            *redialled = Some(Instant::now());
            let rail = self.clone();
            let dialer = dialer.clone();
            tokio::spawn(async move { drop(rail.connect(&dialer).await) });
        }
        open
    }

    /// The open connection, or else a new one.
    pub async fn connect(&self, dialer: &Dialer) -> Result<Arc<dyn Connection>, Error> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(connection) = self.open() {
            return Ok(connection);
        }
        if let Some(failure) = &*last_failure
            && failure.at.elapsed() < RECONNECT_DELAY
        {
            return Err(failure.error.clone());
        }
        let connection = dialer.connect(self.endpoint).await.inspect_err(|error| {
            *last_failure = Some(Failure { at: Instant::now(), error: error.clone() });
        })?;
        tracing::info!(peer = %self.endpoint.address, transport = %connection.kind(), "connected");
        CONNECTIONS.with([connection.kind().name()]).inc();
        *self.connection.lock() = Some(connection.clone());
        Ok(connection)
    }
}
