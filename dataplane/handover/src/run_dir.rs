//! The layout of a node's run directory, which outlasts the plugin and the daemons, but not the node's boot.
//!
//! It has a folder for each cluster:
//!
//! ```text
//! client.sock                   the client daemon's socket
//! plugin.sock                   the CSI plugin's socket
//! mounts/CONNECTION/            a connection's journal, for the daemon's successor
//! pods-v1/CONNECTION/MOUNT      a pod's mount of a shared connection
//! loans-v1/MOUNT                a mount reference
//! backlog-v1/*.MOUNT            a spool that has yet to drain
//! ```
//!
//! CONNECTION is a [`connection_name`], and MOUNT is a [`mount_name`].

use std::path::{Path, PathBuf};

use millrace_protocol::inode::cookie;

/// One cluster's folder in the run directory.
#[derive(Clone)]
pub struct ClusterFolder(PathBuf);

impl ClusterFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The socket on which the client daemon takes the plugin's requests.
    pub fn daemon_socket(&self) -> PathBuf {
        self.0.join("client.sock")
    }

    /// The socket on which the plugin takes the client daemon's invalidations.
    pub fn plugin_socket(&self) -> PathBuf {
        self.0.join("plugin.sock")
    }

    /// The folder that has a folder for each connection's journal. Only the daemon uses it.
    pub fn journals(&self) -> PathBuf {
        self.0.join("mounts")
    }

    /// The folder that has a folder of pod mounts for each shared connection. Only the plugin writes in it.
    pub(crate) fn pod_mounts(&self) -> PathBuf {
        self.0.join("pods-v1")
    }

    /// The folder that has a file for each mount of a Dataset. The daemon makes the files, and the plugin removes them,
    /// since unpublishing must not need the daemon.
    pub fn mount_references(&self) -> PathBuf {
        self.0.join("loans-v1")
    }

    /// The folder in which the daemon has a file for each spool that has yet to drain. The file's name ends with a dot
    /// and the [`mount_name`] of the mount that wrote the spool.
    pub fn backlog(&self) -> PathBuf {
        self.0.join("backlog-v1")
    }
}

/// What stands for the mount at `target` in file names: a hash of that path.
pub fn mount_name(target: &Path) -> String {
    format!("{:016x}", cookie(target.as_os_str().as_encoded_bytes()))
}

/// What stands for a connection in file names.
pub fn connection_name(id: u64) -> String {
    format!("{id:016x}")
}

pub(crate) fn parse_connection_name(name: &str) -> Option<u64> {
    u64::from_str_radix(name, 16).ok()
}
