//! Which drives have a file's shards. The JSON field names are an interface.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use millrace_admin::volumes;
use millrace_client::{
    fs::{FileSystem, TargetBytes},
    pool::PoolClient,
};
use millrace_protocol::volume::Volume;
use serde::{Deserialize, Serialize};

use crate::session;

/// How one file is stored.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub volume: String,
    pub bytes: u64,
    pub extents: u64,
    pub stripes: usize,
    #[serde(default)]
    pub archived_bytes: u64,
    pub protection: String,
    /// The size of one cell.
    pub stripe_size: u32,
    pub drives: Vec<DriveUsage>,
}

/// What one drive has of the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriveUsage {
    pub node: String,
    pub path: String,
    pub is_up: bool,
    pub data_bytes: u64,
    pub parity_bytes: u64,
}

async fn layout(pool: &PoolClient, fs: &FileSystem, volume: &Volume, path: &Path) -> Result<Layout> {
    let attr = session::resolve(fs, path).await?;
    ensure!(attr.is_file(), "only a regular file has stripes");
    ensure!(
        !attr.ownership.exists(),
        "it is still in a node's local tier: `millrace wait` says when it is in the pool"
    );

    let found = fs.locate(attr.id).await?;
    let view = pool.view();
    let drives = found.targets.into_iter().filter_map(
        |(id, TargetBytes { data: data_bytes, parity: parity_bytes })| {
            let target = view.map.target(id)?;
            Some(DriveUsage {
                node: target.node.clone(),
                path: target.path.clone(),
                is_up: view.served(id).is_some(),
                data_bytes,
                parity_bytes,
            })
        },
    );
    let (striping, _) = volume.spec.striped(attr.striping);
    Ok(Layout {
        volume: volume.spec.name.clone(),
        bytes: attr.size,
        extents: attr.extents,
        stripes: found.stripes,
        archived_bytes: found.archived_bytes,
        protection: striping.protection.to_string(),
        stripe_size: striping.cell_bytes,
        drives: drives.collect(),
    })
}

/// Locates the file at `path`, which is counted from the root of the volume called `name`.
pub async fn locate(pool: &Arc<PoolClient>, name: &str, path: &Path) -> Result<Layout> {
    let found = pool.metadata.find_volume(name).await?;
    let volume = found.ok_or_else(|| volumes::Error::NotFound(name.into()))?.volume;
    ensure!(
        !volume.spec.is_dataset,
        "a Dataset's files are packed together, and have no stripes of their own"
    );

    let fs = session::open(pool, volume.id, "stripe").await?;
    let layout = layout(pool, &fs, &volume, path).await;
    fs.unmount().await?;
    layout.with_context(|| session::describe(path, name))
}
