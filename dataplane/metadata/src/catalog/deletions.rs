//! Orders to delete blobs: each target's list of them, and the notice that tells a target to look at its list.
//!
//! A blob has shards on dozens of targets, so one order names all the blobs that a batch gives one target.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::ids::{BlobId, TargetId};
use millrace_engine::{Batch, Key, decode};
use millrace_protocol::error::Result;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::keys;

/// How many orders are read at once. One has at most a batch's blobs.
const PAGE: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Order {
    Many(Vec<BlobId>),
    /// As format 1 has it.
    One(BlobId),
}

/// Says which targets the last batch of orders was for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeletionNotice {
    pub serial: u64,
    targets: BTreeSet<TargetId>,
}

impl DeletionNotice {
    /// Whether a target may have been given orders since the notice that had this serial.
    pub fn concerns(&self, target: TargetId, seen: u64) -> bool {
        self.serial != seen && (self.serial != seen + 1 || self.targets.contains(&target))
    }
}

/// Some of the blobs that a target has yet to delete.
pub struct Deletions {
    pub blobs: Vec<BlobId>,
    orders: Vec<Key>,
}

impl Catalog {
    /// Commits a batch together with orders to delete these blobs. Returns false if a guard fails.
    pub(super) async fn order_deletions(
        &self,
        mut batch: Batch,
        orders: BTreeMap<TargetId, Vec<BlobId>>,
    ) -> Result<bool> {
        if !orders.is_empty() {
            let old = self.engine.get(keys::DELETIONS_ORDERED).await?;
            let serial = decode::<DeletionNotice>(old.as_deref())?.unwrap_or_default().serial + 1;
            let notice = DeletionNotice { serial, targets: orders.keys().copied().collect() };
            batch.guard(keys::DELETIONS_ORDERED.to_vec(), old).put(keys::DELETIONS_ORDERED.to_vec(), &notice);
            for (target, blobs) in orders {
                let key = keys::with(&keys::with_blob(&keys::deletions(target), blobs[0]), serial);
                batch.put(key, &Order::Many(blobs));
            }
        }
        self.engine.commit(batch).await
    }

    pub fn known_deletion_notice(&self) -> Result<DeletionNotice> {
        Ok(self.known(|picture| picture.record(keys::DELETIONS_ORDERED))?.unwrap_or_default())
    }

    /// The target's first orders, up to about `limit` blobs.
    pub async fn deletions(&self, target: TargetId, limit: usize) -> Result<Deletions> {
        let mut found = Deletions { blobs: Vec::new(), orders: Vec::new() };
        for (key, order) in self.engine.records(keys::under(&keys::deletions(target)), PAGE).await? {
            match order {
                Order::Many(blobs) => found.blobs.extend(blobs),
                Order::One(blob) => found.blobs.push(blob),
            }
            found.orders.push(key);
            if found.blobs.len() >= limit {
                break;
            }
        }
        Ok(found)
    }

    pub async fn strike_deletions(&self, done: Deletions) -> Result<()> {
        let writes = done.orders.into_iter().map(|key| (key, None)).collect();
        self.apply(Batch { writes, ..Batch::default() }).await.map(drop)
    }
}
