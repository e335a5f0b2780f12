//! Checking that the archive still has every object that a file needs.
//!
//! Reading whole objects would cost as much as recalling them, so the scrub samples two frames of each. It only reports
//! damage, since the pool has no other copy to repair from.

use std::{io, time::Duration};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use millrace_core::{blob::Blob, clock::unix_seconds, frames, ids::VolumeId};
use millrace_metadata::archive::{Archive, Scrubbed};
use millrace_protocol::volume::VolumeInfo;

use super::archiver::{Archiver, CONCURRENT_REQUESTS};

/// The longest time between scrubs while any object is damaged.
const DAMAGED_INTERVAL: Duration = Duration::from_hours(1);

impl Archiver<'_> {
    /// Scrubs the archive once in each scrub interval, and records the first volume that has damage.
    pub async fn scrub_if_due(&self) -> Result<()> {
        let Some(archive) = self.archive_in_use().await? else { return Ok(()) };
        let last = self.catalog.archive_scrub().await?;
        let interval = self.timing.scrub_interval;
        let interval = if last.damage.is_some() { interval.min(DAMAGED_INTERVAL) } else { interval };
        if unix_seconds() < last.unix_s + interval.as_secs() {
            return Ok(());
        }
        // At a wrong URL, every object would look lost.
        archive.check(self.catalog).await?;

        let mut damage = None;
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            let count = self.count_damaged(archive, volume.id).await?;
            if count > 0 && damage.is_none() {
                damage = Some(format!(
                    "{count} objects of the volume {} are missing or damaged, and `millrace fsck` names \
                     files that lack theirs: put the objects back, from the bucket's versions or a replica",
                    volume.spec.name
                ));
            }
        }
        self.catalog.set_archive_scrub(&Scrubbed { unix_s: unix_seconds(), damage }).await?;
        Ok(())
    }

    async fn count_damaged(&self, archive: &Archive, volume: VolumeId) -> Result<usize> {
        let mut count = 0;
        let mut after = None;
        while let page @ [.., last] = &self.catalog.blobs_of(volume, after).await?[..] {
            let checks: Vec<_> =
                page.iter().filter(|blob| blob.is_archived()).map(|blob| is_sound(archive, blob)).collect();
            let verdicts: Vec<bool> =
                stream::iter(checks).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await?;
            count += verdicts.iter().filter(|is_sound| !**is_sound).count();
            after = Some(last.id);
        }
        Ok(count)
    }
}

/// Verifies an object's last frame, which shows that it is not cut short, and one more frame at random.
async fn is_sound(archive: &Archive, blob: &Blob) -> io::Result<bool> {
    for offset in [blob.len - 1, fastrand::u64(..blob.len)] {
        let range = offset..offset + 1;
        let span = frames::span(blob.len, &range);
        let stored = match archive.store.get(&archive.key(blob.id), span.start, span.end - span.start).await {
            Ok(stored) => stored,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(error),
        };
        if frames::decode(blob.id, &range, &stored).is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}
