//! Storing the shards that a writer had to leave out.

use std::sync::Arc;

use millrace_meta::protocol::Written;

use crate::{
    blob_reader::Range,
    error::{Error, Result},
    pool::Pool,
};

/// Returns false, having done nothing, while any of the shards' drives is still down.
pub async fn fill_missing(pool: &Pool, Written { blob, missing }: &Written) -> Result<bool> {
    let view = pool.view();
    let up =
        |stripe, index| blob.target(&view.map, stripe, index).filter(|target| view.served(*target).is_some());
    let Some(targets) = missing.iter().map(|shard| up(shard.stripe, shard.index)).collect::<Option<Vec<_>>>()
    else {
        return Ok(false);
    };
    for (shard, target) in missing.iter().zip(targets) {
        let whole = Range { pool, blob, stripe: shard.stripe, start: 0, end: blob.layout.cell_bytes };
        let bytes = whole
            .attempt(shard.index)
            .await
            .map_err(|failures| Error::Unreadable(format!("{shard}: {failures:?}")))?;
        let stored = pool.put(target, *shard, blob.layout.cell_bytes, Arc::new(bytes)).await;
        stored.map_err(|error| Error::Unwritable(format!("{shard}: {error}")))?;
    }
    Ok(true)
}
