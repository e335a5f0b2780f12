//! Finding and copying volumes by the names that users give.

use millrace_protocol::{
    error::Error as MetadataError,
    volume::{Label, Volume, VolumeCopy, VolumeInfo, VolumeSpec},
};

use crate::{connection::MetadataClient, trash};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no volume {0}: `millrace volumes` lists them")]
    NotFound(String),
    #[error("there is no volume {0}: {hint}", hint = trash::NAMESAKE_HINT)]
    InTrash(String),
    #[error("the name {0} is taken: choose another, or remove that volume")]
    NameTaken(String),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
}

#[derive(Clone, Copy, PartialEq)]
pub enum CopyKind {
    Snapshot,
    Clone,
}

impl CopyKind {
    /// The word for it in messages, which is also the command that makes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Clone => "clone",
        }
    }
}

/// Whether the name is of the kind that Kubernetes gives to the volumes and snapshots that it makes.
pub fn is_from_kubernetes(name: &str) -> bool {
    name.starts_with("pvc-") || name.starts_with("snapshot-")
}

/// The volume of this name. If there is none, the error says whether the trash has one.
pub async fn find(metadata: &MetadataClient, name: &str) -> Result<Volume, Error> {
    match metadata.find_volume(name).await? {
        Some(found) => Ok(found.volume),
        None if trash::has_volume(metadata, name).await? => Err(Error::InTrash(name.into())),
        None => Err(Error::NotFound(name.into())),
    }
}

/// Makes a snapshot or a clone of `source` as it is now, under a name that must be free.
pub async fn copy(
    metadata: &MetadataClient,
    source: &str,
    name: &str,
    kind: CopyKind,
) -> Result<VolumeInfo, Error> {
    let original = find(metadata, source).await?;
    // The catalog would return an earlier copy of that name, which would pass for one made now.
    if metadata.find_volume(name).await?.is_some() {
        return Err(Error::NameTaken(name.into()));
    }

    let spec = VolumeSpec { name: name.into(), ..original.spec };
    let copy = VolumeCopy {
        spec,
        quota_bytes: None,
        is_snapshot: kind == CopyKind::Snapshot,
        label: Label::default(),
    };
    Ok(metadata.copy_volume(original.id, copy).await?)
}
