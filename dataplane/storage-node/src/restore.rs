//! Bringing a pool back from the backups on its drives. `millrace_metadata::catalog::restore` describes the steps.
#![cfg_attr(
    not(test),
    expect(clippy::disallowed_methods, reason = "the simulation has no real device to look for")
)]

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use millrace_client::persist::persist;
use millrace_core::{
    clock::unix_seconds,
    ids::DriveId,
    pool_map::{PoolMap, Target},
};
use millrace_metadata::catalog::{
    Catalog,
    restore::{Choice, Cut, Offer, Restore, is_same_pool},
};
use millrace_protocol::error::Error;
use millrace_target::{
    enrol,
    folder::Folder,
    select::{Device, beneath},
};
use tokio::{task::spawn_blocking, time::Instant};
use uuid::Uuid;

use crate::{
    backup,
    backup::{
        files::{Files, Root},
        format,
        format::Summary,
    },
    config::{Config, Hardware, Sources},
    shared_disks,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long drives that the pool needs are waited for.
const GATHERING: Duration = Duration::from_secs(120);

/// One of a pool's drives, which has not been opened for shards.
pub struct Found {
    drive: DriveId,
    /// As its label has it, or zero if it has no label.
    incarnation: u32,
    files: Arc<dyn Files>,
}

/// The pool's drives among these devices and the sources' folders. It mounts the pool's devices, and changes nothing.
pub async fn find_labelled(sources: &Sources, devices: Vec<Device>, pool: Uuid) -> Result<Vec<Found>> {
    let Sources { mount_root, folders, labelled_folders, host_root, .. } = sources.clone();
    if devices.is_empty() && folders.is_empty() && labelled_folders.is_empty() {
        return Ok(Vec::new());
    }
    let find = move || {
        let folders = folders.iter().chain(&labelled_folders).map(|path| beneath(&host_root, path));
        let devices = devices.into_iter();
        let devices = devices.filter_map(|device| enrol::existing_device(&device, pool, &mount_root).ok()?);
        let identify = |root: std::path::PathBuf| {
            let (served, drive) = Folder::identify(&root).ok()??;
            let found = Found { drive, incarnation: served.incarnation, files: Arc::new(Root(root)) };
            is_same_pool(served.uuid, pool).then_some(found)
        };
        folders.chain(devices).filter_map(identify).collect()
    };
    Ok(spawn_blocking(find).await?)
}

pub(crate) async fn find_drives(
    catalog: &Catalog,
    hardware: &Hardware,
    config: &Config,
    pool: Uuid,
) -> Result<Vec<Found>> {
    let Sources { devices: selector, host_root, .. } = config.sources.clone();
    let mut devices = Vec::new();
    if !selector.is_empty() {
        for device in spawn_blocking(move || selector.find(&host_root)).await? {
            if shared_disks::reserve(catalog, &config.node, &device).await.is_ok() {
                devices.push(device);
            }
        }
    }
    let mut found = find_labelled(&config.sources, devices, pool).await?;
    for (_, opened) in &hardware.drives {
        if opened.drive.probe().await.is_ok() {
            found.push(Found { drive: opened.drive.id(), incarnation: 0, files: opened.files.clone() });
        }
    }
    Ok(found)
}

/// What a node has of a pool, and the drive with its best backup.
pub struct Holdings {
    pool: Uuid,
    pub offer: Offer,
    best: Option<(Arc<dyn Files>, Summary)>,
}

impl Holdings {
    pub async fn of(node: &str, pool: Uuid, drives: Vec<Found>) -> Self {
        let mut offer = Offer { node: node.into(), ..Offer::default() };
        let mut best = None;
        let mut maps = Vec::new();
        for Found { drive, incarnation, files } in drives {
            offer.drives.push(drive);
            offer.incarnation = offer.incarnation.max(incarnation);
            maps.extend(backup::saved_map(&*files).await);
            match format::verify(&*files).await {
                Ok(mut summary) => {
                    // The backup may be a moment newer than any saved map.
                    maps.extend(summary.map.take());
                    if Some(summary.cut) > offer.backup {
                        offer.backup = Some(summary.cut);
                        best = Some((files, summary));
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
        offer.incarnation = offer.incarnation.max(offer.map.as_ref().map_or(0, |map| map.pool.incarnation));
        Self { pool, offer, best }
    }

    pub async fn load(&self, catalog: &Catalog, restore: &Restore) -> Result<()> {
        let (files, summary) = self.best.as_ref().context("this node has no backup")?;
        let pages = format::pages(&**files, summary).map_err(|error| Error::Damaged(error.to_string()));
        Ok(catalog.load(restore, pages).await?)
    }
}

/// One round of a storage node's part in a restore, if one is under way.
pub async fn take_part(
    catalog: &Catalog,
    hardware: &Hardware,
    config: &Config,
    known: &mut Option<Holdings>,
) -> Result<()> {
    let Some(restore) = catalog.restore().await? else { return Ok(()) };
    let node = &config.node;
    // A restore that starts over has no offers, and drives may have been brought back for it.
    let has_offered =
        restore.choice.is_some() || catalog.offers().await?.iter().any(|offer| offer.node == *node);
    let holdings = match known.take().filter(|known| known.pool == restore.pool && has_offered) {
        Some(earlier) => known.insert(earlier),
        None => {
            let drives = find_drives(catalog, hardware, config, restore.pool).await?;
            known.insert(Holdings::of(node, restore.pool, drives).await)
        }
    };
    match &restore.choice {
        None => Ok(catalog.offer(&restore, &holdings.offer).await?),
        Some(choice) if choice.node == *node => holdings.load(catalog, &restore).await,
        Some(_) => Ok(()),
    }
}

/// Reads a pool's id: a whole UUID, or its first half, which is all that a block device shows.
pub fn parse_pool(text: &str) -> Result<Uuid, &'static str> {
    let digits = text.trim().replace('-', "");
    let parsed = Uuid::try_parse(&format!("{digits:0<32}")).ok().filter(|_| digits.len() >= 16);
    parsed.ok_or("give the pool's UUID, or at least its first 16 digits, as the StorageCluster's Ready condition shows it")
}

/// The choice, and the drives that the pool needs and no node offers.
pub fn decide(offers: &[Offer], incomplete: bool) -> Result<(Choice, Vec<String>)> {
    let choice = Choice::among(offers).context("none of the drives that are here has a whole backup of metadata, which only `parity + 1` of them keep: bring back any that are absent")?;
    let map = &choice.map;
    let is_offered = |id| {
        map.target(id).is_some_and(|target| offers.iter().any(|offer| offer.drives.contains(&target.drive)))
    };
    let needed =
        map.targets.iter().filter(|target| map.groups.iter().any(|group| group.targets.contains(&target.id)));
    let absent: Vec<&Target> = needed.filter(|target| !is_offered(target.id)).collect();
    if !incomplete {
        ensure_current(&choice, offers, &absent)?;
        ensure!(
            map.can_lose(&Vec::from_iter(map.protections()), is_offered) >= Some(0),
            "more drives are absent than parity covers ({}): bring them back, or give --incomplete to restore what can be read without them",
            names(&absent).join(", ")
        );
    }
    let absent = names(&absent);
    Ok((choice, absent))
}

/// Fails if every current backup may be out of reach. A drive that once kept the backup still has it, as it was then.
fn ensure_current(choice: &Choice, offers: &[Offer], absent: &[&Target]) -> Result<()> {
    let is_damaged = |target: &&Target| offers.iter().any(|offer| offer.damaged.contains(&target.drive));
    let unread: Vec<&Target> =
        choice.map.targets.iter().filter(is_damaged).chain(absent.iter().copied()).collect();
    let domains: BTreeSet<&String> = unread.iter().map(|target| &target.domain).collect();
    let parity = choice.map.groups.iter().map(|group| usize::from(group.protection.parity())).min();
    ensure!(
        domains.len() <= parity.unwrap_or(0),
        "more drives are absent, or have a damaged backup, than parity covers ({}). They may have every current backup, \
         and the best other one is {} s old: bring them back, or give --incomplete to restore that one without them",
        names(&unread).join(", "),
        unix_seconds().saturating_sub(choice.backup.unix_s)
    );
    Ok(())
}

fn names(drives: &[&Target]) -> Vec<String> {
    drives.iter().map(|target| format!("{}:{}", target.node, target.path)).collect()
}

/// Directs a cluster's restore, and returns the instant that it restored.
pub async fn direct(catalog: &Catalog, pool: Uuid, incomplete: bool, say: impl Fn(&str)) -> Result<Cut> {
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
