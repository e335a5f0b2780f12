//! Dropping cached pages and names for the client daemons.
//!
//! That waits, and cannot be killed, until the connection's server has answered the reads of those pages, or the calls
//! that have the names' directories locked. A daemon that crashed while it was waiting on itself could never exit, so
//! it asks the plugin.

use std::{collections::HashSet, io, sync::Arc};

use millrace_handover::{
    invalidate::invalidate,
    messages::{Invalidation, Reply},
    socket::{Listener, Socket},
};
use parking_lot::Mutex;

use super::{connections::Connections, run_dir::RunDir};

/// The plugin's socket in each cluster's folder.
pub struct InvalidationListeners {
    run_dir: RunDir,
    connections: Arc<Connections>,
    /// The clusters that have a thread listening.
    listening: Mutex<HashSet<String>>,
}

impl InvalidationListeners {
    pub fn new(run_dir: RunDir, connections: Arc<Connections>) -> Arc<Self> {
        Arc::new(Self { run_dir, connections, listening: Mutex::default() })
    }

    /// Starts listening for a cluster's daemon, unless that has been done. After a failure, the next call tries again.
    pub fn listen(self: &Arc<Self>, cluster: &str) {
        let mut listening = self.listening.lock();
        if listening.contains(cluster) {
            return;
        }
        let Ok(listener) = Listener::bind(&self.run_dir.cluster(cluster).plugin_socket()) else { return };
        listening.insert(cluster.into());

        let listeners = self.clone();
        let cluster = cluster.to_owned();
        std::thread::spawn(move || listeners.take_calls(&cluster, &listener));
    }

    /// Answers each call on a thread of its own, since one may wait for as long as its daemon is away.
    fn take_calls(&self, cluster: &str, listener: &Listener) {
        while let Ok(caller) = listener.accept() {
            let connections = self.connections.clone();
            let cluster = cluster.to_owned();
            std::thread::spawn(move || answer(&connections, &cluster, &caller));
        }
        self.listening.lock().remove(cluster);
    }
}

/// Answers one invalidation. A daemon can name only its own cluster's connections.
fn answer(connections: &Connections, cluster: &str, caller: &Socket) -> io::Result<()> {
    let Invalidation { connection, stale } = caller.receive()?.message;
    let Some(kept) = connections.get(cluster, connection) else { return caller.send(&Reply::NotFound, None) };
    invalidate(&kept.connection.device, &stale)?;
    caller.send(&Reply::Done, None)
}
