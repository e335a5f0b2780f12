//! Deciding when the archive's [index](millrace_metadata::archive::index) is written, and of which volumes.

use std::{collections::BTreeSet, sync::atomic::Ordering, time::Duration};

use anyhow::Result;
use millrace_core::ids::VolumeId;
use millrace_protocol::volume::VolumeInfo;
use tokio::time::Instant;

use super::archiver::Archiver;

const INTERVAL: Duration = Duration::from_hours(1);
/// The interval while files have been archived that the index does not have.
const STALE_INTERVAL: Duration = Duration::from_mins(5);

impl Archiver<'_> {
    /// Writes the index hourly, and soon after files have been archived. `indexed_at` is when it was last written.
    pub async fn index_if_due(&self, indexed_at: &mut Option<Instant>) -> Result<()> {
        let is_stale = self.is_index_stale.load(Ordering::Relaxed);
        let interval = if is_stale { self.timing.scrub_interval.min(STALE_INTERVAL) } else { INTERVAL };
        if indexed_at.is_some_and(|at| at.elapsed() < interval) {
            return Ok(());
        }
        let Some(archive) = self.archive_in_use().await? else { return Ok(()) };

        self.renew_token(archive).await?;
        self.is_index_stale.store(false, Ordering::Relaxed);
        let volumes = self.archived_volumes().await?;

        // A write that fails is then tried again at the next call.
        *indexed_at = None;
        archive.write_index(self.catalog, &volumes).await?;
        *indexed_at = Some(Instant::now());
        Ok(())
    }

    async fn archived_volumes(&self) -> Result<BTreeSet<VolumeId>> {
        let mut volumes = BTreeSet::new();
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            let archives_files = volume.spec.tiers.archive_after_s.is_some();
            // A copy of an archived volume has objects too, whatever its own class.
            let is_copy = volume.origin.is_some();
            if archives_files || (is_copy && self.has_objects(volume.id).await?) {
                volumes.insert(volume.id);
            }
        }
        Ok(volumes)
    }

    async fn has_objects(&self, volume: VolumeId) -> Result<bool> {
        let mut after = None;
        while let page @ [.., last] = &self.catalog.blobs_of(volume, after).await?[..] {
            if page.iter().any(|blob| blob.is_archived()) {
                return Ok(true);
            }
            after = Some(last.id);
        }
        Ok(false)
    }
}
