//! Exporting every key as it was at one revision.
//!
//! An export leaves a leased mark for as long as it runs, and no history is compacted while there is a mark. On its
//! way it collects the split keys that later scans and exports use.

use std::{sync::Arc, time::Duration};

use etcd_client::{Client, GetOptions};
use millrace_protocol::{error::Result, lease::Lease};
use tokio::{sync::mpsc, time::Instant};

use super::{
    Etcd,
    paging::{SplitKeys, Walk},
};
use crate::{Batch, EXPORT_PAGE, Engine, Key, Value, keys, unavailable};

const EXPORT_TTL: Duration = Duration::from_secs(60);
/// With no split keys, a page may make etcd count most of its keys.
const EXPORT_PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// Several times the longest wait between backups.
const SPLIT_KEYS_TTL: Duration = Duration::from_secs(6 * 3600);

impl Etcd {
    pub(super) async fn export_pages(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        let lease = self.grant(EXPORT_TTL).await?;
        // Left to run out, the marks of an export that keeps failing would stop compaction for good.
        let exported = self.export_under(lease, pages).await;
        let revoked = self.revoke(lease).await;
        if let Err(error) = self.save_split_keys(exported?).await {
            tracing::warn!(%error, "cannot save the split keys of etcd, so scans may be slower");
        }
        revoked
    }

    /// Exports with a mark that has this lease, and returns the split keys that it found.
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
}
