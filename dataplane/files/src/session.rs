//! Opening a volume for one task, and finding a path in it.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
    sync::Arc,
};

use anyhow::{Result, bail};
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::inode::Attr;

/// Opens a session that the caller must unmount. Its name is unique, so that it ends no other run of the same task.
pub async fn open(pool: &Arc<PoolClient>, volume: VolumeId, task: &str) -> Result<Arc<FileSystem>> {
    let options = Options { client: format!("{task}-{:x}", fastrand::u64(..)), journal: None };
    Ok(FileSystem::mount(pool.clone(), volume, options).await?)
}

/// Looks up a path that is counted from the volume's root. It follows no link.
pub async fn resolve(fs: &FileSystem, path: &Path) -> Result<Attr> {
    let mut attr = fs.attr(&mut Context::default(), InodeId::ROOT).await?;
    for component in path.components() {
        match component {
            Component::Normal(name) => {
                attr = fs.lookup(&mut Context::default(), attr.id, name.as_bytes()).await?
            }
            Component::ParentDir => bail!("write it without .."),
            _ => {}
        }
    }
    Ok(attr)
}

/// What an error about such a path is introduced with.
pub fn describe(path: &Path, volume: &str) -> String {
    format!("{}, counted from the root of the volume {volume}", path.display())
}
