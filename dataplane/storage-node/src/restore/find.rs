//! Finding a pool's drives on this node by their labels, with no pool map.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use millrace_core::ids::DriveId;
use millrace_metadata::catalog::{Catalog, restore::is_same_pool};
use millrace_target::{
    enrol,
    folder::Folder,
    select::{Device, beneath},
};
use uuid::Uuid;

use crate::{
    backup::files::{Files, Root},
    config::{Config, Hardware, Sources},
    drives::shared_disks,
};

/// One of a pool's drives, which has not been opened for shards.
pub struct Found {
    pub(super) drive: DriveId,
    /// The incarnation in the drive's label, or zero if it has no label.
    pub(super) incarnation: u32,
    pub(super) files: Arc<dyn Files>,
}

/// The pool's drives on this node, without the network-attached disks that another node uses.
pub(crate) async fn find_drives(
    catalog: &Catalog,
    hardware: &Hardware,
    config: &Config,
    pool: Uuid,
) -> Result<Vec<Found>> {
    let mut devices = Vec::new();
    if !config.sources.devices.is_empty() {
        for device in config.sources.find_devices().await? {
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

/// The pool's drives among these devices and the sources' folders. It mounts the pool's devices, and changes nothing.
#[cfg_attr(
    not(test),
    expect(clippy::disallowed_methods, reason = "the simulation has no real device or folder to look for")
)]
pub async fn find_labelled(sources: &Sources, devices: Vec<Device>, pool: Uuid) -> Result<Vec<Found>> {
    let folders: Vec<PathBuf> = sources.all_folders().map(|path| beneath(&sources.host_root, path)).collect();
    if devices.is_empty() && folders.is_empty() {
        return Ok(Vec::new());
    }

    let mount_root = sources.mount_root.clone();
    let find = move || {
        let mount = |device: &Device| enrol::existing_device(device, pool, &mount_root).ok().flatten();
        let roots = folders.into_iter().chain(devices.iter().filter_map(mount));
        roots.filter_map(|root| identify(root, pool)).collect()
    };
    Ok(tokio::task::spawn_blocking(find).await?)
}

/// The drive at `root`, if its label can be read and names the pool.
fn identify(root: PathBuf, pool: Uuid) -> Option<Found> {
    let (served, drive) = Folder::identify(&root).ok().flatten()?;
    if !is_same_pool(served.uuid, pool) {
        return None;
    }
    Some(Found { drive, incarnation: served.incarnation, files: Arc::new(Root(root)) })
}
