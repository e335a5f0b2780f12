//! Asking the backup drives for full backups of the metadata, at a pace that suits its size and its changes.
//!
//! A backup's log keeps it current. A new full copy only shortens the log, and replaces bytes that may have rotted.

use anyhow::Result;
use millrace_core::pool_map::PoolMap;
use tokio::time::{Instant, sleep};

use super::{Manager, POLL_INTERVAL};

/// The rest after a backup, as a multiple of how long it took. Large metadata is therefore backed up less often, and
/// takes about a twentieth of the time.
const REST_FACTOR: u32 = 20;
/// The longest rest, in backup intervals.
const MAX_REST_INTERVALS: u32 = 12;
/// How many backup intervals to wait for a backup that no drive has finished, before asking again.
const TIMEOUT_INTERVALS: u32 = 6;
/// After this many backup intervals a backup is made afresh, however little has changed.
const MAX_AGE_INTERVALS: u32 = 288;

impl Manager {
    /// Asks for a full backup, waits for it, and rests until the next is due.
    pub(super) async fn back_up(&self) -> Result<()> {
        if self.client.view().backup_drives().is_empty() {
            return Ok(());
        }
        if self.client.view().can_lose().is_some() {
            // Drives save the map, and so come to recognise any copy of the metadata from before now.
            let raise_map_epoch = |map: &mut PoolMap| {
                map.epoch += 1;
                Ok(())
            };
            self.catalog.update_map(raise_map_epoch).await?;
        }

        let interval = self.timing.backup_interval;
        let began = Instant::now();
        let serial = self.catalog.ask_for_backup().await?;
        while !self.is_on_every_backup_drive(serial) {
            sleep(POLL_INTERVAL).await;
            // A backup drive that keeps failing must not leave the others' copies to grow old.
            let timeout = if self.is_on_any_drive(serial) { interval } else { TIMEOUT_INTERVALS * interval };
            if began.elapsed() > timeout {
                return Ok(());
            }
        }

        sleep((REST_FACTOR * began.elapsed()).clamp(interval, MAX_REST_INTERVALS * interval)).await;
        while began.elapsed() < MAX_AGE_INTERVALS * interval
            && !self.client.view().activities().any(|drive| drive.has_long_log)
            // An orphan is deleted only after a later backup.
            && !self.catalog.has_orphans_since(serial).await?
        {
            sleep(interval / 4).await;
        }
        Ok(())
    }

    fn is_on_every_backup_drive(&self, serial: u64) -> bool {
        self.client.view().backup().is_some_and(|stamp| stamp.serial >= serial)
    }

    fn is_on_any_drive(&self, serial: u64) -> bool {
        self.client.view().activities().any(|drive| drive.backup.is_some_and(|stamp| stamp.serial >= serial))
    }
}
