//! Opening a node's local tier on its cache disk.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use millrace_client::{
    local_tier::{Folder, Tier},
    pool::PoolClient,
};

use crate::daemon::CACHE_DISK_FREE_PERCENT;

/// Each pool has its own folder within `folder`, so that none takes another's backlog for its own.
pub async fn open_tier(
    pool: &Arc<PoolClient>,
    folder: &Path,
    marks: Option<PathBuf>,
    node: String,
) -> Result<Arc<Tier>> {
    let open = async {
        let spool_folder =
            Folder::open(folder.join(pool.view().map.pool.uuid.to_string()), marks, CACHE_DISK_FREE_PERCENT)?;
        Tier::open(pool.clone(), Arc::new(spool_folder), node).await
    };
    open.await.with_context(|| format!("cannot use the local tier {}", folder.display()))
}
