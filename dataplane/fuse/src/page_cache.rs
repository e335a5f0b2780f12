//! Having the kernel drop cached pages.
//!
//! That waits, and cannot be killed, for reads and write-backs of those pages. A server that crashed in the middle of
//! it would wait on itself and never exit, and so would have no successor. The CSI plugin therefore does it for a
//! client daemon, which does it itself only while the plugin is away.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_client::fs::{Conflict, Kernel};
use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_handover::{
    invalidate::invalidate,
    messages::{Invalidation, Reply},
    socket::{self, Packet},
};
use tokio::sync::{RwLock, oneshot};

use crate::{kernel::server::Server, pods::Pods};

/// The plugin waits for reads and write-backs, and those may wait this long for the pool.
const PLUGIN_TIMEOUT: Duration = millrace_client::pool::DEFAULT_IO_TIMEOUT;

/// The CSI plugin's socket, and the id by which the plugin knows the connection.
#[derive(Clone)]
pub struct PluginAddress {
    pub socket: PathBuf,
    pub connection: u64,
}

/// The kernel's cache of one connection, as the file system sees it.
pub struct PageCache {
    pub server: Arc<Server>,
    pub plugin: Option<PluginAddress>,
    pub pods: Arc<Pods>,
    /// Read-locked while a thread of this process is dropping pages. A hand-over write-locks it for good.
    pub invalidating: Arc<RwLock<()>>,
}

enum PluginAnswer {
    Done,
    /// There is no plugin, or it is away, or it does not have the connection.
    NotDone,
}

impl PageCache {
    async fn ask_plugin(&self, inode: InodeId, ranges: Ranges, least_size: u64) -> io::Result<PluginAnswer> {
        let Some(plugin) = self.plugin.clone() else { return Ok(PluginAnswer::NotDone) };
        let request = Invalidation { connection: plugin.connection, inode, ranges, least_size };

        // A process that is leaving would wait for one of the runtime's threads, so this has its own.
        let (sender, answer) = oneshot::channel();
        std::thread::Builder::new().spawn(move || {
            let _ = sender.send(socket::call(&plugin.socket, &request, None, PLUGIN_TIMEOUT));
        })?;

        match answer.await.map_err(io::Error::other)? {
            Ok(Packet { message: Reply::Done, .. }) => Ok(PluginAnswer::Done),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            Ok(_) | Err(_) => Ok(PluginAnswer::NotDone),
        }
    }

    async fn invalidate_here(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
        let invalidating = self.invalidating.clone().read_owned().await;
        let server = self.server.clone();
        let ranges = ranges.clone();
        tokio::task::spawn_blocking(move || {
            let _invalidating = invalidating;
            invalidate(server.device(), inode, &ranges, least_size)
        })
        .await?
    }
}

#[async_trait]
impl Kernel for PageCache {
    async fn invalidate(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
        match self.ask_plugin(inode, ranges.clone(), least_size).await? {
            PluginAnswer::Done => {}
            PluginAnswer::NotDone => self.invalidate_here(inode, ranges, least_size).await?,
        }
        // The kernel does not wait for the write-backs that it had already begun.
        self.server.await_write_backs(inode.0).await
    }

    fn report(&self, inode: InodeId, conflict: &Conflict) {
        self.pods.report(&format!(
            "the file that `find -inum {inode}` shows: {conflict}; programs that share memory through a \
             file must run on one node, with the same fsGroup"
        ));
    }
}
