//! What a drive keeps so that the pool can be found, trusted and restored without its engine.
//!
//! | File | On | Contents |
//! |---|---|---|
//! | `map` | every drive | the latest pool map |
//! | `witness` | every drive | a count that the metadata also has; see [`millrace_metadata::catalog::trust`] |
//! | `backup` | `parity + 1` drives | a copy of all metadata, and every change since |
//!
//! These are whole files and not blobs, so that they can be found and read with no metadata.

pub mod files;
pub mod format;
mod framing;
pub(crate) mod logger;
pub mod witness;

use std::io;

use millrace_core::pool_map::PoolMap;

use self::{
    files::Files,
    framing::{draft_of, read_single, write_single},
};

const MAP: &str = "map";

pub(crate) async fn save_map(files: &dyn Files, map: &PoolMap) -> io::Result<()> {
    write_single(files, MAP, map).await
}

/// The pool map that the drive saved last.
pub async fn saved_map(files: &dyn Files) -> io::Result<PoolMap> {
    read_single(files, MAP).await
}

/// Removes all of these files from a drive, with their drafts.
pub(crate) async fn erase(files: &dyn Files) -> io::Result<()> {
    for name in [MAP, witness::FILE, format::FILE] {
        files.remove(name).await?;
        files.remove(&draft_of(name)).await?;
    }
    Ok(())
}
