//! Deleted volumes, snapshots and Datasets, which are kept for a while and can be brought back.
//!
//! A volume in the trash keeps all of its keys, so its blobs are repaired and moved like any others. It gives up its
//! name and its owner. It goes for good when its time is up, when it is purged, or when the pool needs the space.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_core::{clock::unix_seconds, ids::VolumeId, record};
use millrace_engine::{Batch, MAX_BATCH_WRITES, Value};
use millrace_protocol::{
    error::{Error, Result},
    metadata::gives_way_to_deletion,
    view::PoolView,
    volume::{Label, Trashed, Volume, VolumeInfo, VolumeSpec},
};

use super::Catalog;
use crate::{keys, records::Session};

/// What each volume in the trash stores, by the volume and when it was deleted.
pub type TrashSizes = BTreeMap<(VolumeId, u64), u64>;

/// A volume's record, for a batch that depends on it.
struct Stored {
    volume: Volume,
    value: Value,
}

impl Stored {
    /// Writes the volume as it is now, provided that its record has not changed.
    fn save(self, batch: &mut Batch) {
        let key = keys::volume(self.volume.id);
        batch.guard(key.clone(), Some(self.value)).put(key, &self.volume);
    }

    fn check_unlocked(&self) -> Result<()> {
        let Some(until_s) = self.volume.locked_until_s() else { return Ok(()) };
        let kind = if self.volume.spec.is_dataset { "a revision of the Dataset" } else { "the snapshot" };
        Err(Error::Locked { what: format!("{kind} {}", self.volume.short_name()), until_s })
    }

    /// Fences its owners and frees its name.
    fn withdraw(&self, batch: &mut Batch) {
        if self.volume.exists() {
            batch.delete(keys::volume_name(&self.volume.spec.name));
            batch.writes.extend(
                (0..self.volume.division.parts).map(|part| (keys::owner(self.volume.id, part), None)),
            );
        }
    }
}

impl Catalog {
    /// `None` for a volume that has gone for good, or is on its way.
    async fn stored(&self, id: VolumeId) -> Result<Option<Stored>> {
        let Some(value) = self.engine.get(&keys::volume(id)).await? else { return Ok(None) };
        let volume: Volume = record::decode(&value)?;
        Ok((!volume.deleting).then_some(Stored { volume, value }))
    }

    /// Moves a volume to the trash, unless it is mounted or locked. One that is already there, or has gone, is no error.
    pub async fn trash_volume(&self, id: VolumeId, retention: Duration) -> Result<()> {
        let namespace = keys::namespace(id);
        loop {
            let Some(mut stored) = self.stored(id).await?.filter(|stored| stored.volume.exists()) else {
                return Ok(());
            };
            stored.check_unlocked()?;
            let mut batch = Batch::default();
            // Nodes that stage a Dataset have sessions too, and stop once it has gone.
            if !stored.volume.spec.is_dataset {
                // Read first, so that a session that opens from here on fails the batch.
                batch.guard(namespace.sequence(0), self.engine.get(&namespace.sequence(0)).await?);
                let sessions = self.engine.all::<Session>(keys::under(&namespace.sessions())).await?;
                let mut clients = sessions.into_iter().map(|session| session.client);
                if let Some(client) = clients.find(|client| !gives_way_to_deletion(client)) {
                    return Err(Error::Mounted(client));
                }
            }
            stored.withdraw(&mut batch);
            let unix_s = unix_seconds();
            stored.volume.guests.clear();
            stored.volume.trashed = Some(Trashed { unix_s, until_s: unix_s + retention.as_secs() });
            stored.save(&mut batch);
            if self.engine.commit(batch).await? {
                return Ok(());
            }
        }
    }

    /// Deletes a volume for good, if it is in the trash. The manager then removes its contents.
    pub async fn purge_volume(&self, id: VolumeId) -> Result<()> {
        self.delete_if(id, |volume| volume.trashed.is_some()).await
    }

    /// Deletes a volume for good, whoever is using it.
    pub async fn delete_volume(&self, id: VolumeId) -> Result<()> {
        self.delete_if(id, |_| true).await
    }

    async fn delete_if(&self, id: VolumeId, is_due: impl Fn(&Volume) -> bool) -> Result<()> {
        while let Some(mut stored) = self.stored(id).await? {
            if !is_due(&stored.volume) {
                return Err(Error::Conflict("the volume is not in the trash".into()));
            }
            stored.check_unlocked()?;
            let mut batch = Batch::default();
            stored.withdraw(&mut batch);
            batch.delete(keys::user_of(stored.volume.spec.layout.protection, id));
            stored.volume.deleting = true;
            stored.save(&mut batch);
            if self.engine.commit(batch).await? {
                break;
            }
        }
        Ok(())
    }

    /// Takes a volume out of the trash, under this name.
    pub async fn undelete_volume(&self, id: VolumeId, name: &str) -> Result<()> {
        loop {
            let mut stored = self.stored(id).await?.ok_or(Error::NoSuchVolume)?;
            if stored.volume.trashed.is_none() && stored.volume.spec.name == name {
                return Ok(());
            }
            if stored.volume.trashed.take().is_none() {
                return Err(Error::Conflict("the volume is not in the trash".into()));
            }
            if self.engine.get(&keys::volume_name(name)).await?.is_some() {
                return Err(Error::Conflict(format!("another volume has the name {name}")));
            }
            stored.volume.spec = VolumeSpec { name: name.into(), ..stored.volume.spec };
            stored.volume.spec.check()?;
            // Or its missing object would send a Dataset straight back.
            stored.volume.label.definition = None;
            let mut batch = Batch::default();
            batch.guard(keys::volume_name(name), None).put(keys::volume_name(name), &id);
            stored.save(&mut batch);
            if self.engine.commit(batch).await? {
                return Ok(());
            }
        }
    }

    pub async fn label_volume(&self, id: VolumeId, label: Label) -> Result<()> {
        self.update(&keys::volume(id), Error::NoSuchVolume, |volume: &mut Volume, _| {
            volume.label = label.clone();
            Ok(())
        })
        .await
    }

    /// Gives a Dataset's revisions to the Dataset whose volume is called `name`, which must have none of its own.
    /// Those that its earlier claims named are spared for `retention`.
    pub async fn adopt_dataset(&self, id: VolumeId, name: &str, retention: Duration) -> Result<()> {
        loop {
            let is_dataset = |stored: &Stored| stored.volume.exists() && stored.volume.spec.is_dataset;
            let mut orphan = self.stored(id).await?.filter(is_dataset).ok_or(Error::NoSuchVolume)?;
            if orphan.volume.spec.name == name {
                return Ok(());
            }
            let mut batch = Batch::default();
            let namesake: Option<VolumeId> = self.engine.record(&keys::volume_name(name)).await?;
            if let Some(namesake) = namesake {
                let mut empty = self.stored(namesake).await?.filter(is_dataset).ok_or(Error::NoSuchVolume)?;
                if !empty.volume.dataset.revisions.is_empty() {
                    return Err(Error::Conflict("that Dataset has imported a revision of its own".into()));
                }
                empty.withdraw(&mut batch);
                batch.delete(keys::user_of(empty.volume.spec.layout.protection, namesake));
                empty.volume.deleting = true;
                empty.save(&mut batch);
            }
            orphan.withdraw(&mut batch);
            batch
                .guard(keys::volume_name(name), namesake.as_ref().map(record::stored))
                .put(keys::volume_name(name), &id);
            let volume = &mut orphan.volume;
            volume.spec.name = name.into();
            volume.label.definition = None;
            volume.dataset.disown(unix_seconds() + retention.as_secs());
            orphan.save(&mut batch);
            if self.engine.commit(batch).await? {
                return Ok(());
            }
        }
    }

    /// What is in the trash, oldest first.
    pub async fn trash(&self) -> Result<Vec<VolumeInfo>> {
        let mut found = Vec::new();
        for volume in trash_of(&self.engine.all(keys::under(keys::VOLUMES)).await?) {
            found.push(VolumeInfo { volume: volume.clone(), usage: self.usage(volume.id).await? });
        }
        Ok(found)
    }

    /// Purges what has had its time, and tells writers whether room is on its way. Returns the oldest volume of the
    /// trash if the pool is short of room and nothing else is being freed.
    /// `sizes` remembers what each volume in the trash stores, which cannot change.
    pub async fn tend_trash(&self, view: &PoolView, sizes: &mut TrashSizes) -> Result<Option<Volume>> {
        let volumes = self.known_volumes()?;
        let trash = trash_of(&volumes);
        let sources: BTreeSet<VolumeId> =
            volumes.iter().filter_map(|volume| Some(volume.origin.as_ref()?.source)).collect();
        let earlier = std::mem::take(sizes);
        let mut raw_bytes = 0;
        for volume in &trash {
            if volume.trashed.is_some_and(|trashed| trashed.until_s <= unix_seconds()) {
                self.give_way(volume, "its time is up").await?;
            } else if volume.origin.is_none() && !sources.contains(&volume.id) {
                // Purging a copy, or a volume that has one, may free less than its size.
                let stay = (volume.id, volume.trashed.map_or(0, |trashed| trashed.unix_s));
                let stored_bytes = match earlier.get(&stay) {
                    Some(known) => *known,
                    None => self.usage(volume.id).await?.stored_bytes,
                };
                sizes.insert(stay, stored_bytes);
                raw_bytes += volume.spec.layout.stored_bytes(stored_bytes);
            }
        }
        self.give_notice(keys::TRASH_BYTES, raw_bytes).await?;

        let is_short = view.is_short();
        let is_under_way = is_short
            && (volumes.iter().any(|volume| volume.deleting && !volume.is_retained)
                || self.has_garbage(view).await?);
        self.give_notice(keys::IS_FREEING, (is_under_way || (is_short && !trash.is_empty())).into()).await?;
        Ok(trash.first().filter(|_| is_short && !is_under_way).map(|oldest| (*oldest).clone()))
    }

    /// Purges a volume, unless it has left the trash since it was seen.
    pub async fn give_way(&self, seen: &Volume, why: &str) -> Result<()> {
        tracing::info!(volume = seen.spec.name, "purging a volume from the trash: {why}");
        self.delete_if(seen.id, |volume| volume.trashed == seen.trashed).await
    }

    /// Whether any drive that is up has deleting to do, or soon will.
    async fn has_garbage(&self, view: &PoolView) -> Result<bool> {
        let served = view.map.targets.iter().filter(|target| view.served(target.id).is_some());
        let lists = [keys::GARBAGE.to_vec(), keys::PRUNINGS.to_vec()]
            .into_iter()
            .chain(served.map(|target| keys::deletions(target.id)));
        for scans in Vec::from_iter(lists.map(|prefix| (keys::under(&prefix), 1))).chunks(MAX_BATCH_WRITES) {
            if self.engine.scan_many(scans).await?.iter().any(|found| !found.is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn trash_of(volumes: &[Volume]) -> Vec<&Volume> {
    let mut trash: Vec<&Volume> =
        volumes.iter().filter(|volume| volume.trashed.is_some() && !volume.deleting).collect();
    trash.sort_by_key(|volume| volume.trashed.map(|trashed| trashed.unix_s));
    trash
}
