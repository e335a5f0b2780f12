//! Waiting until the drives' backups have what has been committed.
//!
//! A blob may be freed only when no backup that a restore could choose still names it. Whoever is about to free one
//! raises the *barrier*, a counter. A drive that keeps a backup reads the barrier, logs every change up to then, and
//! reports that value in its witness. A restore prefers the backup with the highest barrier, so it needs no clock.

use std::time::Duration;

use millrace_core::ids::PoolId;
use millrace_engine::{Batch, decode};
use millrace_protocol::error::{Error, Result};
use tokio::time::{Instant, sleep};

use super::{Catalog, trust::Witness};
use crate::keys;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Whether a backup's log leaves the key out.
pub fn is_unlogged(key: &[u8]) -> bool {
    key.starts_with(keys::WITNESSES)
}

/// Whether a change to the key is only the barrier's own.
pub fn is_barrier(key: &[u8]) -> bool {
    key == keys::BARRIER
}

impl Catalog {
    pub async fn barrier(&self) -> Result<u64> {
        Ok(self.engine.record(keys::BARRIER).await?.unwrap_or(0))
    }

    /// Returns a value that the barrier reached only after this call began.
    pub async fn raise_barrier(&self) -> Result<u64> {
        let old = self.engine.get(keys::BARRIER).await?;
        let next = decode::<u64>(old.as_deref())?.unwrap_or(0) + 1;
        let mut batch = Batch::default();
        batch.guard(keys::BARRIER.to_vec(), old).guard(keys::RESTORE.to_vec(), None);
        batch.put(keys::BARRIER.to_vec(), &next);
        // If another has raised it meanwhile, that serves as well.
        self.engine.commit(batch).await?;
        Ok(next)
    }

    /// Returns once every change that was committed before this call is in the backup on each drive that keeps one.
    /// Those drives vouch for the metadata as they log it, so this never succeeds on an old copy.
    pub async fn await_backups(&self, pool: PoolId) -> Result<()> {
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut wanted = None;
        loop {
            let view = self.view().await?;
            if view.map.pool != pool {
                return Err(Error::Conflict("the engine now holds another pool".into()));
            }
            if !view.is_current() {
                return Err(Error::Unavailable("too few drives are up to vouch for the metadata".into()));
            }
            let barrier = match wanted {
                Some(barrier) => barrier,
                None => *wanted.insert(self.raise_barrier().await?),
            };
            let witnesses: Vec<_> = view.backup_drives().into_iter().map(keys::witness).collect();
            let mut is_secure = true;
            for stored in self.engine.get_many(&witnesses).await? {
                let witness = decode::<Witness>(stored.as_deref())?.unwrap_or_default();
                is_secure &= witness.barrier >= barrier;
            }
            if is_secure {
                return Ok(());
            }
            if Instant::now() > deadline {
                return Err(Error::Unavailable("the backups on the drives are not current yet".into()));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
