//! What a storage node is started with.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use millrace_core::archive::ArchiveStore;
use millrace_metadata::server::{DEFAULT_BUSY_CALLS_PER_SECOND, DEFAULT_SESSION_TIMEOUT};
use millrace_target::{
    drive::Drive,
    select::{Device, Selector},
};
use millrace_transport::{Transport, keys::Keys, peers::Mode};
use tokio::task::JoinError;

use crate::backup::files::Files;

/// The pool's timeouts, and the intervals of its background work.
#[derive(Clone, Copy)]
pub struct Timing {
    /// How long a silent client keeps its locks and open files.
    pub session_timeout: Duration,
    /// An owner that answers this many queries and mutations asks for its volume to be split.
    pub busy_calls_per_second: u32,
    /// How long a node may be down before its drives are rebuilt.
    pub rebuild_delay: Duration,
    /// The time from the end of one scrub of a drive to the start of the next.
    pub scrub_interval: Duration,
    /// The time between sweeps that no crash or move has called for, and between surveys for small files.
    pub sweep_interval: Duration,
    /// The least time between full backups of metadata.
    pub backup_interval: Duration,
    /// How long deleted volumes, and blobs that have no record, are kept.
    pub trash_retention: Duration,
    /// How long small files and their bundles are left alone after a change. It must be over a second.
    pub bundling_delay: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            session_timeout: DEFAULT_SESSION_TIMEOUT,
            busy_calls_per_second: DEFAULT_BUSY_CALLS_PER_SECOND,
            rebuild_delay: Duration::from_mins(10),
            scrub_interval: Duration::from_hours(168),
            sweep_interval: Duration::from_hours(24),
            backup_interval: Duration::from_mins(5),
            trash_retention: Duration::from_hours(24),
            bundling_delay: Duration::from_secs(30),
        }
    }
}

/// What a node runs on, which a simulation replaces.
#[derive(Clone)]
pub struct Hardware {
    pub tcp: Arc<dyn Transport>,
    pub tls: Arc<dyn Transport>,
    /// Drives that are already open, each with its path, besides those that the sources name.
    pub drives: Vec<(PathBuf, Opened)>,
}

/// A storage node's settings.
#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub domain: Domain,
    pub sources: Sources,
    /// Where to serve shards. A port of zero takes any free one.
    pub data_address: SocketAddr,
    /// The node's addresses on the storage network. It serves shards there too, at the same port, and clients
    /// prefer them.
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

/// Where a node looks for its drives.
#[derive(Clone, Default)]
pub struct Sources {
    pub devices: Selector,
    /// Where devices are mounted.
    pub mount_root: PathBuf,
    /// Folders to use as drives. A blank one is labelled.
    pub folders: Vec<PathBuf>,
    /// Folders that were labelled before. One that is blank now is lost, not new.
    pub labelled_folders: Vec<PathBuf>,
    /// Where this process sees the host's `/`, for the paths above.
    pub host_root: PathBuf,
}

impl Sources {
    pub(crate) fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.folders.is_empty() && self.labelled_folders.is_empty()
    }

    pub(crate) fn all_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.folders.iter().chain(&self.labelled_folders)
    }

    /// The block devices that the selector names now.
    #[cfg_attr(
        not(test),
        expect(clippy::disallowed_methods, reason = "the simulation has no real device to look for")
    )]
    pub(crate) async fn find_devices(&self) -> Result<Vec<Device>, JoinError> {
        let selector = self.devices.clone();
        let host_root = self.host_root.clone();
        tokio::task::spawn_blocking(move || selector.find(&host_root)).await
    }
}

/// The failure domain of a node's drives.
#[derive(Clone)]
pub enum Domain {
    /// All the drives are in this domain, such as their node or their rack.
    Named(String),
    /// Each drive is a domain of its own.
    EachDrive,
}

/// An open drive: its shards, and its own files.
#[derive(Clone)]
pub struct Opened {
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
}
