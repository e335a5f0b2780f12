//! The layout of the daemon's folder on the node's disk. Unlike the run directory, it outlasts the node's boot.

use std::path::{Path, PathBuf};

use millrace_dataset::cache;

/// How much of the disk the Dataset cache and the local tier leave free. They may share it with etcd and the kubelet,
/// which by default evicts pods when the disk of its images has 15% free.
pub const DISK_FREE_PERCENT: u64 = 17;

pub struct CacheDir(PathBuf);

impl CacheDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The folder that has a folder of staged trees for each pool.
    pub fn staged_trees(&self) -> PathBuf {
        self.0.join(cache::FOLDER)
    }

    /// The folder that has a spool folder for each pool.
    pub fn local_tier(&self) -> PathBuf {
        self.0.join("local-tier")
    }

    /// The folder that has a folder of baselines for each connection.
    pub fn baselines(&self) -> PathBuf {
        self.0.join("baselines")
    }

    /// A folder that stays empty, to be an overlay's second layer.
    pub fn empty_layer(&self) -> PathBuf {
        self.0.join("empty")
    }
}
