//! Destroying a pool, one node at a time.
//!
//! # Before it deletes
//!
//! The sources must name the drive, and the drive itself must say that it is this pool's: a folder by the UUID in its
//! label, and a device by the half of the pool's UUID that is in its superblock. A drive that cannot be identified is
//! an error, and is not erased. The metadata is not consulted, so the caller must know that the pool is to be
//! destroyed, and must have stopped this node.
//!
//! What identifies a drive is erased last, so an interrupted erasure can be run again.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::path::Path;

use anyhow::{Context, Result};
use millrace_target::{enrol, folder::Folder, select::beneath};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::{backup, backup::files::Root, config::Sources};

/// Makes this pool's drives blank, and leaves all others as they are.
pub async fn drives(sources: Sources, pool: Uuid) -> Result<()> {
    for path in &sources.folders {
        erase_folder(&sources.host_root, path, pool).await?;
    }
    spawn_blocking(move || erase_devices(&sources, pool)).await?
}

async fn erase_folder(host_root: &Path, path: &Path, pool: Uuid) -> Result<()> {
    let root = beneath(host_root, path);
    let identity = Folder::identify(&root).with_context(|| cannot_erase(path))?;
    let is_ours = identity.is_some_and(|(owner, _)| owner.uuid == pool);
    if !is_ours {
        return Ok(());
    }

    backup::erase(&Root(root.clone())).await.with_context(|| cannot_erase(path))?;
    spawn_blocking(move || Folder::erase(&root)).await?.with_context(|| cannot_erase(path))?;
    tracing::info!(drive = %path.display(), "erased");
    Ok(())
}

fn erase_devices(sources: &Sources, pool: Uuid) -> Result<()> {
    for device in sources.devices.find(&sources.host_root) {
        let was_ours = enrol::erase_device(&device, pool).with_context(|| cannot_erase(&device.path))?;
        if was_ours {
            tracing::info!(drive = %device.path.display(), "erased");
        }
    }
    Ok(())
}

fn cannot_erase(path: &Path) -> String {
    format!("cannot erase {}", path.display())
}
