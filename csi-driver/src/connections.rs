//! The plugin's copies of this node's FUSE connections, kept in step with each cluster's client daemon.
//! See `millrace_mount::handover`. Everything here blocks.

use std::{
    collections::HashMap,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use millrace_core::ids::VolumeId;
use millrace_mount::{
    connection::Connection,
    handover::{self, Attachment, Reply, Request},
};
use millrace_telemetry::metrics::Gauge;
use parking_lot::Mutex;

use crate::error::Error;

/// For what a daemon answers from memory, and for what it must ask the pool.
pub const QUICK: Duration = Duration::from_secs(2);
pub const SLOW: Duration = Duration::from_secs(35);

static UNSERVED: Gauge<1> = Gauge::new(
    "csi_unserved_mounts",
    "Mounts on this node whose client daemon does not answer",
    ["storage_cluster"],
);

struct Held {
    cluster: String,
    attachment: Attachment,
    connection: Connection,
}

pub struct Connections {
    run_dir: PathBuf,
    held: Mutex<HashMap<u64, Arc<Held>>>,
}

impl Connections {
    pub fn new(run_dir: PathBuf) -> Self {
        Self { run_dir, held: Mutex::default() }
    }

    pub fn ask(
        &self,
        cluster: &str,
        request: &Request,
        descriptor: Option<&OwnedFd>,
        limit: Duration,
    ) -> Result<(Reply, Option<OwnedFd>), Error> {
        match handover::call(&self.run_dir.join(cluster).join(handover::SOCKET), request, descriptor, limit) {
            Ok((Reply::Unavailable(reason), _)) => Err(Error::Unavailable(reason)),
            Ok(answer) => Ok(answer),
            Err(source) => Err(Error::NoDaemon { cluster: cluster.into(), source }),
        }
    }

    fn keep(&self, cluster: &str, attachment: Attachment, connection: Connection) -> Arc<Held> {
        let held = Arc::new(Held { cluster: cluster.into(), attachment, connection });
        self.held.lock().insert(held.attachment.id, held.clone());
        held
    }

    fn give(&self, held: &Held) -> Result<(), Error> {
        self.ask(
            &held.cluster,
            &Request::Attach(held.attachment.clone().into()),
            Some(&held.connection.device),
            QUICK,
        )
        .map(drop)
    }

    /// Holds a new connection, and gives it to its daemon.
    pub fn add(&self, cluster: &str, attachment: Attachment, connection: Connection) -> Result<(), Error> {
        self.give(&self.keep(cluster, attachment, connection))
    }

    /// Whether this process holds a live connection that was mounted there.
    pub fn holds(&self, target: &Path) -> bool {
        self.held.lock().values().any(|held| held.attachment.target == target && held.connection.is_alive())
    }

    /// Where the volume is mounted, if it is.
    pub fn target_of(&self, cluster: &str, volume: VolumeId) -> Option<PathBuf> {
        let is_its = |held: &&Arc<Held>| {
            held.cluster == cluster && held.attachment.volume == volume && held.connection.is_alive()
        };
        self.held.lock().values().find(is_its).map(|held| held.attachment.target.clone())
    }

    fn loan(&self, cluster: &str, target: &Path) -> PathBuf {
        self.run_dir.join(cluster).join(handover::LOANS).join(handover::loan_name(target))
    }

    /// Whether what is mounted there is one of the cluster's Datasets.
    pub fn has_loan(&self, cluster: &str, target: &Path) -> bool {
        self.loan(cluster, target).exists()
    }

    pub fn end_loan(&self, target: &Path) {
        self.clusters().for_each(|cluster| drop(std::fs::remove_file(self.loan(&cluster, target))));
    }

    /// How many files that were written through this mount are still only on this node.
    pub fn backlog(&self, target: &Path) -> usize {
        let ending = format!(".{}", handover::loan_name(target));
        let marks = self
            .clusters()
            .filter_map(|cluster| std::fs::read_dir(self.run_dir.join(cluster).join(handover::BACKLOG)).ok());
        marks.flatten().flatten().filter(|mark| mark.file_name().to_string_lossy().ends_with(&ending)).count()
    }

    fn clusters(&self) -> impl Iterator<Item = String> {
        std::fs::read_dir(&self.run_dir)
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    /// Brings both sides to hold the same connections. Returns whether this process may exit.
    pub fn sync(&self, leaving: bool) -> bool {
        self.held.lock().retain(|_, held| held.connection.is_alive());
        let mut clusters: Vec<String> = self.clusters().collect();
        clusters.extend(self.held.lock().values().map(|held| held.cluster.clone()));
        clusters.sort();
        clusters.dedup();
        let outcomes: Vec<_> = clusters.iter().map(|cluster| self.sync_with(cluster, leaving)).collect();
        UNSERVED.replace(
            clusters
                .into_iter()
                .zip(&outcomes)
                .map(|(cluster, outcome)| ([cluster], outcome.err().unwrap_or(0) as f64)),
        );
        outcomes.iter().all(|outcome| matches!(outcome, Ok(true) | Err(0)))
    }

    /// If the daemon does not answer, the error is how many mounts it should be serving.
    fn sync_with(&self, cluster: &str, leaving: bool) -> Result<bool, usize> {
        let ours: Vec<Arc<Held>> =
            self.held.lock().values().filter(|held| held.cluster == cluster).cloned().collect();
        let ids: Vec<u64> = ours.iter().map(|held| held.attachment.id).collect();
        let Ok((Reply::Synced { held: theirs, may_leave }, _)) =
            self.ask(cluster, &Request::Sync { held: ids.clone(), leaving }, None, QUICK)
        else {
            return Err(ours.len());
        };
        for held in ours.iter().filter(|held| !theirs.contains(&held.attachment.id)) {
            if self.give(held).is_ok() {
                tracing::info!(target = %held.attachment.target.display(), "gave a mount to the client daemon");
            }
        }
        for id in theirs.into_iter().filter(|id| !ids.contains(id)) {
            if let Ok((Reply::Attached(attachment), Some(device))) =
                self.ask(cluster, &Request::Fetch(id), None, QUICK)
            {
                let connection = Connection { device, init: attachment.init.clone() };
                self.keep(cluster, attachment, connection);
            }
        }
        Ok(may_leave || ours.is_empty())
    }
}
