//! Checking every file of a pool against its drives.

use std::sync::Arc;

use anyhow::{Result, ensure};
use millrace_client::{
    fs::{Checked, Finding},
    pool::PoolClient,
};

use crate::session;

/// What a check reports as it goes.
pub trait Observer {
    /// A file or a folder is not whole.
    fn found(&self, volume: &str, path: &str, finding: &Finding);
    /// A volume is done. An error ends the check.
    fn checked(&self, volume: &str, checked: &Checked) -> Result<()>;
}

/// The files of a whole pool that could not be read.
#[derive(Default)]
pub struct Damage {
    /// Files with bytes that the drives have lost.
    unreadable: u64,
    /// Files that could not be checked, and may be whole.
    unreachable: u64,
}

impl Damage {
    /// Whether every file could be read. Only then may unknown shards be given up, since a file may need them.
    pub fn is_none(&self) -> bool {
        self.unreadable == 0 && self.unreachable == 0
    }

    /// Fails if there is any, and says what to do about it.
    pub fn ensure_none(&self) -> Result<()> {
        let Self { unreadable, unreachable } = *self;
        let mut advice = Vec::new();
        if unreadable > 0 {
            advice.push(format!(
                "files that cannot be read: {unreadable}. If `millrace status` shows drives that are down, \
                 bring them back; otherwise the data is gone, and the files marked UNREADABLE can only be \
                 deleted"
            ));
        }
        if unreachable > 0 {
            advice.push(format!(
                "files that could not be checked, and may be whole: {unreachable}. Do not delete them: \
                 bring back the drive or node that is named, or mend the archive's settings, and check again"
            ));
        }
        ensure!(advice.is_empty(), advice.join("\n"));
        Ok(())
    }
}

/// Checks each volume that is not in the trash, one at a time. The drives are asked to repair what they can.
pub async fn check(pool: &Arc<PoolClient>, observer: &impl Observer) -> Result<Damage> {
    let mut damage = Damage::default();
    for listed in pool.metadata.volumes().await? {
        let name = &listed.volume.spec.name;
        let fs = session::open(pool, listed.volume.id, "fsck").await?;
        let checked = fs.check(|path, finding| observer.found(name, path, finding)).await;
        fs.unmount().await?;

        let checked = checked?;
        observer.checked(name, &checked)?;
        damage.unreadable += checked.unreadable;
        damage.unreachable += checked.unreachable;
    }
    Ok(damage)
}
