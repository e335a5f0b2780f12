//! The engine for a cluster: an etcd that passes [`check_program`], started with [`server_flags`].

pub mod bootstrap;

mod paging;

use std::{
    ops::Range,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Certificate, Client, Compare, CompareOp, ConnectOptions, EventType,
    GetOptions, Identity, PutOptions, TlsOptions, Txn, TxnOp, TxnOpResponse, WatchOptions,
};
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use millrace_transport::keys::{Keys, SERVER_NAME};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use self::paging::{SplitKeys, Walk};
use crate::{
    Batch, Changes, EXPORT_PAGE, Engine, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Position, Value, Writes,
    decode, keys, unavailable,
};

pub const QUOTA_BYTES: i64 = 8 << 30;
/// The engine suite does not retry, and shares its disk with other tests.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const EXPORT_TTL: Duration = Duration::from_secs(60);
/// With no landmarks, a page may make etcd count most of its keys.
const EXPORT_PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// Several times the longest wait between backups.
const SPLIT_KEYS_TTL: Duration = Duration::from_secs(6 * 3600);
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_WASTE_BYTES: i64 = 64 << 20;
/// A member is sent a snapshot when it is 5,000 entries behind.
const MAX_LAG_ENTRIES: u64 = 1000;
const DEFRAGMENT_TIMEOUT: Duration = Duration::from_secs(300);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What etcd must be started with: room for Millrace's largest batch, and checks that its members' data agree.
pub fn server_flags() -> [String; 6] {
    [
        format!("--max-txn-ops={MAX_BATCH_WRITES}"),
        format!("--max-request-bytes={}", 2 * MAX_BATCH_BYTES),
        format!("--quota-backend-bytes={QUOTA_BYTES}"),
        // It keeps this many entries in memory, and an entry can be a whole batch.
        "--snapshot-count=10000".into(),
        "--experimental-initial-corrupt-check=true".into(),
        "--experimental-compact-hash-check-enabled=true".into(),
    ]
}

/// Refuses the `etcd` on PATH if it can lose data. Before 3.5.28 and 3.6.9 it can answer a linearizable read with
/// stale data, and renew a lease that has been revoked; the sweep and membership rest on both.
pub fn check_program() -> Result<()> {
    let output = Command::new("etcd").arg("--version").output();
    let output = output.map_err(|error| Error::Invalid(format!("cannot run etcd: {error}")))?;
    check_version(&String::from_utf8_lossy(&output.stdout))
}

fn check_version(printed: &str) -> Result<()> {
    let version = printed
        .lines()
        .find_map(|line| line.strip_prefix("etcd Version: "))
        .unwrap_or("of an unknown version");
    match version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>()[..] {
        [3, 5, (28..), ..] | [3, 6, (9..), ..] | [3, (7..), ..] | [(4..), ..] => Ok(()),
        _ => Err(Error::Invalid(format!(
            "etcd {version} is too old to keep metadata safely: install 3.5.28, 3.6.9 or a later patch of either"
        ))),
    }
}

/// Both sides prove themselves with the cluster's certificate. The connection is made on first use.
pub async fn client(url: &str, keys: &Keys, timeout: Duration) -> Result<Client> {
    let tls = TlsOptions::new()
        .domain_name(SERVER_NAME)
        .ca_certificate(Certificate::from_pem(&keys.ca_pem))
        .identity(Identity::from_pem(&keys.certificate_pem, &keys.private_key_pem));
    let options = ConnectOptions::new()
        .with_tls(tls)
        .with_connect_timeout(timeout)
        .with_keep_alive(Duration::from_secs(10), timeout);
    Client::connect([url], Some(options)).await.map_err(unavailable)
}

fn in_step(applied: &[u64]) -> bool {
    applied
        .iter()
        .min()
        .zip(applied.iter().max())
        .is_some_and(|(last, first)| first - last <= MAX_LAG_ENTRIES)
}

/// Requests stay with one member while it answers. A balanced channel would keep sending a share of
/// them to a member that is cut off.
struct Members {
    clients: Vec<Client>,
    timeout: Duration,
    current: AtomicUsize,
    nearly_full: AtomicBool,
    split_keys: Mutex<Arc<SplitKeys>>,
}

impl Members {
    async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, etcd_client::Error>>,
    {
        self.call_within(self.timeout, request).await
    }

    async fn call_within<T, F>(&self, timeout: Duration, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, etcd_client::Error>>,
    {
        let index = self.current.load(Ordering::Relaxed);
        let outcome = match tokio::time::timeout(timeout, request(self.clients[index].clone())).await {
            Ok(Err(etcd_client::Error::GRpcStatus(status))) => {
                Err(unavailable(format!("etcd: {}", status.message())))
            }
            Ok(outcome) => outcome.map_err(unavailable),
            Err(_) => Err(unavailable("etcd did not answer in time")),
        };
        if outcome.is_err() {
            let next = (index + 1) % self.clients.len();
            let _ = self.current.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        outcome
    }

    /// Defragments at most one member, since it answers nothing meanwhile, and only if all are up and in step.
    /// A full etcd stays read-only until its alarm is cleared.
    async fn shrink(&self) -> Result<()> {
        let mut sizes = Vec::new();
        let mut progress = Vec::new();
        for mut client in self.clients.iter().cloned() {
            let Ok(Ok(status)) = tokio::time::timeout(self.timeout, client.status()).await else {
                return Ok(());
            };
            sizes.push((status.db_size(), status.raft_used_db_size(), client));
            progress.push(status.raft_applied_index());
        }
        if !in_step(&progress) {
            return Ok(());
        }
        let wasteful = |(all, used, _): &&mut (i64, i64, Client)| {
            all - used > (*used).clamp(MIN_WASTE_BYTES, QUOTA_BYTES / 10)
        };
        if let Some((.., client)) = sizes.iter_mut().find(wasteful) {
            tracing::info!("defragmenting an etcd member");
            let done = tokio::time::timeout(DEFRAGMENT_TIMEOUT, client.defragment()).await;
            return done.map_err(unavailable)?.map(drop).map_err(unavailable);
        }
        if sizes.iter().all(|(all, ..)| *all < QUOTA_BYTES / 10 * 9) {
            let raised = self
                .call(async |mut client| client.alarm(AlarmAction::Get, AlarmType::None, None).await)
                .await?;
            for alarm in raised.alarms().iter().filter(|alarm| alarm.alarm() == AlarmType::Nospace) {
                let mut options = AlarmOptions::new();
                options.with_member(alarm.member_id());
                self.call(async |mut client| {
                    client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options)).await
                })
                .await?;
            }
        }
        Ok(())
    }

    /// The cluster's id and its current revision.
    async fn now(&self) -> Result<(u64, i64)> {
        let reply = self.call(async |mut client| client.get(keys::FENCE, None).await).await?;
        let header = reply.header().ok_or_else(|| unavailable("etcd gave no revision"))?;
        Ok((header.cluster_id(), header.revision()))
    }

    /// The writes of the revisions after `after`, through `until` at least, and the last of those revisions. `None`
    /// if some have been compacted.
    async fn watch(&self, after: i64, until: i64) -> Result<Option<(Writes, i64)>> {
        let watch = async |client: Client| {
            let options = WatchOptions::new().with_all_keys().with_start_revision(after + 1);
            let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
            let mut stream = watcher.watch([], Some(options)).await?;
            let mut writes = Writes::new();
            let mut reached = after;
            // Every revision has an event, and a reply holds whole revisions.
            while reached < until {
                let ended = || etcd_client::Error::WatchError("the watch ended".into());
                let reply = stream.message().await?.ok_or_else(ended)?;
                if reply.compact_revision() > 0 {
                    return Ok(None);
                }
                if reply.canceled() {
                    return Err(ended());
                }
                for event in reply.events() {
                    let Some(entry) = event.kv() else { continue };
                    reached = entry.mod_revision();
                    if entry.lease() == 0 {
                        let value = (event.event_type() == EventType::Put).then(|| entry.value().to_vec());
                        writes.insert(entry.key().to_vec(), value);
                    }
                }
            }
            Ok(Some((writes, reached)))
        };
        self.call_within(WATCH_TIMEOUT, watch).await
    }

    async fn compact(&self, revision: i64) -> Result<()> {
        let compact = async |mut client: Client| match client.compact(revision, None).await {
            Err(etcd_client::Error::GRpcStatus(status))
                if status.message().contains("has been compacted") =>
            {
                Ok(())
            }
            other => other.map(drop),
        };
        self.call(compact).await?;
        self.shrink().await
    }

    async fn load_split_keys(&self) -> Result<Arc<SplitKeys>> {
        let reply = self.call(async |mut client| client.get(keys::SPLIT_KEYS, None).await).await?;
        let found = decode(reply.kvs().first().map(|entry| entry.value())).ok().flatten();
        let mut split_keys = self.split_keys.lock();
        if let Some(found) = found {
            *split_keys = Arc::new(found);
        }
        Ok(split_keys.clone())
    }

    async fn watch_size(self: Arc<Self>) {
        loop {
            if let Ok(status) = self.call(async |mut client| client.status().await).await {
                // A full etcd refuses even the batch that deletes a file.
                let used = status.raft_used_db_size();
                let limit = QUOTA_BYTES / 5 * 4;
                self.nearly_full.store(used > limit, Ordering::Relaxed);
                crate::USED.with([]).set(used as f64);
                crate::LIMIT.with([]).set(limit as f64);
                // Stale ones only make scans slower.
                let _ = self.load_split_keys().await;
                // It grants no lease then, so there may be no manager to do this.
                if status.errors().iter().any(|error| error.contains("NOSPACE"))
                    && let Err(error) =
                        self.compact(status.header().map_or(0, |header| header.revision())).await
                {
                    tracing::warn!(%error, "etcd is full, and cannot be compacted yet");
                }
            }
            tokio::time::sleep(SIZE_CHECK_INTERVAL).await;
        }
    }
}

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

    /// `timeout` is how long a member has to answer before the next is tried.
    pub async fn connect_with_timeout(urls: &[String], keys: &Keys, timeout: Duration) -> Result<Self> {
        let mut clients = Vec::new();
        for url in urls {
            clients.push(client(url, keys, timeout).await?);
        }
        let current =
            fastrand::choice(0..clients.len()).ok_or_else(|| unavailable("no etcd member is named"))?;
        let members = Arc::new(Members {
            clients,
            timeout,
            current: current.into(),
            nearly_full: false.into(),
            split_keys: Mutex::default(),
        });
        Ok(Self {
            _size_watcher: AbortOnDropHandle::new(tokio::spawn(members.clone().watch_size())),
            maintained_at: AtomicI64::new(0),
            members,
        })
    }

    async fn export_under(&self, lease: Lease, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<SplitKeys> {
        let mut mark = Batch { lease: Some(lease), ..Batch::default() };
        mark.put(keys::with(keys::EXPORTS, lease.0 as u64), &());
        self.commit(mark).await?;
        let known = self.members.load_split_keys().await?;
        let mut walk = Walk::new();
        let mut revision = 0;
        let mut renewed = Instant::now();
        loop {
            let from = walk.from.clone();
            let end = walk.end(&known);
            let options = GetOptions::new().with_limit(EXPORT_PAGE as i64).with_revision(revision);
            let options = match end.clone() {
                Some(end) => options.with_range(end),
                None => options.with_from_key(),
            };
            let get = async |client: Client| {
                client.kv_client().max_decoding_message_size(usize::MAX).get(from, Some(options)).await
            };
            let mut reply = self.members.call_within(EXPORT_PAGE_TIMEOUT, get).await?;
            if revision == 0 {
                revision = reply.header().ok_or_else(|| unavailable("etcd gave no revision"))?.revision();
            }
            let entries = reply.take_kvs();
            if reply.more() && entries.is_empty() {
                return Err(unavailable("etcd sent none of the keys in a range"));
            }
            // Whether the range has more is for etcd to say. The count only steers.
            let count =
                if reply.more() { (reply.count() as usize).max(entries.len() + 1) } else { entries.len() };
            let has_more = walk.advance(&Vec::from_iter(entries.iter().map(|entry| entry.key())), count, end);
            let kept: Vec<_> = entries
                .into_iter()
                .filter(|entry| entry.lease() == 0)
                .map(|entry| entry.into_key_value())
                .collect();
            if !kept.is_empty() {
                pages.send(kept).await.map_err(unavailable)?;
            }
            if !has_more {
                return Ok(walk.found);
            }
            if renewed.elapsed() > EXPORT_TTL / 4 {
                renewed = Instant::now();
                self.renew(lease).await?;
            }
        }
    }

    async fn save_split_keys(&self, split_keys: SplitKeys) -> Result<()> {
        if split_keys.is_empty() {
            return Ok(());
        }
        // The lease keeps them out of backups.
        let mut batch = Batch { lease: Some(self.grant(SPLIT_KEYS_TTL).await?), ..Batch::default() };
        batch.put(keys::SPLIT_KEYS.to_vec(), &split_keys);
        *self.members.split_keys.lock() = Arc::new(split_keys);
        self.commit(batch).await.map(drop)
    }

    async fn range(&self, key: Key, options: Option<GetOptions>) -> Result<Vec<(Key, Value)>> {
        let get = async |client: Client| {
            client.kv_client().max_decoding_message_size(usize::MAX).get(key, options).await
        };
        Ok(self.members.call(get).await?.take_kvs().into_iter().map(|entry| entry.into_key_value()).collect())
    }

    /// One answer for each read, all of one instant.
    async fn ranges(&self, reads: Vec<(Key, Option<GetOptions>)>) -> Result<Vec<Vec<(Key, Value)>>> {
        match &reads[..] {
            [] => return Ok(Vec::new()),
            [(key, options)] => return Ok(vec![self.range(key.clone(), options.clone()).await?]),
            _ => {}
        }
        let count = reads.len();
        let txn = Txn::new()
            .and_then(Vec::from_iter(reads.into_iter().map(|(key, options)| TxnOp::get(key, options))));
        let get =
            async |client: Client| client.kv_client().max_decoding_message_size(usize::MAX).txn(txn).await;
        let reply = self.members.call(get).await?;
        let entries = |reply| match reply {
            TxnOpResponse::Get(mut found) => {
                Some(found.take_kvs().into_iter().map(|entry| entry.into_key_value()).collect())
            }
            _ => None,
        };
        let found: Vec<_> = reply.op_responses().into_iter().map_while(entries).collect();
        if found.len() == count {
            Ok(found)
        } else {
            Err(unavailable("etcd answered a read with something else"))
        }
    }
}

#[async_trait]
impl Engine for Etcd {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        Ok(self.range(key.to_vec(), None).await?.pop().map(|(_, value)| value))
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let found = self.ranges(keys.iter().map(|key| (key.clone(), None)).collect()).await?;
        Ok(found.into_iter().map(|mut entries| entries.pop().map(|(_, value)| value)).collect())
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        Ok(self.scan_many(&[(range, limit)]).await?.pop().unwrap_or_default())
    }

    /// Each try begins again, so that the answer is of one instant.
    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        let (split_keys, mut tries) = (self.members.split_keys.lock().clone(), 0);
        loop {
            let ends: Vec<_> = scans.iter().map(|(range, _)| split_keys.end(range, tries)).collect();
            let read = |((range, limit), end): (&(Range<Key>, usize), &Key)| {
                // To etcd, a limit of zero is none.
                let options = GetOptions::new().with_range(end.clone()).with_limit(*limit as i64);
                (!range.is_empty() && *limit > 0).then(|| (range.start.clone(), Some(options)))
            };
            let reads: Vec<_> = scans.iter().zip(&ends).map(read).collect();
            let mut found = self.ranges(reads.iter().flatten().cloned().collect()).await?.into_iter();
            let found: Vec<_> = reads
                .iter()
                .map(|read| read.as_ref().and_then(|_| found.next()).unwrap_or_default())
                .collect();
            let mut answers = scans.iter().zip(&ends).zip(&found);
            if answers.all(|(((range, limit), end), found)| *end == range.end || found.len() == *limit) {
                return Ok(found);
            }
            tries += 1;
        }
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
        let lease = self.grant(EXPORT_TTL).await?;
        // Left to run out, the marks of an export that keeps failing would stop compaction for good.
        let exported = self.export_under(lease, pages).await;
        let revoked = self.revoke(lease).await;
        if let Err(error) = self.save_split_keys(exported?).await {
            tracing::warn!(%error, "cannot save the landmarks of etcd's keys, so scans may be slower");
        }
        revoked
    }

    async fn position(&self) -> Result<Position> {
        let (cluster, revision) = self.members.now().await?;
        Ok(Position::numbered(cluster, revision as u64))
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let (cluster, now) = self.members.now().await?;
        let known =
            after.revision_in(cluster).map(|revision| revision as i64).filter(|revision| *revision <= now);
        let found = match known {
            None => None,
            Some(revision) if revision == now => Some((Writes::new(), now)),
            Some(revision) => self.members.watch(revision, now).await?,
        };
        Ok(found
            .map(|(writes, reached)| Changes { writes, until: Position::numbered(cluster, reached as u64) }))
    }

    /// An export reads one old revision, which must be kept until it ends.
    async fn maintain(&self) -> Result<()> {
        let (_, now) = self.members.now().await?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etcd_that_can_lose_commits_is_refused() {
        let check = |version| check_version(&format!("etcd Version: {version}\nGo Version: go1.19.8\n"));
        for version in ["3.5.28", "3.5.30", "3.6.9", "3.10.0", "4.0.0"] {
            assert_eq!(check(version), Ok(()));
        }
        for version in
            ["2.3.8", "3.3.25", "3.4.23", "3.4.40", "3.5.0-beta.9", "3.5.27", "3.6.8", "3.5", "new"]
        {
            assert!(check(version).unwrap_err().to_string().contains(&format!("etcd {version} is too old")));
        }
        assert!(check_version("").unwrap_err().to_string().contains("unknown version"));
    }

    #[test]
    fn members_are_in_step_unless_one_lags_far_behind() {
        assert!(in_step(&[90_000, 90_400, 89_900]) && !in_step(&[90_000, 85_000, 90_000]));
    }
}
