//! Moving files that have not been used for a while from the pool to the archive.
//!
//! The archiver mounts the volume and archives each file as a client would. A file's shards become garbage only through
//! the commit that puts an object in their place, after the object has been read back.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use millrace_client::{error::Error as ClientError, fs::FileSystem};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_metadata::archive::Archive;
use millrace_protocol::{error::Error as MetadataError, metadata::ARCHIVER, volume::Volume};
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::archiver::Archiver;
use crate::lazy_mount::LazyMount;

const CONCURRENT_FILES: usize = 2;
/// How many times a volume is looked at in the time that a file must go unused.
const PASSES_PER_PERIOD: u64 = 8;
const MAX_REST: Duration = Duration::from_hours(1);

static ARCHIVED: Counter<0> =
    Counter::new("archive_moved_bytes", "Bytes moved from the pool to the archive", []);
static FAILURES: Counter<0> =
    Counter::new("archive_failures", "Passes over a volume that left unused files in the pool", []);

/// When each volume is next to be looked at. A volume with no entry is due now.
pub(crate) type DueVolumes = BTreeMap<VolumeId, Instant>;

impl Archiver<'_> {
    /// Makes a pass over each archived volume that is due.
    pub async fn move_due(&self, due: &mut DueVolumes) -> Result<()> {
        let volumes = self.catalog.known_volumes()?;
        due.retain(|_, at| *at > Instant::now());
        for volume in volumes.into_iter().filter(Volume::exists) {
            let Some(unused_s) = volume.spec.tiers.archive_after_s else { continue };
            if due.contains_key(&volume.id) {
                continue;
            }

            let mut mount = LazyMount::new(self.client, ARCHIVER);
            let outcome = self.move_volume(volume.id, unused_s, &mut mount).await;
            mount.unmount().await;
            if let Err(error) = outcome {
                FAILURES.with([]).inc();
                tracing::warn!(volume = volume.spec.name, "cannot archive: {error:#}");
            }

            let rest = MAX_REST.min(Duration::from_secs(unused_s / PASSES_PER_PERIOD));
            due.insert(volume.id, Instant::now() + rest);
        }
        Ok(())
    }

    /// Archives the volume's files that have gone unused for `unused_s` seconds. An unreadable file fails the pass,
    /// but only after the others have been tried.
    async fn move_volume(&self, volume: VolumeId, unused_s: u64, mount: &mut LazyMount) -> Result<()> {
        let archive = self.archive.context("the pool has no archive: set spec.archive")?;
        let mut unreadable = None;
        let mut after = None;
        loop {
            let (files, last) = self.catalog.cold_files(volume, unused_s, after).await?;
            if !files.is_empty() {
                if !mount.is_mounted() {
                    self.renew_token(archive).await?;
                }
                let fs = mount.mount(volume).await?;
                self.move_files(&fs, archive, &files, &mut unreadable).await?;
            }

            after = last;
            if after.is_none() {
                break;
            }
        }
        match unreadable {
            Some(error) => Err(error.into()),
            None => Ok(()),
        }
    }

    /// Archives some files, and leaves the error of the last unreadable one in `unreadable`.
    async fn move_files(
        &self,
        fs: &Arc<FileSystem>,
        archive: &Archive,
        files: &[InodeId],
        unreadable: &mut Option<ClientError>,
    ) -> Result<()> {
        let moves: Vec<_> =
            files.iter().map(|inode| fs.archive(*inode, &*archive.store, archive.pool)).collect();
        let mut moves = stream::iter(moves).buffer_unordered(CONCURRENT_FILES);
        while let Some(outcome) = moves.next().await {
            match outcome {
                Ok(bytes) => {
                    ARCHIVED.with([]).inc_by(bytes);
                    self.is_index_stale.fetch_or(bytes > 0, Ordering::Relaxed);
                }
                // The file has been opened, changed or removed meanwhile.
                Err(ClientError::Metadata(MetadataError::Errno(_) | MetadataError::LocallyOwned { .. })) => {}
                Err(error @ ClientError::Unreadable(_)) => *unreadable = Some(error),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
