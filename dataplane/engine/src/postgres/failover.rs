//! Noticing that PostgreSQL has failed over to a standby that may have lacked commits.
//!
//! A promotion begins a new timeline. The table `history` names the timeline last used, and whether its primary waited
//! for a standby at each commit. Every new connection compares, before it is used for anything else. A pooler
//! can change servers under a connection, whose next request then fails.
//!
//! Some hosted servers withhold their timeline. There, the drives' witnesses and the owners' guards notice a loss.

use millrace_protocol::error::Result;
use tokio_postgres::{error::SqlState, types::Type};

use super::{connection::Connection, failed};
use crate::keys;

const CAUSE: &str = "PostgreSQL has failed over to an asynchronous standby, which may lack synced files \
                     (synchronous replication prevents this)";

const TIMELINE: &str = "SELECT substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8)";

/// One statement, so that no other connection sees the new timeline before the halt. It does as `Catalog::halt` does.
const CHECK: &str = "
    WITH now AS (
        SELECT $8::text AS timeline, current_setting('synchronous_standby_names') <> '' AS is_synchronous
        FROM {schema}.millrace_begin_writing($9)
    ), before AS (
        SELECT history.timeline, was_synchronous FROM {schema}.history, now
        WHERE (history.timeline, was_synchronous) IS DISTINCT FROM (now.timeline, now.is_synchronous)
        FOR UPDATE OF history
    ), noted AS (
        UPDATE {schema}.history SET timeline = now.timeline, was_synchronous = now.is_synchronous FROM now, before
    ), halted AS (
        UPDATE {schema}.entries SET key = $3 FROM now, before
        WHERE key = $2 AND before.timeline <> now.timeline AND NOT before.was_synchronous AND NOT $1 \
                     RETURNING key
    ), fenced AS (
        DELETE FROM {schema}.entries WHERE key >= $6 AND key < $7 AND EXISTS (SELECT FROM halted)
    )
    INSERT INTO {schema}.entries SELECT $4, $5 FROM halted ON CONFLICT (key) DO UPDATE SET value = excluded.value";

/// Halts the pool after such a failover, unless `is_accepted`, and notes the primary as it is now.
pub(super) async fn check(on: &Connection, is_accepted: bool) -> Result<()> {
    let is_withheld = |code: &SqlState| {
        [
            SqlState::FEATURE_NOT_SUPPORTED,
            SqlState::INSUFFICIENT_PRIVILEGE,
            SqlState::UNDEFINED_FUNCTION,
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
        ]
        .contains(code)
    };
    let timeline: String = match on.client.query_typed_one(TIMELINE, &[]).await {
        Ok(row) => row.get(0),
        Err(error) if error.code().is_some_and(is_withheld) => return Ok(()),
        Err(error) => return Err(failed(error)),
    };
    let owners = keys::under(keys::OWNERS);
    let cause = millrace_core::record::stored(&CAUSE);
    let arguments = [
        (&is_accepted as _, Type::BOOL),
        (&keys::POOL as _, Type::BYTEA),
        (&keys::HALTED_POOL as _, Type::BYTEA),
        (&keys::HALT as _, Type::BYTEA),
        (&cause as _, Type::BYTEA),
        (&owners.start as _, Type::BYTEA),
        (&owners.end as _, Type::BYTEA),
        (&timeline as _, Type::TEXT),
        (&on.started as _, Type::TIMESTAMPTZ),
    ];
    let halts =
        on.client.execute_typed(&CHECK.replace("{schema}", &on.schema), &arguments).await.map_err(failed)?;
    if halts > 0 {
        tracing::error!("stopped the pool, since {CAUSE}");
    }
    Ok(())
}
