//! Making, upgrading, checking and dropping a pool's tables and functions.

use millrace_protocol::error::Result;
use tokio_postgres::Client;

use super::failed;
use crate::unavailable;

const FORMAT: i32 = 2;

/// What the functions that read `entries` run with. A plan that suited an empty table must still suit a full one.
const FUNCTION_SETTINGS: &str = "SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off \
                                 SET jit = off SET plan_cache_mode = force_generic_plan";

/// Makes the tables if there are none, and upgrades those of format 1. `schema` is quoted.
pub(super) async fn create_or_upgrade(client: &Client, schema: &str) -> Result<()> {
    let create = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = {schema};
        DO $schema$ BEGIN
            PERFORM pg_advisory_xact_lock(hashtext('millrace'));
            IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'format') THEN
                IF current_schema() IS NULL THEN CREATE SCHEMA {schema}; END IF;
                {}
            END IF;
            IF (SELECT version FROM format) = 1 THEN
                {}
                {}
            END IF;
        END $schema$; COMMIT",
        include_str!("schema-1.sql"),
        include_str!("schema-2.sql"),
        include_str!("functions.sql").replace("{settings}", FUNCTION_SETTINGS),
    );
    client.batch_execute(&create).await.map_err(failed)
}

/// Refuses tables of another format.
pub(super) async fn check(client: &Client, schema: &str) -> Result<()> {
    let query = format!("SELECT version FROM {schema}.format");
    let row = client.query_typed_one(&query, &[]).await.map_err(failed)?;
    match row.try_get(0).map_err(failed)? {
        FORMAT => Ok(()),
        1 => Err(unavailable("the schema has gone back to format 1: restart this daemon")),
        other => Err(unavailable(format!(
            "the schema {schema} has format {other}, and this build reads {FORMAT}: upgrade Millrace"
        ))),
    }
}

/// The statement that drops all that Millrace has in a schema, and nothing else.
pub(super) fn drop_all(schema: &str) -> String {
    format!(
        "BEGIN; SET LOCAL search_path = {schema};
        DROP TABLE IF EXISTS entries, leases, changes, news, history, format;
        DROP SEQUENCE IF EXISTS stamps, reaped;
        DO $$ DECLARE name text; BEGIN
            FOR name IN SELECT p.oid::regprocedure FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
                WHERE nspname = current_schema() AND starts_with(proname, 'millrace_')
            LOOP
                EXECUTE 'DROP FUNCTION ' || name;
            END LOOP;
        END $$; COMMIT"
    )
}
