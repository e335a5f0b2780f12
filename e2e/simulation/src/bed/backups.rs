//! Making, awaiting and blocking the backups of a bed's metadata.

use std::{fs, path::PathBuf};

use millrace_core::ids::PoolId;

use super::Bed;
use crate::helpers::eventually;

impl Bed {
    pub async fn back_up(&self) {
        let serial = self.catalog.ask_for_backup().await.unwrap();
        eventually("it is backed up", async || {
            self.catalog.view().await.unwrap().backup().is_some_and(|stamp| stamp.serial >= serial)
        })
        .await;
    }

    pub async fn pool_id(&self) -> PoolId {
        self.catalog.map().await.unwrap().pool
    }

    pub async fn await_backups(&self) {
        let pool = self.pool_id().await;
        eventually("the backups are current", async || self.catalog.await_backups(pool).await.is_ok()).await;
    }

    /// Neither a log entry nor a new backup can be written on the first drive until these folders are removed.
    pub async fn block_backups(&self) -> [PathBuf; 2] {
        let obstacles = ["backup", "backup.new"].map(|name| self.drive(0).join(name));
        for path in &obstacles {
            eventually("the drive is blocked", async || {
                fs::create_dir(path).or_else(|_| fs::remove_file(path)).is_ok() && path.is_dir()
            })
            .await;
        }
        obstacles
    }
}
