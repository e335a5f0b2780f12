//! The engine for more files than etcd holds: a schema in a PostgreSQL server that someone else runs.
//!
//! A batch is one call of a stored function, which checks the guards and makes the writes in one transaction. A
//! connection is used only once it has shown that the server is a primary, flushes its commits, and has not failed
//! over to a standby that lagged. Tables that vanish give errors, and never read as empty.
//!
//! The size has no limit that Millrace knows of. The price is that replication, and the server's disk, are its
//! administrator's to look after.

mod connection;
mod connections;
mod failover;
mod leases;
mod settings;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use tokio::{sync::mpsc, time::timeout};
use tokio_postgres::Row;
use tokio_util::task::AbortOnDropHandle;

pub use self::settings::Settings;
use self::{connection::Connection, connections::Connections};
use crate::{Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Writes, unavailable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Transactions have no order of commit that can be read, so a position is a snapshot: which of them had committed.
/// The table's id comes first, since a copy of the database numbers its transactions afresh.
const POSITION: &str = "'changes'::regclass::oid || '/' || txid_current_snapshot()";

/// One statement, and so one snapshot. The row with no key says where that is, and whether `changes` reaches back to $2.
const CHANGES: &str = "
    SELECT NULL::bytea, NULL::bytea, {position}, 'changes'::regclass::oid::text = $1
        AND txid_snapshot_xmax($2::text::txid_snapshot) <= txid_snapshot_xmax(txid_current_snapshot())
        AND txid_snapshot_xmin($2::text::txid_snapshot) >= floor FROM history
    UNION ALL
    SELECT key, (SELECT value FROM entries WHERE entries.key = touched.key AND lease IS NULL), NULL, NULL \
                       FROM (
        SELECT DISTINCT unnest(changed) AS key FROM changes WHERE txid >= \
                       txid_snapshot_xmin($2::text::txid_snapshot)
            AND NOT txid_visible_in_snapshot(txid, $2::text::txid_snapshot)
    ) AS touched";

const TRIM: &str = "
    WITH cut AS (
        UPDATE history SET floor = next_floor, next_floor = txid_snapshot_xmin(txid_current_snapshot()) \
                    RETURNING floor
    )
    DELETE FROM changes WHERE txid < (SELECT floor FROM cut)";

type Outcome<T> = std::result::Result<T, tokio_postgres::Error>;

/// An error with all of its causes, which is where the library keeps the server's own words.
fn failed(error: impl std::error::Error) -> Error {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    Error::Unavailable(causes.fold(format!("PostgreSQL: {error}"), |text, cause| format!("{text}: {cause}")))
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
        let connections = Arc::new(Connections::new(settings));
        let _reaper = AbortOnDropHandle::new(tokio::spawn(leases::reap(connections.clone())));
        Ok(Self { connections, _reaper })
    }

    /// Destroys all metadata.
    pub async fn erase(&self) -> Result<()> {
        let schema = self.connections.settings.quoted_schema();
        let drop = format!(
            "DROP TABLE IF EXISTS {schema}.entries, {schema}.leases, {schema}.changes, {schema}.history, \
             {schema}.format; DROP FUNCTION IF EXISTS {schema}.millrace_commit"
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

    /// The id is random, so that a lease from before a database was put back is not taken for a new one.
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
        Ok(self.connections.call_to_renew(renew).await? == 1)
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.connections
            .call(async |on| on.client.execute("DELETE FROM leases WHERE id = $1", &[&lease.0]).await)
            .await
            .map(drop)
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        const BEGIN: &str = "SET idle_in_transaction_session_timeout = '5min'; BEGIN READ ONLY;
            DECLARE export NO SCROLL CURSOR FOR SELECT key, value FROM entries WHERE lease IS NULL ORDER BY \
                             key";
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
