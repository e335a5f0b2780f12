//! Destroying a pool, one node at a time.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use anyhow::{Context, Result};
use millrace_target::{enrol, folder::Folder, select::beneath};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::{backup, backup::files::Root, config::Sources};

/// Makes this pool's drives blank, and leaves all others as they are.
pub async fn drives(sources: Sources, pool: Uuid) -> Result<()> {
    let failed = |path: &std::path::Path| format!("cannot erase {}", path.display());
    for path in &sources.folders {
        let root = beneath(&sources.host_root, path);
        if Folder::identify(&root).with_context(|| failed(path))?.is_some_and(|(owner, _)| owner.uuid == pool)
        {
            backup::erase(&Root(root.clone())).await.with_context(|| failed(path))?;
            spawn_blocking(move || Folder::erase(&root)).await?.with_context(|| failed(path))?;
            tracing::info!(drive = %path.display(), "erased");
        }
    }
    spawn_blocking(move || {
        for device in sources.devices.find(&sources.host_root) {
            if enrol::erase_device(&device, pool).with_context(|| failed(&device.path))? {
                tracing::info!(drive = %device.path.display(), "erased");
            }
        }
        Ok(())
    })
    .await?
}
