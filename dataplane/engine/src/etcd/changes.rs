//! Reading what has changed since a revision, through a watch.

use std::time::Duration;

use etcd_client::{Client, EventType, WatchOptions};
use millrace_protocol::error::Result;

use super::members::{Members, Revision};
use crate::{Changes, Position, Writes};

const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

impl Members {
    /// What has changed from `after` until now, or `None` if etcd no longer knows.
    pub async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let Revision { cluster, number: now } = self.now().await?;
        let known =
            after.revision_in(cluster).map(|revision| revision as i64).filter(|revision| *revision <= now);
        let found = match known {
            None => None,
            Some(revision) if revision == now => Some((Writes::new(), now)),
            Some(revision) => self.watch(revision, now).await?,
        };
        Ok(found
            .map(|(writes, reached)| Changes { writes, until: Position::numbered(cluster, reached as u64) }))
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
}
