//! Making a stopped pool's metadata again from the backups on its drives.
//!
//! The metadata is loaded into a draft, which gets its name only once it is whole. An interrupted restore can therefore
//! simply be run again.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use millrace_engine::embedded::Embedded;
use millrace_metadata::catalog::{Catalog, restore::Cut};
use millrace_storage_node::{
    config::Sources,
    restore::{Inventory, decide, find_labelled},
};
use millrace_target::folder::Folder;
use uuid::Uuid;

use crate::{shape::unmount_devices, state_dir::StateDir};

/// The pool that most of the drives belong to.
fn commonest_pool(mount_root: &Path) -> Option<Uuid> {
    // A device's mount point is named for its file system, whose UUID begins as the pool's does.
    let pool_of = |drive: fs::DirEntry| match Folder::identify(&drive.path()) {
        Ok(Some((pool, _))) => Some(pool.uuid),
        _ => drive.file_name().to_str()?.parse().ok(),
    };
    let pools: Vec<Uuid> =
        fs::read_dir(mount_root).into_iter().flatten().flatten().filter_map(pool_of).collect();
    pools.iter().max_by_key(|pool| pools.iter().filter(|other| other == pool).count()).copied()
}

/// Loads the best backup into a new engine at `draft`.
async fn load(sources: &Sources, pool: Uuid, incomplete: bool, draft: &Path) -> Result<Cut> {
    let inventory = Inventory::of("local", pool, find_labelled(sources, Vec::new(), pool).await?).await;
    let (choice, _) = decide(std::slice::from_ref(&inventory.offer), incomplete)?;
    let cut = choice.backup;

    let _ = fs::remove_file(draft);
    let engine = Arc::new(Embedded::open(draft)?);
    let catalog = Catalog::new(engine.clone());
    fs::set_permissions(draft, Permissions::from_mode(0o600))?;
    catalog.begin_restore(pool).await?;
    inventory.load(&catalog, &catalog.choose(pool, choice).await?).await?;
    engine.close()?;
    Ok(cut)
}

impl StateDir {
    /// Makes the metadata again from the best backup on the drives, and returns the instant that it has. With
    /// `incomplete`, it goes on even if more drives are absent than parity covers.
    pub async fn restore(&self, incomplete: bool) -> Result<Cut> {
        self.protection()?;
        ensure!(!self.is_running(), "the pool is running: stop it first");
        let _lock = self.lock().await?;
        let root = self.0.canonicalize()?;
        let shape = self.shape()?.context("the pool has gone")?;
        let database = root.join("metadata.redb");
        ensure!(
            !fs::metadata(&database).is_ok_and(|file| file.len() > 0),
            "{} exists, and a restore would replace it; if it is damaged or an old copy, move it away first",
            database.display()
        );

        let sources = shape.sources(&root)?;
        let pool = commonest_pool(&sources.mount_root).context("none of the pool's drives is there")?;
        let draft = database.with_extension("new");
        let loaded = load(&sources, pool, incomplete, &draft).await;
        if shape.folders() == 0 {
            unmount_devices(&sources.mount_root);
        }

        let cut = loaded?;
        fs::rename(draft, database)?;
        File::open(root)?.sync_all()?;
        Ok(cut)
    }
}
