//! What a drive keeps so that the pool can be found, trusted and restored without its engine.
//!
//! | File | On | Holds |
//! |---|---|---|
//! | `map` | every drive | the latest pool map |
//! | `witness` | every drive | a count that the metadata also has; see [`millrace_metadata::catalog::trust`] |
//! | `backup` | `parity + 1` drives | a copy of all metadata, and every change since |

pub mod files;
pub mod format;
pub mod logger;
pub mod witness;

use std::io;

use millrace_core::pool_map::PoolMap;

use self::files::{Files, read_single, write_single};

const MAP: &str = "map";

pub async fn save_map(files: &dyn Files, map: &PoolMap) -> io::Result<()> {
    write_single(files, MAP, map).await
}

pub async fn saved_map(files: &dyn Files) -> io::Result<PoolMap> {
    read_single(files, MAP).await
}

pub async fn erase(files: &dyn Files) -> io::Result<()> {
    for name in [MAP, witness::FILE, format::FILE] {
        files.remove(name).await?;
        files.remove(&files::draft_of(name)).await?;
    }
    Ok(())
}
