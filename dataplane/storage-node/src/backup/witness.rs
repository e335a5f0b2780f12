//! A drive's side of [`millrace_metadata::catalog::trust`]: keeping its count, and comparing that with the metadata's.

use std::{io, sync::Arc};

use anyhow::{Result, bail, ensure};
use millrace_core::ids::{PoolId, TargetId};
use millrace_metadata::catalog::{
    Catalog,
    queues::Scrub,
    trust::{StoredWitness, Testimony, Witness},
};
use millrace_protocol::error::Error;
use serde::{Deserialize, Serialize};

use super::{
    files::Files,
    framing::{read_single, write_single},
};

pub(super) const FILE: &str = "witness";
/// The cause that is recorded when a drive halts the pool.
pub(crate) const OLD_METADATA: &str = "the metadata is an old copy: the drives have served later metadata";

/// The contents of the drive's file.
#[derive(Serialize, Deserialize)]
struct Saved {
    incarnation: u32,
    count: u64,
}

/// The drive's count, or zero if it has none for this incarnation. A lost count can only make the drive look old.
pub async fn saved_count(files: &dyn Files, pool: PoolId) -> u64 {
    let saved: io::Result<Saved> = read_single(files, FILE).await;
    saved.ok().filter(|saved| saved.incarnation == pool.incarnation).map_or(0, |saved| saved.count)
}

/// One drive's witness, by which the drive vouches that the metadata is current.
pub struct Vouching {
    catalog: Catalog,
    pool: PoolId,
    target: TargetId,
    files: Arc<dyn Files>,
    /// The count that the drive is known to have.
    count: u64,
    /// The barrier that the next `advance` reports as logged.
    pub(super) barrier: u64,
    /// Whether the drive is an old copy of itself that has not been scrubbed yet. The next `advance` reports this
    /// too.
    pub(crate) is_unverified: bool,
}

impl Vouching {
    /// Compares a drive with the metadata before it serves. An old drive is marked to be scrubbed.
    pub async fn admit(
        catalog: Catalog,
        pool: PoolId,
        target: TargetId,
        files: Arc<dyn Files>,
    ) -> Result<Self> {
        let count = saved_count(&*files, pool).await;
        let mut vouching = Self { catalog, pool, target, files, count, barrier: 0, is_unverified: false };
        let known = vouching.check().await?.witness;
        vouching.is_unverified = known.is_unverified;

        if known.against(count) == Testimony::OldDrive {
            tracing::warn!(%target, "the drive is an old copy of itself, and will be scrubbed");
            vouching.catalog.set_scrub(target, Scrub::START).await?;
            vouching.is_unverified = true;
            // The metadata's count must not fall below that of the drive's later self.
            vouching.count = known.count;
        }

        // It advances twice, since a difference of one could be a crash.
        vouching.advance().await?;
        vouching.advance().await?;
        Ok(vouching)
    }

    /// Reads the metadata's side of the witness. It halts the pool, and fails, if the metadata has gone back in
    /// time.
    pub async fn check(&self) -> Result<StoredWitness> {
        let stored = self.catalog.witness(self.pool, self.target).await?;
        if stored.witness.against(self.count) == Testimony::OldMetadata {
            self.catalog.halt(self.pool, OLD_METADATA).await?;
            bail!(Error::Unavailable(OLD_METADATA.into()));
        }
        Ok(stored)
    }

    /// Raises the count in the metadata and then on the drive, so that a copy of either from before now is
    /// recognised.
    pub async fn advance(&mut self) -> Result<()> {
        let stored = self.check().await?;
        // Another copy of the drive is in use. Lowering the metadata's count would have that one halt the pool.
        ensure!(
            stored.witness.against(self.count) == Testimony::Agrees,
            "the drive is an old copy of itself"
        );

        let count = self.count + 1;
        let witness = Witness { count, barrier: self.barrier, is_unverified: self.is_unverified };
        self.catalog.set_witness(self.target, stored, &witness).await?;

        // A full drive must still serve.
        match write_single(&*self.files, FILE, &Saved { incarnation: self.pool.incarnation, count }).await {
            Ok(()) => self.count = count,
            Err(error) => tracing::debug!(target = %self.target, %error, "cannot save the drive's count"),
        }
        Ok(())
    }
}
