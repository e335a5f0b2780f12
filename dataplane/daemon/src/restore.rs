//! Bringing a pool back from the backups on its drives. `millrace_meta::restore` describes the steps.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use millrace_core::pool_map::PoolMap;
use millrace_meta::{
    catalog::Catalog,
    error::Error,
    restore::{Choice, Offer, Restore, map_in},
    view::Stamp,
};
use millrace_target::{claim, folder::Folder, select::beneath};
use tokio::{task::spawn_blocking, time::Instant};
use uuid::Uuid;

use crate::{archive, drives::Sources, storage::persist};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long drives that the pool needs are waited for.
const GATHERING: Duration = Duration::from_secs(120);

/// What a node has, and the drive with its best backup.
pub(crate) struct Holdings {
    pub offer: Offer,
    backup_root: Option<PathBuf>,
}

impl Holdings {
    /// Mounts the pool's devices, and changes nothing.
    pub async fn gather(node: &str, sources: &Sources, pool: Uuid) -> Result<Self> {
        let (sources, mut holdings) = (
            sources.clone(),
            Self { offer: Offer { node: node.into(), ..Offer::default() }, backup_root: None },
        );
        let gather = move || {
            let Sources { devices, mount_root, folders, labelled_folders, host_root } = sources;
            let folders = folders.iter().chain(&labelled_folders).map(|path| beneath(&host_root, path));
            let devices = devices
                .find(&host_root)
                .into_iter()
                .filter_map(|device| claim::existing_device(&device, pool, &mount_root).ok()?);
            folders.chain(devices).for_each(|root| holdings.add(&root, pool));
            holdings
        };
        Ok(spawn_blocking(gather).await?)
    }

    fn add(&mut self, root: &Path, pool: Uuid) {
        let Ok(Some((served, drive))) = Folder::identify(root) else { return };
        // A device shows only the first half of its pool's UUID, so that is all a user may know.
        if served.uuid.as_u64_pair().0 != pool.as_u64_pair().0 {
            return;
        }
        let offer = &mut self.offer;
        offer.drives.push(drive);
        offer.incarnation = offer.incarnation.max(served.incarnation);
        // The backup may be a moment newer than any saved map.
        let pages = archive::backup(root).into_iter().flat_map(|(_, pages)| pages.flatten());
        let maps = archive::map(root).into_iter().chain(pages.filter_map(|page| map_in(&page)).take(1));
        offer.map = offer
            .map
            .take()
            .into_iter()
            .chain(maps.filter(|map| map.pool.uuid == served.uuid))
            .max_by_key(PoolMap::edition);
        match archive::verify(root) {
            Ok(stamp) if Some(stamp) > offer.backup => {
                (offer.backup, self.backup_root) = (Some(stamp), Some(root.into()))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!(drive = %root.display(), %error, "passed over a backup")
            }
            _ => {}
        }
    }

    pub async fn load(&self, catalog: &Catalog, restore: &Restore) -> Result<()> {
        let (_, pages) = archive::backup(self.backup_root.as_ref().context("this node has no backup")?)?;
        Ok(catalog
            .load(restore, pages.map(|page| page.map_err(|error| Error::Damaged(error.to_string()))))
            .await?)
    }
}

/// Returns once the engine has a pool or a restore has begun. A new pool made meanwhile would claim blank drives.
pub async fn await_metadata(catalog: &Catalog, pool: &str) -> Result<()> {
    // In this order, since a restore ends by putting the pool in its own place.
    let is_there = async || Ok(catalog.restore().await?.is_some() || catalog.find_map().await?.is_some());
    while !persist("open the pool", is_there).await? {
        tracing::warn!("the metadata is empty; waiting for `millrace restore --pool {pool}`");
        tokio::time::sleep(2 * POLL_INTERVAL).await;
    }
    Ok(())
}

/// One round of a storage node's part, while the engine has no pool.
pub(crate) async fn stand_by(
    catalog: &Catalog,
    node: &str,
    sources: &Sources,
    known: &mut Option<(Uuid, Holdings)>,
) -> Result<()> {
    let Some(restore) = catalog.restore().await? else { return Ok(()) };
    // A restore that starts over has no offers, and drives may have been brought back for it.
    let has_offered =
        restore.choice.is_some() || catalog.offers().await?.iter().any(|offer| offer.node == node);
    let holdings = match known.take().filter(|(pool, _)| *pool == restore.pool && has_offered) {
        Some(earlier) => &known.insert(earlier).1,
        None => &known.insert((restore.pool, Holdings::gather(node, sources, restore.pool).await?)).1,
    };
    match &restore.choice {
        None => catalog.offer(&restore, &holdings.offer).await?,
        Some(choice) if choice.node == node => holdings.load(catalog, &restore).await?,
        Some(_) => {}
    }
    tokio::time::sleep(POLL_INTERVAL).await;
    Ok(())
}

/// The choice, and the drives that the pool needs and no node offers.
pub(crate) fn decide(offers: &[Offer], incomplete: bool) -> Result<(Choice, Vec<String>)> {
    let choice = Choice::among(offers).context("none of the drives that are here has a whole backup of metadata, which only `parity + 1` of them keep: bring back any that are absent")?;
    let map = &choice.map;
    let is_offered = |id| {
        map.target(id).is_some_and(|target| offers.iter().any(|offer| offer.drives.contains(&target.drive)))
    };
    let needed =
        map.targets.iter().filter(|target| map.groups.iter().any(|group| group.targets.contains(&target.id)));
    let absent: Vec<String> = needed
        .filter(|target| !is_offered(target.id))
        .map(|target| format!("{}:{}", target.node, target.path))
        .collect();
    ensure!(
        incomplete || map.can_lose(&Vec::from_iter(map.protections()), is_offered) >= Some(0),
        "more drives are absent than parity covers ({}): bring them back, or give --incomplete to restore what can be read without them",
        absent.join(", ")
    );
    Ok((choice, absent))
}

/// Directs a cluster's restore, and returns the backup that it used.
pub async fn direct(catalog: &Catalog, pool: Uuid, incomplete: bool, say: impl Fn(&str)) -> Result<Stamp> {
    persist("begin the restore", async || Ok(catalog.begin_restore(pool).await?)).await?;
    say("waiting for the storage pods to look at their drives");
    let began = Instant::now();
    let choice = loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let offers = persist("read the offers", async || Ok(catalog.offers().await?)).await?;
        match decide(&offers, incomplete) {
            Ok((choice, absent)) if absent.is_empty() || began.elapsed() > GATHERING => break choice,
            Err(error) if began.elapsed() > GATHERING => {
                bail!("{error}; the storage pods wait for this command to be run again")
            }
            _ => {}
        }
    };
    say(&format!("loading the backup on {}", choice.node));
    let stamp = choice.backup;
    catalog.choose(pool, choice).await.context("run this command again")?;
    while persist("follow the restore", async || Ok(catalog.find_map().await?)).await?.is_none() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(stamp)
}
