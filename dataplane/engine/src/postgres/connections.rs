//! Sharing a few connections among all of a process's requests.

use std::time::Duration;

use millrace_protocol::error::Result;
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::timeout,
};

use super::{
    CONNECT_TIMEOUT, Outcome,
    connection::{Connection, Tables},
    failed,
    settings::Settings,
};
use crate::unavailable;

const CONNECTIONS: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) struct Connections {
    pub settings: Settings,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
    /// A renewal must not queue behind other work.
    renewing: Semaphore,
    /// Only the first connection may make the tables, and others wait for it, so that tables that vanish while this
    /// process runs are not made again.
    has_connected: OnceCell<()>,
}

impl Connections {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            idle: Mutex::default(),
            permits: Semaphore::new(CONNECTIONS),
            renewing: Semaphore::new(1),
            has_connected: OnceCell::new(),
        }
    }

    /// A new connection, for the caller alone.
    pub async fn connect(&self) -> Result<Connection> {
        let connecting = async {
            let mut first = None;
            let create = async {
                Connection::open(&self.settings, Tables::CreateOrUpgrade).await.map(|made| first = Some(made))
            };
            self.has_connected.get_or_try_init(|| create).await?;
            match first {
                Some(connection) => Ok(connection),
                None => Connection::open(&self.settings, Tables::MustBeCurrent).await,
            }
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

    /// Makes a request once `lane` has a permit. After any error the connections are made afresh, which
    /// also finds a new primary.
    async fn call_in<T>(
        &self,
        lane: &Semaphore,
        request: impl AsyncFnOnce(&Connection) -> Outcome<T>,
    ) -> Result<T> {
        let late = |_| unavailable("PostgreSQL did not answer in time");
        let _permit = timeout(REQUEST_TIMEOUT, lane.acquire()).await.map_err(late)?;
        let idle =
            std::iter::from_fn(|| self.idle.lock().pop()).find(|connection| !connection.client.is_closed());
        let connection = match idle {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let outcome = timeout(REQUEST_TIMEOUT, request(&connection))
            .await
            .map_err(late)
            .and_then(|done| done.map_err(failed));
        match outcome {
            Ok(_) => self.idle.lock().push(connection),
            Err(_) => self.idle.lock().clear(),
        }
        outcome
    }
}
