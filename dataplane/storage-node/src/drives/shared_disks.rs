//! Network-attached disks, which several nodes may see.
//!
//! Two mounts of one file system would destroy it, so a node locks such a disk in the metadata, by its file system's
//! UUID, before it mounts it. A node that finds its lock taken over panics, which ends its mount. Blank disks have no
//! UUID, so nodes take turns to format them, under one lock for the whole pool.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{io, time::Duration};

use millrace_core::ids::PoolId;
use millrace_metadata::catalog::{
    Catalog,
    device_lock::{DeviceLock, Tenancy},
};
use millrace_target::{enrol, probe, select::Device};
use tokio::{task::spawn_blocking, time::sleep};
use uuid::Uuid;

/// The name of the lock under which blank disks are formatted.
const FORMATTING_LOCK: &str = "blank";
const TURN_INTERVAL: Duration = Duration::from_millis(200);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

async fn uuid_of(device: &Device) -> io::Result<Option<Uuid>> {
    let device = device.clone();
    spawn_blocking(move || probe::millrace_uuid(&device)).await?
}

/// Formats a network-attached disk if it is blank and wanted, while no other node formats any.
pub(super) async fn format_in_turn(
    catalog: &Catalog,
    node: &str,
    device: &Device,
    pool: PoolId,
) -> io::Result<()> {
    if !device.is_remote || device.unwanted_attachment.is_some() || uuid_of(device).await?.is_some() {
        return Ok(());
    }

    let turn = loop {
        match DeviceLock::take(catalog, FORMATTING_LOCK, node).await.map_err(io::Error::other)? {
            Ok(turn) => break turn,
            Err(_) => sleep(TURN_INTERVAL).await,
        }
    };
    let device = device.clone();
    let formatted = spawn_blocking(move || enrol::format_if_blank(&device, pool)).await;
    turn.release().await;
    formatted?
}

/// Locks a network-attached disk for this node, for as long as it is attached and the process runs. It fails if
/// another node uses the disk.
pub(crate) async fn reserve(catalog: &Catalog, node: &str, device: &Device) -> io::Result<()> {
    if !device.is_remote {
        return Ok(());
    }
    let Some(uuid) = uuid_of(device).await? else { return Ok(()) };
    match DeviceLock::take(catalog, &uuid.to_string(), node).await.map_err(io::Error::other)? {
        Ok(lock) => {
            tokio::spawn(keep_lock(lock, device.clone(), uuid));
            Ok(())
        }
        Err(other) => Err(io::Error::other(format!("the node {other} sees it too, and uses it"))),
    }
}

async fn until_detached(device: &Device, uuid: Uuid) {
    while device.sysfs.exists() {
        // A disk that cannot be read may still be mounted.
        let is_replaced = uuid_of(device).await.is_ok_and(|found| found != Some(uuid));
        if is_replaced {
            return;
        }
        sleep(RENEWAL_INTERVAL).await;
    }
}

async fn keep_renewing(lock: &mut DeviceLock, device: &Device) {
    loop {
        sleep(RENEWAL_INTERVAL).await;
        match lock.renew().await {
            Ok(Tenancy::Ours) | Err(_) => {}
            Ok(Tenancy::Superseded) => return,
            // The mount ends with the process.
            Ok(Tenancy::Theirs { node }) => {
                panic!("the node {node} has taken over {}", device.path.display())
            }
        }
    }
}

/// Renews the lock until the disk is detached. The two run side by side, since a disk that hangs is still mounted.
async fn keep_lock(mut lock: DeviceLock, device: Device, uuid: Uuid) {
    tokio::select! {
        () = until_detached(&device, uuid) => lock.release().await,
        () = keep_renewing(&mut lock, &device) => {}
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::Arc};

    use millrace_engine::embedded::Embedded;

    use super::*;

    #[tokio::test]
    async fn one_node_has_a_disk_that_two_see_until_it_is_detached_from_that_node() {
        let dir = tempfile::tempdir().unwrap();
        let catalog = Catalog::new(Arc::new(Embedded::open(&dir.path().join("db")).unwrap()));
        let mut superblock = [0; 4096];
        superblock[..4].copy_from_slice(b"XFSB");
        superblock[108..][..probe::XFS_LABEL.len()].copy_from_slice(probe::XFS_LABEL.as_bytes());
        fs::write(dir.path().join("disk"), superblock).unwrap();
        let [first, second] = ["a", "b"].map(|node| {
            fs::create_dir(dir.path().join(node)).unwrap();
            Device {
                path: "/dev/nvme1n1".into(),
                local_path: dir.path().join("disk"),
                sysfs: dir.path().join(node),
                size_bytes: 4096,
                is_remote: true,
                unwanted_attachment: None,
            }
        });
        reserve(&catalog, "a", &first).await.unwrap();
        let refusal = reserve(&catalog, "b", &second).await.unwrap_err();
        assert_eq!(refusal.to_string(), "the node a sees it too, and uses it");
        reserve(&catalog, "a", &first).await.unwrap();

        fs::remove_dir(&first.sysfs).unwrap();
        let taken = async {
            while reserve(&catalog, "b", &second).await.is_err() {
                sleep(TURN_INTERVAL).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(50), taken).await.unwrap();
        assert!(reserve(&catalog, "a", &first).await.is_err());
    }
}
