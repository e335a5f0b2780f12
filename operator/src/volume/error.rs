//! Why a volume cannot be provisioned, expanded or reclaimed.

use std::num::TryFromIntError;

use millrace_core::size::InvalidSize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    /// The CSI Controller service refused.
    #[error("{message}")]
    Refused { message: String },
    #[error("no volume was returned")]
    NoVolume,

    #[error("the claim has no storageClassName")]
    NoClass,
    #[error("there is no VolumeAttributesClass {name} with the driverName csi.millrace.dev")]
    NoAttributesClass { name: String },
    #[error("the claim asks for no storage")]
    NoSize,
    #[error(transparent)]
    InvalidSize(#[from] InvalidSize),
    #[error(transparent)]
    TooLarge(#[from] TryFromIntError),
    #[error("a claim with a selector cannot be provisioned: remove spec.selector")]
    HasSelector,

    #[error(
        "dataSource must be a claim, a Snapshot or a Restore of this namespace; a VolumeSnapshot needs the chart's sidecars.enabled \
         and sidecars.snapshots"
    )]
    UnsupportedSource,
    #[error("the dataSource {claim} does not exist")]
    MissingSource { claim: String },
    #[error("the Snapshot {name} has not been taken: see its conditions")]
    UntakenSnapshot { name: String },
    #[error("the dataSource {claim} is not bound yet")]
    UnboundSource { claim: String },
    #[error("the dataSource {claim} is not a Millrace volume: copy its files, or make a Dataset of it")]
    ForeignSource { claim: String },
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self::Refused { message: status.message().into() }
    }
}
