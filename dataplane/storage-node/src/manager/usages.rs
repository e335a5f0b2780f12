//! Keeping the volumes' gauges current, by reading the usage of only those that have changed.

use std::{collections::BTreeMap, mem};

use anyhow::Result;
use millrace_core::ids::VolumeId;
use millrace_metadata::catalog::{Catalog, volumes::USAGE_MARK_INTERVAL};
use millrace_protocol::volume::{Usage, VolumeInfo};
use tokio::time::Instant;

use super::gauges;

#[derive(Default)]
pub(super) struct Usages {
    /// Those that are known to be as the engine has them, unless the volume has been marked since.
    settled: BTreeMap<VolumeId, Usage>,
    /// When each volume that may still be changing unmarked was found marked.
    marked: BTreeMap<VolumeId, Instant>,
}

impl Usages {
    pub async fn measure(&mut self, catalog: &Catalog) -> Result<()> {
        let volumes = self.read(catalog).await;
        // After an error, the last figures are withdrawn.
        gauges::set_volumes(volumes.as_deref().unwrap_or_default());
        volumes.map(drop)
    }

    async fn read(&mut self, catalog: &Catalog) -> Result<Vec<VolumeInfo>> {
        // Marks that are taken in vain would be lost, so an error has every volume read again.
        let mut usages = mem::take(&mut self.settled);
        self.marked.retain(|_, found| found.elapsed() < 2 * USAGE_MARK_INTERVAL);
        for volume in catalog.take_usage_marks().await? {
            self.marked.insert(volume, Instant::now());
        }
        usages.retain(|volume, _| !self.marked.contains_key(volume));

        let mut volumes = catalog.known_volumes()?;
        volumes.retain(|volume| volume.exists() && !volume.is_snapshot());
        let unknown: Vec<VolumeId> =
            volumes.iter().map(|volume| volume.id).filter(|id| !usages.contains_key(id)).collect();
        usages.extend(unknown.iter().copied().zip(catalog.usages(&unknown).await?));

        let measured: Vec<_> =
            volumes.into_iter().map(|volume| VolumeInfo { usage: usages[&volume.id], volume }).collect();
        let settled = measured.iter().filter(|info| !self.marked.contains_key(&info.volume.id));
        self.settled = settled.map(|info| (info.volume.id, info.usage)).collect();
        Ok(measured)
    }
}
