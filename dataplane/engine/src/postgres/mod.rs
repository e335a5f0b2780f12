//! The engine for more files than etcd holds: a schema in a PostgreSQL server that someone else runs.
//!
//! Every request is one call of a function in `functions.sql`, so it works the same through a pooler in transaction
//! mode. A connection is used only once it has shown that the server is a primary, flushes its commits, and has not
//! failed over to a standby that lagged. Tables that vanish give errors, and never read as empty.
//!
//! The size has no limit that Millrace knows of. The price is that replication, and the server's disk, are its
//! administrator's to look after.

mod connection;
mod connections;
mod failover;
mod leases;
mod reads;
mod schema;
mod settings;
mod watch;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use tokio::{sync::mpsc, time::timeout};
use tokio_postgres::{Row, types::Type};
use tokio_util::task::AbortOnDropHandle;

pub use self::settings::Settings;
use self::{connection::Connection, connections::Connections, leases::Leases, reads::Among};
use crate::{Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Watch, successor, unavailable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

type Outcome<T> = std::result::Result<T, tokio_postgres::Error>;

/// An error with all of its causes, which is where the library keeps the server's own words.
fn failed(error: impl std::error::Error) -> Error {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    Error::Unavailable(causes.fold(format!("PostgreSQL: {error}"), |text, cause| format!("{text}: {cause}")))
}

pub struct Postgres {
    connections: Arc<Connections>,
    leases: Arc<Leases>,
    _reaper: AbortOnDropHandle<()>,
}

fn entries(rows: Vec<Row>) -> Outcome<Vec<(Key, Value)>> {
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

impl Postgres {
    /// Checks the settings. The connection, and the schema if there is none, are made on first use.
    pub fn new(settings: Settings) -> Result<Self> {
        settings.read()?;
        Ok(Self::unchecked(settings))
    }

    /// Leaves any mistake in the settings to be the error of each request, until it is put right.
    pub fn unchecked(settings: Settings) -> Self {
        let connections = Arc::new(Connections::new(settings));
        let leases = Arc::new(Leases::new(connections.clone()));
        let _reaper = AbortOnDropHandle::new(tokio::spawn(leases.clone().reap()));
        Self { connections, leases, _reaper }
    }

    /// Destroys all metadata.
    pub async fn erase(&self) -> Result<()> {
        self.connections.call(async |on| on.client.batch_execute(&schema::drop_all(&on.schema)).await).await
    }
}

#[async_trait]
impl Engine for Postgres {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        Ok(self.get_many(&[key.to_vec()]).await?.pop().flatten())
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let get = async |on: &Connection| entries(on.call("get", &[(&keys, Type::BYTEA_ARRAY)]).await?);
        let found: HashMap<Key, Value> = self.connections.call(get).await?.into_iter().collect();
        Ok(keys.iter().map(|key| found.get(key).cloned()).collect())
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        Ok(self.scan_many(&[(range, limit)]).await?.pop().unwrap_or_default())
    }

    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        self.connections.call(async |on| reads::scan_many(on, scans).await).await
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        batch.check_size()?;
        let (guards, expected): (Vec<_>, Vec<_>) = batch.guards.into_iter().unzip();
        let (keys, values): (Vec<_>, Vec<_>) = batch.writes.into_iter().unzip();
        let lease = batch.lease.map(|lease| lease.0);
        let commit = async |on: &Connection| {
            let arguments = [
                (&guards as _, Type::BYTEA_ARRAY),
                (&expected as _, Type::BYTEA_ARRAY),
                (&keys as _, Type::BYTEA_ARRAY),
                (&values as _, Type::BYTEA_ARRAY),
                (&lease as _, Type::INT8),
            ];
            on.value("commit", &arguments).await
        };
        self.connections.call(commit).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        self.leases.grant(ttl).await
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        self.leases.renew(lease).await
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.connections.call(async |on| on.call("revoke", &[(&lease.0, Type::INT8)]).await).await.map(drop)
    }

    /// Each page is a transaction of its own. While a snapshot is held, the server keeps every version of the keys that
    /// each batch rewrites, and reads through them all, so commits would slow down for as long as the export ran.
    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        // With one connection, all the pages are of one server.
        let connection = self.connections.connect().await?;
        let limit = EXPORT_PAGE as i64;
        let mut from = Key::new();
        loop {
            let arguments = [(&from as _, Type::BYTEA), (&limit as _, Type::INT8)];
            let rows = timeout(CONNECT_TIMEOUT, connection.call("export", &arguments)).await;
            let page = rows.map_err(unavailable)?.and_then(entries).map_err(failed)?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = successor(last);
            pages.send(page).await.map_err(unavailable)?;
        }
    }

    async fn position(&self) -> Result<Position> {
        self.connections.call(reads::position).await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        self.connections.call(async |on| reads::changes(on, after, Among::Unleased).await).await
    }

    fn watch(&self) -> Box<dyn Watch> {
        Box::new(watch::PostgresWatch::new(self.connections.clone()))
    }

    /// The server vacuums by itself.
    async fn maintain(&self) -> Result<()> {
        let used: i64 = self.connections.call(async |on| on.value("trim", &[]).await).await?;
        crate::USED.with([]).set(used as f64);
        // A new connection notes whether replication is still synchronous.
        self.connections.connect().await.map(drop)
    }

    /// Its disk cannot be seen from here.
    fn nearly_full(&self) -> bool {
        false
    }

    fn start_afresh(&self) {
        self.connections.start_afresh();
    }
}
