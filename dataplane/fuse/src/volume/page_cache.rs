//! Having the kernel drop cached pages.
//!
//! That waits, and cannot be killed, for reads and write-backs of those pages. A server that crashed in the middle of
//! it would wait on itself and never exit, and so would have no successor. The CSI plugin therefore does it for a
//! client daemon, which does it itself only while the plugin is away.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_client::fs::{Conflict, Kernel};
use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_handover::{socket, socket::Invalidation};
use tokio::sync::{RwLock, oneshot};

use crate::{kernel::server::Server, pods::Pods};

const PLUGIN_TIMEOUT: Duration = millrace_client::pool::DEFAULT_IO_TIMEOUT;

/// The CSI plugin's socket, and what it calls the connection.
#[derive(Clone)]
pub struct Plugin {
    pub socket: PathBuf,
    pub connection: u64,
}

pub struct PageCache {
    pub server: Arc<Server>,
    pub plugin: Option<Plugin>,
    pub pods: Arc<Pods>,
    /// Read-locked while a thread of this process is in the kernel's hands.
    pub in_progress: Arc<RwLock<()>>,
}

impl PageCache {
    /// Returns false if the plugin is away, or does not hold the connection.
    async fn ask_plugin(&self, inode: InodeId, ranges: Ranges, least_size: u64) -> io::Result<bool> {
        let Some(Plugin { socket, connection }) = self.plugin.clone() else { return Ok(false) };
        let request = Invalidation { connection, inode, ranges, least_size };
        let (sender, answer) = oneshot::channel();
        // Not one of the runtime's threads, which a process that is leaving would wait for.
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(socket::call(&socket, &request, None, PLUGIN_TIMEOUT))))?;
        match answer.await.map_err(io::Error::other)? {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            answer => Ok(matches!(answer, Ok((socket::Reply::Done, _)))),
        }
    }
}

#[async_trait]
impl Kernel for PageCache {
    async fn invalidate(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
        if !self.ask_plugin(inode, ranges.clone(), least_size).await? {
            let in_progress = self.in_progress.clone().read_owned().await;
            let server = self.server.clone();
            let ranges = ranges.clone();
            let invalidate = move || {
                let _in_progress = in_progress;
                millrace_handover::invalidate::invalidate(server.device(), inode, &ranges, least_size)
            };
            tokio::task::spawn_blocking(invalidate).await??;
        }
        // The kernel does not wait for the write-backs that it had already begun.
        self.server.await_write_backs(inode.0).await
    }

    fn report(&self, inode: InodeId, conflict: &Conflict) {
        self.pods.report(&format!(
            "the file that `find -inum {inode}` shows: {conflict}; programs that share memory through a file must run on one node, with the same fsGroup"
        ));
    }
}
