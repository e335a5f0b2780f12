//! Bringing archived files back into the pool, ahead of their use.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use millrace_admin::volumes;
use millrace_client::{fs::FileSystem, pool::PoolClient};
use rustix::io::Errno;

use crate::session;

const CONCURRENT_RECALLS: usize = 2;

async fn recall_beneath(fs: &FileSystem, path: &Path) -> Result<u64> {
    let top = session::resolve(fs, path).await?;
    let mut files = BTreeSet::new();
    let walk = fs.walk(top.id, |file| {
        if file.extents > 0 && !file.ownership.exists() {
            files.insert(file.id);
        }
    });
    walk.await?;

    let mut recalls = stream::iter(files).map(|file| fs.recall(file)).buffer_unordered(CONCURRENT_RECALLS);
    let mut bytes = 0;
    while let Some(outcome) = recalls.next().await {
        match outcome {
            // The file has been removed meanwhile.
            Err(error) if error.errno() == Errno::STALE.raw_os_error() => {}
            outcome => bytes += outcome?,
        }
    }
    Ok(bytes)
}

/// Recalls a file, or every file beneath a folder, and returns how many bytes came back.
pub async fn recall(pool: &Arc<PoolClient>, volume: &str, path: &Path) -> Result<u64> {
    let id = volumes::find(&pool.metadata, volume).await?.id;
    let fs = session::open(pool, id, "recall").await?;
    let recalled = recall_beneath(&fs, path).await;
    fs.unmount().await?;
    recalled.with_context(|| session::describe(path, volume))
}
