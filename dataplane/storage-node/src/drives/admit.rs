//! Putting an opened drive in service.
//!
//! A drive serves only after its saved pool map and its witness have both been compared with the metadata. If either
//! shows that the metadata is an old copy, the pool is halted instead.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use millrace_core::{ids::TargetId, pool_map::PoolMap};
use millrace_protocol::{
    error::Error,
    view::{Activity, DriveState},
};
use millrace_target::backend::Usage;
use tokio_util::task::AbortOnDropHandle;

use super::{Drives, OpenDrive, OpenDrives};
use crate::{
    backup,
    backup::witness::{OLD_METADATA, Vouching},
    config::{Domain, Opened},
};

/// The outcome of entering a drive in the pool map.
enum Entry {
    Made {
        target: TargetId,
        map: PoolMap,
    },
    /// The drive has saved a later map than the engine has.
    OldMetadata,
}

impl Drives {
    /// Admits a drive to the pool and starts its tasks, unless it is a copy of a drive that is in service.
    pub async fn admit(
        self: &Arc<Self>,
        open_drives: &mut OpenDrives,
        path: PathBuf,
        opened: Opened,
        usage: Usage,
    ) -> Result<()> {
        let id = opened.drive.id();
        let twin = open_drives.iter().find(|(other, open)| open.id == id && **other != path);
        if let Some(twin) = twin.map(|(other, _)| other.clone()) {
            if self.is_up(&twin) {
                let reason = format!("it is a copy of {}", twin.display());
                self.publish(&path, DriveState::Refused { reason, other_pool: None });
                return Ok(());
            }
            // The drive has come back under another name.
            open_drives.remove(&twin);
            self.states.lock().remove(&twin);
        }

        let Entry::Made { target, map } = self.enter_in_map(&path, &opened, usage).await? else {
            return self.halt().await;
        };
        let vouching = Vouching::admit(self.catalog.clone(), self.pool, target, opened.files.clone()).await?;
        // A full drive must still serve, and its sweep saves the map later.
        if let Err(error) = backup::save_map(&*opened.files, &map).await {
            tracing::warn!(drive = %path.display(), %error, "cannot save the pool map");
        }

        tracing::info!(drive = %path.display(), %target, "serving a drive");
        // The tasks of whatever drive had this path stop first.
        open_drives.remove(&path);
        self.server.add(opened.drive.clone(), &path.to_string_lossy());
        let activity = Activity { is_unverified: vouching.is_unverified, ..Activity::default() };
        self.publish_up(&path, target, usage, activity.clone());

        let task = tokio::spawn(self.clone().run_drive(path.clone(), target, opened, vouching, activity));
        open_drives.insert(path, OpenDrive { id, _task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    /// Adds the drive to the pool map, or records where a known drive now is.
    async fn enter_in_map(&self, path: &Path, opened: &Opened, usage: Usage) -> Result<Entry> {
        let id = opened.drive.id();
        let domain = match &self.domain {
            Domain::Named(domain) => domain.clone(),
            Domain::EachDrive => id.to_string(),
        };
        let saved = backup::saved_map(&*opened.files).await.ok();

        let enter = |map: &mut PoolMap| {
            if map.pool != self.pool {
                return Err(Error::Conflict("the engine now holds another pool".into()));
            }
            if saved.as_ref().is_some_and(|saved| map.predates(saved)) {
                return Ok(Entry::OldMetadata);
            }
            let target = map.admit(id, (&self.node, &path.to_string_lossy()), &domain, usage.capacity_bytes);
            Ok(Entry::Made { target, map: map.clone() })
        };
        Ok(self.catalog.update_map(enter).await?)
    }

    /// Halts the pool because its metadata is an old copy. It always returns an error.
    pub(super) async fn halt(&self) -> Result<()> {
        self.catalog.halt(self.pool, OLD_METADATA).await?;
        Err(Error::Unavailable(OLD_METADATA.into()).into())
    }
}
