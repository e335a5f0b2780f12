//! The plugin's calls to a cluster's client daemon. See `millrace_handover::messages`.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    time::Duration,
};

use millrace_handover::{
    messages::{Attachment, Description, Reply, Request},
    socket::{self, Packet},
};

use super::run_dir::RunDir;
use crate::{error::Error, handle::Handle};

/// How long to wait for what a daemon answers from memory.
pub const LOCAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for what a daemon must ask the pool.
pub const POOL_TIMEOUT: Duration = Duration::from_secs(35);

pub struct DaemonClient<'a> {
    cluster: &'a str,
    socket: PathBuf,
}

impl<'a> DaemonClient<'a> {
    pub fn new(run_dir: &RunDir, cluster: &'a str) -> Self {
        Self { cluster, socket: run_dir.cluster(cluster).daemon_socket() }
    }

    /// Asks about one of the cluster's volumes, or a claim of one of its Datasets.
    pub fn describe(&self, handle: &Handle) -> Result<Description, Error> {
        debug_assert_eq!(handle.cluster, self.cluster);
        match self.ask(&Request::Describe(handle.name.clone()), POOL_TIMEOUT)?.message {
            Reply::Described(description) => Ok(description),
            _ => Err(Error::NoSuchVolume(handle.to_string())),
        }
    }

    /// Gives the daemon a copy of a connection. If it has one, it reads the connection's list of pods again.
    pub fn attach(&self, attachment: &Attachment, device: &OwnedFd) -> Result<(), Error> {
        let request = Request::Attach(attachment.clone().into());
        self.call(&request, Some(device.as_fd()), LOCAL_TIMEOUT)?;
        Ok(())
    }

    /// Sends a request that has no descriptor. [`Reply::Unavailable`] becomes an error.
    pub fn ask(&self, request: &Request, timeout: Duration) -> Result<Packet<Reply>, Error> {
        self.call(request, None, timeout)
    }

    fn call(
        &self,
        request: &Request,
        descriptor: Option<BorrowedFd>,
        timeout: Duration,
    ) -> Result<Packet<Reply>, Error> {
        match socket::call(&self.socket, request, descriptor, timeout) {
            Ok(Packet { message: Reply::Unavailable(reason), .. }) => Err(Error::Daemon(reason)),
            Ok(reply) => Ok(reply),
            Err(source) => Err(Error::NoDaemon { cluster: self.cluster.into(), source }),
        }
    }
}
