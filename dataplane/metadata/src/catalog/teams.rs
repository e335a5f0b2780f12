//! The teams' limits, and the guests of volumes.

use millrace_core::ids::{InodeId, VolumeId};
use millrace_engine::Batch;
use millrace_protocol::{
    error::{Error, Result},
    inode::Entry,
    teams::{MAX_GUESTS, TeamLimits},
    volume::{Guest, Volume, VolumeInfo},
};

use super::Catalog;
use crate::keys;

impl Catalog {
    pub async fn set_team_limits(&self, limits: &TeamLimits) -> Result<()> {
        let stored = self.look(|picture| picture.record::<TeamLimits>(keys::TEAM_LIMITS)).await?;
        if stored.unwrap_or_default() != *limits {
            let mut batch = Batch::default();
            batch.put(keys::TEAM_LIMITS.to_vec(), limits);
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    pub(crate) fn known_team_limits(&self) -> Result<TeamLimits> {
        self.known(|picture| Ok(picture.record(keys::TEAM_LIMITS)?.unwrap_or_default()))
    }

    pub async fn set_guests(&self, id: VolumeId, guests: Vec<Guest>) -> Result<()> {
        if guests.len() > MAX_GUESTS {
            return Err(Error::Invalid(format!("a volume can be shared {MAX_GUESTS} times")));
        }
        self.update_volume(id, |volume| {
            if volume.spec.is_dataset {
                return Err(Error::Invalid("a Dataset is shared by its own spec.shareWith".into()));
            }
            volume.guests = guests.clone();
            Ok(())
        })
        .await
    }

    pub async fn find_host(&self, guest: &str) -> Result<VolumeInfo> {
        let volumes = self.look(|picture| picture.records::<Volume>(keys::VOLUMES)).await?;
        let host = volumes.iter().find(|volume| volume.guests.iter().any(|known| known.name == guest));
        self.volume(host.ok_or(Error::NoSuchVolume)?.id).await
    }

    pub async fn find_folder(&self, id: VolumeId, path: &str) -> Result<InodeId> {
        let layers = self.layers(id).await?;
        let mut folder = InodeId::ROOT;
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let entry = layers.record::<Entry>(&keys::namespace(id).entry(folder, name.as_bytes())).await?;
            folder = match entry {
                Some(entry) if entry.format == libc::S_IFDIR => entry.inode,
                Some(_) => {
                    return Err(Error::Invalid(format!("in the path {path:?}, {name:?} is no folder")));
                }
                None => return Err(Error::Invalid(format!("the volume has no folder {path:?}"))),
            };
        }
        Ok(folder)
    }
}
