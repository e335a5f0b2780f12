//! The pods that share a connection.
//!
//! The CSI plugin keeps a file for each pod's mount in the run directory, so that either process can restart. The
//! plugin clones new mounts from those that are listed, and the daemon charges requests to their pods.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use millrace_core::record;
use serde::{Deserialize, Serialize};

use crate::run_dir::{ClusterFolder, connection_name, mount_name, parse_connection_name};

/// One pod's mount of a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodMount {
    pub target: PathBuf,
    pub subject: Subject,
}

/// The volume and the pod that a mount is for, as metrics and events name them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub volume: String,
    pub namespace: String,
    /// The pod's name or, outside Kubernetes, the mount's path.
    pub pod: String,
    /// The pod's UID, which is empty if it is not known.
    #[serde(default)]
    pub uid: String,
}

/// The folder that lists the pod mounts of one connection.
#[derive(Clone)]
pub struct PodMounts {
    folder: PathBuf,
}

impl PodMounts {
    pub fn of(cluster: &ClusterFolder, connection: u64) -> Self {
        Self { folder: cluster.pod_mounts().join(connection_name(connection)) }
    }

    /// The ids of the cluster's connections that have such a folder.
    pub fn connections(cluster: &ClusterFolder) -> Vec<u64> {
        entries(&cluster.pod_mounts())
            .filter_map(|entry| parse_connection_name(entry.file_name().to_str()?))
            .collect()
    }

    pub fn add(&self, mount: &PodMount) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join(mount_name(&mount.target)), record::message(mount))
    }

    /// Takes a mount off the list, and returns whether it was on it. The folder goes with its last file.
    pub fn remove(&self, target: &Path) -> bool {
        let was_listed = fs::remove_file(self.folder.join(mount_name(target))).is_ok();
        if was_listed {
            let _ = fs::remove_dir(&self.folder);
        }
        was_listed
    }

    /// The listed mounts, less any whose file is still being written.
    pub fn list(&self) -> Vec<PodMount> {
        entries(&self.folder).filter_map(|entry| record::decode(&fs::read(entry.path()).ok()?).ok()).collect()
    }
}

/// A folder's entries. One that cannot be read has none.
fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
