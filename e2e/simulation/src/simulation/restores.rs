//! The backups on the drives, and metadata that is lost or put back and then restored from them.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use millrace_core::{blob::Blob, ids::DriveId, record};
use millrace_engine::{Writes, keys::is_of_move};
use millrace_metadata::catalog::barrier::is_unlogged;
use millrace_storage_node::{backup::format, restore};
use tokio::time::{Instant, sleep};

use super::{
    cluster::Cluster,
    disk::{Attached, Disk},
    settle,
    store::{Side, Store, kind},
    world::{Checker, World},
};

/// What a restore would load now, and the revision that this claims to be of.
async fn best_backup(disks: &[Arc<Disk>]) -> Option<(Writes, Side, usize)> {
    let mut found = Vec::new();
    for disk in disks {
        let files = Attached(disk.clone(), None);
        if let Ok(summary) = format::verify(&files).await {
            found.push((files, summary));
        }
    }
    let (files, summary) =
        found.into_iter().max_by_key(|(_, summary)| (summary.cut.barrier, summary.cut.serial))?;
    let pages: Vec<Writes> = format::pages(&files, &summary).try_collect().await.unwrap();
    let position = summary.position?;
    let found = |side: Side| Some((side, position.revision_in(side as u64)? as usize));
    let (side, revision) = found(Side::Origin).or(found(Side::Destination))?;
    Some((pages.into_iter().flatten().collect(), side, revision))
}

fn live(mut writes: Writes) -> Writes {
    writes.retain(|key, value| value.is_some() && !is_unlogged(key) && !is_of_move(key));
    writes
}

/// Checks the backup that a restore would choose at this instant.
pub async fn check_backup(world: &World, disks: &[Arc<Disk>]) {
    let Some((backup, side, revision)) = best_backup(disks).await else { return };
    let backup = live(backup);
    let then =
        world.store_of(side).history[..revision].iter().flat_map(|(_, writes)| writes.clone()).collect();
    if backup != live(then) {
        return world.violate(Checker::BackupsAreOneInstant, format!("it differs from revision {revision}"));
    }
    // What a disk freed before it died is no loss: if no shard is left, the others were away, and freed nothing.
    let is_dead =
        |id: &Option<DriveId>| disks.iter().any(|disk| Some(disk.id) == *id && *disk.is_dead.lock());
    for (_, value) in backup.iter().filter(|(key, _)| kind(key) == Some(b'b')) {
        // A whiteout reads as no blob.
        let Some(blob) = record::decode::<Option<Blob>>(value.as_ref().unwrap()).unwrap() else { continue };
        if world.freed.lock().get(&blob.id).is_some_and(|drives| !drives.iter().all(is_dead)) {
            world.violate(Checker::BackupsNameNothingFreed, format!("it names {}", blob.id));
        }
    }
}

/// Waits until `end`, and checks the backups meanwhile.
pub async fn watch_backups(cluster: &Cluster, end: Instant) {
    while Instant::now() < end {
        sleep(Duration::from_millis(900).min(end - Instant::now())).await;
        check_backup(&cluster.world, &cluster.disks).await;
    }
}

/// In a pool with no faults, a restore must have every change that is five seconds old.
async fn check_lag(cluster: &Cluster) {
    *cluster.world.is_calm.lock() = true;
    cluster.catalog.ask_for_backup().await.unwrap();
    sleep(Duration::from_secs(5)).await;
    let revision = best_backup(&cluster.disks).await;
    let present = cluster.world.store.lock().side;
    let revision = revision.filter(|(_, side, _)| *side == present).map_or(0, |(.., revision)| revision);
    let is_overdue = |(at, writes): &(Instant, Writes)| {
        at.elapsed() >= Duration::from_secs(5) && !writes.keys().all(|key| is_unlogged(key))
    };
    if cluster.world.store.lock().history[revision..].iter().any(is_overdue) {
        cluster.world.violate(Checker::BackupsKeepUp, format!("the best is of revision {revision}"));
    }
}

/// Empties the engine under the running nodes, or puts an earlier copy back, and restores the pool.
pub async fn lose_and_restore(cluster: &Cluster, earlier: Option<Store>) {
    let world = &cluster.world;
    check_lag(cluster).await;
    let pool = world.store.lock().map().pool;
    let present = world.store.lock().side;
    let earlier = earlier.filter(|store| store.side == present);
    let is_rollback = earlier.is_some();
    world.note(format!("FAULT the metadata is {}", if is_rollback { "put back" } else { "lost" }));
    let lost = world.store.lock().replace(earlier.unwrap_or_default());
    *world.lost_store.lock() = Some(lost);
    if is_rollback {
        settle(world, Checker::OldMetadataHalts, async || {
            cluster.catalog.halted().await.unwrap().is_none().then(|| "the pool runs on".into())
        })
        .await;
    }
    restore::direct(&cluster.catalog, pool.uuid, false, |_| ()).await.unwrap();
    *world.lost_store.lock() = None;
    cluster.catalog.reclaim().await.unwrap();
}
