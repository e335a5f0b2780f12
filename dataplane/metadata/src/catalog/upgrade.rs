//! Bringing the metadata of format 1 to this format, in place or as it is restored.
//!
//! Format 1 kept the whole pool map in one record, and had no flags. Its other keys are read as they are.

use std::cmp::Ordering;

use millrace_core::{
    ids::TargetId,
    pool_map::{FORMAT, PoolMap},
    record,
};
use millrace_engine::Batch;
use millrace_protocol::{
    error::{Error, Result},
    picture::{Head, no_pool},
};

use super::{Catalog, flags::Flag};
use crate::keys;

/// The keys of format 1 that mean nothing now.
const OBSOLETE: [&[u8]; 2] = [b"fence", b"nc"];

impl Catalog {
    /// Upgrades a pool of format 1. Daemons of the two cannot work together, so it is `Unavailable` while any node is a
    /// member: none of this format joins before the upgrade. It can be cut short, since the head is replaced last.
    pub async fn upgrade(&self) -> Result<()> {
        let has_members = !self.engine.scan(keys::under(keys::STORAGE_NODES), 1).await?.is_empty();
        let stored = self.engine.get(keys::POOL).await?.ok_or_else(no_pool)?;
        let format = Head::decode(&stored)?.format;
        match format.cmp(&FORMAT) {
            Ordering::Equal => return Ok(()),
            Ordering::Greater => {
                return Err(Error::Invalid(format!(
                    "the pool has format {format}, and this build reads {FORMAT}: upgrade Millrace"
                )));
            }
            Ordering::Less if has_members => {
                return Err(Error::Unavailable(
                    "storage daemons of an earlier release are still running".into(),
                ));
            }
            Ordering::Less => {}
        }

        let map = PoolMap { format: FORMAT, ..record::decode(&stored)? };
        let fenced =
            || Batch { guards: vec![(keys::POOL.to_vec(), Some(stored.clone()))], ..Batch::default() };
        let last = self.install_map(&map, fenced).await?;
        self.commit_or_retry(last).await
    }

    /// Writes a map's records and the flags that the lists call for, in batches that `fenced` makes. Returns the batch
    /// that puts the map in force.
    pub(super) async fn install_map(&self, map: &PoolMap, fenced: impl Fn() -> Batch) -> Result<Batch> {
        let head = self.write_rows(map, &fenced).await?;

        let mut flags = Vec::from_iter(self.targets_with_repairs().await?.into_iter().map(Flag::Incomplete));
        for flag in map.protections().into_iter().map(Flag::InUse) {
            if self.has_entries(flag).await? {
                flags.push(flag);
            }
        }
        for flags in flags.chunks(super::map::ROWS_PER_BATCH) {
            let mut batch = fenced();
            for flag in flags {
                flag.raise(&mut batch);
            }
            self.commit_or_retry(batch).await?;
        }

        let mut last = fenced();
        last.writes.extend(OBSOLETE.map(|key| (key.to_vec(), None)));
        last.put(keys::POOL.to_vec(), &head);
        Ok(last)
    }

    async fn targets_with_repairs(&self) -> Result<Vec<TargetId>> {
        let mut found = Vec::new();
        let mut next = 0;
        while let Some((key, _)) = self.engine.scan(keys::from(keys::REPAIRS, next), 1).await?.pop() {
            let number = key[keys::REPAIRS.len()..].first_chunk().map(|bytes| u64::from_be_bytes(*bytes));
            let target = number.and_then(|number| u32::try_from(number).ok());
            let target = target.ok_or_else(|| Error::Damaged("a repair's key is malformed".into()))?;
            found.push(TargetId(target));
            next = u64::from(target) + 1;
        }
        Ok(found)
    }
}
