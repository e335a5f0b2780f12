//! The reads that both the engine and its watch make.

use std::ops::Range;

use tokio_postgres::types::Type;

use super::{Outcome, connection::Connection};
use crate::{Changes, Key, Position, Value, Writes};

/// Which keys' changes are wanted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Among {
    Unleased,
    Watched,
}

pub(super) async fn scan_many(
    on: &Connection,
    scans: &[(Range<Key>, usize)],
) -> Outcome<Vec<Vec<(Key, Value)>>> {
    let starts: Vec<&Key> = scans.iter().map(|(range, _)| &range.start).collect();
    let ends: Vec<&Key> = scans.iter().map(|(range, _)| &range.end).collect();
    let limits: Vec<i64> = scans.iter().map(|(_, limit)| i64::try_from(*limit).unwrap_or(i64::MAX)).collect();
    let arguments = [
        (&starts as _, Type::BYTEA_ARRAY),
        (&ends as _, Type::BYTEA_ARRAY),
        (&limits as _, Type::INT8_ARRAY),
    ];

    let mut found = vec![Vec::new(); scans.len()];
    for row in on.call("scan", &arguments).await? {
        found[row.try_get::<_, i32>(2)? as usize].push((row.try_get(0)?, row.try_get(1)?));
    }
    Ok(found)
}

pub(super) async fn position(on: &Connection) -> Outcome<Position> {
    on.value("position", &[]).await.map(Position)
}

pub(super) async fn changes(on: &Connection, after: &Position, among: Among) -> Outcome<Option<Changes>> {
    let Some((table, snapshot)) = after.0.split_once('/').filter(|(_, snapshot)| snapshot.contains(':'))
    else {
        return Ok(None);
    };
    let is_watch = among == Among::Watched;
    let mut writes = Writes::new();
    let mut until = None;
    for row in
        on.call("changes", &[(&table, Type::TEXT), (&snapshot, Type::TEXT), (&is_watch, Type::BOOL)]).await?
    {
        match row.try_get(0)? {
            Some(key) => drop(writes.insert(key, row.try_get(1)?)),
            None => until = Some(Position(row.try_get(2)?)),
        }
    }
    Ok(until.map(|until| Changes { writes, until }))
}
