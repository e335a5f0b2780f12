//! What is pool-wide: the map, the list of volumes, and what nodes report. Any server can change it, by
//! compare-and-swap.

pub mod barrier;
pub mod compaction;
pub mod device_lock;
pub mod orphans;
pub mod queues;
pub mod restore;
pub mod trash;
pub mod trust;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use millrace_core::{
    ids::{InodeId, PoolId, TargetId, VolumeId},
    layout::Protection,
    pool_map::PoolMap,
    record,
};
use millrace_engine::{Batch, Engine, MAX_BATCH_WRITES, decode, decode_all, successor};
use millrace_protocol::{
    dataset::{DatasetUpdate, cache_report::CacheReport},
    error::{Error, Result},
    inode::{Attr, Time},
    lease::Lease,
    view::{NodeReport, Notices, PoolView},
    volume::{Usage, Volume, VolumeInfo, VolumeSpec},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    keys,
    records::{Inode, Totals},
};

/// How long a client node's report outlives its last renewal.
const CACHE_REPORT_TTL: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Catalog {
    pub engine: Arc<dyn Engine>,
}

impl Catalog {
    /// Changes one record. `change` may run more than once, and may add other writes to the batch.
    pub(crate) async fn update<T, R>(
        &self,
        key: &[u8],
        missing: Error,
        change: impl Fn(&mut T, &mut Batch) -> Result<R>,
    ) -> Result<R>
    where
        T: Serialize + DeserializeOwned,
    {
        loop {
            let old = self.engine.get(key).await?.ok_or_else(|| missing.clone())?;
            let mut value = record::decode(&old)?;
            let mut batch = Batch::default();
            let outcome = change(&mut value, &mut batch)?;
            if record::stored(&value) == old {
                return Ok(outcome);
            }
            batch.guard(key.to_vec(), Some(old)).put(key.to_vec(), &value);
            if self.engine.commit(batch).await? {
                return Ok(outcome);
            }
        }
    }

    pub async fn find_map(&self) -> Result<Option<PoolMap>> {
        self.engine.record(keys::POOL).await
    }

    pub async fn map(&self) -> Result<PoolMap> {
        self.find_map().await?.ok_or_else(no_pool)
    }

    /// An empty engine gets a pool with a new id, which no existing drive will match. `None` while a
    /// restore is under way, or the pool is halted.
    pub async fn open_pool(&self) -> Result<Option<PoolId>> {
        let mut batch = Batch::default();
        batch
            .guard(keys::POOL.to_vec(), None)
            .guard(keys::RESTORE.to_vec(), None)
            .guard(keys::HALT.to_vec(), None);
        batch.put(keys::POOL.to_vec(), &PoolMap::new(PoolId::generate())).put(keys::FENCE.to_vec(), &0u64);
        self.engine.commit(batch).await?;
        Ok(self.find_map().await?.map(|map| map.pool))
    }

    pub async fn update_map<R>(&self, change: impl Fn(&mut PoolMap) -> Result<R>) -> Result<R> {
        let fenced = |map: &mut PoolMap, batch: &mut Batch| {
            let outcome = change(map)?;
            batch.put(keys::FENCE.to_vec(), &map.fence());
            Ok(outcome)
        };
        self.update(keys::POOL, no_pool(), fenced).await
    }

    /// Sets one of the notices that are numbers, unless it has this value.
    pub(crate) async fn give_notice(&self, key: &[u8], value: u64) -> Result<()> {
        if self.engine.record(key).await?.unwrap_or(0u64) != value {
            let mut batch = Batch::default();
            batch.put(key.to_vec(), &value);
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    /// Gives a protection its first groups, on the drives that are up.
    pub async fn cover(&self, protection: Protection) -> Result<()> {
        let view = self.view().await?;
        self.update_map(|map| {
            if map.groups_of(protection).next().is_some() {
                return Ok(());
            }
            map.cover(protection, |target| view.served(target).is_some())
                .map_err(|error| Error::TooSmall(error.to_string()))
        })
        .await
    }

    pub async fn set_draining(&self, wanted: &BTreeSet<TargetId>) -> Result<()> {
        self.update_map(|map| {
            map.targets.iter_mut().for_each(|target| target.draining = wanted.contains(&target.id));
            Ok(())
        })
        .await
    }

    pub async fn set_leaving(&self, nodes: &BTreeSet<String>) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(keys::LEAVING.to_vec(), nodes);
        self.engine.commit(batch).await.map(drop)
    }

    pub async fn reclaim(&self) -> Result<()> {
        self.update_map(|map| {
            map.sweeps_from = 0;
            Ok(())
        })
        .await
    }

    pub async fn ask_for_backup(&self) -> Result<u64> {
        loop {
            let old = self.engine.get(keys::BACKUP_WANTED).await?;
            let serial = decode::<u64>(old.as_deref())?.unwrap_or(0) + 1;
            let mut batch = Batch::default();
            batch.guard(keys::BACKUP_WANTED.to_vec(), old).put(keys::BACKUP_WANTED.to_vec(), &serial);
            if self.engine.commit(batch).await? {
                return Ok(serial);
            }
        }
    }

    /// Every daemon asks for this every few seconds, so a healthy pool's takes one request. The map is read last, so
    /// that it has every target that the rest names.
    pub async fn view(&self) -> Result<PoolView> {
        let scans = [
            (keys::under(keys::MEMBERS), u32::MAX as usize),
            (keys::under(keys::NOTICES), 8),
            (keys::under(keys::REPAIRS), 1),
            (keys::LEAVING.to_vec()..successor(keys::LEAVING), 1),
            (keys::POOL.to_vec()..successor(keys::POOL), 1),
        ];
        let [members, notices, repairs, leaving, map] =
            <[_; 5]>::try_from(self.engine.scan_many(&scans).await?)
                .map_err(|_| Error::Unavailable("the engine left a scan unanswered".into()))?;
        let members: Vec<NodeReport> = decode_all(members)?.into_iter().map(|(_, member)| member).collect();
        let notices = decode_all::<u64>(notices)?;
        let notice =
            |wanted: &[u8]| notices.iter().find(|(key, _)| key == wanted).map_or(0, |(_, value)| *value);
        let notices = Notices {
            backup_wanted: notice(keys::BACKUP_WANTED),
            last_crash: notice(keys::LAST_CRASH),
            trash_bytes: notice(keys::TRASH_BYTES),
            is_freeing: notice(keys::IS_FREEING) != 0,
            is_metadata_full: self.engine.nearly_full(),
        };
        let (incomplete, map) = if repairs.is_empty() {
            (BTreeSet::new(), decode_all::<PoolMap>(map)?.pop().ok_or_else(no_pool)?.1)
        } else {
            (self.targets_with_repairs().await?, self.map().await?)
        };
        // The pool's first protection counts even while no volume has it.
        let mut in_use = Vec::from_iter(map.groups.first().map(|group| group.protection));
        for protection in map.protections() {
            if !in_use.contains(&protection)
                && !self.engine.scan(keys::under(&keys::users_of(protection)), 1).await?.is_empty()
            {
                in_use.push(protection);
            }
        }
        let mut view = PoolView::new(map, members, incomplete, in_use, notices);
        view.leaving = decode_all(leaving)?.pop().map(|(_, nodes)| nodes).unwrap_or_default();
        Ok(view)
    }

    pub async fn create_volume(&self, spec: VolumeSpec, quota_bytes: Option<u64>) -> Result<VolumeInfo> {
        spec.check()?;
        loop {
            match self.find_volume(&spec.name).await {
                Ok(existing) if existing.volume.spec == spec && existing.volume.origin.is_none() => {
                    return Ok(existing);
                }
                Ok(_) => {
                    return Err(Error::Conflict(format!(
                        "the volume {} exists with another layout, other limits, other tiers or other contents",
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
            let mut batch = Batch::default();
            batch.guard(keys::LAST_VOLUME.to_vec(), last).guard(keys::volume_name(&spec.name), None);
            batch
                .put(keys::LAST_VOLUME.to_vec(), &id)
                .put(keys::volume_name(&spec.name), &id)
                .put(keys::volume(id), &volume);
            batch.put(
                keys::Namespace(id).totals(),
                &Totals { usage, last_inode: InodeId::ROOT.0, last_writer: 0 },
            );
            batch.put(keys::Namespace(id).inode(InodeId::ROOT), &root);
            batch.put(keys::with(&keys::users_of(spec.layout.protection), id.0), &id);
            if self.engine.commit(batch).await? {
                return Ok(VolumeInfo { volume, usage });
            }
        }
    }

    pub async fn find_volume(&self, name: &str) -> Result<VolumeInfo> {
        self.volume(self.engine.record(&keys::volume_name(name)).await?.ok_or(Error::NoSuchVolume)?).await
    }

    pub async fn volume(&self, id: VolumeId) -> Result<VolumeInfo> {
        let volume = self.engine.record::<Volume>(&keys::volume(id)).await?.filter(Volume::exists);
        Ok(VolumeInfo { volume: volume.ok_or(Error::NoSuchVolume)?, usage: self.usage(id).await? })
    }

    pub(crate) async fn usage(&self, id: VolumeId) -> Result<Usage> {
        let totals = self.engine.record::<Totals>(&keys::Namespace(id).totals()).await?;
        Ok(totals.map(|totals| totals.usage).unwrap_or_default())
    }

    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let mut volumes: Vec<Volume> = self.engine.all(keys::under(keys::VOLUMES)).await?;
        let mut usages = Vec::new();
        volumes.retain(Volume::exists);
        for page in volumes.chunks(MAX_BATCH_WRITES) {
            let wanted: Vec<_> = page.iter().map(|volume| keys::Namespace(volume.id).totals()).collect();
            for totals in self.engine.get_many(&wanted).await? {
                usages.push(
                    decode::<Totals>(totals.as_deref())?.map(|totals| totals.usage).unwrap_or_default(),
                );
            }
        }
        Ok(volumes.into_iter().zip(usages).map(VolumeInfo::from).collect())
    }

    pub async fn update_dataset(&self, id: VolumeId, update: DatasetUpdate) -> Result<()> {
        self.update(&keys::volume(id), Error::NoSuchVolume, |volume: &mut Volume, _| {
            if !volume.exists() || !volume.spec.is_dataset {
                return Err(Error::NoSuchVolume);
            }
            volume.dataset.apply(update.clone())
        })
        .await
    }

    pub async fn datasets(&self) -> Result<Vec<Volume>> {
        let mut volumes: Vec<Volume> = self.engine.all(keys::under(keys::VOLUMES)).await?;
        volumes.retain(|volume| volume.spec.is_dataset && volume.exists());
        Ok(volumes)
    }

    /// Writes only if the report has changed or its lease has ended.
    pub async fn report_cache(&self, report: CacheReport, lease: Option<Lease>) -> Result<Lease> {
        let key = [keys::CACHES, report.node.as_bytes()].concat();
        let lease = match lease {
            Some(lease) if self.engine.renew(lease).await? => {
                if self.engine.record(&key).await?.as_ref() == Some(&report) {
                    return Ok(lease);
                }
                lease
            }
            _ => self.engine.grant(CACHE_REPORT_TTL).await?,
        };
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.put(key, &report);
        self.engine.commit(batch).await?;
        Ok(lease)
    }

    pub async fn caches(&self) -> Result<Vec<CacheReport>> {
        self.engine.all(keys::under(keys::CACHES)).await
    }
}

fn no_pool() -> Error {
    Error::Unavailable("the engine holds no pool".into())
}
