//! Having the kernel drop cached pages and names.
//!
//! That waits, and cannot be killed, for requests that have the pages or directories locked. A server that crashed in
//! the middle of it would wait on itself and never exit, and so would have no successor. The CSI plugin therefore does
//! it for a client daemon, which does it itself only while the plugin is away.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_client::fs::{Conflict, InKernel, Kernel, KernelNames, StaleName};
use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_handover::{
    invalidate::{forget_attributes, invalidate},
    messages::{self, Invalidation, MAX_STALE_NAMES, Reply, Stale},
    socket::{self, Packet},
};
use tokio::sync::{RwLock, oneshot};

use crate::{kernel::server::Server, pods::Pods, top::Top};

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
    pub top: Top,
    /// Read-locked while a thread of this process is dropping pages. A hand-over write-locks it for good.
    pub invalidating: Arc<RwLock<()>>,
}

enum PluginAnswer {
    Done,
    /// There is no plugin, or it is away, or it does not have the connection.
    NotDone,
}

impl PageCache {
    async fn ask_plugin(&self, stale: Stale) -> io::Result<PluginAnswer> {
        let Some(plugin) = self.plugin.clone() else { return Ok(PluginAnswer::NotDone) };
        let request = Invalidation { connection: plugin.connection, stale };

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

    async fn invalidate_here(&self, stale: Stale) -> io::Result<()> {
        let invalidating = self.invalidating.clone().read_owned().await;
        let server = self.server.clone();
        tokio::task::spawn_blocking(move || {
            let _invalidating = invalidating;
            invalidate(server.device(), &stale)
        })
        .await?
    }

    async fn drop_stale(&self, stale: Stale) -> io::Result<()> {
        match self.ask_plugin(stale.clone()).await? {
            PluginAnswer::Done => Ok(()),
            PluginAnswer::NotDone => self.invalidate_here(stale).await,
        }
    }
}

#[async_trait]
impl KernelNames for PageCache {
    fn forget_attr(&self, inode: InodeId) -> io::Result<InKernel> {
        let inode = self.top.in_kernel(inode);
        Ok(if forget_attributes(self.server.device(), inode)? { InKernel::Present } else { InKernel::Absent })
    }

    async fn forget_names(&self, names: Vec<StaleName>) -> io::Result<()> {
        let as_message = |StaleName { parent, name, is_missing }| messages::StaleName {
            parent: self.top.in_kernel(parent),
            name,
            is_missing,
        };
        for names in names.chunks(MAX_STALE_NAMES) {
            self.drop_stale(Stale::Names(names.iter().cloned().map(as_message).collect())).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Kernel for PageCache {
    async fn invalidate(&self, inode: InodeId, ranges: &Ranges, least_size: u64) -> io::Result<()> {
        self.drop_stale(Stale::Pages { inode, ranges: ranges.clone(), least_size }).await?;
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
