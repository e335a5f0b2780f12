//! The engine for a cluster: an etcd that passes [`check_program`], started with [`server_flags`].
//!
//! A batch is one etcd transaction, a lease is an etcd lease, and a position is a revision. Every read is
//! linearizable. No request is retried here, since only the caller knows whether a commit may be sent twice.
//!
//! etcd needs no administrator, and the price is a quota of [`QUOTA_BYTES`]. A full etcd refuses even a batch that
//! deletes, so the engine reports itself nearly full well before that.

pub mod bootstrap;

mod changes;
mod export;
mod members;
mod paging;
mod program;
mod reads;
mod space;
mod watch;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};
use millrace_protocol::{error::Result, lease::Lease};
use millrace_transport::keys::Keys;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use self::members::Members;
pub use self::{
    members::client,
    program::{QUOTA_BYTES, check_program, server_flags},
};
use crate::{Batch, Changes, Engine, Key, Position, Value, Watch, keys};

/// How long a member has to answer before the next is tried.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Etcd {
    members: Arc<Members>,
    /// The revision at the last `maintain`, or zero.
    maintained_at: AtomicI64,
    _size_watcher: AbortOnDropHandle<()>,
}

impl Etcd {
    pub async fn connect(urls: &[String], keys: &Keys) -> Result<Self> {
        Self::connect_with_timeout(urls, keys, REQUEST_TIMEOUT).await
    }

    /// Connects with a `timeout` that is how long a member has to answer before the next is tried.
    pub async fn connect_with_timeout(urls: &[String], keys: &Keys, timeout: Duration) -> Result<Self> {
        let members = Arc::new(Members::connect(urls, keys, timeout).await?);
        Ok(Self {
            _size_watcher: AbortOnDropHandle::new(tokio::spawn(members.clone().watch_size())),
            maintained_at: AtomicI64::new(0),
            members,
        })
    }
}

#[async_trait]
impl Engine for Etcd {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        Ok(self.members.range(key.to_vec(), None).await?.pop().map(|(_, value)| value))
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let found = self.members.ranges(keys.iter().map(|key| (key.clone(), None)).collect()).await?;
        Ok(found.into_iter().map(|mut entries| entries.pop().map(|(_, value)| value)).collect())
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        Ok(self.scan_many(&[(range, limit)]).await?.pop().unwrap_or_default())
    }

    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        self.members.scan_many(scans).await
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        batch.check_size()?;
        let guards = batch.guards.into_iter().map(|(key, expected)| match expected {
            Some(value) => Compare::value(key, CompareOp::Equal, value),
            None => Compare::version(key, CompareOp::Equal, 0),
        });
        let options = batch.lease.map(|lease| PutOptions::new().with_lease(lease.0));
        let writes = batch.writes.into_iter().map(|(key, value)| match value {
            Some(value) => TxnOp::put(key, value, options.clone()),
            None => TxnOp::delete(key, None),
        });
        let txn = Txn::new().when(guards.collect::<Vec<_>>()).and_then(writes.collect::<Vec<_>>());
        Ok(self.members.call(async |mut client| client.txn(txn).await).await?.succeeded())
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let seconds = ttl.as_secs_f64().ceil() as i64;
        Ok(Lease(self.members.call(async |mut client| client.lease_grant(seconds, None).await).await?.id()))
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        // Opening the stream renews the lease once, and fails in its own way if there is none.
        let renew = async |mut client: Client| match client.lease_keep_alive(lease.0).await {
            Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
            other => other.map(|_| true),
        };
        // A deposed leader can renew a lease for a moment. A linearizable read shows that it has a quorum.
        let confirm = async |mut client: Client| client.get("lease", None).await;
        let both = async |client: Client| {
            let alive = renew(client.clone()).await?;
            confirm(client).await.map(|_| alive)
        };
        self.members.call(both).await
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.members.call(async |mut client| client.lease_revoke(lease.0).await).await.map(drop)
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        self.export_pages(pages).await
    }

    async fn position(&self) -> Result<Position> {
        let now = self.members.now().await?;
        Ok(Position::numbered(now.cluster, now.number as u64))
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        self.members.changes(after).await
    }

    fn watch(&self) -> Box<dyn Watch> {
        Box::new(watch::EtcdWatch::new(self.members.clone()))
    }

    /// An export reads one old revision, which must be kept until it ends.
    async fn maintain(&self) -> Result<()> {
        let now = self.members.now().await?.number;
        let earlier = self.maintained_at.swap(now, Ordering::Relaxed);
        if !(1..=now).contains(&earlier) || !self.scan(keys::under(keys::EXPORTS), 1).await?.is_empty() {
            return Ok(());
        }
        self.members.compact(earlier).await
    }

    fn nearly_full(&self) -> bool {
        self.members.nearly_full.load(Ordering::Relaxed)
    }
}
