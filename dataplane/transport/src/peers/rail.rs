//! One address of a peer, and the route to it.

use std::{sync::Arc, time::Duration};

use millrace_core::endpoint::{Endpoint, TransportKind};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    dialer::{Dialer, Mode},
    route::Route,
};
use crate::{Error, admission::RouteId};

/// After a failed attempt, callers get the same error for this long rather than each waiting in turn.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// How often a rail that is down is tried again in the background.
const REDIAL_INTERVAL: Duration = Duration::from_secs(5);
/// A rail that has fallen back to TCP tries RDMA again after the first of these, and then ever less often.
const FIRST_RDMA_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RDMA_RETRY: Duration = Duration::from_secs(30);

/// A rail, or a peer's own address. It has one route at most.
pub struct Rail {
    pub endpoint: Endpoint,
    dialer: Arc<Dialer>,
    route: Mutex<Option<Arc<Route>>>,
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
    pub fn new(endpoint: Endpoint, dialer: &Arc<Dialer>) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            dialer: dialer.clone(),
            route: Mutex::default(),
            last_failure: tokio::sync::Mutex::default(),
            redialled: Mutex::default(),
        })
    }

    /// The route, if there is one and it is open.
    pub fn open(&self) -> Option<Arc<Route>> {
        self.route.lock().clone().filter(|route| !route.is_closed())
    }

    /// Whether the address offers RDMA, and is connected over TCP other than by choice.
    pub fn has_fallen_back(&self) -> bool {
        self.dialer.mode == Mode::Auto
            && self.endpoint.rdma
            && self.open().is_some_and(|open| open.kind() == TransportKind::Tcp)
    }

    /// The open route. If there is none, this connects in the background, so that no call waits for a rail while there is
    /// another way.
    pub fn open_or_redial(self: &Arc<Self>) -> Option<Arc<Route>> {
        let open = self.open();
        let mut redialled = self.redialled.lock();
        if open.is_none() && redialled.is_none_or(|at| at.elapsed() > REDIAL_INTERVAL) {
            *redialled = Some(Instant::now());
            let rail = self.clone();
            tokio::spawn(async move { drop(rail.connect().await) });
        }
        open
    }

    /// The open route, or else a new one.
    pub async fn connect(self: &Arc<Self>) -> Result<Arc<Route>, Error> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(route) = self.open() {
            return Ok(route);
        }
        if let Some(failure) = &*last_failure
            && failure.at.elapsed() < RECONNECT_DELAY
        {
            return Err(failure.error.clone());
        }
        let id = RouteId::generate();
        let connection = self.dialer.connect(self.endpoint, id).await.inspect_err(|error| {
            *last_failure = Some(Failure { at: Instant::now(), error: error.clone() });
        })?;
        tracing::info!(peer = %self.endpoint.address, transport = %connection.kind(), "connected");
        let route = Route::new(id, self.endpoint, self.dialer.clone(), connection);
        *self.route.lock() = Some(route.clone());
        if self.has_fallen_back() {
            self.return_to_rdma_later(&route);
        }
        Ok(route)
    }

    /// Tries RDMA for as long as `fallback` is the rail's route. The calls on that route finish before it closes.
    fn return_to_rdma_later(self: &Arc<Self>, fallback: &Arc<Route>) {
        let rail = Arc::downgrade(self);
        let fallback = Arc::downgrade(fallback);
        tokio::spawn(async move {
            let mut pause = FIRST_RDMA_RETRY;
            loop {
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(LONGEST_RDMA_RETRY);
                let is_current =
                    |rail: &Arc<Self>| rail.open().is_some_and(|it| Arc::as_ptr(&it) == fallback.as_ptr());
                let Some(rail) = rail.upgrade().filter(is_current) else { return };
                let id = RouteId::generate();
                if let Ok(connection) = rail.dialer.connect_over(TransportKind::Rdma, rail.endpoint, id).await
                {
                    tracing::info!(peer = %rail.endpoint.address, "returned to RDMA");
                    *rail.route.lock() = Some(Route::new(id, rail.endpoint, rail.dialer.clone(), connection));
                    return;
                }
            }
        });
    }
}
