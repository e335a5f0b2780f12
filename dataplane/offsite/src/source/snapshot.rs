//! A snapshot of a volume, read straight from the pool. That needs no mount and no privilege, whatever the files' modes.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    folder::FolderXattr,
    inode::{Attr, Name, cookie},
    metadata::{BROWSER_PREFIX, MAX_LISTED_NAMES, Page},
};

use super::{Described, Extent, RolledBack, Source};
use crate::{
    crypto::random,
    head::Provenance,
    rows::{Inode, NodeId, Origin},
};

pub struct VolumeSnapshot {
    fs: Arc<FileSystem>,
    provenance: Provenance,
}

impl VolumeSnapshot {
    pub async fn open(pool: &Arc<PoolClient>, snapshot: VolumeId) -> Result<Self> {
        let volume = pool.metadata.volume(snapshot).await?.volume;
        let origin = volume.origin.as_ref().filter(|origin| origin.is_snapshot).with_context(|| {
            format!(
                "{} can still change: back up a snapshot of it, which `millrace volume snapshot` takes",
                volume.spec.name
            )
        })?;
        let client = format!("{BROWSER_PREFIX}backup:{}", hex::encode(random::<8>()));
        let fs = FileSystem::mount(pool.clone(), snapshot, Options { client, journal: None }).await?;
        let name = volume.short_name().into();
        Ok(Self {
            fs,
            provenance: Provenance {
                pool: pool.view().map.pool,
                volume: snapshot,
                original: origin.source,
                name,
                time_s: origin.unix_s,
            },
        })
    }

    pub async fn close(self) {
        let _ = self.fs.unmount().await;
    }

    async fn xattrs(&self, attr: &Attr) -> Result<Vec<(Name, Name)>> {
        let mut xattrs = Vec::new();
        for name in self.fs.list_xattrs(attr.id).await? {
            let value = self.fs.get_xattr(attr.id, &name).await?;
            xattrs.push((name, value));
        }
        for limit in
            [FolderXattr::MaxBytes, FolderXattr::MaxFiles].into_iter().filter(|_| attr.is_directory())
        {
            match self.fs.get_xattr(attr.id, limit.name().as_bytes()).await {
                Err(error) if error.errno() == libc::ENODATA => {}
                value => xattrs.push((Name::from(limit.name()), value?)),
            }
        }
        Ok(xattrs)
    }

    async fn names(&self, directory: InodeId) -> Result<Vec<(Name, NodeId)>> {
        let mut names: Vec<(Name, NodeId)> = Vec::new();
        loop {
            let after = names.last().map_or(0, |(name, _)| cookie(name));
            let entries = self.fs.list(directory, after, MAX_LISTED_NAMES).await?.entries;
            if entries.is_empty() {
                return Ok(names);
            }
            names.extend(entries.into_iter().map(|entry| (entry.name, entry.inode.0)));
        }
    }

    async fn extents(&self, attr: &Attr) -> Result<Vec<Extent<Place>>> {
        let mut extents = Vec::new();
        let mut offset = 0;
        while offset < attr.size {
            let page = Arc::new(self.fs.map(attr.id, offset).await?);
            for extent in page.extents.iter().filter_map(|extent| extent.clip(offset, attr.size)) {
                let origin =
                    Origin { id: extent.blob.to_bytes().to_vec().into(), offset: extent.blob_offset };
                extents.push(Extent {
                    offset: extent.offset,
                    len: extent.len,
                    origin,
                    place: (page.clone(), extent.offset),
                });
            }
            offset = page.end;
        }
        Ok(extents)
    }
}

/// A page of a file's map, and the offset of one of its extents.
type Place = (Arc<Page>, u64);

impl Source for VolumeSnapshot {
    type Place = Place;

    fn provenance(&self) -> Provenance {
        self.provenance.clone()
    }

    async fn changed_since(&self, earlier: &Provenance) -> Result<Option<Vec<NodeId>>> {
        // After a restore of the metadata, a volume's id can be another's.
        if earlier.pool != self.provenance.pool {
            return Ok(None);
        }
        match self.fs.changed_since(earlier.volume, earlier.time_s).await {
            Err(error) if error.errno() == libc::ENOTUNIQ => Err(RolledBack.into()),
            Err(error) if error.errno() == libc::EXDEV => Ok(None),
            changed => Ok(Some(changed?.into_iter().map(|inode| inode.0).collect())),
        }
    }

    async fn describe(&self, node: NodeId) -> Result<Option<Described<Place>>> {
        let attr = match self.fs.attr(&mut Context::default(), InodeId(node)).await {
            Err(error) if error.errno() == libc::ESTALE => return Ok(None),
            Ok(attr) if attr.links == 0 => return Ok(None),
            found => found?,
        };
        let is_link = attr.format() == libc::S_IFLNK;
        let inode = Inode {
            mode: attr.mode,
            uid: attr.uid,
            gid: attr.gid,
            device: attr.device,
            size: if attr.is_file() { attr.size } else { 0 },
            accessed: attr.accessed,
            modified: attr.modified,
            target: if is_link { Some(self.fs.read_link(attr.id).await?) } else { None },
            xattrs: self.xattrs(&attr).await?,
        };
        let names = if attr.is_directory() { self.names(attr.id).await? } else { Vec::new() };
        let extents = if attr.is_file() { self.extents(&attr).await? } else { Vec::new() };
        Ok(Some(Described { inode, names, extents }))
    }

    async fn read(&self, (page, offset): Place, skipped: u64, len: u32) -> Result<Vec<Bytes>> {
        let start = offset + skipped;
        let read = self.fs.read_mapped(&page, start..start + u64::from(len)).await;
        read.with_context(|| format!("cannot back up the file that `find -inum {}` shows", page.attr.id))
    }
}
