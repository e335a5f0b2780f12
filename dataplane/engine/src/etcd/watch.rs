//! Following the watched keys through etcd's watch.
//!
//! Each range has a watcher of its own, and etcd does not order their events against each other. It answers a request
//! for progress only when all the watchers of a stream have been sent everything, so that answer marks one instant.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use etcd_client::{
    Client, Error, EventType, GetOptions, Txn, TxnOp, TxnOpResponse, WatchOptions, WatchResponse, WatchStream,
};
use millrace_protocol::error::Result;
use tokio::time::timeout;

use super::members::Members;
use crate::{Watch, Writes, keys, unavailable};

/// How long etcd has to send every watched key.
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// etcd drops a request for progress that comes while a watcher lags, so it is repeated this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(25);

type Outcome<T> = std::result::Result<T, Error>;

pub(super) struct EtcdWatch {
    members: Arc<Members>,
    following: Option<Following>,
}

struct Following {
    stream: WatchStream,
    cluster: u64,
    /// The revision of which `writes` were last a whole picture.
    reached: i64,
    /// What has arrived and has not been given out.
    writes: Writes,
    /// Why the stream has ended, if that was found while waiting for a change.
    failure: Option<Error>,
}

fn ended(reason: &str) -> Error {
    Error::WatchError(format!("the watch ended: {reason}"))
}

impl Following {
    /// Reads every watched key, and watches from that revision on.
    async fn begin(client: Client) -> Outcome<Self> {
        let reads = keys::watched()
            .map(|range| TxnOp::get(range.start, Some(GetOptions::new().with_range(range.end))));
        let mut reader = client.kv_client().max_decoding_message_size(usize::MAX);
        let reply = reader.txn(Txn::new().and_then(reads)).await?;
        let header = reply.header().ok_or_else(|| ended("etcd gave no revision"))?;
        let mut writes = Writes::new();
        for response in reply.op_responses() {
            let TxnOpResponse::Get(mut found) = response else { return Err(ended("a read had no answer")) };
            let entries = found.take_kvs().into_iter().map(|entry| entry.into_key_value());
            writes.extend(entries.map(|(key, value)| (key, Some(value))));
        }

        // A watcher that starts at a revision still to come gets no progress, so the last one's events are repeated.
        let options = |end| Some(WatchOptions::new().with_range(end).with_start_revision(header.revision()));
        let [first, others @ ..] = keys::watched();
        let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
        let mut stream = watcher.watch(first.start, options(first.end)).await?;
        let mut uncreated = 1 + others.len();
        for range in others {
            stream.watch(range.start, options(range.end)).await?;
        }

        let mut following =
            Self { stream, cluster: header.cluster_id(), reached: header.revision(), writes, failure: None };
        while uncreated > 0 {
            uncreated -= usize::from(following.receive().await?.created());
        }
        Ok(following)
    }

    /// Takes in the next message. No message is lost if this is abandoned.
    async fn receive(&mut self) -> Outcome<WatchResponse> {
        let reply = self.stream.message().await?.ok_or_else(|| ended("etcd closed it"))?;
        if reply.canceled() || reply.compact_revision() > 0 {
            return Err(ended(reply.cancel_reason()));
        }
        for event in reply.events() {
            let Some(entry) = event.kv() else { continue };
            let value = (event.event_type() == EventType::Put).then(|| entry.value().to_vec());
            self.writes.insert(entry.key().to_vec(), value);
        }
        Ok(reply)
    }

    /// Takes in messages until they add up to this revision or a later one.
    async fn reach(&mut self, revision: i64) -> Outcome<()> {
        let mut is_whole = self.writes.is_empty();
        while self.reached < revision || !is_whole {
            self.stream.request_progress().await?;
            while let Ok(reply) = timeout(PROGRESS_INTERVAL, self.receive()).await {
                let reply = reply?;
                is_whole = reply.events().is_empty();
                if is_whole {
                    self.reached = reply.header().map_or(self.reached, |header| header.revision());
                    break;
                }
            }
        }
        Ok(())
    }
}

impl EtcdWatch {
    pub fn new(members: Arc<Members>) -> Self {
        Self { members, following: None }
    }
}

#[async_trait]
impl Watch for EtcdWatch {
    async fn changed(&mut self) {
        let Some(following) = &mut self.following else { return };
        while following.writes.is_empty() && following.failure.is_none() {
            following.failure = following.receive().await.err();
        }
    }

    async fn catch_up(&mut self) -> Result<Writes> {
        let following = match &mut self.following {
            Some(following) => following,
            None => self.following.insert(self.members.call_within(LOAD_TIMEOUT, Following::begin).await?),
        };
        if let Some(error) = following.failure.take() {
            return Err(unavailable(error));
        }

        let now = self.members.now().await?;
        if now.cluster != following.cluster || now.number < following.reached {
            return Err(unavailable("etcd now has other data"));
        }
        let reached = timeout(self.members.timeout, following.reach(now.number)).await;
        reached.map_err(|_| unavailable("etcd's watch lags"))?.map_err(unavailable)?;
        Ok(std::mem::take(&mut following.writes))
    }
}
