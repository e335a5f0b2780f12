//! Finding volumes in the trash, and bringing them back.
//!
//! A volume gives up its name when it is deleted, so the trash may have several of one name. Their ids tell them apart.

use millrace_core::ids::VolumeId;
use millrace_protocol::{
    error::Error as MetadataError,
    volume::{Volume, VolumeInfo},
};

use crate::{
    connection::MetadataClient,
    status::{DATASET_PREFIX, VolumeStatus},
};

/// What to add to a message about a missing volume, if the trash has one of that name.
pub const NAMESAKE_HINT: &str =
    "one of that name is in the trash, and `millrace volume undelete` brings it back";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not in the trash: `millrace volumes` lists what is")]
    NotFound(String),
    #[error("the trash has no {name} with ID {id}, only with {}", listed(.ids))]
    WrongId { name: String, id: u64, ids: Vec<u64> },
    #[error("the trash has several called {name}: choose with --id, of {} (the last is the newest)", listed(.ids))]
    Ambiguous { name: String, ids: Vec<u64> },
    #[error("{reason}: give --as NAME, with a name that is free")]
    NameTaken { reason: String },
    #[error(transparent)]
    Metadata(#[from] MetadataError),
}

fn listed(ids: &[u64]) -> String {
    ids.iter().map(u64::to_string).collect::<Vec<_>>().join(", ")
}

/// A volume, a snapshot or a Dataset in the trash.
pub struct Entry {
    pub id: VolumeId,
    pub is_dataset: bool,
    pub status: VolumeStatus,
}

/// How a user names an entry.
#[derive(Clone, Copy)]
pub struct Selector<'a> {
    /// The volume's name, or that of the claim or Dataset that had it.
    pub name: &'a str,
    /// Needed only if several entries go by that name.
    pub id: Option<u64>,
}

impl Selector<'_> {
    fn names(&self, status: &VolumeStatus) -> bool {
        let dataset = status.name.strip_prefix(DATASET_PREFIX);
        let in_default_namespace = dataset.and_then(|dataset| dataset.strip_prefix("default/"));
        [Some(&*status.name), status.claim.as_deref(), dataset, in_default_namespace]
            .contains(&Some(self.name))
    }

    /// Picks the one entry that is meant from a list, in which volumes that are not in the trash are ignored.
    pub fn choose(&self, volumes: Vec<VolumeStatus>) -> Result<Entry, Error> {
        let mut found = Vec::new();
        for status in volumes {
            if let Some(trash) = &status.trash
                && self.names(&status)
            {
                found.push(Entry { id: VolumeId(trash.id), is_dataset: trash.is_dataset, status });
            }
        }

        let name = self.name.to_owned();
        let ids: Vec<u64> = found.iter().map(|entry| entry.id.0).collect();
        match self.id {
            _ if found.is_empty() => Err(Error::NotFound(name)),
            Some(id) => {
                found.into_iter().find(|entry| entry.id.0 == id).ok_or(Error::WrongId { name, id, ids })
            }
            None if found.len() > 1 => Err(Error::Ambiguous { name, ids }),
            None => Ok(found.remove(0)),
        }
    }

    /// Picks the one entry that is meant from a pool's trash.
    pub async fn find(&self, metadata: &MetadataClient) -> Result<Entry, Error> {
        self.choose(metadata.trash().await?.into_iter().map(VolumeStatus::new).collect())
    }
}

/// Brings an entry back under `name`.
pub async fn undelete(metadata: &MetadataClient, id: VolumeId, name: &str) -> Result<(), Error> {
    match metadata.undelete_volume(id, name.into()).await {
        Err(MetadataError::Conflict(reason)) => Err(Error::NameTaken { reason }),
        outcome => Ok(outcome?),
    }
}

/// Whether the trash has a volume of exactly this name.
pub async fn has_volume(metadata: &MetadataClient, name: &str) -> Result<bool, MetadataError> {
    Ok(metadata.trash().await?.iter().any(|entry| entry.volume.spec.name == name))
}

/// What to add to the failure of a local Dataset that lacks its pinned revision, if a namesake in the trash has it.
pub async fn revision_hint(
    metadata: &MetadataClient,
    volume: VolumeId,
    pinned: Option<&str>,
) -> Result<Option<String>, MetadataError> {
    let Volume { spec, dataset, .. } = metadata.volume(volume).await?.volume;
    if pinned.is_none() || dataset.revision(pinned).is_some() {
        return Ok(None);
    }

    let has_revision = |VolumeInfo { volume: old, .. }: &VolumeInfo| {
        old.spec.name == spec.name && old.dataset.revision(pinned).is_some()
    };
    let Some(namesake) = metadata.trash().await?.into_iter().rfind(has_revision) else { return Ok(None) };
    let name = spec.name.strip_prefix(DATASET_PREFIX).unwrap_or(&spec.name);
    Ok(Some(format!(
        "its pinned revision is in the trash: run `millrace dataset remove {name}`, and then `millrace \
         volume undelete {name} --id {}`",
        namesake.volume.id
    )))
}
