//! The directories and files of a Dataset's volume, reached through the client library with no mount.
//!
//! Each file is written once, from start to end, as a *draft*. It is synced before it is renamed, so a file that has
//! its final name is whole and durable. Files never change after that, which lets revisions share packs by hard links.

mod directory;
mod file;
mod packs;
mod session;

use std::sync::Arc;

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::DatasetUpdate;

pub use self::{
    directory::Directory,
    file::{File, Readahead},
    packs::Packs,
};
pub(crate) use self::{directory::Draft, packs::pack_name};

/// The name of a revision's manifest, in the pool and in a node's cache.
pub const MANIFEST: &str = "manifest";

/// Removes a directory that the catalog has retired, and then tells the catalog. It can be repeated after a failure.
pub async fn remove_retired(pool: &Arc<PoolClient>, volume: VolumeId, name: &str) -> Result<()> {
    let root = Directory::root(pool, volume, "manager".into()).await?;
    let remove = async {
        root.remove_child(name).await?;
        let update = DatasetUpdate::Removed { directory: name.into() };
        Ok(pool.metadata.update_dataset(volume, update).await?)
    };
    let outcome = remove.await;
    root.close().await;
    outcome
}
