//! The engine for one machine: a `redb` file.
//!
//! Only one process can have the file open, so leases and their keys live in memory and end with it.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard, RwLock};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::mpsc;

use super::{Batch, EXPORT_PAGE, Engine, Key, Lease, Value, unavailable};
use crate::error::{Error, Result};

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("millrace");
const CACHE_BYTES: usize = 64 << 20;
/// Creation stops when the file's disk has less than this free, which leaves room for deleting.
const RESERVE_BYTES: u64 = 64 << 20;

#[derive(Default)]
struct Leases {
    last: i64,
    /// Each lease's length and end.
    terms: HashMap<Lease, (Duration, Instant)>,
    keys: BTreeMap<Key, (Lease, Value)>,
}

struct Store {
    path: PathBuf,
    /// `None` after an I/O error, until the file has been opened again.
    database: RwLock<Option<Database>>,
    leases: Mutex<Leases>,
    /// Held from checking a batch's guards until it is applied.
    writer: Mutex<()>,
}

pub struct Embedded(Arc<Store>);

fn open(path: &Path) -> std::result::Result<Database, redb::Error> {
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
    let transaction = database.begin_write()?;
    transaction.open_table(TABLE)?;
    transaction.commit()?;
    Ok(database)
}

impl Embedded {
    pub fn open(path: &Path) -> Result<Self> {
        let database = open(path).map_err(|error| Error::Damaged(format!("{}: {error}", path.display())))?;
        let store = Store {
            path: path.into(),
            database: Some(database).into(),
            leases: Mutex::default(),
            writer: Mutex::default(),
        };
        Ok(Self(Arc::new(store)))
    }
}

impl Store {
    /// `redb` refuses all work after an I/O error, such as a full disk, until it is reopened.
    fn with<T>(&self, work: impl FnOnce(&Database) -> std::result::Result<T, redb::Error>) -> Result<T> {
        let outcome = self.database.read().as_ref().map_or(Err(redb::Error::PreviousIo), work);
        if outcome.is_err() {
            let mut database = self.database.write();
            *database = None;
            *database = open(&self.path).ok();
        }
        outcome.map_err(unavailable)
    }

    fn leases(&self) -> MutexGuard<'_, Leases> {
        let mut leases = self.leases.lock();
        let (Leases { terms, keys, .. }, now) = (&mut *leases, Instant::now());
        terms.retain(|_, (_, end)| *end > now);
        keys.retain(|_, (lease, _)| terms.contains_key(lease));
        leases
    }

    fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        if let Some((_, value)) = self.leases().keys.get(key) {
            return Ok(Some(value.clone()));
        }
        self.with(|database| {
            Ok(database.begin_read()?.open_table(TABLE)?.get(key)?.map(|value| value.value().to_vec()))
        })
    }

    fn write(&self, writes: &BTreeMap<Key, Option<Value>>, leased: bool) -> Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            let mut changed = false;
            let mut table = transaction.open_table(TABLE)?;
            for (key, value) in writes {
                changed |= match value {
                    Some(value) if !leased => table.insert(&key[..], &value[..]).map(|_| true)?,
                    _ => table.remove(&key[..])?.is_some(),
                };
            }
            drop(table);
            if changed {
                transaction.commit()?
            } else {
                transaction.abort()?
            }
            Ok(())
        })
    }

    fn commit(&self, batch: Batch) -> Result<bool> {
        let _writer = self.writer.lock();
        if batch.lease.is_some_and(|lease| !self.leases().terms.contains_key(&lease)) {
            return Err(unavailable("the lease has ended"));
        }
        for (key, expected) in &batch.guards {
            if self.get(key)? != *expected {
                return Ok(false);
            }
        }
        self.write(&batch.writes, batch.lease.is_some())?;
        let mut leases = self.leases();
        for (key, value) in batch.writes {
            match batch.lease.zip(value) {
                Some(leased) => leases.keys.insert(key, leased),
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
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let mut found: Vec<(Key, Value)> = self.0.with(|database| {
            let table = database.begin_read()?.open_table(TABLE)?;
            let entries = table.range(&range.start[..]..&range.end[..])?.take(limit);
            entries
                .map(|entry| Ok(entry.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()))?))
                .collect()
        })?;
        found.extend(self.0.leases().keys.range(range).map(|(key, (_, value))| (key.clone(), value.clone())));
        found.sort();
        found.truncate(limit);
        Ok(found)
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        batch.check_size()?;
        let store = self.0.clone();
        tokio::task::spawn_blocking(move || store.commit(batch)).await.map_err(unavailable)?
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let mut leases = self.0.leases();
        // Starting from the clock keeps a lease of an earlier process from being taken for a new one.
        leases.last =
            (leases.last + 1).max(std::time::UNIX_EPOCH.elapsed().map_or(0, |age| age.as_micros() as i64));
        let lease = Lease(leases.last);
        leases.terms.insert(lease, (ttl, Instant::now() + ttl));
        Ok(lease)
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        Ok(self.0.leases().terms.get_mut(&lease).map(|(ttl, end)| *end = Instant::now() + *ttl).is_some())
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.0.leases().terms.remove(&lease);
        Ok(())
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        let table = self.0.with(|database| Ok(database.begin_read()?.open_table(TABLE)?))?;
        let send = move || {
            let mut entries = table.iter().map_err(unavailable)?.peekable();
            while entries.peek().is_some() {
                let page = entries
                    .by_ref()
                    .take(EXPORT_PAGE)
                    .map(|entry| entry.map(|(key, value)| (key.value().to_vec(), value.value().to_vec())));
                pages
                    .blocking_send(page.collect::<std::result::Result<_, _>>().map_err(unavailable)?)
                    .map_err(unavailable)?;
            }
            Ok(())
        };
        tokio::task::spawn_blocking(send).await.map_err(unavailable)?
    }

    /// `redb` reuses freed pages by itself.
    async fn maintain(&self) -> Result<()> {
        Ok(())
    }

    fn nearly_full(&self) -> bool {
        rustix::fs::statvfs(&self.0.path).is_ok_and(|stats| stats.f_bavail * stats.f_frsize < RESERVE_BYTES)
    }
}
