//! The engine for one machine: a `redb` file and its log.
//!
//! Batches apply one at a time, and each is flushed before it is acknowledged. A key is either stored or leased:
//! writing it one way removes it the other way.
//!
//! Only one process can have the file open, so leases, their keys and the history of changes live in memory and end
//! with that process. Nothing is replicated.

mod history;
mod log;
mod store;
mod watch;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use millrace_protocol::{error::Result, lease::Lease};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;

use self::{history::History, store::Store};
use crate::{Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Watch, Writes, keys, unavailable};

/// Creation stops when the file's disk has less than this free, which leaves room for deleting.
const RESERVE_BYTES: u64 = 64 << 20;

/// A lease's length, and when it ends unless it is renewed.
struct Term {
    ttl: Duration,
    end: Instant,
}

#[derive(Default)]
struct Leases {
    last: i64,
    terms: HashMap<Lease, Term>,
    keys: BTreeMap<Key, (Lease, Value)>,
}

struct Shared {
    store: Store,
    leases: Mutex<Leases>,
    /// Locked from checking a batch's guards until it is applied.
    writer: Mutex<History>,
    /// Is sent to after a watched key has been written, or has gone with its lease.
    news: tokio::sync::watch::Sender<()>,
}

pub struct Embedded(Arc<Shared>);

impl Embedded {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            store: Store::open(path)?,
            leases: Mutex::default(),
            writer: Mutex::new(History::new()),
            news: Default::default(),
        })))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        tokio::task::spawn_blocking(move || work(&shared)).await.map_err(unavailable)?
    }

    fn free_bytes(&self) -> Option<u64> {
        rustix::fs::statvfs(&self.0.store.path).ok().map(|stats| stats.f_bavail * stats.f_frsize)
    }

    /// Leaves everything in the one file. Later batches go straight there.
    pub fn close(&self) -> Result<()> {
        self.0.store.close()
    }
}

impl Shared {
    /// The leases and their keys, less those that have run out.
    fn leases(&self) -> MutexGuard<'_, Leases> {
        let mut leases = self.leases.lock();
        let Leases { terms, keys, .. } = &mut *leases;
        let now = Instant::now();
        terms.retain(|_, term| term.end > now);
        let count = keys.len();
        keys.retain(|_, (lease, _)| terms.contains_key(lease));
        if keys.len() < count {
            self.news.send_replace(());
        }
        leases
    }

    fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let mut found = self.store.scan(&range, limit)?;
        found.extend(self.leases().keys.range(range).map(|(key, (_, value))| (key.clone(), value.clone())));
        found.sort();
        found.truncate(limit);
        Ok(found)
    }

    fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        if let Some((_, value)) = self.leases().keys.get(key) {
            return Ok(Some(value.clone()));
        }
        self.store.get(key)
    }

    fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let history = self.writer.lock();
        let Some(keys) = history.changed_since(after) else { return Ok(None) };
        let mut writes = Writes::new();
        for key in keys {
            let value = self.store.get(&key)?;
            writes.insert(key, value);
        }
        Ok(Some(Changes { writes, until: history.position() }))
    }

    fn commit(&self, batch: Batch) -> Result<bool> {
        let mut history = self.writer.lock();
        if batch.lease.is_some_and(|lease| !self.leases().terms.contains_key(&lease)) {
            return Err(unavailable("the lease has ended"));
        }
        for (key, expected) in &batch.guards {
            if self.get(key)? != *expected {
                return Ok(false);
            }
        }
        // A watch that this wakes waits for the writer's lock, and so sees the whole batch.
        if batch.writes.keys().any(|key| keys::is_watched(key)) {
            self.news.send_replace(());
        }
        let Some(lease) = batch.lease else {
            let leased: Vec<Key> =
                self.leases().keys.keys().filter(|key| batch.writes.contains_key(*key)).cloned().collect();
            history.record(batch.writes.keys().cloned().collect());
            self.store.write(batch.writes)?;
            self.leases().keys.retain(|key, _| !leased.contains(key));
            return Ok(true);
        };
        let mut replaced = Writes::new();
        for key in batch.writes.keys() {
            if self.store.get(key)?.is_some() {
                replaced.insert(key.clone(), None);
            }
        }
        if !replaced.is_empty() {
            history.record(replaced.keys().cloned().collect());
            self.store.write(replaced)?;
        }
        let mut leases = self.leases();
        for (key, value) in batch.writes {
            match value {
                Some(value) => leases.keys.insert(key, (lease, value)),
                None => leases.keys.remove(&key),
            };
        }
        Ok(true)
    }
}

#[async_trait]
impl Engine for Embedded {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        self.0.get(key)
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        self.0.scan(range, limit)
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        batch.check_size()?;
        self.blocking(move |shared| shared.commit(batch)).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let mut leases = self.0.leases();
        // Starting from the clock keeps a lease of an earlier process from being taken for a new one.
        leases.last =
            (leases.last + 1).max(std::time::UNIX_EPOCH.elapsed().map_or(0, |age| age.as_micros() as i64));
        let lease = Lease(leases.last);
        leases.terms.insert(lease, Term { ttl, end: Instant::now() + ttl });
        Ok(lease)
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        let mut leases = self.0.leases();
        let Some(term) = leases.terms.get_mut(&lease) else { return Ok(false) };
        term.end = Instant::now() + term.ttl;
        Ok(true)
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.0.leases().terms.remove(&lease);
        self.0.news.send_replace(());
        Ok(())
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        let snapshot = self.0.store.snapshot()?;
        let send = move || {
            let mut entries = snapshot.entries()?.peekable();
            while entries.peek().is_some() {
                pages
                    .blocking_send(entries.by_ref().take(EXPORT_PAGE).collect::<Result<_>>()?)
                    .map_err(unavailable)?;
            }
            Ok(())
        };
        tokio::task::spawn_blocking(send).await.map_err(unavailable)?
    }

    async fn position(&self) -> Result<Position> {
        self.blocking(|shared| Ok(shared.writer.lock().position())).await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let after = after.clone();
        self.blocking(move |shared| shared.changes(&after)).await
    }

    fn watch(&self) -> Box<dyn Watch> {
        Box::new(watch::EmbeddedWatch::new(self.0.clone()))
    }

    /// `redb` reuses freed pages by itself, but its disk sees them as taken.
    async fn maintain(&self) -> Result<()> {
        self.blocking(|shared| {
            shared.writer.lock().trim();
            Ok(())
        })
        .await?;
        if self.nearly_full() {
            self.blocking(|shared| shared.store.shrink()).await?;
        }
        let used = std::fs::metadata(&self.0.store.path).map_err(unavailable)?.len();
        crate::USED.with([]).set(used as f64);
        crate::LIMIT
            .with([])
            .set((used + self.free_bytes().unwrap_or(0)).saturating_sub(RESERVE_BYTES) as f64);
        Ok(())
    }

    fn nearly_full(&self) -> bool {
        self.free_bytes().is_some_and(|free| free < RESERVE_BYTES)
    }
}
