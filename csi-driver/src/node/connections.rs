//! The plugin's copies of this node's FUSE connections. Keeping a copy keeps a connection alive while its daemon is away.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use millrace_handover::{
    connection::Connection,
    messages::{Attachment, Reply, Request},
    pod_mounts::PodMounts,
    socket::Packet,
};
use parking_lot::Mutex;

use super::{
    daemon::{DaemonClient, LOCAL_TIMEOUT},
    run_dir::RunDir,
};
use crate::error::Error;

/// The plugin's copy of a connection.
pub struct KeptConnection {
    cluster: String,
    pub attachment: Attachment,
    pub connection: Connection,
    /// The list of its pods' mounts, which is used only if the connection can be shared.
    pub pod_mounts: PodMounts,
}

impl KeptConnection {
    /// The paths at which it has been published.
    pub fn targets(&self) -> Vec<PathBuf> {
        match self.attachment.sharing {
            Some(_) => self.pod_mounts.list().into_iter().map(|mount| mount.target).collect(),
            None => vec![self.attachment.target.clone()],
        }
    }
}

pub struct Connections {
    run_dir: RunDir,
    /// By id. A connection that has ended stays until the next sync. The lock is never held while a daemon is asked.
    kept: Mutex<HashMap<u64, Arc<KeptConnection>>>,
}

impl Connections {
    pub fn new(run_dir: RunDir) -> Self {
        Self { run_dir, kept: Mutex::default() }
    }

    pub(super) fn keep(
        &self,
        cluster: &str,
        attachment: Attachment,
        connection: Connection,
    ) -> Arc<KeptConnection> {
        let id = attachment.id;
        let pod_mounts = PodMounts::of(&self.run_dir.cluster(cluster), id);
        let kept = Arc::new(KeptConnection { cluster: cluster.into(), attachment, connection, pod_mounts });
        self.kept.lock().insert(id, kept.clone());
        kept
    }

    /// The connection of this id, if it is that cluster's.
    pub(super) fn get(&self, cluster: &str, id: u64) -> Option<Arc<KeptConnection>> {
        self.kept.lock().get(&id).filter(|kept| kept.cluster == cluster).cloned()
    }

    /// A cluster's connections, even those that have ended since the last sync.
    pub(super) fn all_of(&self, cluster: &str) -> Vec<Arc<KeptConnection>> {
        self.kept.lock().values().filter(|kept| kept.cluster == cluster).cloned().collect()
    }

    /// A cluster's connections that have not ended.
    pub(super) fn live_of(&self, cluster: &str) -> Vec<Arc<KeptConnection>> {
        self.live().into_iter().filter(|kept| kept.cluster == cluster).collect()
    }

    /// Whether this process keeps a live connection that was published at `target`.
    pub(super) fn has_live_at(&self, target: &Path) -> bool {
        self.live().iter().any(|kept| kept.targets().iter().any(|other| other == target))
    }

    /// The cluster of each connection.
    pub(super) fn clusters(&self) -> Vec<String> {
        self.kept.lock().values().map(|kept| kept.cluster.clone()).collect()
    }

    pub(super) fn forget_ended(&self) {
        self.kept.lock().retain(|_, kept| kept.connection.is_alive());
    }

    fn live(&self) -> Vec<Arc<KeptConnection>> {
        self.kept.lock().values().filter(|kept| kept.connection.is_alive()).cloned().collect()
    }

    /// Gives a connection to its cluster's daemon.
    pub(super) fn give(&self, kept: &KeptConnection) -> Result<(), Error> {
        DaemonClient::new(&self.run_dir, &kept.cluster).attach(&kept.attachment, &kept.connection.device)
    }

    /// Gets a copy of a connection from its cluster's daemon, if that has it.
    pub(super) fn fetch(&self, cluster: &str, id: u64) -> Result<(), Error> {
        let reply = DaemonClient::new(&self.run_dir, cluster).ask(&Request::Fetch(id), LOCAL_TIMEOUT)?;
        if let Packet { message: Reply::Attached(attachment), descriptor: Some(device) } = reply {
            let connection = Connection { device, init: attachment.init.clone() };
            self.keep(cluster, *attachment, connection);
        }
        Ok(())
    }

    /// Fetches the shared connections that an earlier plugin made, and that this one does not have yet.
    pub(super) fn fetch_shared(&self, cluster: &str) -> Result<(), Error> {
        for id in PodMounts::connections(&self.run_dir.cluster(cluster)) {
            let is_kept = self.kept.lock().contains_key(&id);
            if !is_kept {
                self.fetch(cluster, id)?;
            }
        }
        Ok(())
    }
}
