//! Reaching the pool that is measured.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use millrace_admin::servers::Seed;
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::{DEFAULT_IO_TIMEOUT, PoolClient},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    metadata::{DirectoryName, NewInode},
    volume::{Volume, VolumeSpec},
};
use millrace_transport::{keys::Keys, peers::Mode};

pub const FILES_PER_DIRECTORY: usize = 1000;
/// How many operations are timed for a mean.
pub const SAMPLES: u32 = 2000;

/// The volume that is measured. The first call makes it.
pub async fn volume(pool: &PoolClient) -> Result<Volume> {
    Ok(pool.metadata.create_volume(VolumeSpec::new("scale", "4+2".parse()?), None).await?.volume)
}

pub async fn connect(keys: &Path, seed: &str) -> Result<Arc<PoolClient>> {
    Ok(PoolClient::connect(
        Seed::Name(seed.into()),
        &Keys::load(keys)?.identity(),
        Mode::Tcp,
        DEFAULT_IO_TIMEOUT,
    )
    .await?)
}

pub async fn mount(keys: &Path, seed: &str, client: String) -> Result<Arc<FileSystem>> {
    let pool = connect(keys, seed).await?;
    let volume = volume(&pool).await?;
    Ok(FileSystem::mount(pool, volume.id, Options { client, journal: None }).await?)
}

pub async fn make(fs: &FileSystem, parent: InodeId, name: impl ToString, mode: u32) -> Result<InodeId> {
    Ok(fs
        .create(
            &mut Context::default(),
            DirectoryName { parent, name: name.to_string().as_bytes() },
            NewInode::with_mode(mode),
            0,
            None,
        )
        .await?
        .id)
}
