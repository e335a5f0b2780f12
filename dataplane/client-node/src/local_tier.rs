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

use crate::cache_dir::DISK_FREE_PERCENT;

/// Opens the pool's local tier. Each pool has its own spool folder within `folder`, so that none takes another's
/// backlog for its own. In the folder `backlog`, the tier shows the CSI plugin which spools have yet to drain.
pub async fn open_tier(
    pool: &Arc<PoolClient>,
    folder: &Path,
    backlog: Option<PathBuf>,
    node: String,
) -> Result<Arc<Tier>> {
    let open = async {
        let path = folder.join(pool.view().map.pool.uuid.to_string());
        let spool_folder = Folder::open(path, backlog, DISK_FREE_PERCENT)?;
        Tier::open(pool.clone(), Arc::new(spool_folder), node).await
    };
    open.await.with_context(|| format!("cannot use the local tier {}", folder.display()))
}
