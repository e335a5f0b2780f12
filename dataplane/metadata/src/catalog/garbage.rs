//! Garbage collection: turning the blobs that volumes have given up into orders to delete them.
//!
//! A garbage record only proposes a deletion. The order is given once no volume has the blob, the backups have logged
//! that, and the pool's fence has not moved meanwhile. Every step can be repeated.

use std::collections::BTreeSet;

use millrace_core::{
    blob::Blob,
    ids::{BlobId, PoolId},
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, MAX_BATCH_WRITES, successor};
use millrace_protocol::{
    error::{Error, Result},
    volume::{Origin, Volume},
};

use super::{Catalog, queues::List};
use crate::{keys, records::Garbage};

const PAGE: usize = 512;
/// How many pages of garbage share one wait for the backups.
const PAGES_PER_BARRIER: usize = 64;

impl Catalog {
    /// Turns garbage into deletions for each target, so that a target that is down delays only its own. A blob
    /// goes only once the backups know that nothing has it. Returns whether there was any garbage.
    pub async fn sort_garbage(&self, pool: PoolId) -> Result<bool> {
        let mut range = keys::under(keys::GARBAGE);
        let mut found = Vec::new();
        for _ in 0..PAGES_PER_BARRIER {
            let page = self.engine.records::<Garbage>(range.clone(), PAGE).await?;
            let Some((last, _)) = page.last() else { break };
            range.start = successor(last);
            let ids: Vec<BlobId> = page.iter().map(|(_, garbage)| garbage.blob.id).collect();
            found.extend(page.into_iter().zip(self.records(&ids).await?));
        }
        if found.is_empty() {
            return Ok(false);
        }
        self.await_backups(pool).await?;
        // Read after the garbage, so that it shows every move that could have copied some of it.
        let (_, map) = self.locate(pool, &[]).await?;
        // Read after the map, so that it shows the drives that those moves have left.
        let view = self.view().await?;
        let has_several_protections = map.protections().len() > 1;
        let mut batch = Batch::default();
        for ((key, Garbage { blob, targets: listed }), live) in found {
            let mut targets = &blob.targets(&map) | &listed;
            targets.extend(view.former_members(blob.groups()));
            if batch.writes.len() + targets.len() + blob.groups().len() + 2 > MAX_BATCH_WRITES {
                self.order_deletions(std::mem::take(&mut batch), &map).await?;
            }
            batch.delete(key);
            if live.is_some() {
                continue;
            }
            batch.writes.extend(blob.groups().iter().map(|group| (List::Group(*group).key(blob.id), None)));
            if has_several_protections {
                batch.delete(keys::narrow(&blob));
            }
            for target in targets {
                batch.put(List::Deletions(target).key(blob.id), &blob.id);
            }
        }
        self.order_deletions(batch, &map).await.map(|()| true)
    }

    /// A restore moves the fence, so a manager that was paused across one orders nothing in the restored metadata.
    async fn order_deletions(&self, mut batch: Batch, map: &PoolMap) -> Result<()> {
        batch.guard(keys::FENCE.to_vec(), Some(record::stored(&map.fence())));
        match self.engine.commit(batch).await? {
            true => Ok(()),
            false => Err(Error::Unavailable("the pool map has changed".into())),
        }
    }

    /// Has an unfinished copy deleted, unless it has been finished meanwhile.
    pub(crate) async fn abandon(&self, copy: &Volume) -> Result<()> {
        let mut batch = Batch::default();
        batch
            .guard(keys::volume(copy.id), Some(record::stored(copy)))
            .put(keys::volume(copy.id), &Volume { deleting: true, ..copy.clone() });
        self.engine.commit(batch).await.map(drop)
    }

    /// Does one batch of the work of removing a deleted volume. Returns whether there was any.
    pub async fn purge_volumes(&self) -> Result<bool> {
        let volumes = self.engine.all::<Volume>(keys::under(keys::VOLUMES)).await?;
        for copy in volumes.iter().filter(|volume| !volume.deleting) {
            if let Some(Origin { source, fence: Some(fence), .. }) = &copy.origin
                && self.engine.get(&keys::owner(*source)).await?.as_deref() != Some(fence)
            {
                self.abandon(copy).await?;
            }
        }
        let Some(volume) = volumes.into_iter().find(|volume| volume.deleting) else { return Ok(false) };
        let namespace = keys::namespace(volume.id);
        let mut batch = Batch::default();
        for (key, blob) in self.engine.records::<Blob>(keys::under(&namespace.blobs()), PAGE).await? {
            batch.writes.extend(namespace.borrowed(blob.id).map(|key| (key, None)));
            batch.delete(key).put(namespace.garbage(blob.id), &Garbage { blob, targets: BTreeSet::new() });
        }
        if batch.writes.is_empty() {
            let rest = self.engine.scan(keys::under(&namespace.all()), PAGE).await?;
            batch.writes.extend(rest.into_iter().map(|(key, _)| (key, None)));
        }
        if batch.writes.is_empty() {
            batch.delete(keys::volume(volume.id));
        }
        self.apply(batch).await
    }
}
