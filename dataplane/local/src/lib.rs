//! A whole pool on one machine: one storage node with an embedded engine, its mounts, and its Datasets.
//!
//! Its state is in one folder:
//!
//! | Path | Contents |
//! |---|---|
//! | `pool.json` | how the pool was made; named `pool.draft` until the pool is complete |
//! | `metadata.redb`, `metadata.redb.log` | the embedded engine |
//! | `drives/` | a folder for each drive, or the mount points of block devices |
//! | `keys/`, `endpoint` | how other commands reach the running pool |
//! | `cache/` | staged Datasets |
//!
//! One process at a time runs or restores a pool, and has a lock on the folder meanwhile. A pool whose metadata is
//! missing, or older than its drives, does not start, and its drives are left untouched.
//!
//! It runs the same code as a pool in Kubernetes, with each drive as a failure domain. It therefore survives the loss of
//! drives, but not of the machine.

pub mod datasets;
pub mod mount;

mod pool;
mod restore;
mod shape;
mod state_dir;

pub use self::{
    pool::{DEFAULT_VOLUME, LocalPool, Options},
    shape::{DriveChoice, MAX_DRIVES},
    state_dir::StateDir,
};
