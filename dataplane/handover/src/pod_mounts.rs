//! The pods that share a connection.
//!
//! The CSI plugin keeps a file for each in the connection's folder of the run directory, so that either process can
//! restart.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use millrace_core::record;
use serde::{Deserialize, Serialize};

use crate::socket::reference_name;

pub const FOLDER: &str = "pods-v1";

/// One pod's mount of a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodMount {
    pub target: PathBuf,
    pub subject: Subject,
}

/// The files that list the members of one connection.
#[derive(Clone)]
pub struct PodMounts(PathBuf);

impl PodMounts {
    /// `cluster` is a cluster's folder in the run directory.
    pub fn of(cluster: &Path, connection: u64) -> Self {
        Self(cluster.join(FOLDER).join(format!("{connection:016x}")))
    }

    /// The connections that have members.
    pub fn connections(cluster: &Path) -> Vec<u64> {
        let entries = fs::read_dir(cluster.join(FOLDER)).into_iter().flatten().flatten();
        entries.filter_map(|entry| u64::from_str_radix(entry.file_name().to_str()?, 16).ok()).collect()
    }

    pub fn add(&self, member: &PodMount) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join(reference_name(&member.target)), record::message(member))
    }

    /// Returns whether it was a member.
    pub fn remove(&self, target: &Path) -> bool {
        let was_member = fs::remove_file(self.0.join(reference_name(target))).is_ok();
        if was_member {
            let _ = fs::remove_dir(&self.0);
        }
        was_member
    }

    /// One that is still being written is left out.
    pub fn list(&self) -> Vec<PodMount> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| record::decode(&fs::read(entry.path()).ok()?).ok()).collect()
    }
}

/// Whose mount it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub volume: String,
    pub namespace: String,
    /// Outside Kubernetes, the mount's path.
    pub pod: String,
    /// The pod's.
    #[serde(default)]
    pub uid: String,
}
