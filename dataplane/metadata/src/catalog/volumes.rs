//! Creating and finding volumes. `trash` deletes them.

use std::time::Duration;

use millrace_core::ids::{InodeId, VolumeId};
use millrace_engine::{Batch, MAX_BATCH_WRITES, decode, decode_all};
use millrace_protocol::{
    division::MAX_PARTS,
    error::{Error, Result},
    inode::{Attr, Time},
    volume::{Modification, Usage, Volume, VolumeInfo, VolumeSpec},
};

use super::{Catalog, flags::Flag};
use crate::{
    keys,
    records::{Census, Inode, SizeTotals, Totals},
};

pub const USAGE_MARK_INTERVAL: Duration = Duration::from_secs(8);

impl Catalog {
    /// Creates a volume with an empty root, or returns the one that has this name and spec already.
    pub async fn create_volume(&self, spec: VolumeSpec, quota_bytes: Option<u64>) -> Result<VolumeInfo> {
        spec.check()?;
        loop {
            match self.find_volume(&spec.name).await {
                Ok(existing) if existing.volume.spec == spec && existing.volume.origin.is_none() => {
                    return Ok(existing);
                }
                Ok(_) => {
                    return Err(Error::Conflict(format!(
                        "the volume {} exists with another layout or durability, or with other limits, tiers or \
                         contents",
                        spec.name
                    )));
                }
                Err(Error::NoSuchVolume) => self.cover(spec.layout.protection).await?,
                Err(error) => return Err(error),
            }
            let last = self.engine.get(keys::LAST_VOLUME).await?;
            let id = VolumeId(decode::<u64>(last.as_deref())?.unwrap_or(0) + 1);
            let volume = Volume::new(id, spec.clone());
            let usage = Usage { quota_bytes, stored_bytes: 0, inodes: 1 };
            // Open to all, as an emptyDir is: a pod's user is not known when its volume is made.
            let root =
                Inode::new(Attr::new(InodeId::ROOT, libc::S_IFDIR | 0o777, 0, 0, Time::now()), InodeId::ROOT);
            let sizes = SizeTotals { census: Census::Done, ..SizeTotals::default() };
            let mut batch = Batch::default();
            batch.guard(keys::LAST_VOLUME.to_vec(), last).guard(keys::volume_name(&spec.name), None);
            batch
                .put(keys::LAST_VOLUME.to_vec(), &id)
                .put(keys::volume_name(&spec.name), &id)
                .put(keys::volume(id), &volume);
            batch.put(
                keys::namespace(id).totals(),
                &Totals { usage, last_inode: InodeId::ROOT.0, sizes, ..Totals::default() },
            );
            batch.put(keys::namespace(id).inode(InodeId::ROOT), &root);
            batch.put(keys::user_of(spec.layout.protection, id), &id);
            Flag::InUse(spec.layout.protection).raise(&mut batch);
            if self.engine.commit(batch).await? {
                return Ok(VolumeInfo { volume, usage });
            }
        }
    }

    /// Changes a volume's record, provided that the volume exists.
    pub(super) async fn update_volume(
        &self,
        id: VolumeId,
        change: impl Fn(&mut Volume) -> Result<()>,
    ) -> Result<()> {
        self.update(&keys::volume(id), Error::NoSuchVolume, |volume: &mut Volume, _| {
            if volume.exists() { change(volume) } else { Err(Error::NoSuchVolume) }
        })
        .await
    }

    /// Changes a volume's limits and tiers. Its owners and its mounts follow within seconds.
    pub async fn modify_volume(&self, id: VolumeId, modification: Modification) -> Result<()> {
        self.update_volume(id, |volume| {
            if volume.spec.is_dataset {
                return Err(Error::Invalid("a Dataset has no limits or tiers".into()));
            }
            modification.apply_to(&mut volume.spec);
            volume.spec.check()
        })
        .await
    }

    pub async fn find_volume(&self, name: &str) -> Result<VolumeInfo> {
        self.volume(self.engine.record(&keys::volume_name(name)).await?.ok_or(Error::NoSuchVolume)?).await
    }

    pub async fn volume(&self, id: VolumeId) -> Result<VolumeInfo> {
        let volume = self.engine.record::<Volume>(&keys::volume(id)).await?.filter(Volume::exists);
        Ok(VolumeInfo { volume: volume.ok_or(Error::NoSuchVolume)?, usage: self.usage(id).await? })
    }

    pub(crate) async fn usage(&self, id: VolumeId) -> Result<Usage> {
        Ok(self.usages(&[id]).await?.pop().unwrap_or_default())
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let mut volumes: Vec<Volume> = self.engine.all(keys::under(keys::VOLUMES)).await?;
        volumes.retain(Volume::exists);
        let usages = self.usages(&Vec::from_iter(volumes.iter().map(|volume| volume.id))).await?;
        Ok(volumes.into_iter().zip(usages).map(VolumeInfo::from).collect())
    }

    /// Every volume's record, with those in the trash and those that are being made or purged.
    pub fn known_volumes(&self) -> Result<Vec<Volume>> {
        self.known(|picture| picture.records(keys::VOLUMES))
    }

    pub async fn usages(&self, volumes: &[VolumeId]) -> Result<Vec<Usage>> {
        let mut usages = Vec::new();
        for page in volumes.chunks(MAX_BATCH_WRITES) {
            let scan =
                |id: &VolumeId| (keys::under(&keys::namespace(*id).totals()), 1 + usize::from(MAX_PARTS));
            for found in self.engine.scan_many(&Vec::from_iter(page.iter().map(scan))).await? {
                let mut records = decode_all::<Totals>(found)?.into_iter().map(|(_, totals)| totals);
                let whole = records.next().unwrap_or_default();
                usages.push(whole.with_parts(&Vec::from_iter(records)).usage);
            }
        }
        Ok(usages)
    }

    /// The volumes that have been marked since the last call. An owner marks its volume when its usage changes, unless
    /// it did so within [`USAGE_MARK_INTERVAL`].
    pub async fn take_usage_marks(&self) -> Result<Vec<VolumeId>> {
        let marks =
            self.engine.records::<VolumeId>(keys::under(keys::USAGE_CHANGES), MAX_BATCH_WRITES).await?;
        let (keys, volumes): (Vec<_>, _) = marks.into_iter().unzip();
        self.apply(Batch { writes: keys.into_iter().map(|key| (key, None)).collect(), ..Batch::default() })
            .await?;
        Ok(volumes)
    }
}
