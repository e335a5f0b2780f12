//! Why a call failed. The text is what a user reads in `kubectl describe`, and the gRPC code decides what Kubernetes
//! does next.

use std::{
    io,
    path::{Path, PathBuf},
};

use millrace_protocol::error::Error as MetadataError;
use tokio::task::JoinError;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The request is wrong.
    #[error("the request has no {0}")]
    Missing(&'static str),
    #[error("StorageClass parameters: {reason}")]
    StorageClassParameter { reason: String },
    #[error("a VolumeSnapshotClass has no parameters: remove {key:?}")]
    SnapshotClassParameter { key: String },
    #[error("VolumeAttributesClass parameters: {reason}")]
    AttributesClassParameter { reason: String },
    #[error("{0}")]
    OverQuota(String),
    #[error("Millrace has no block volumes: set volumeMode to Filesystem")]
    BlockVolume,
    #[error("the mount option {0:?} is unknown: mountOptions can have ro and noexec")]
    UnknownMountOption(String),
    #[error("the mount group {0:?} is not a number")]
    MalformedMountGroup(String),
    #[error("the capacity range is negative or empty")]
    CapacityRange,
    #[error("max_entries is negative")]
    NegativeMaxEntries,
    #[error("the listing's token is not one that was given out")]
    UnknownToken,
    #[error("a copy stays in its source's pool: use a StorageClass of StorageCluster {source_cluster}")]
    CopyToAnotherPool { source_cluster: String },
    #[error("this volume is a Dataset's: delete the Dataset")]
    BelongsToDataset,

    // The request does not fit what there is.
    #[error("the volume {0} does not exist")]
    NoSuchVolume(String),
    #[error("the volume {0} exists with another size")]
    ExistsWithAnotherSize(String),
    #[error("nothing is published at {0}")]
    NotPublished(PathBuf),
    #[error("{0} already has another mount")]
    HasAnotherMount(PathBuf),
    #[error("the volume is for one pod, and is mounted at {0}")]
    MountedForAnotherPod(PathBuf),
    #[error("another call for {0} is in progress")]
    Busy(PathBuf),

    // It may work later.
    /// Why the operator could not find a cluster, or the PersistentVolumes of a volume.
    #[error("{0}")]
    Operator(String),
    #[error(
        "the client daemon of StorageCluster {cluster} does not answer on this node ({source}): check that \
         its pod runs here, and spec.clients"
    )]
    NoDaemon { cluster: String, source: io::Error },
    /// Why the client daemon could not do what it was asked.
    #[error("{0}")]
    Daemon(String),
    #[error("the pool of StorageCluster {cluster} does not answer")]
    PoolTimeout { cluster: String },
    #[error("{files} files of this pod have yet to drain from the node's local tier")]
    NotDrained { files: usize },
    #[error(transparent)]
    Task(#[from] JoinError),

    // The node or the pool has refused.
    #[error("cannot {action} {path}: {source}")]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error(transparent)]
    Pool(#[from] MetadataError),
}

impl Error {
    fn code(&self) -> Code {
        match self {
            Self::OverQuota(_) => Code::ResourceExhausted,
            Self::Missing(_)
            | Self::StorageClassParameter { .. }
            | Self::SnapshotClassParameter { .. }
            | Self::AttributesClassParameter { .. }
            | Self::BlockVolume
            | Self::UnknownMountOption(_)
            | Self::MalformedMountGroup(_)
            | Self::NegativeMaxEntries
            | Self::CopyToAnotherPool { .. }
            | Self::BelongsToDataset => Code::InvalidArgument,
            Self::CapacityRange => Code::OutOfRange,
            Self::NoSuchVolume(_) | Self::NotPublished(_) => Code::NotFound,
            Self::ExistsWithAnotherSize(_) | Self::HasAnotherMount(_) => Code::AlreadyExists,
            Self::MountedForAnotherPod(_) => Code::FailedPrecondition,
            Self::Busy(_) | Self::UnknownToken => Code::Aborted,
            Self::Operator(_)
            | Self::NoDaemon { .. }
            | Self::Daemon(_)
            | Self::PoolTimeout { .. }
            | Self::NotDrained { .. }
            | Self::Task(_) => Code::Unavailable,
            Self::Io { .. } => Code::Internal,
            Self::Pool(error) => pool_code(error),
        }
    }
}

fn pool_code(error: &MetadataError) -> Code {
    match error {
        MetadataError::Invalid(_) => Code::InvalidArgument,
        MetadataError::NoSuchVolume => Code::NotFound,
        MetadataError::Conflict(_) => Code::AlreadyExists,
        MetadataError::Mounted(_) => Code::FailedPrecondition,
        MetadataError::TooSmall(_) => Code::ResourceExhausted,
        MetadataError::Unavailable(_) | MetadataError::Halted(_) | MetadataError::LocallyOwned { .. } => {
            Code::Unavailable
        }
        _ => Code::Internal,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}

/// For `map_err`: makes an error that reads "cannot ACTION PATH: ...".
pub fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.into(), source }
}
