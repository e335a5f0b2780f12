//! One connection to a PostgreSQL server, made only if that server is fit for a pool's metadata.

use millrace_protocol::error::Result;
use tokio_postgres::{Client, Statement};
use tokio_util::task::AbortOnDropHandle;

use super::{failed, failover, settings::Settings};
use crate::unavailable;

const FORMAT: i32 = 2;
const SESSION: &str = "
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') IN \
                       ('off', 'local');
    SET enable_bitmapscan = off; SET enable_seqscan = off; SET jit = off; SET statement_timeout = '4s'";

/// What a new connection does if the pool's tables are missing or have an earlier format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tables {
    CreateOrUpgrade,
    MustBeCurrent,
}

/// A client, and the statements that it has prepared.
pub(super) struct Connection {
    pub client: Client,
    pub get: Statement,
    pub get_many: Statement,
    pub scan: Statement,
    pub commit: Statement,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn open(settings: &Settings, tables: Tables) -> Result<Self> {
        let (config, tls) = settings.read().map_err(unavailable)?;
        let (client, connection) = config.connect(tls).await.map_err(failed)?;
        let _task = AbortOnDropHandle::new(tokio::spawn(async move { drop(connection.await) }));
        let schema = settings.quoted_schema();
        client.batch_execute(&format!("{SESSION}; SET search_path = {schema}")).await.map_err(failed)?;

        if tables == Tables::CreateOrUpgrade {
            create_tables(&client, &schema).await?;
        }
        check_server(&client, &schema).await?;
        failover::check(&client, settings.accepts_asynchronous_failover).await?;

        let (get, get_many, scan, commit) = tokio::try_join!(
            client.prepare("SELECT value FROM entries WHERE key = $1"),
            client.prepare("SELECT key, value FROM entries WHERE key = ANY($1)"),
            client
                .prepare("SELECT key, value FROM entries WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3"),
            client.prepare("SELECT millrace_commit($1, $2, $3, $4, $5)"),
        )
        .map_err(failed)?;
        Ok(Self { client, get, get_many, scan, commit, _task })
    }
}

async fn create_tables(client: &Client, schema: &str) -> Result<()> {
    let create = format!(
        "DO $schema$ BEGIN
            PERFORM pg_advisory_xact_lock(hashtext('millrace'));
            IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = \
         'format') THEN
                IF current_schema() IS NULL THEN CREATE SCHEMA {schema}; END IF;
                {}
            END IF;
            IF (SELECT version FROM format) = 1 THEN
                {}
            END IF;
        END $schema$",
        include_str!("schema-1.sql"),
        include_str!("schema-2.sql")
    );
    client.batch_execute(&create).await.map_err(failed)
}

/// Refuses a server that could lose what it acknowledges, and tables of another format.
async fn check_server(client: &Client, schema: &str) -> Result<()> {
    let row = client
        .query_one("SELECT version, current_setting('fsync') = 'on' FROM format", &[])
        .await
        .map_err(failed)?;
    match (row.try_get(0).map_err(failed)?, row.try_get(1).map_err(failed)?) {
        (FORMAT, true) => Ok(()),
        (FORMAT, false) => Err(unavailable(
            "PostgreSQL runs with fsync off, and could lose what it has acknowledged: turn that on",
        )),
        (1, _) => Err(unavailable("the schema has gone back to format 1: restart this daemon")),
        (other, _) => Err(unavailable(format!(
            "the schema {schema} has format {other}, and this build reads {FORMAT}: upgrade Millrace"
        ))),
    }
}
