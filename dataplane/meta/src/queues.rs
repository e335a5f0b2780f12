//! The manager's work lists: garbage, deletions, repairs and deleted volumes. Every step can be repeated,
//! so it does no harm if a manager dies in one, or if two overlap for a moment.

use millrace_core::{
    blob::Blob,
    ids::{BlobId, TargetId},
};

use crate::{
    catalog::Catalog,
    engine::{Batch, MAX_BATCH_WRITES, successor},
    error::Result,
    keys,
    protocol::Written,
    volume::Volume,
};

const PAGE: usize = 512;

impl Catalog {
    async fn apply(&self, batch: Batch) -> Result<bool> {
        if batch.writes.is_empty() { Ok(false) } else { self.engine.commit(batch).await }
    }

    /// Turns garbage into deletions for each target, so that a target that is down holds up only its
    /// own. Returns whether there was any.
    pub async fn sort_garbage(&self) -> Result<bool> {
        let garbage = self.engine.records::<Blob>(keys::under(keys::GARBAGE), PAGE).await?;
        if garbage.is_empty() {
            return Ok(false);
        }
        let (map, mut batch) = (self.map().await?, Batch::default());
        for (key, blob) in garbage {
            let targets = blob.targets(&map);
            if batch.writes.len() + targets.len() + 2 > MAX_BATCH_WRITES {
                break;
            }
            batch.delete(key).delete(keys::with_blob(keys::REPAIRS, blob.id));
            for target in targets {
                batch.put(keys::with_blob(&keys::deletions(target), blob.id), &blob.id);
            }
        }
        self.apply(batch).await
    }

    pub async fn deletions(&self, target: TargetId, limit: usize) -> Result<Vec<BlobId>> {
        let page = self.engine.records(keys::under(&keys::deletions(target)), limit).await?;
        Ok(page.into_iter().map(|(_, blob)| blob).collect())
    }

    pub async fn finish_deletions(&self, target: TargetId, blobs: &[BlobId]) -> Result<()> {
        let writes =
            blobs.iter().map(|blob| (keys::with_blob(&keys::deletions(target), *blob), None)).collect();
        self.apply(Batch { writes, ..Batch::default() }).await.map(drop)
    }

    /// A page of the blobs that have shards missing.
    pub async fn repairs(&self, after: Option<BlobId>) -> Result<Vec<Written>> {
        let mut range = keys::under(keys::REPAIRS);
        if let Some(after) = after {
            range.start = successor(&keys::with_blob(keys::REPAIRS, after));
        }
        Ok(self.engine.records(range, PAGE).await?.into_iter().map(|(_, written)| written).collect())
    }

    pub async fn finish_repair(&self, blob: BlobId) -> Result<()> {
        let mut batch = Batch::default();
        batch.delete(keys::with_blob(keys::REPAIRS, blob));
        self.apply(batch).await.map(drop)
    }

    /// Does one batch of the work of removing a deleted volume. Returns whether there was any.
    pub async fn purge_volumes(&self) -> Result<bool> {
        let volumes = self.engine.all::<Volume>(keys::under(keys::VOLUMES)).await?;
        let Some(volume) = volumes.into_iter().find(|volume| volume.deleting) else { return Ok(false) };
        let (namespace, mut batch) = (keys::Namespace(volume.id), Batch::default());
        for (key, blob) in self.engine.records::<Blob>(keys::under(&namespace.blobs()), PAGE).await? {
            batch.delete(key).put(keys::with_blob(keys::GARBAGE, blob.id), &blob);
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
