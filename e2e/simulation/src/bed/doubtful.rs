//! An engine whose commits a test can stall, fail or leave in doubt, and which counts what it is asked.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, AtomicU32, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use millrace_engine::{Batch, Changes, Engine, Key, Position, Value, Watch, embedded::Embedded};
use millrace_metadata::catalog::barrier::is_barrier;
use millrace_protocol::{
    error::{Error as MetadataError, Result as MetadataResult},
    lease::Lease,
};
use parking_lot::Mutex;

/// The name of the one node whose reports [`Doubtful`] fails, as it does changes to volumes.
pub const DOUBTED: &str = "doubted";

/// A real engine that, on request, leaves a volume's owner in doubt about one commit in so many.
pub struct Doubtful {
    pub(super) engine: Embedded,
    pub one_in: AtomicU32,
    pub commits: AtomicU32,
    pub is_full: AtomicBool,
    /// While this is set the barrier cannot be raised, so no drive vouches for the metadata.
    pub is_unvouched: AtomicBool,
    /// While this is locked, commits of a volume stall.
    pub stall: tokio::sync::RwLock<()>,
    /// How long each commit of a volume takes, beyond what the engine needs.
    pub delay: Mutex<Duration>,
    pub counts: Mutex<Counts>,
}

/// What has been asked about volumes' namespaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Round trips that read, other than the scans of sessions and lists that background work makes.
    pub reads: usize,
    pub commits: usize,
    /// The keys that those commits wrote or deleted.
    pub writes: usize,
}

impl Doubtful {
    /// The counts since the last call.
    pub fn take_counts(&self) -> Counts {
        std::mem::take(&mut self.counts.lock())
    }

    fn count_read(&self, key: &[u8]) {
        let is_counted = key.starts_with(b"v") && key.get(9).is_some_and(|kind| b"biqr".contains(kind));
        self.counts.lock().reads += usize::from(is_counted);
    }
}

#[async_trait]
impl Engine for Doubtful {
    async fn commit(&self, batch: Batch) -> MetadataResult<bool> {
        if self.is_unvouched.load(Ordering::Relaxed) && batch.writes.keys().any(|key| is_barrier(key)) {
            return Err(MetadataError::Unavailable("nothing vouches for it".into()));
        }
        let is_doubted = |(key, value): (&Key, &Option<Value>)| match key[0] {
            b'M' => value
                .as_ref()
                .is_some_and(|member| member.windows(DOUBTED.len()).any(|it| it == DOUBTED.as_bytes())),
            kind => kind == b'v',
        };
        if !batch.writes.iter().any(is_doubted) {
            return self.engine.commit(batch).await;
        }
        let _going = self.stall.read().await;
        if batch.writes.keys().any(|key| key[0] == b'v') {
            let mut counts = self.counts.lock();
            counts.commits += 1;
            counts.writes += batch.writes.len();
        }
        let delay = *self.delay.lock();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let one_in = self.one_in.load(Ordering::Relaxed);
        if one_in == 0 {
            return self.engine.commit(batch).await;
        }
        match self.commits.fetch_add(1, Ordering::Relaxed) % (2 * one_in) {
            0 => self
                .engine
                .commit(batch)
                .await
                .and(Err(MetadataError::Unavailable("applied, and not said".into()))),
            turn if turn == one_in => Err(MetadataError::Unavailable("not applied".into())),
            _ => self.engine.commit(batch).await,
        }
    }
    async fn get(&self, key: &[u8]) -> MetadataResult<Option<Value>> {
        self.count_read(key);
        self.engine.get(key).await
    }
    async fn get_many(&self, keys: &[Key]) -> MetadataResult<Vec<Option<Value>>> {
        if let Some(key) = keys.first() {
            self.count_read(key);
        }
        self.engine.get_many(keys).await
    }
    async fn scan(&self, range: Range<Key>, limit: usize) -> MetadataResult<Vec<(Key, Value)>> {
        self.count_read(&range.start);
        self.engine.scan(range, limit).await
    }
    async fn grant(&self, ttl: Duration) -> MetadataResult<Lease> {
        self.engine.grant(ttl).await
    }
    async fn renew(&self, lease: Lease) -> MetadataResult<bool> {
        self.engine.renew(lease).await
    }
    async fn revoke(&self, lease: Lease) -> MetadataResult<()> {
        self.engine.revoke(lease).await
    }
    async fn export(&self, pages: tokio::sync::mpsc::Sender<Vec<(Key, Value)>>) -> MetadataResult<()> {
        self.engine.export(pages).await
    }
    async fn position(&self) -> MetadataResult<Position> {
        self.engine.position().await
    }
    async fn changes(&self, after: &Position) -> MetadataResult<Option<Changes>> {
        self.engine.changes(after).await
    }
    fn watch(&self) -> Box<dyn Watch> {
        self.engine.watch()
    }
    async fn maintain(&self) -> MetadataResult<()> {
        self.engine.maintain().await
    }
    fn nearly_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed) || self.engine.nearly_full()
    }
}
