//! The FUSE connections that the daemon keeps, and its side of the agreement on who may exit.
//!
//! A daemon that is asked to stop first only *wants* to leave, and goes on as before. It *is leaving* once it has no
//! connection, or a sync has shown that the plugin has them all and is staying. That step is final, and is taken under
//! the same lock as adding a connection and starting a server. So the plugin has every connection of a daemon that is
//! leaving, and the servers that there are at that moment are all that must be handed over.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock},
};

use millrace_fuse::{Pods, ServedConnection};
use millrace_handover::{
    connection::Connection,
    messages::{Attachment, Reply},
    socket::Packet,
};
use millrace_telemetry::metrics::Gauge;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

static KEPT: Gauge<0> = Gauge::new("client_mounts", "FUSE connections that this daemon holds", []);

#[derive(Debug, thiserror::Error)]
#[error("the client daemon is restarting")]
pub struct Leaving;

/// The daemon's copy of a connection.
pub struct KeptConnection {
    pub attachment: Attachment,
    pub connection: Connection,
    /// Its server, once that has started. A daemon starts at most one for each copy.
    served: OnceLock<Arc<ServedConnection>>,
    /// The pods that use it, once its volume's session has begun. A Dataset's connection has none.
    pub pods: OnceLock<Arc<Pods>>,
}

impl KeptConnection {
    fn new(attachment: Attachment, device: OwnedFd) -> Self {
        let connection = Connection { device, init: attachment.init.clone() };
        Self { attachment, connection, served: OnceLock::new(), pods: OnceLock::new() }
    }

    pub fn has_server(&self) -> bool {
        self.served.get().is_some()
    }
}

#[derive(Default)]
pub struct Connections {
    table: Mutex<Table>,
    /// Cancelled, under the table's lock, once the daemon relies on the plugin to keep the connections.
    leaving: CancellationToken,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<u64, Arc<KeptConnection>>,
    wants_to_leave: bool,
}

impl Connections {
    /// Keeps a connection, and calls `on_new` with it. If it is kept already, it has a new pod, so its list of pods is
    /// read again.
    pub fn attach(
        &self,
        attachment: Attachment,
        device: OwnedFd,
        on_new: impl FnOnce(Arc<KeptConnection>),
    ) -> Result<(), Leaving> {
        let mut table = self.table.lock();
        if self.leaving.is_cancelled() {
            return Err(Leaving);
        }

        let kept = table.by_id.entry(attachment.id).or_insert_with(|| {
            let kept = Arc::new(KeptConnection::new(attachment, device));
            KEPT.with([]).inc();
            on_new(kept.clone());
            kept
        });
        if let Some(pods) = kept.pods.get() {
            pods.refresh();
        }
        Ok(())
    }

    /// Answers a plugin that asks for a copy of a connection.
    pub fn fetch(&self, id: u64) -> io::Result<Packet<Reply>> {
        let table = self.table.lock();
        let Some(kept) = table.by_id.get(&id) else { return Ok(Packet::bare(Reply::NotFound)) };
        Ok(Packet {
            message: Reply::Attached(kept.attachment.clone().into()),
            descriptor: Some(kept.connection.device.try_clone()?),
        })
    }

    /// Answers the plugin's sync, and settles who may exit. If both want to, the plugin goes first.
    pub fn sync(&self, plugin_connections: &[u64], plugin_is_leaving: bool) -> Reply {
        let table = self.table.lock();
        let plugin_has_all = || table.by_id.keys().all(|id| plugin_connections.contains(id));
        if table.wants_to_leave && !plugin_is_leaving && plugin_has_all() {
            self.leaving.cancel();
        }

        let is_staying = !self.leaving.is_cancelled();
        debug_assert!(is_staying || table.wants_to_leave, "the daemon is leaving unasked");
        let may_leave = is_staying && plugin_connections.iter().all(|id| table.by_id.contains_key(id));
        Reply::Synced { connections: table.by_id.keys().copied().collect(), may_leave }
    }

    /// Starts a connection's server with `start`. It fails if the daemon is leaving, since the requests that the server
    /// read would not be handed over.
    pub fn start_server(
        &self,
        kept: &KeptConnection,
        start: impl FnOnce() -> io::Result<ServedConnection>,
    ) -> anyhow::Result<Arc<ServedConnection>> {
        let _table = self.table.lock();
        if self.leaving.is_cancelled() {
            return Err(Leaving.into());
        }

        debug_assert!(!kept.has_server(), "two servers would read one connection");
        let served = Arc::new(start()?);
        Ok(kept.served.get_or_init(|| served).clone())
    }

    /// Forgets a connection that is no longer served.
    pub fn remove(&self, id: u64) {
        let mut table = self.table.lock();
        table.by_id.remove(&id);
        KEPT.with([]).dec();
        self.leave_if_empty(&table);
    }

    /// Notes that the daemon has been asked to stop.
    pub fn want_to_leave(&self) {
        let mut table = self.table.lock();
        table.wants_to_leave = true;
        self.leave_if_empty(&table);
    }

    fn leave_if_empty(&self, table: &Table) {
        if table.wants_to_leave && table.by_id.is_empty() {
            self.leaving.cancel();
        }
    }

    /// Waits until the daemon is leaving, and returns the servers that it must hand over.
    pub async fn await_leaving(&self) -> Vec<Arc<ServedConnection>> {
        self.leaving.cancelled().await;
        self.table.lock().by_id.values().filter_map(|kept| kept.served.get().cloned()).collect()
    }
}
