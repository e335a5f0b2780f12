//! What a storage node is started with.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use millrace_core::archive::ArchiveStore;
use millrace_metadata::server::DEFAULT_SESSION_TIMEOUT;
use millrace_target::{drive::Drive, select::Selector};
use millrace_transport::{Transport, keys::Keys, peers::Mode};

use crate::backup::files::Files;

#[derive(Clone, Copy)]
pub struct Timing {
    /// How long a silent client keeps its locks and open files.
    pub session_timeout: Duration,
    /// How long a node may be down before its drives are rebuilt.
    pub rebuild_delay: Duration,
    /// From the end of one scrub of a drive to the start of the next.
    pub scrub_interval: Duration,
    /// Between sweeps that no crash or move has called for.
    pub sweep_interval: Duration,
    /// The least time between full backups of metadata.
    pub backup_interval: Duration,
    /// How long deleted volumes, and blobs that have no record, are kept.
    pub trash_retention: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            session_timeout: DEFAULT_SESSION_TIMEOUT,
            rebuild_delay: Duration::from_mins(10),
            scrub_interval: Duration::from_hours(168),
            sweep_interval: Duration::from_hours(24),
            backup_interval: Duration::from_mins(5),
            trash_retention: Duration::from_hours(24),
        }
    }
}

/// What a node runs on, which a simulation replaces.
#[derive(Clone)]
pub struct Hardware {
    pub tcp: Arc<dyn Transport>,
    pub tls: Arc<dyn Transport>,
    /// Besides those that the sources name.
    pub drives: Vec<(PathBuf, Opened)>,
}

#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub domain: Domain,
    pub sources: Sources,
    /// A port of zero takes any free one.
    pub data_address: SocketAddr,
    /// Where else to serve shards, at the same port; clients prefer these.
    pub storage_addresses: Vec<IpAddr>,
    pub metadata_address: SocketAddr,
    pub transport: Mode,
    /// Whether shards that go over TCP are served only inside TLS.
    pub data_tls: bool,
    pub timing: Timing,
    pub keys: Keys,
    pub archive: Option<Arc<dyn ArchiveStore>>,
    /// The pool that this node is known to have served. Empty metadata then waits for a restore.
    pub known_pool: Option<String>,
}

#[derive(Clone, Default)]
pub struct Sources {
    pub devices: Selector,
    /// Where devices are mounted.
    pub mount_root: PathBuf,
    /// Folders to use as drives; blank ones are labelled.
    pub folders: Vec<PathBuf>,
    /// Folders that were labelled before. One that is blank now is lost, not new.
    pub labelled_folders: Vec<PathBuf>,
    /// Where this process sees the host's `/`, for the paths above.
    pub host_root: PathBuf,
}

/// What the drives of a node have in common when they fail.
#[derive(Clone)]
pub enum Domain {
    Named(String),
    EachDrive,
}

/// An open drive: its shards, and its own files.
#[derive(Clone)]
pub struct Opened {
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
}
