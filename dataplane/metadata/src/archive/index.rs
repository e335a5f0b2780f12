//! The archive's *index*: a copy of the archived volumes' metadata beside their objects, by which their files can be
//! rebuilt after the pool itself is lost.
//!
//! `index/head` names a generation and how many parts it has. Each part, `index/GENERATION/NUMBER`, is a page of keys
//! and values. The pages `index/GENERATION/changes-NUMBER` have what changed while those were read, and are loaded after
//! them, which gives one instant. Every object is one record after its length in four little-endian bytes. The head is
//! written last.

use std::{collections::BTreeSet, io, time::Duration};

use millrace_core::{
    blob::Blob,
    clock::unix_seconds,
    ids::{InodeId, VolumeId},
    record,
};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Position, Value};
use millrace_protocol::{
    error::{Error, Result},
    inode::{Attr, Entry, Extent},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use tokio::{sync::mpsc, time::Instant};

use super::Archive;
use crate::{catalog::Catalog, keys, records::Inode};

const INDEX: &str = "index/";
const HEAD: &str = "index/head";
/// Well within the minute for which an engine remembers changes.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Head {
    generation: u64,
    parts: u64,
    unix_s: u64,
    /// How many parts of changes there are.
    #[serde(default)]
    changes: u64,
}

/// Keys with their values, or with `None` for a key that was deleted. It is small enough to load in one batch.
type Part = Vec<(ByteBuf, Option<ByteBuf>)>;

/// One of a generation's two runs of parts.
struct Series {
    prefix: String,
    /// How many parts have been stored.
    count: u64,
    unstored: Part,
    unstored_bytes: usize,
}

impl Series {
    /// The copy, and then the changes.
    fn both(generation: u64) -> [Self; 2] {
        ["", "changes-"].map(|kind| Self {
            prefix: format!("{INDEX}{generation:016x}/{kind}"),
            count: 0,
            unstored: Part::new(),
            unstored_bytes: 0,
        })
    }

    fn name(&self, number: u64) -> String {
        format!("{}{number}", self.prefix)
    }

    async fn add(&mut self, archive: &Archive, key: Key, value: Option<Value>) -> io::Result<()> {
        self.unstored_bytes += key.len() + value.as_ref().map_or(0, Vec::len);
        self.unstored.push((key.into(), value.map(Into::into)));
        if self.unstored.len() == MAX_BATCH_WRITES || self.unstored_bytes > MAX_BATCH_BYTES / 2 {
            self.store(archive).await?;
        }
        Ok(())
    }

    async fn store(&mut self, archive: &Archive) -> io::Result<()> {
        if !self.unstored.is_empty() {
            archive.put_record(&self.name(self.count), &std::mem::take(&mut self.unstored)).await?;
            self.unstored_bytes = 0;
            self.count += 1;
        }
        Ok(())
    }
}

/// An inode as the index has it.
pub struct Salvaged {
    pub attr: Attr,
    /// Only for a symbolic link.
    pub target: Option<ByteBuf>,
    /// `None` unless all of its bytes were in the archive.
    pub extents: Option<Vec<(Extent, Blob)>>,
}

impl Archive {
    async fn put_record(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let bytes = record::stored(value);
        self.store
            .put(&self.named(name), [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat().into())
            .await
    }

    async fn get_record<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let key = self.named(name);
        let len = self.store.get(&key, 0, 4).await?.first_chunk().map_or(0, |len| u32::from_le_bytes(*len));
        let bytes = self.store.get(&key, 4, len.clamp(1, 2 * MAX_BATCH_BYTES as u32).into()).await?;
        record::decode(&bytes).map_err(|error| io::Error::other(format!("{key}: {error}")))
    }

    /// Replaces the index with one of these volumes. The archive must have been claimed.
    pub async fn write_index(&self, catalog: &Catalog, volumes: &BTreeSet<VolumeId>) -> io::Result<()> {
        // A copy reads through its bases. It may lose them meanwhile, and gains none.
        let mut bases = BTreeSet::new();
        for &volume in volumes {
            let chain = catalog.layers(volume).await.map_err(io::Error::other)?.chain();
            bases.extend(chain.bases.iter().map(|base| base.volume));
        }
        let is_wanted = |key: &[u8]| {
            let is_of_base = |volume| bases.contains(&volume) && !key.starts_with(keys::VOLUMES);
            keys::volume_of(key).is_some_and(|volume| volumes.contains(&volume) || is_of_base(volume))
        };
        let before = catalog.engine.position().await.map_err(io::Error::other)?;
        let (sender, pages) = mpsc::channel(2);
        let export = async { catalog.engine.export(sender).await.map_err(io::Error::other) };
        let ((), head) =
            tokio::try_join!(biased; export, self.write_parts(catalog, before, is_wanted, pages))?;
        // Emptied metadata must not replace the index.
        catalog.await_backups(self.pool).await.map_err(io::Error::other)?;
        self.put_record(HEAD, &head).await?;

        let current = self.named(format!("{INDEX}{:016x}/", head.generation));
        let mut after = None;
        loop {
            let mut keys = self.store.list(&self.named(INDEX), after.as_deref()).await?;
            for key in keys.iter().filter(|key| !key.starts_with(&current) && !key.ends_with(HEAD)) {
                self.store.delete(key).await?;
            }
            after = keys.pop();
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Stores the wanted keys of an export that began after `position`, and those that change until it has ended.
    async fn write_parts(
        &self,
        catalog: &Catalog,
        mut position: Position,
        is_wanted: impl Fn(&[u8]) -> bool,
        mut pages: mpsc::Receiver<Vec<(Key, Value)>>,
    ) -> io::Result<Head> {
        let generation = fastrand::u64(..);
        let [mut copy, mut log] = Series::both(generation);
        let mut followed = Instant::now();
        let mut has_ended = false;
        while !has_ended {
            let page = pages.recv().await;
            has_ended = page.is_none();
            for (key, value) in page.into_iter().flatten().filter(|(key, _)| is_wanted(key)) {
                copy.add(self, key, Some(value)).await?;
            }
            if has_ended || followed.elapsed() > FOLLOW_INTERVAL {
                followed = Instant::now();
                let changes = catalog.engine.changes(&position).await.map_err(io::Error::other)?;
                let changes =
                    changes.ok_or_else(|| io::Error::other("the index fell behind the metadata"))?;
                position = changes.until;
                for (key, value) in changes.writes.into_iter().filter(|(key, _)| is_wanted(key)) {
                    log.add(self, key, value).await?;
                }
            }
        }
        let unix_s = unix_seconds();
        copy.store(self).await?;
        log.store(self).await?;
        Ok(Head { generation, parts: copy.count, unix_s, changes: log.count })
    }

    /// Loads the index into an empty engine. Returns when it was written, in seconds since the Unix epoch.
    pub async fn load_index(&self, catalog: &Catalog) -> io::Result<u64> {
        let head: Head = self.get_record(HEAD).await?;
        let [copy, log] = Series::both(head.generation);
        let copied = (0..head.parts).map(|number| copy.name(number));
        for name in copied.chain((0..head.changes).map(|number| log.name(number))) {
            let part: Part = self.get_record(&name).await?;
            let writes =
                part.into_iter().map(|(key, value)| (key.into_vec(), value.map(ByteBuf::into_vec))).collect();
            catalog.engine.commit(Batch { writes, ..Batch::default() }).await.map_err(io::Error::other)?;
        }
        Ok(head.unix_s)
    }
}

impl Catalog {
    pub async fn salvage_entries(&self, volume: VolumeId, directory: InodeId) -> Result<Vec<Entry>> {
        self.layers(volume).await?.all(keys::under(&keys::namespace(volume).entries(directory))).await
    }

    pub async fn salvage_inode(&self, volume: VolumeId, id: InodeId) -> Result<Salvaged> {
        let namespace = keys::namespace(volume);
        let layers = self.layers(volume).await?;
        let inode = layers.record::<Inode>(&namespace.inode(id)).await?;
        let Inode { attr, target, pending, .. } =
            inode.ok_or_else(|| Error::Damaged(format!("inode {id} is missing")))?;
        let mut extents = Vec::new();
        for extent in layers.all::<Extent>(keys::under(&namespace.extents(id))).await? {
            let blob = layers.record::<Blob>(&namespace.blob(extent.blob)).await?;
            extents.extend(blob.filter(Blob::is_archived).map(|blob| (extent, blob)));
        }
        let is_whole = extents.len() as u64 == attr.extents && pending.is_empty() && !attr.ownership.exists();
        Ok(Salvaged { attr, target, extents: is_whole.then_some(extents) })
    }
}
