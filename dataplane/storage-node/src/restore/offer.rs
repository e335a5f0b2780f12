//! A storage node's part in a restore: offering what its drives have, and loading its backup if that is chosen.

use std::{io, sync::Arc};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use millrace_core::pool_map::PoolMap;
use millrace_metadata::catalog::{
    Catalog,
    restore::{Offer, Restore, is_same_pool},
};
use millrace_protocol::error::Error;
use uuid::Uuid;

use super::find::{Found, find_drives};
use crate::{
    backup,
    backup::{files::Files, format, format::Summary},
    config::{Config, Hardware},
};

/// What a node's drives have of a pool: its offer to a restore, and the best of its backups.
pub struct Inventory {
    pool: Uuid,
    pub offer: Offer,
    best: Option<Backup>,
}

/// A backup that has been verified, and the drive that has it.
struct Backup {
    files: Arc<dyn Files>,
    summary: Summary,
}

impl Inventory {
    /// Reads every backup on these drives through, to see which can be restored.
    pub async fn of(node: &str, pool: Uuid, drives: Vec<Found>) -> Self {
        let mut offer = Offer { node: node.into(), ..Offer::default() };
        let mut best = None;
        let mut maps = Vec::new();
        for Found { drive, incarnation, files } in drives {
            offer.drives.push(drive);
            offer.incarnation = offer.incarnation.max(incarnation);
            if let Ok(map) = backup::saved_map(&*files).await {
                maps.push(map);
            }

            match format::verify(&*files).await {
                Ok(mut summary) => {
                    // The backup may be a moment newer than any saved map.
                    maps.extend(summary.map.take());
                    if Some(summary.cut) > offer.backup {
                        offer.backup = Some(summary.cut);
                        best = Some(Backup { files, summary });
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    tracing::warn!(%drive, %error, "passed over a backup");
                    offer.damaged.push(drive);
                }
            }
        }

        offer.map =
            maps.into_iter().filter(|map| is_same_pool(map.pool.uuid, pool)).max_by_key(PoolMap::edition);
        if let Some(map) = &offer.map {
            offer.incarnation = offer.incarnation.max(map.pool.incarnation);
            offer.edition = Some(map.edition());
        }
        Self { pool, offer, best }
    }

    /// Loads the node's best backup into the engine, which ends the restore.
    pub async fn load(&self, catalog: &Catalog, restore: &Restore) -> Result<()> {
        let Backup { files, summary } = self.best.as_ref().context("this node has no backup")?;
        let pages = format::pages(&**files, summary).map_err(|error| Error::Damaged(error.to_string()));
        Ok(catalog.load(restore, pages).await?)
    }
}

/// Does one round of a storage node's part in a restore, if one is under way. `known` keeps what the drives were
/// found to have, so that each round need not read the backups again.
pub async fn take_part(
    catalog: &Catalog,
    hardware: &Hardware,
    config: &Config,
    known: &mut Option<Inventory>,
) -> Result<()> {
    let Some(restore) = catalog.restore().await?.filter(|restore| restore.is_open) else { return Ok(()) };
    let node = &config.node;

    // A restore that starts over has no offers, and drives may have been brought back for it.
    let has_offered = restore.choice.is_some() || catalog.has_offered(node).await?;
    let inventory = match known.take().filter(|known| known.pool == restore.pool && has_offered) {
        Some(earlier) => known.insert(earlier),
        None => {
            let drives = find_drives(catalog, hardware, config, restore.pool).await?;
            known.insert(Inventory::of(node, restore.pool, drives).await)
        }
    };

    match &restore.choice {
        None if has_offered => Ok(()),
        None => Ok(catalog.offer(&restore, &inventory.offer).await?),
        Some(choice) if choice.node == *node => inventory.load(catalog, &restore).await,
        Some(_) => Ok(()),
    }
}
