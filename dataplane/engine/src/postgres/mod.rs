//! The engine for more files than etcd holds: a schema in a PostgreSQL server that someone else runs.
//!
//! A lease ends when its row is deleted, and its keys with it. Any client deletes one that it has watched go
//! unrenewed for its whole length, so the server's clock, which can jump, plays no part.

mod connection;
mod failover;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_protocol::{error::Result, lease::Lease};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, Semaphore, mpsc},
    time::{Instant, timeout},
};
use tokio_postgres::Row;
use tokio_util::task::AbortOnDropHandle;

pub use self::connection::Settings;
use self::connection::{Connection, failed};
use crate::{Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Writes, unavailable};

const CONNECTIONS: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REAP_INTERVAL: Duration = Duration::from_millis(500);

/// Transactions have no order of commit that can be read, so a position is a snapshot: which of them had committed.
/// The table's id comes first, since a copy of the database numbers its transactions afresh.
const POSITION: &str = "'changes'::regclass::oid || '/' || txid_current_snapshot()";

/// One statement, and so one snapshot. The row with no key says where that is, and whether `changes` reaches back to $2.
const CHANGES: &str = "
    SELECT NULL::bytea, NULL::bytea, {position}, 'changes'::regclass::oid::text = $1
        AND txid_snapshot_xmax($2::text::txid_snapshot) <= txid_snapshot_xmax(txid_current_snapshot())
        AND txid_snapshot_xmin($2::text::txid_snapshot) >= floor FROM history
    UNION ALL
    SELECT key, (SELECT value FROM entries WHERE entries.key = touched.key AND lease IS NULL), NULL, NULL FROM (
        SELECT DISTINCT unnest(changed) AS key FROM changes WHERE txid >= txid_snapshot_xmin($2::text::txid_snapshot)
            AND NOT txid_visible_in_snapshot(txid, $2::text::txid_snapshot)
    ) AS touched";

const TRIM: &str = "
    WITH cut AS (
        UPDATE history SET floor = next_floor, next_floor = txid_snapshot_xmin(txid_current_snapshot()) RETURNING floor
    )
    DELETE FROM changes WHERE txid < (SELECT floor FROM cut)";

type Outcome<T> = std::result::Result<T, tokio_postgres::Error>;

struct Connections {
    settings: Settings,
    idle: Mutex<Vec<Connection>>,
    places: Semaphore,
    /// A renewal must not queue behind other work.
    renewing: Semaphore,
    /// Only the first connection may make the tables, and others wait for it, so that tables that vanish while this
    /// process runs are not made again.
    has_connected: OnceCell<()>,
}

impl Connections {
    async fn connect(&self) -> Result<Connection> {
        let connecting = async {
            let mut first = None;
            let create = async { self.settings.connect(true).await.map(|made| first = Some(made)) };
            self.has_connected.get_or_try_init(|| create).await?;
            match first {
                Some(connection) => Ok(connection),
                None => self.settings.connect(false).await,
            }
        };
        timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| unavailable("PostgreSQL does not answer"))?
    }

    async fn call<T>(&self, request: impl AsyncFnOnce(&Connection) -> Outcome<T>) -> Result<T> {
        self.call_in(&self.places, request).await
    }

    /// After any error the connections are made afresh, which also finds a new primary.
    async fn call_in<T>(
        &self,
        lane: &Semaphore,
        request: impl AsyncFnOnce(&Connection) -> Outcome<T>,
    ) -> Result<T> {
        let late = |_| unavailable("PostgreSQL did not answer in time");
        let _place = timeout(REQUEST_TIMEOUT, lane.acquire()).await.map_err(late)?;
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

    async fn reap(self: Arc<Self>) {
        // Since when each lease has had its number of renewals.
        let mut seen: HashMap<(i64, i64), Instant> = HashMap::new();
        loop {
            tokio::time::sleep(REAP_INTERVAL).await;
            let round = async |on: &Connection| {
                let earlier = std::mem::take(&mut seen);
                for row in on.client.query("SELECT id, renewals, ttl_ms FROM leases", &[]).await? {
                    let state: (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
                    let ttl_ms: i64 = row.try_get(2)?;
                    let since = *seen
                        .entry(state)
                        .or_insert(earlier.get(&state).copied().unwrap_or_else(Instant::now));
                    if since.elapsed() > Duration::from_millis(ttl_ms as u64) {
                        on.client
                            .execute(
                                "DELETE FROM leases WHERE id = $1 AND renewals = $2",
                                &[&state.0, &state.1],
                            )
                            .await?;
                    }
                }
                Ok(())
            };
            let _ = self.call(round).await;
        }
    }
}

pub struct Postgres {
    connections: Arc<Connections>,
    _reaper: AbortOnDropHandle<()>,
}

fn entries(rows: Vec<Row>) -> Outcome<Vec<(Key, Value)>> {
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

impl Postgres {
    /// Checks the settings. The connection, and the schema if there is none, are made on first use.
    pub fn new(settings: Settings) -> Result<Self> {
        settings.read()?;
        let connections = Arc::new(Connections {
            settings,
            idle: Mutex::default(),
            places: Semaphore::new(CONNECTIONS),
            renewing: Semaphore::new(1),
            has_connected: OnceCell::new(),
        });
        Ok(Self { _reaper: AbortOnDropHandle::new(tokio::spawn(connections.clone().reap())), connections })
    }

    /// Destroys all metadata.
    pub async fn erase(&self) -> Result<()> {
        let schema = self.connections.settings.quoted_schema();
        let drop = format!(
            "DROP TABLE IF EXISTS {schema}.entries, {schema}.leases, {schema}.changes, {schema}.history, {schema}.format; DROP FUNCTION IF EXISTS {schema}.millrace_commit"
        );
        self.connections.call(async |on| on.client.batch_execute(&drop).await).await
    }
}

#[async_trait]
impl Engine for Postgres {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        self.connections
            .call(async |on| {
                on.client.query_opt(&on.get, &[&key]).await?.map(|row| row.try_get(0)).transpose()
            })
            .await
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let found =
            self.connections.call(async |on| entries(on.client.query(&on.get_many, &[&keys]).await?)).await?;
        let found: HashMap<Key, Value> = found.into_iter().collect();
        Ok(keys.iter().map(|key| found.get(key).cloned()).collect())
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        self.connections
            .call(async |on| entries(on.client.query(&on.scan, &[&range.start, &range.end, &limit]).await?))
            .await
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        batch.check_size()?;
        let (guards, expected): (Vec<_>, Vec<_>) = batch.guards.into_iter().unzip();
        let (keys, values): (Vec<_>, Vec<_>) = batch.writes.into_iter().unzip();
        let lease = batch.lease.map(|lease| lease.0);
        self.connections
            .call(async |on| {
                on.client
                    .query_one(&on.commit, &[&guards, &expected, &keys, &values, &lease])
                    .await?
                    .try_get(0)
            })
            .await
    }

    /// At random, so that a lease from before a database was put back is not taken for a new one.
    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let id = fastrand::i64(1..);
        let ttl_ms = ttl.as_millis() as i64;
        let grant = async |on: &Connection| {
            on.client.execute("INSERT INTO leases VALUES ($1, $2, 0)", &[&id, &ttl_ms]).await
        };
        self.connections.call(grant).await.map(|_| Lease(id))
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        let renew = async |on: &Connection| {
            on.client.execute("UPDATE leases SET renewals = renewals + 1 WHERE id = $1", &[&lease.0]).await
        };
        Ok(self.connections.call_in(&self.connections.renewing, renew).await? == 1)
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.connections
            .call(async |on| on.client.execute("DELETE FROM leases WHERE id = $1", &[&lease.0]).await)
            .await
            .map(drop)
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        const BEGIN: &str = "SET idle_in_transaction_session_timeout = '5min'; BEGIN READ ONLY;
            DECLARE export NO SCROLL CURSOR FOR SELECT key, value FROM entries WHERE lease IS NULL ORDER BY key";
        let Connection { client, .. } = &self.connections.connect().await?;
        let fetch = format!("FETCH {EXPORT_PAGE} FROM export");
        timeout(CONNECT_TIMEOUT, client.batch_execute(BEGIN)).await.map_err(unavailable)?.map_err(failed)?;
        loop {
            let rows = timeout(CONNECT_TIMEOUT, client.query(&fetch, &[])).await.map_err(unavailable)?;
            match rows.and_then(entries).map_err(failed)? {
                page if page.is_empty() => return Ok(()),
                page => pages.send(page).await.map_err(unavailable)?,
            }
        }
    }

    async fn position(&self) -> Result<Position> {
        let query = format!("SELECT {POSITION}");
        self.connections
            .call(async |on| on.client.query_one(&query, &[]).await?.try_get(0).map(Position))
            .await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let Some((table, snapshot)) = after.0.split_once('/').filter(|(_, snapshot)| snapshot.contains(':'))
        else {
            return Ok(None);
        };
        let query = CHANGES.replace("{position}", POSITION);
        let read = async |on: &Connection| {
            let mut writes = Writes::new();
            let mut until = None;
            for row in on.client.query(&query, &[&table, &snapshot]).await? {
                if let Some(key) = row.try_get(0)? {
                    writes.insert(key, row.try_get(1)?);
                } else if row.try_get(3)? {
                    until = Some(Position(row.try_get(2)?));
                }
            }
            Ok(until.map(|until| Changes { writes, until }))
        };
        self.connections.call(read).await
    }

    /// The server vacuums by itself.
    async fn maintain(&self) -> Result<()> {
        self.connections.call(async |on| on.client.batch_execute(TRIM).await).await?;
        // A new connection notes whether replication is still synchronous.
        self.connections.connect().await?;
        let size = async |on: &Connection| {
            on.client.query_one("SELECT pg_total_relation_size('entries')", &[]).await?.try_get(0)
        };
        crate::USED.with([]).set(self.connections.call::<i64>(size).await? as f64);
        Ok(())
    }

    /// Its disk cannot be seen from here.
    fn nearly_full(&self) -> bool {
        false
    }
}
