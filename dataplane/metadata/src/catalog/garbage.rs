//! Garbage collection: turning the blobs that volumes have given up into orders to delete them.
//!
//! A garbage record only proposes a deletion. The order is given once no volume has the blob, the backups have logged
//! that, and the pool map has not changed meanwhile. Every step can be repeated.

use std::collections::BTreeMap;

use millrace_core::{
    ids::{BlobId, PoolId, TargetId},
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_WRITES, Value, Writes, successor};
use millrace_protocol::{
    error::{Error, Result},
    picture::no_pool,
};

use super::{
    Catalog,
    map::{StoredMap, check_same},
    queues::listings,
};
use crate::{keys, records::Garbage};

const PAGE: usize = 512;
/// How many pages of garbage share one wait for the backups.
const PAGES_PER_BARRIER: usize = 64;

/// The garbage that one batch turns into orders.
#[derive(Default)]
struct Sorted {
    /// The keys that go.
    struck: Writes,
    orders: BTreeMap<TargetId, Vec<BlobId>>,
    /// How many blobs the orders name, all together.
    deletions: usize,
}

impl Sorted {
    /// Whether the widest blob might not fit.
    fn is_full(&self) -> bool {
        self.struck.len() + self.orders.len() > MAX_BATCH_WRITES * 3 / 8 || self.deletions > 1 << 15
    }
}

impl Catalog {
    /// Turns garbage into deletions for each target, so that a target that is down delays only its own. A blob
    /// goes only once the backups know that nothing has it. Returns whether there was any garbage.
    pub async fn sort_garbage(&self, pool: PoolId) -> Result<bool> {
        let mut range = keys::under(keys::GARBAGE);
        let mut found = Vec::new();
        for _ in 0..PAGES_PER_BARRIER {
            let page = self.engine.scan(range.clone(), PAGE).await?;
            let Some((last, _)) = page.last() else { break };
            range.start = successor(last);
            let page = self.sound_garbage(page).await?;
            let ids: Vec<BlobId> = page.iter().map(|(_, garbage)| garbage.blob.id).collect();
            found.extend(page.into_iter().zip(self.stored_records(&ids).await?));
        }
        if found.is_empty() {
            return Ok(false);
        }
        self.await_backups(pool).await?;
        // Read after the garbage, so that it shows every move that could have copied some of it.
        let stored = self.stored_map().await?.ok_or_else(no_pool)?;
        check_same(stored.map.pool, pool)?;
        // Read after the map, so that it shows the drives that those moves have left.
        let view = self.view().await?;
        let has_several_protections = stored.map.protections().len() > 1;
        let has_former_members = view.activities().any(|activity| !activity.left_groups.is_empty());

        // Blobs of the same groups then share their orders.
        found.sort_by_key(|((_, garbage), _)| garbage.blob.groups().iter().min().copied());
        let mut sorted = Sorted::default();
        for ((key, Garbage { blob, targets: listed }), live) in found {
            if sorted.is_full() {
                self.give_orders(std::mem::take(&mut sorted), &stored).await?;
            }
            sorted.struck.insert(key, None);
            if live.is_some() {
                continue;
            }
            sorted.struck.extend(listings(&blob).into_keys().map(|key| (key, None)));
            if has_several_protections {
                sorted.struck.insert(keys::narrow(&blob), None);
            }
            let mut targets = &blob.targets(&stored.map) | &listed;
            if has_former_members {
                targets.extend(view.former_members(blob.groups()));
            }
            for target in targets {
                sorted.orders.entry(target).or_default().push(blob.id);
                sorted.deletions += 1;
            }
        }
        self.give_orders(sorted, &stored).await.map(|()| true)
    }

    /// Decodes a page of garbage. A damaged record is dropped, which leaves its shards to the sweeps.
    async fn sound_garbage(&self, page: Vec<(Key, Value)>) -> Result<Vec<(Key, Garbage)>> {
        let mut sound = Vec::new();
        let mut damaged = Batch::default();
        for (key, value) in page {
            match record::decode(&value) {
                Ok(garbage) => sound.push((key, garbage)),
                Err(_) => _ = damaged.guard(key.clone(), Some(value)).delete(key),
            }
        }
        self.apply(damaged).await.map(|_| sound)
    }

    /// A restore changes the map's head, so a manager that was paused across one orders nothing in the restored metadata.
    async fn give_orders(&self, sorted: Sorted, stored: &StoredMap) -> Result<()> {
        match self.order_deletions(Batch { writes: sorted.struck, ..stored.batch() }, sorted.orders).await? {
            true => Ok(()),
            false => Err(Error::Unavailable("the pool map has changed".into())),
        }
    }
}
