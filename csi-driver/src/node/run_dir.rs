//! What the plugin reads and removes in the node's run directory. None of it needs a daemon.
//!
//! See `millrace_handover::run_dir` for the layout. Unpublishing goes by the target alone, so it looks in every
//! cluster's folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use millrace_handover::{
    pod_mounts::PodMounts,
    run_dir::{ClusterFolder, mount_name},
};

#[derive(Clone)]
pub struct RunDir(PathBuf);

/// Whether a connection still has pods, after one has been taken off its list.
#[derive(PartialEq)]
pub enum OtherPods {
    Listed,
    NoneListed,
}

impl RunDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// The names of the clusters that have folders.
    pub fn clusters(&self) -> impl Iterator<Item = String> {
        file_names(&self.0).filter_map(|name| name.into_string().ok())
    }

    pub fn cluster(&self, name: &str) -> ClusterFolder {
        ClusterFolder::new(self.0.join(name))
    }

    /// Takes a target off its connection's list of pod mounts, if it is on one.
    pub fn remove_pod_mount(&self, target: &Path) -> OtherPods {
        let mut others = OtherPods::NoneListed;
        for cluster in self.clusters() {
            let folder = self.cluster(&cluster);
            for id in PodMounts::connections(&folder) {
                let mounts = PodMounts::of(&folder, id);
                let was_listed = mounts.remove(target);
                if was_listed && !mounts.list().is_empty() {
                    others = OtherPods::Listed;
                }
            }
        }
        others
    }

    /// Whether what is mounted at `target` is one of the cluster's Datasets.
    pub fn has_mount_reference(&self, cluster: &str, target: &Path) -> bool {
        self.mount_reference(cluster, target).exists()
    }

    /// Lets the daemon evict the staged tree that was mounted at `target`, if one was.
    pub fn remove_mount_reference(&self, target: &Path) {
        for cluster in self.clusters() {
            let _ = fs::remove_file(self.mount_reference(&cluster, target));
        }
    }

    fn mount_reference(&self, cluster: &str, target: &Path) -> PathBuf {
        self.cluster(cluster).mount_references().join(mount_name(target))
    }

    /// How many files that were written through the mount at `target` are still only on this node.
    pub fn backlog(&self, target: &Path) -> usize {
        let ending = format!(".{}", mount_name(target));
        let spools = self.clusters().flat_map(|cluster| file_names(&self.cluster(&cluster).backlog()));
        spools.filter(|name| name.to_string_lossy().ends_with(&ending)).count()
    }
}

/// The names in a folder. One that cannot be read has none.
fn file_names(folder: &Path) -> impl Iterator<Item = std::ffi::OsString> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name())
}
