//! The Node service, which gives pods their mounts, and keeps the mounts alive while their client daemons restart.
//!
//! | File | Job |
//! |---|---|
//! | `service` | the gRPC calls |
//! | `publish`, `stats` | what those calls do |
//! | `mounting`, `probe` | making, removing and checking mounts |
//! | `connections`, `sync` | the plugin's copies of FUSE connections, and keeping them in step with the daemons' |
//! | `daemon`, `invalidations`, `run_dir` | calls to a daemon, calls from one, and the files that they share |
//!
//! Everything but the async functions of `service` and `sync` blocks.
//!
//! # Invariants
//!
//! - Whether something is mounted is decided from the mount table, never by `stat`, which could hang.
//! - A target is only ever removed with `rmdir`, so no mistake about a mount can delete a volume's files.
//! - A target has one publish or unpublish in progress at a time.

mod connections;
mod daemon;
mod invalidations;
mod mounting;
mod probe;
mod publish;
mod run_dir;
mod service;
mod stats;
mod sync;

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use parking_lot::Mutex;

use self::mounting::Mounter;
pub use self::{connections::Connections, run_dir::RunDir, sync::Syncer};

/// The service's state. Clones share it.
#[derive(Clone)]
pub struct Node {
    /// The node's name in Kubernetes.
    name: String,
    run_dir: RunDir,
    connections: Arc<Connections>,
    mounter: Arc<Mounter>,
    /// The targets of the calls in progress.
    busy_targets: Arc<Mutex<HashSet<PathBuf>>>,
}

impl Node {
    pub fn new(name: String, run_dir: RunDir, connections: Arc<Connections>) -> Self {
        let mounter = Arc::new(Mounter::new(run_dir.clone(), connections.clone()));
        Self { name, run_dir, connections, mounter, busy_targets: Arc::default() }
    }
}
