//! Why a step of a Dataset's reconciliation failed, and the reason that its status gives for that.

use millrace_core::layout::InvalidProtection;
use millrace_protocol::error::Error as MetadataError;

use crate::{
    kube::{
        conditions::{Finding, Reason},
        error::{WriteError, describe},
    },
    pool::{ConnectError, LookupError},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Protection(#[from] InvalidProtection),
    #[error(transparent)]
    Metadata(#[from] MetadataError),

    #[error("spec.cluster")]
    NoCluster(#[from] LookupError),
    #[error("StorageCluster {cluster} is not ready")]
    ClusterNotReady { cluster: String },
    /// A field breaks a rule that the schema cannot check. The message names the field.
    #[error("{0}")]
    InvalidSpec(String),
    #[error(
        "spec.source, spec.include and spec.exclude take over 256 KiB: split the files among several \
         Datasets"
    )]
    SpecTooLarge,
    #[error("the claim {claim} of an earlier Dataset is replaced once no pod uses it")]
    EarlierClaim { claim: String },

    /// It reads the same whether or not the other Dataset exists, which is not this namespace's to know.
    #[error("spec.source.dataset names no Dataset whose spec.shareWith has this namespace")]
    NotShared,
    #[error("spec.source.dataset has been made anew, and pods still use the old one")]
    OwnerReplaced,
    #[error("spec.source.dataset is not in StorageCluster {cluster}: check spec.cluster")]
    OwnerElsewhere { cluster: String },
}

impl Error {
    /// The error as the reason and message of the condition `Ready`.
    pub fn finding(&self) -> Finding {
        let reason = match self {
            Self::Metadata(_)
            | Self::NoCluster(_)
            | Self::ClusterNotReady { .. }
            | Self::OwnerElsewhere { .. } => Reason::ClusterNotReady,
            Self::InvalidSpec(_) => Reason::InvalidSpec,
            Self::EarlierClaim { .. } => Reason::Binding,
            Self::NotShared => Reason::NotShared,
            Self::OwnerReplaced => Reason::InUse,
            Self::Kubernetes(_)
            | Self::Write(_)
            | Self::Connect(_)
            | Self::Protection(_)
            | Self::SpecTooLarge => Reason::ApplyFailed,
        };
        reason.with(describe(self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_cluster_is_blamed_on_the_field_that_names_it() {
        let finding = Error::from(LookupError::Unknown("fast".into())).finding();
        assert_eq!(finding.reason, Reason::ClusterNotReady);
        assert_eq!(finding.message, "spec.cluster: there is no StorageCluster named fast");
    }
}
