//! Datasets' state, and what client nodes report of their staged copies.

use std::time::Duration;

use millrace_core::ids::VolumeId;
use millrace_engine::Batch;
use millrace_protocol::{
    dataset::{DatasetState, DatasetUpdate, cache_report::CacheReport},
    error::{Error, Result},
    lease::Lease,
    volume::Volume,
};

use super::Catalog;
use crate::keys;

/// How long a client node's report outlives its last renewal.
const CACHE_REPORT_TTL: Duration = Duration::from_secs(20);

impl Catalog {
    /// It is empty for a volume that is no Dataset's.
    pub(crate) async fn dataset_state(&self, id: VolumeId) -> Result<DatasetState> {
        let volume: Option<Volume> = self.engine.record(&keys::volume(id)).await?;
        Ok(volume.ok_or(Error::NoSuchVolume)?.dataset)
    }

    pub async fn update_dataset(&self, id: VolumeId, update: DatasetUpdate) -> Result<()> {
        self.update_volume(id, |volume| {
            if !volume.spec.is_dataset {
                return Err(Error::NoSuchVolume);
            }
            volume.dataset.apply(update.clone())
        })
        .await
    }

    /// A Dataset's volume as it is now, unless it has gone.
    pub async fn dataset(&self, id: VolumeId) -> Result<Option<Volume>> {
        Ok(self.engine.record(&keys::volume(id)).await?.filter(Volume::exists))
    }

    /// Publishes a client node's report. It writes only if the report has changed or its lease has ended.
    pub async fn report_cache(&self, report: CacheReport, lease: Option<Lease>) -> Result<Lease> {
        let key = [keys::CACHES, report.node.as_bytes()].concat();
        let lease = match lease {
            Some(lease) if self.engine.renew(lease).await? => {
                if self.engine.record(&key).await?.as_ref() == Some(&report) {
                    return Ok(lease);
                }
                lease
            }
            _ => self.engine.grant(CACHE_REPORT_TTL).await?,
        };
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.put(key, &report);
        self.engine.commit(batch).await?;
        Ok(lease)
    }
}
