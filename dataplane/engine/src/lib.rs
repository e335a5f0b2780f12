//! The little that Millrace asks of a store: ordered keys, guarded atomic batches, leases, and a watch.
//!
//! [`Engine`] is that interface, and [`etcd`], [`postgres`] and [`embedded`] implement it. The tests in
//! `tests/engines` check that all three keep the same rules:
//!
//! - Reads are linearizable, and an error never means "absent".
//! - A batch applies whole and durably, or not at all. After an error from `commit`, either may have happened.
//! - A lease lasts at least as long as was asked for. Its keys end with it, and are in no export.
//!
//! Replication and consensus are the store's job, so Millrace has none of its own. The price of so small an
//! interface is that there are no interactive transactions: a caller reads, and guards its batch on what it read.

pub mod embedded;
pub mod etcd;
pub mod keys;
pub mod movable;
pub mod postgres;

use std::{any::Any, collections::BTreeMap, ops::Range, time::Duration};

use async_trait::async_trait;
use millrace_core::record;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use millrace_telemetry::metrics::Gauge;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

/// Every engine takes a batch up to these sizes, and refuses a larger one.
pub const MAX_BATCH_WRITES: usize = 4096;
pub const MAX_BATCH_BYTES: usize = 4 << 20;

/// The most entries in one page of an export.
pub const EXPORT_PAGE: usize = 512;

static USED: Gauge<0> = Gauge::new("engine_used_bytes", "The size of all metadata in the engine", []);
static LIMIT: Gauge<0> = Gauge::new(
    "engine_limit_bytes",
    "The size at which the engine stops taking new files; PostgreSQL has none",
    [],
);

pub type Key = Vec<u8>;
pub type Value = Vec<u8>;
/// New values by key. `None` deletes.
pub type Writes = BTreeMap<Key, Option<Value>>;

/// An instant in an engine's history, in a form that only that engine reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Position(pub String);

impl Position {
    /// A position in an engine that numbers its commits. `history` tells apart engines that use the same numbers.
    pub fn numbered(history: u64, revision: u64) -> Self {
        Self(format!("{history:x}/{revision}"))
    }

    /// The revision, if this is a position in that history.
    pub fn revision_in(&self, history: u64) -> Option<u64> {
        self.0.strip_prefix(&format!("{history:x}/"))?.parse().ok()
    }
}

/// What takes the keys from one position to a later one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes {
    /// Every key with no lease that has changed between them, with its value at `until`. It may name more.
    pub writes: Writes,
    pub until: Position,
}

/// Writes that apply together, provided that every guard is true.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Each key must have exactly this value, or be absent, for the batch to apply.
    pub guards: Vec<(Key, Option<Value>)>,
    pub writes: Writes,
    /// If set, the keys written vanish when this lease ends.
    pub lease: Option<Lease>,
}

impl Batch {
    pub fn guard(&mut self, key: Key, value: Option<Value>) -> &mut Self {
        self.guards.push((key, value));
        self
    }

    pub fn put<T: Serialize>(&mut self, key: Key, value: &T) -> &mut Self {
        self.writes.insert(key, Some(record::stored(value)));
        self
    }

    pub fn delete(&mut self, key: Key) -> &mut Self {
        self.writes.insert(key, None);
        self
    }

    fn check_size(&self) -> Result<()> {
        let entries = self.writes.iter().chain(self.guards.iter().map(|(key, value)| (key, value)));
        let bytes: usize = entries.map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
        if self.writes.len().max(self.guards.len()) > MAX_BATCH_WRITES || bytes > MAX_BATCH_BYTES {
            return Err(Error::Invalid(format!(
                "a batch of {} writes and {bytes} bytes is too large",
                self.writes.len()
            )));
        }
        Ok(())
    }
}

/// Follows the [watched keys](keys::watched), leased or not. After an error, it must not be used again.
#[async_trait]
pub trait Watch: Send {
    /// Waits until a watched key may have changed. The wait may be abandoned at any point.
    async fn changed(&mut self);
    /// The keys that have changed since the last call, with their values at one instant during this call. It may name
    /// more. The first call gives every watched key.
    async fn catch_up(&mut self) -> Result<Writes>;
}

/// A store for metadata. The crate's documentation has the rules that every one keeps.
#[async_trait]
pub trait Engine: Any + Send + Sync {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>>;
    /// The values of at most `MAX_BATCH_WRITES` keys, in one round trip where the engine has any.
    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        futures::future::try_join_all(keys.iter().map(|key| self.get(key))).await
    }

    /// The first `limit` entries of the range, in key order.
    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>>;
    /// A few scans, each no older than the one before it, in one round trip where the engine has any.
    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        let mut found = Vec::new();
        for (range, limit) in scans {
            found.push(self.scan(range.clone(), *limit).await?);
        }
        Ok(found)
    }

    /// Applies all of the batch durably and returns true, or none of it if a guard fails.
    async fn commit(&self, batch: Batch) -> Result<bool>;
    /// A new lease. It lasts at least `ttl` from when the call to grant or renew it began.
    async fn grant(&self, ttl: Duration) -> Result<Lease>;
    /// Renews a lease, or returns false if it has ended.
    async fn renew(&self, lease: Lease) -> Result<bool>;
    async fn revoke(&self, lease: Lease) -> Result<()>;
    /// Sends every key that has no lease, in order and in pages of at most `EXPORT_PAGE`. It fails if the receiver goes.
    ///
    /// A key that changes meanwhile is sent as it was at any time during the call. To have all keys as of one instant,
    /// apply over them the `changes` from before the call until after it.
    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()>;
    /// The present instant.
    async fn position(&self) -> Result<Position>;
    /// What has changed from `after` until now, in whole batches. `None` if the engine no longer knows: `after` is
    /// too old, or is not of this history.
    async fn changes(&self, after: &Position) -> Result<Option<Changes>>;
    /// A watch, which begins with its first `catch_up`.
    fn watch(&self) -> Box<dyn Watch>;
    /// Gives back the space of overwritten and deleted values, and forgets the changes from before the previous call.
    /// Called about once a minute, by one server.
    async fn maintain(&self) -> Result<()>;
    /// True when so little room is left that only deletion is safe.
    fn nearly_full(&self) -> bool;
    /// Forgets which store this has reached, since an administrator may have emptied it or named another.
    fn start_afresh(&self) {}
}

impl dyn Engine + '_ {
    pub async fn record<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        decode(self.get(key).await?.as_deref())
    }

    pub async fn records<T: DeserializeOwned>(
        &self,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        decode_all(self.scan(range, limit).await?)
    }

    /// Every record of a range, read in pages and so not all at one instant.
    pub async fn all<T: DeserializeOwned>(&self, range: Range<Key>) -> Result<Vec<T>> {
        decode_values(in_pages(range, |range, limit| self.scan(range, limit)).await?)
    }
}

/// Every entry of a range, which `scan` reads a page at a time.
pub async fn in_pages<Page>(
    mut range: Range<Key>,
    scan: impl Fn(Range<Key>, usize) -> Page,
) -> Result<Vec<(Key, Value)>>
where
    Page: Future<Output = Result<Vec<(Key, Value)>>>,
{
    const PAGE: usize = 1024;
    let mut found = Vec::new();
    loop {
        let page = scan(range.clone(), PAGE).await?;
        let next = page.get(PAGE - 1).map(|(key, _)| successor(key));
        found.extend(page);
        let Some(next) = next else { return Ok(found) };
        range.start = next;
    }
}

pub fn decode_values<T: DeserializeOwned>(entries: Vec<(Key, Value)>) -> Result<Vec<T>> {
    entries.iter().map(|(_, value)| Ok(record::decode(value)?)).collect()
}

pub fn decode<T: DeserializeOwned>(value: Option<&[u8]>) -> Result<Option<T>> {
    Ok(value.map(record::decode).transpose()?)
}

pub fn decode_all<T: DeserializeOwned>(entries: Vec<(Key, Value)>) -> Result<Vec<(Key, T)>> {
    entries.into_iter().map(|(key, value)| Ok((key, record::decode(&value)?))).collect()
}

/// The least key after `key`.
pub fn successor(key: &[u8]) -> Key {
    [key, &[0]].concat()
}

fn unavailable(error: impl std::fmt::Display) -> Error {
    Error::Unavailable(error.to_string())
}
