//! Questions about snapshots, which are answered from their source's history, and the locks that keep snapshots.

use std::collections::{BTreeMap, BTreeSet};

use millrace_core::{blob::Blob, clock::date, ids::VolumeId, record};
use millrace_engine::{Key, successor};
use millrace_protocol::{
    error::{Error, Result, errno},
    metadata::ChangedInodes,
    volume::Volume,
};
use serde_bytes::ByteBuf;

use super::Catalog;
use crate::{
    keys::{self, kind},
    layers::{Base, StoredLineage, history, is_whiteout},
};

const PAGE: usize = 4096;

impl Catalog {
    /// The snapshots that were taken of a volume, oldest first.
    pub async fn snapshots_of(&self, source: VolumeId) -> Result<Vec<Volume>> {
        let mut volumes = self.look(|picture| picture.records::<Volume>(keys::VOLUMES)).await?;
        volumes.retain(|volume| {
            volume.exists()
                && volume.origin.as_ref().is_some_and(|from| from.is_snapshot && from.source == source)
        });
        Ok(volumes)
    }

    pub async fn lock_snapshot(&self, id: VolumeId, until_s: u64) -> Result<()> {
        self.update_volume(id, |volume| {
            let locked_until_s = volume.locked_until_s();
            let Some(origin) = volume.origin.as_mut().filter(|origin| origin.is_snapshot) else {
                return Err(Error::Invalid("only a snapshot can be locked".into()));
            };
            if let Some(later_s) = locked_until_s.filter(|later_s| *later_s > until_s) {
                let reason = format!("it is locked until {}, and that can only move later", date(later_s));
                return Err(Error::Conflict(reason));
            }
            origin.locked_until_s = until_s;
            Ok(())
        })
        .await
    }

    /// What a snapshot is of, or what one that was taken of a volume now would be.
    async fn moment_of(&self, volume: &Volume) -> Result<Base> {
        let lineage = StoredLineage::read(&*self.engine, volume.id).await?.lineage;
        let own = Base { volume: volume.id, era: lineage.era };
        Ok(lineage.base.filter(|_| volume.is_snapshot()).unwrap_or(own))
    }

    /// How many bytes some snapshots have. Of those of one volume, the newest counts whole, and the others count the
    /// blobs that it no longer has. The sum therefore never changes afterwards, whatever happens to the volume.
    pub async fn measure_snapshots(&self, ids: &[VolumeId]) -> Result<u64> {
        let mut by_source: BTreeMap<VolumeId, BTreeMap<u32, u64>> = BTreeMap::new();
        for &id in ids {
            let info = match self.volume(id).await {
                Err(Error::NoSuchVolume) => continue,
                found => found?,
            };
            let Base { volume, era } = self.moment_of(&info.volume).await?;
            by_source.entry(volume).or_default().insert(era, info.usage.stored_bytes);
        }

        let mut bytes = 0;
        for (source, mut sizes) in by_source {
            let Some((newest, newest_bytes)) = sizes.pop_last() else { continue };
            bytes += newest_bytes;
            if !sizes.is_empty() {
                // A blob can be larger than the part of it that files use.
                let most = sizes.values().sum();
                bytes += self.bytes_lost_by(source, newest, &sizes.into_keys().collect()).await?.min(most);
            }
        }
        Ok(bytes)
    }

    /// The size of the blobs that a volume had in any of some eras, and no longer had in a later one.
    async fn bytes_lost_by(&self, source: VolumeId, later: u32, eras: &BTreeSet<u32>) -> Result<u64> {
        let namespace = keys::namespace(source);
        let mut range = history::of_range(namespace, &keys::under(&namespace.blobs()));
        let mut bytes = 0;
        loop {
            let page = self.engine.scan(range.clone(), PAGE).await?;
            for (key, value) in page.iter().filter(|(_, value)| !is_whiteout(value)) {
                let (_, until) = history::parse(namespace, key)?;
                let since = record::stamp_of(value)?;
                if until <= later && eras.range(since..).next().is_some_and(|era| *era < until) {
                    bytes += record::decode::<Blob>(value)?.len;
                }
            }
            match page.get(PAGE - 1) {
                Some((last, _)) => range.start = successor(last),
                None => return Ok(bytes),
            }
        }
    }

    /// A page of the inodes that the snapshot `earlier` has, and that `snapshot` has changed or lacks. Each such inode
    /// has left a value in the source's history.
    pub(crate) async fn changed_since(
        &self,
        snapshot: &Volume,
        earlier: VolumeId,
        taken_s: u64,
        from: &[u8],
    ) -> Result<ChangedInodes> {
        let source_of =
            |volume: &Volume| volume.origin.as_ref().filter(|from| from.is_snapshot).map(|from| from.source);
        let other = self.engine.record::<Volume>(&keys::volume(earlier)).await?;
        let time_of = |volume: &Volume| volume.origin.as_ref().map(|from| from.unix_s);
        let is_given_again = match &other {
            Some(other) => time_of(other) != Some(taken_s),
            None => earlier > snapshot.id && Some(taken_s) < time_of(snapshot),
        };
        if is_given_again {
            return errno(libc::ENOTUNIQ);
        }
        let Some(other) =
            other.filter(|other| source_of(other).is_some() && source_of(other) == source_of(snapshot))
        else {
            return errno(libc::EXDEV);
        };
        let then = self.moment_of(&other).await?;
        let now = self.moment_of(snapshot).await?;
        if then.volume != now.volume || then.era > now.era {
            return errno(libc::EXDEV);
        }

        let namespace = keys::namespace(now.volume);
        let mut range = history::of_range(namespace, &keys::under(&namespace.kind(kind::INODE)));
        range.start = range.start.max(from.to_vec()).min(range.end.clone());
        let page = self.engine.scan(range, PAGE).await?;
        // Without its pin, the history of the earlier snapshot may have been pruned.
        if self.engine.get(&namespace.pin(then.era, earlier)).await?.is_none() {
            return errno(libc::EXDEV);
        }

        let mut inodes = Vec::new();
        for (stored, _) in &page {
            let (key, until) = history::parse(namespace, stored)?;
            if then.era < until && until <= now.era {
                inodes.extend(keys::inode_of(&key));
            }
        }
        inodes.dedup();
        Ok(ChangedInodes { inodes, next: page.get(PAGE - 1).map(|(last, _)| ByteBuf::from(successor(last))) })
    }

    /// The volumes to which the blobs of this one were written. A blob's id begins with that volume, so each takes one
    /// read.
    pub async fn blob_sources(&self, id: VolumeId) -> Result<Vec<VolumeId>> {
        let layers = self.layers(id).await?;
        let prefix: Key = keys::namespace(id).blobs();
        let mut sources = Vec::new();
        let mut next = 0;
        while let Some((_, blob)) = layers.records::<Blob>(keys::from(&prefix, next), 1).await?.pop() {
            sources.push(blob.id.volume);
            next = blob.id.volume.0 + 1;
        }
        Ok(sources)
    }
}
