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

use super::files::{Files, read_single, write_single};

pub const FILE: &str = "witness";
pub const OLD_METADATA: &str = "the metadata is an old copy: the drives have served later metadata";

#[derive(Serialize, Deserialize)]
struct Saved {
    incarnation: u32,
    count: u64,
}

/// Zero if the drive has none for this incarnation. A lost count can only make the drive look old.
pub async fn saved_count(files: &dyn Files, pool: PoolId) -> u64 {
    let saved: io::Result<Saved> = read_single(files, FILE).await;
    saved.ok().filter(|saved| saved.incarnation == pool.incarnation).map_or(0, |saved| saved.count)
}

pub struct Vouching {
    catalog: Catalog,
    pool: PoolId,
    target: TargetId,
    files: Arc<dyn Files>,
    /// What the drive is known to hold.
    count: u64,
    /// What the next `advance` tells the metadata, besides the count.
    pub barrier: u64,
    pub is_unverified: bool,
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
            // So that the metadata's count does not fall below that of the drive's later self.
            vouching.count = known.count;
        }
        // Twice, since a difference of one could be a crash.
        vouching.advance().await?;
        vouching.advance().await?;
        Ok(vouching)
    }

    /// Halts the pool, and fails, if the metadata has gone back in time.
    pub async fn check(&self) -> Result<StoredWitness> {
        let stored = self.catalog.witness(self.pool, self.target).await?;
        if stored.witness.against(self.count) == Testimony::OldMetadata {
            self.catalog.halt(self.pool, OLD_METADATA).await?;
            bail!(Error::Unavailable(OLD_METADATA.into()));
        }
        Ok(stored)
    }

    /// Marks this instant in both, so that a copy of either from before it is recognised.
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
