//! Removing the keys of a volume that has been deleted for good.
//!
//! A volume that copies still read is *retained*: it keeps what they have of it, until the last of them has gone or has
//! been flattened.

use millrace_core::ids::{PoolId, VolumeId};
use millrace_engine::{Batch, decode};
use millrace_protocol::{error::Result, volume::Volume};

use super::{
    Catalog,
    lineage::{Pin, Request, discard, unpin},
};
use crate::{
    keys::{self, kind},
    layers::StoredLineage,
};

const PAGE: usize = 512;

fn is_due(volume: &Volume) -> bool {
    if volume.deleting { !volume.is_retained } else { volume.is_unfinished() }
}

impl Catalog {
    /// Does one batch of the work of removing a deleted volume. Returns whether there was any.
    pub async fn purge_volumes(&self, pool: PoolId) -> Result<bool> {
        match self.known_volumes()?.into_iter().find(is_due) {
            Some(volume) => self.purge_some(pool, volume.id).await,
            None => Ok(false),
        }
    }

    pub(crate) async fn purge_some(&self, pool: PoolId, id: VolumeId) -> Result<bool> {
        let mut batch = self.batch_in(pool).await?;
        let key = keys::volume(id);
        let stored = self.engine.get(&key).await?;
        let Some(volume) = decode::<Volume>(stored.as_deref())?.filter(is_due) else { return Ok(false) };
        batch.guard(key.clone(), stored);

        let pins = self.pins(volume.id).await?;
        if !volume.deleting {
            batch.put(key, &Volume { deleting: true, ..volume });
        } else if pins.is_empty() {
            self.remove_some(&volume, &mut batch).await?;
        } else {
            self.retain(volume, &pins, &mut batch).await?;
        }
        self.engine.commit(batch).await
    }

    /// A clone is flattened, since it would otherwise keep the files that it removes. Snapshots remove none.
    async fn retain(&self, volume: Volume, pins: &[Pin], batch: &mut Batch) -> Result<()> {
        Request::add(keys::PRUNINGS, volume.id, batch);
        for pins in pins.chunks(PAGE) {
            let mut requests = Batch::default();
            for stored in
                self.engine.get_many(&Vec::from_iter(pins.iter().map(|pin| keys::volume(pin.copy)))).await?
            {
                if let Some(clone) = decode::<Volume>(stored.as_deref())?.filter(|copy| !copy.is_snapshot()) {
                    Request::add(keys::FLATTENINGS, clone.id, &mut requests);
                }
            }
            self.apply(requests).await?;
        }
        batch.put(keys::volume(volume.id), &Volume { is_retained: true, ..volume });
        Ok(())
    }

    async fn remove_some(&self, volume: &Volume, batch: &mut Batch) -> Result<()> {
        let namespace = keys::namespace(volume.id);
        // Pruning gives up the blobs that are in the history.
        if !self.engine.scan(keys::under(&namespace.kind(kind::HISTORY)), 1).await?.is_empty() {
            return self.retain(volume.clone(), &[], batch).await;
        }
        let page = self.engine.scan(keys::under(&namespace.all()), PAGE).await?;
        if page.is_empty() {
            let StoredLineage { lineage, value } = StoredLineage::read(&*self.engine, volume.id).await?;
            batch
                .guard(keys::lineage(volume.id), value)
                .delete(keys::lineage(volume.id))
                .delete(keys::volume(volume.id));
            if let Some(base) = lineage.base {
                unpin(volume.id, base, batch);
            }
        }
        for (key, value) in page {
            discard(namespace, key, &value, batch);
        }
        Ok(())
    }
}
