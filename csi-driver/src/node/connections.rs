//! The plugin's copies of this node's FUSE connections, kept in step with each cluster's client daemon.
//! See `millrace_handover::socket`. Everything here blocks.

use std::{
    collections::{HashMap, HashSet},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use millrace_handover::{
    connection::Connection,
    pod_mounts::PodMounts,
    socket,
    socket::{Attachment, Invalidation, Reply, Request, Socket},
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

pub struct Held {
    cluster: String,
    pub attachment: Attachment,
    connection: Connection,
    pub members: PodMounts,
}

impl Held {
    /// Where it has been published.
    pub fn targets(&self) -> Vec<PathBuf> {
        match self.attachment.sharing {
            Some(_) => self.members.list().into_iter().map(|member| member.target).collect(),
            None => vec![self.attachment.target.clone()],
        }
    }
}

pub struct Connections {
    run_dir: PathBuf,
    held: Mutex<HashMap<u64, Arc<Held>>>,
    /// The clusters whose daemons this process takes invalidations from.
    listening: Mutex<HashSet<String>>,
}

impl Connections {
    pub fn new(run_dir: PathBuf) -> Self {
        Self { run_dir, held: Mutex::default(), listening: Mutex::default() }
    }

    pub fn ask(
        &self,
        cluster: &str,
        request: &Request,
        descriptor: Option<&OwnedFd>,
        limit: Duration,
    ) -> Result<(Reply, Option<OwnedFd>), Error> {
        match socket::call(&self.run_dir.join(cluster).join(socket::SOCKET), request, descriptor, limit) {
            Ok((Reply::Unavailable(reason), _)) => Err(Error::Unavailable(reason)),
            Ok(answer) => Ok(answer),
            Err(source) => Err(Error::NoDaemon { cluster: cluster.into(), source }),
        }
    }

    pub fn members(&self, cluster: &str, connection: u64) -> PodMounts {
        PodMounts::of(&self.run_dir.join(cluster), connection)
    }

    pub fn keep(&self, cluster: &str, attachment: Attachment, connection: Connection) -> Arc<Held> {
        let members = self.members(cluster, attachment.id);
        let held = Arc::new(Held { cluster: cluster.into(), attachment, connection, members });
        self.held.lock().insert(held.attachment.id, held.clone());
        held
    }

    pub fn give(&self, held: &Held) -> Result<(), Error> {
        self.ask(
            &held.cluster,
            &Request::Attach(held.attachment.clone().into()),
            Some(&held.connection.device),
            QUICK,
        )
        .map(drop)
    }

    fn live(&self) -> Vec<Arc<Held>> {
        self.held.lock().values().filter(|held| held.connection.is_alive()).cloned().collect()
    }

    /// Whether this process holds a live connection that was mounted there.
    pub fn holds(&self, target: &Path) -> bool {
        self.live().iter().any(|held| held.targets().iter().any(|other| other == target))
    }

    pub fn of_cluster(&self, cluster: &str) -> Vec<Arc<Held>> {
        self.live().into_iter().filter(|held| held.cluster == cluster).collect()
    }

    /// Fetches the shared connections that an earlier plugin made, and this one does not hold yet.
    pub fn recover(&self, cluster: &str) -> Result<(), Error> {
        for id in PodMounts::connections(&self.run_dir.join(cluster)) {
            if !self.held.lock().contains_key(&id) {
                self.fetch(cluster, id)?;
            }
        }
        Ok(())
    }

    fn fetch(&self, cluster: &str, id: u64) -> Result<(), Error> {
        if let (Reply::Attached(attachment), Some(device)) =
            self.ask(cluster, &Request::Fetch(id), None, QUICK)?
        {
            let connection = Connection { device, init: attachment.init.clone() };
            self.keep(cluster, *attachment, connection);
        }
        Ok(())
    }

    /// Takes a target off the lists of members, and returns whether its connection has others.
    pub fn leave(&self, target: &Path) -> bool {
        let mut has_others = false;
        for cluster in self.clusters() {
            for id in PodMounts::connections(&self.run_dir.join(&cluster)) {
                let members = self.members(&cluster, id);
                has_others |= members.remove(target) && !members.list().is_empty();
            }
        }
        has_others
    }

    /// Takes invalidations from the cluster's daemon, from now on.
    fn listen(self: &Arc<Self>, cluster: &str) {
        let mut listening = self.listening.lock();
        let path = self.run_dir.join(cluster).join(socket::PLUGIN_SOCKET);
        if listening.contains(cluster) {
            return;
        }
        let Ok(listener) = Socket::listen(&path) else { return };
        listening.insert(cluster.into());
        let connections = self.clone();
        let cluster = cluster.to_owned();
        std::thread::spawn(move || {
            while let Ok(peer) = listener.accept() {
                let connections = connections.clone();
                let cluster = cluster.clone();
                std::thread::spawn(move || connections.invalidate(&cluster, &peer));
            }
            connections.listening.lock().remove(&cluster);
        });
    }

    fn invalidate(&self, cluster: &str, peer: &Socket) -> std::io::Result<()> {
        let (Invalidation { connection, inode, ranges, least_size }, _) = peer.receive()?;
        let held = self.held.lock().get(&connection).filter(|held| held.cluster == cluster).cloned();
        let Some(held) = held else { return peer.send(&Reply::NotFound, None) };
        millrace_handover::invalidate::invalidate(&held.connection.device, inode, &ranges, least_size)?;
        peer.send(&Reply::Done, None)
    }

    fn loan(&self, cluster: &str, target: &Path) -> PathBuf {
        self.run_dir.join(cluster).join(socket::MOUNT_REFERENCES).join(socket::reference_name(target))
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
        let ending = format!(".{}", socket::reference_name(target));
        let marks = self
            .clusters()
            .filter_map(|cluster| std::fs::read_dir(self.run_dir.join(cluster).join(socket::BACKLOG)).ok());
        marks.flatten().flatten().filter(|mark| mark.file_name().to_string_lossy().ends_with(&ending)).count()
    }

    fn clusters(&self) -> impl Iterator<Item = String> {
        std::fs::read_dir(&self.run_dir)
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    /// Brings both sides to hold the same connections. Returns whether this process may exit.
    pub fn sync(self: &Arc<Self>, leaving: bool) -> bool {
        self.held.lock().retain(|_, held| held.connection.is_alive());
        let mut clusters: Vec<String> = self.clusters().collect();
        clusters.extend(self.held.lock().values().map(|held| held.cluster.clone()));
        clusters.sort();
        clusters.dedup();
        for cluster in &clusters {
            self.listen(cluster);
        }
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
            let _ = self.fetch(cluster, id);
        }
        Ok(may_leave || ours.is_empty())
    }
}
