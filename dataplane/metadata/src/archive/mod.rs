//! The object store that holds archived blobs, and which files are due to go there.
//!
//! A copy of a pool has the pool's UUID, and so reaches the same objects. Only one of the two may change them. A pool
//! therefore *claims* the archive before it does: it checks that the *marker* object has a token that its own metadata
//! has, and replaces that with a new one. From then on the other copy finds a token that it does not know.

pub mod index;

use std::{collections::BTreeSet, fmt, io, sync::Arc};

use bytes::Bytes;
use futures::future::try_join_all;
use millrace_core::{
    archive::ArchiveStore,
    blob::Blob,
    ids::{BlobId, InodeId, PoolId, VolumeId},
};
use millrace_engine::{Batch, decode, successor};
use millrace_protocol::error::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::Catalog,
    keys,
    records::{Garbage, Inode},
};

const PAGE: usize = 512;
const MARKER: &str = "marker";
const PROBE: &str = "probe";
/// The marker is this and a token of 16 digits. Any other text, such as format 1 wrote, claims nothing.
const MARKER_TEXT: &str = "Millrace archives here. Keep this object, and those beside it.\nclaim ";
const MARKER_BYTES: usize = MARKER_TEXT.len() + 16;
/// A manager that was paused may write its marker after its successor has written several.
const KEPT_TOKENS: usize = 8;

/// One pool's part of a store.
#[derive(Clone)]
pub struct Archive {
    pub store: Arc<dyn ArchiveStore>,
    pub pool: PoolId,
}

/// How the last scrub of the archive went.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Scrubbed {
    pub unix_s: u64,
    pub damage: Option<String>,
}

impl Archive {
    pub fn key(&self, blob: BlobId) -> String {
        self.named(blob)
    }

    pub(crate) fn named(&self, name: impl fmt::Display) -> String {
        millrace_core::archive::object_key(self.pool, name)
    }

    /// Fails with `NotFound` if there is no marker.
    async fn read_claim(&self) -> io::Result<Option<String>> {
        let marker = self.named(MARKER);
        let bytes = match self.store.get(&marker, 0, MARKER_BYTES as u64).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return self.store.get(&marker, 0, 1).await.map(|_| None);
            }
            other => other?,
        };
        Ok(String::from_utf8_lossy(&bytes).strip_prefix(MARKER_TEXT).map(Into::into))
    }

    /// The marker's token, if it has one. Fails unless this is the pool's archive, and no copy of the pool has claimed it.
    async fn own_token(&self, catalog: &Catalog) -> io::Result<Option<String>> {
        let has_archived = catalog.has_archived().await.map_err(io::Error::other)?;
        let marker = self.named(MARKER);
        let token = match self.read_claim().await {
            Ok(token) => token,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(_) if !has_archived => None,
            Err(_) => {
                return Err(io::Error::other(format!(
                    "it lacks the object {marker}, so this is not where the pool archives: put the earlier \
                     URL back, or copy every object here"
                )));
            }
        };
        // Read second, since a token is in the metadata before it is in the marker.
        let known = catalog.archive_tokens().await.map_err(io::Error::other)?;
        if token.as_ref().is_some_and(|token| !known.contains(token)) {
            return Err(io::Error::other(format!(
                "another copy of this pool has claimed it, so this one only reads it. If no other copy is \
                 in use any more, overwrite the object {marker} with any short text"
            )));
        }
        Ok(token)
    }

    /// Whether the store works, and is the one that this pool may change.
    pub async fn check(&self, catalog: &Catalog) -> io::Result<()> {
        if self.own_token(catalog).await?.is_none() {
            self.store.put(&self.named(PROBE), Bytes::from_static(b"\n")).await?;
            self.store.delete(&self.named(PROBE)).await?;
        }
        Ok(())
    }

    /// To be called before changing the archive. It also keeps a changed URL from splitting the objects between two places.
    pub async fn claim(&self, catalog: &Catalog) -> io::Result<()> {
        let current = self.own_token(catalog).await?;
        let token = format!("{:016x}", fastrand::u64(..));
        let record = async {
            catalog.add_archive_tokens(current.into_iter().chain([token.clone()])).await?;
            // Or a restore could forget it.
            catalog.await_backups(self.pool).await
        };
        record.await.map_err(io::Error::other)?;
        self.store.put(&self.named(MARKER), format!("{MARKER_TEXT}{token}").into()).await?;
        let mut batch = Batch::default();
        batch.put(keys::ARCHIVED.to_vec(), &true);
        catalog.engine.commit(batch).await.map(drop).map_err(io::Error::other)
    }

    /// The blobs among one page of objects, and where the next page begins, if there may be one.
    pub async fn blobs(&self, after: Option<&str>) -> io::Result<(Vec<BlobId>, Option<String>)> {
        let prefix = self.named("");
        let mut keys = self.store.list(&prefix, after).await?;
        let blobs = keys.iter().filter_map(|key| BlobId::parse(key.strip_prefix(&prefix)?)).collect();
        Ok((blobs, keys.pop()))
    }

    /// Deletes all of the pool's objects, and the marker last. The caller must know that no copy has claimed them.
    pub async fn erase(&self) -> io::Result<()> {
        let marker = self.named(MARKER);
        let mut after = None;
        loop {
            let mut keys = self.store.list(&self.named(""), after.as_deref()).await?;
            for some in keys.chunks(16) {
                try_join_all(some.iter().filter(|key| **key != marker).map(|key| self.store.delete(key)))
                    .await?;
            }
            after = keys.pop();
            if after.is_none() {
                return self.store.delete(&marker).await;
            }
        }
    }
}

/// In metadata of format 1: a blob that an object has replaced, and that was kept until the next backup.
#[derive(Serialize, Deserialize)]
struct Pin {
    blob: Blob,
    object: BlobId,
}

impl Catalog {
    pub async fn has_archived(&self) -> Result<bool> {
        Ok(self.engine.get(keys::ARCHIVED).await?.is_some())
    }

    async fn archive_tokens(&self) -> Result<Vec<String>> {
        Ok(self.engine.record(keys::ARCHIVE_TOKENS).await?.unwrap_or_default())
    }

    async fn add_archive_tokens(&self, new: impl Iterator<Item = String>) -> Result<()> {
        let stored = self.engine.get(keys::ARCHIVE_TOKENS).await?;
        let mut tokens: Vec<String> = decode(stored.as_deref())?.unwrap_or_default();
        for token in new {
            tokens.retain(|known| *known != token);
            tokens.push(token);
        }
        tokens.drain(..tokens.len().saturating_sub(KEPT_TOKENS));
        let mut batch = Batch::default();
        batch.guard(keys::ARCHIVE_TOKENS.to_vec(), stored).put(keys::ARCHIVE_TOKENS.to_vec(), &tokens);
        match self.engine.commit(batch).await? {
            true => Ok(()),
            false => Err(Error::Unavailable("the archive was claimed twice at once".into())),
        }
    }

    pub async fn archive_scrub(&self) -> Result<Scrubbed> {
        Ok(self.engine.record(keys::ARCHIVE_SCRUB).await?.unwrap_or_default())
    }

    pub async fn set_archive_scrub(&self, scrubbed: &Scrubbed) -> Result<()> {
        let mut batch = Batch::default();
        batch.put(keys::ARCHIVE_SCRUB.to_vec(), scrubbed);
        self.engine.commit(batch).await.map(drop)
    }

    /// A page of a volume's blobs. It is empty when there are no more.
    pub async fn blobs_of(&self, volume: VolumeId, after: Option<BlobId>) -> Result<Vec<Blob>> {
        let namespace = keys::namespace(volume);
        let mut range = keys::under(&namespace.blobs());
        if let Some(after) = after {
            range.start = successor(&namespace.blob(after));
        }
        Ok(self.layers(volume).await?.records(range, PAGE).await?.into_iter().map(|(_, blob)| blob).collect())
    }

    /// Turns the pins that format 1 left into garbage.
    pub async fn release_pins(&self) -> Result<()> {
        let pins: Vec<Pin> = self.engine.all(keys::under(keys::PINS)).await?;
        for pins in pins.chunks(PAGE) {
            let mut batch = Batch::default();
            for Pin { blob, object } in pins {
                let key = |prefix| keys::pin(prefix, blob.id, *object);
                let garbage = Garbage { blob: blob.clone(), targets: BTreeSet::new() };
                batch.delete(key(keys::PINS)).delete(key(keys::BORROWED)).put(key(keys::GARBAGE), &garbage);
            }
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    /// Files with blobs in the pool that have gone unused for so long, from a page of the volume's blobs, and the
    /// last of those unless there are no more.
    pub async fn cold_files(
        &self,
        volume: VolumeId,
        idle_s: u64,
        after: Option<BlobId>,
    ) -> Result<(Vec<InodeId>, Option<BlobId>)> {
        let keys = keys::namespace(volume);
        let spec = self.volume(volume).await?.volume.spec;
        let layers = self.layers(volume).await?;
        let mut cold = Vec::new();
        let blobs = self.blobs_of(volume, after).await?;
        for blob in blobs.iter().filter(|blob| !blob.is_archived()) {
            for (key, _) in layers.scan(keys::under(&keys.references(blob.id)), PAGE).await? {
                let id = InodeId(key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)));
                let is_cold = |inode: Inode| {
                    // A smaller file would cost more in requests than it saves. A bundle's cells say nothing of that.
                    let cell_bytes = spec.striped(inode.attr.striping).0.cell_bytes;
                    let is_large = inode.attr.stored_bytes >= u64::from(cell_bytes);
                    is_large
                        && inode.attr.links > 0
                        && !inode.attr.ownership.exists()
                        && inode.idle_s() >= idle_s
                };
                if !cold.contains(&id) && layers.record(&keys.inode(id)).await?.is_some_and(is_cold) {
                    cold.push(id);
                }
            }
        }
        Ok((cold, blobs.get(PAGE - 1).map(|blob| blob.id)))
    }
}
