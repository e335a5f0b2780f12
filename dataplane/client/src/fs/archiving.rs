//! Moving a file's bytes to the archive and back. As in compaction, they become a new blob, and the commit applies
//! only if the range has not changed meanwhile. A crash therefore leaves at worst a blob with no record.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use bytes::Bytes;
use millrace_admin::backoff::Backoff;
use millrace_core::{
    archive::{ArchiveStore, object_key},
    blob::{Blob, Encoding, Location},
    frames,
    ids::{InodeId, PoolId},
};
use millrace_protocol::{
    inode::{Attr, Extent},
    metadata::{Commit, Mutation, Page, Piece, Query, Written},
};

use super::{
    Context, FileSystem,
    commit::MOVED,
    extents::{extents_within, fetch, runs},
};
use crate::{
    error::{Error, Result, Unwritable},
    session::Session,
};

/// The most that moves at once, and so the size of an object.
const WINDOW_BYTES: u64 = 32 << 20;

/// The first consecutive extents from `offset` on that are in the archive, or that are not.
fn window(page: &Page, offset: u64, archived: bool) -> Vec<Extent> {
    let fits = |extent: &Extent| {
        page.blobs.iter().any(|blob| blob.id == extent.blob && blob.is_archived() == archived)
    };
    let mut extents =
        extents_within(page, offset, u64::MAX).skip_while(|extent| !fits(extent)).take_while(fits).peekable();
    let end = extents.peek().map_or(0, |first| first.offset + WINDOW_BYTES);
    extents.map_while(|extent| extent.clip(0, end)).collect()
}

impl FileSystem {
    /// Tells the owner which files are open, or have been since it was last told.
    pub(super) async fn report_use(&self) -> Result<()> {
        let session = self.session.read().clone();
        if self.terms().tiers.archive_after_s.is_none() {
            return Ok(());
        }
        let used = {
            let mut table = self.table.lock();
            let opened = std::mem::take(&mut table.opened);
            Vec::from_iter(BTreeSet::from_iter(table.files.keys().copied().chain(opened)))
        };
        session.touch(&mut Context::default(), &used).await
    }

    /// Moves a file to the archive, and returns how many bytes moved. It fails with EAGAIN if the file comes into use.
    pub async fn archive(&self, inode: InodeId, store: &dyn ArchiveStore, pool: PoolId) -> Result<u64> {
        let session = self.session().await?;
        let mut offset = 0;
        let mut moved = 0;
        while offset < u64::MAX {
            let page: Page = session.query_now(&mut Context::default(), Query::Map { inode, offset }).await?;
            let old = window(&page, offset, false);
            offset = old.last().map_or(page.end, Extent::end);
            if !old.is_empty() {
                moved += self.upload(&session, &page, old, store, pool).await?;
            }
        }
        Ok(moved)
    }

    /// Stores extents as one object, reads it back, and only then commits it in their place.
    async fn upload(
        &self,
        session: &Arc<Session>,
        page: &Page,
        old: Vec<Extent>,
        store: &dyn ArchiveStore,
        pool: PoolId,
    ) -> Result<u64> {
        let id = session.blob_ids.next();
        let mut bytes = Vec::new();
        let mut pieces = Vec::new();
        for Range { start, end } in runs(&old) {
            let extent =
                Extent { offset: start, len: end - start, blob: id, blob_offset: bytes.len() as u64 };
            pieces.push(Piece { extent, append: false });
            for part in &fetch(&self.pool, page, start, end).await? {
                bytes.extend_from_slice(part);
            }
        }
        let len = bytes.len() as u64;
        let key = object_key(pool, id);
        let object = Bytes::from(frames::encode(id, &bytes));
        drop(bytes);

        let failed = |cause: String| Error::Unwritable(Unwritable::Archive { blob: id, cause });
        store.put(&key, object.clone()).await.map_err(|error| failed(error.to_string()))?;
        // The pool's copy is about to go.
        if store.get(&key, 0, object.len() as u64).await.map_err(|error| failed(error.to_string()))? != object
        {
            return Err(Error::Unwritable(Unwritable::ArchiveMismatch { blob: id }));
        }

        let layout = session.volume.spec.layout;
        let encoding = Encoding::ReedSolomonV1;
        let blob = Blob {
            id,
            len,
            encoding,
            layout,
            location: Location::Archive,
            abandoned: Vec::new(),
            is_banded: false,
        };
        let blobs =
            vec![Written { blob, missing: Vec::new(), generations: Vec::new(), targets: BTreeSet::new() }];
        let commit = Commit {
            inode: page.attr.id,
            blobs,
            pieces,
            ownership: None,
            replaces: Some(old),
            unchanged_since: None,
        };
        session.mutate::<Attr>(&mut Context::default(), Mutation::Commit(commit)).await.and(Ok(len))
    }

    /// Brings a file back into the pool, which counts as a use of it. Returns how many bytes moved.
    pub async fn recall(&self, inode: InodeId) -> Result<u64> {
        let session = self.session().await?;
        let mut offset = 0;
        let mut moved = 0;
        let context = &mut Context::default();
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        while offset < u64::MAX {
            session.touch(context, &[inode]).await?;
            let page: Page = session.query(context, Query::Map { inode, offset }).await?;
            let mut old = window(&page, offset, true);
            // Small stripes make for small blobs.
            let most = session.volume.spec.striped(page.attr.striping).0.stripe_bytes()
                * u64::from(millrace_core::blob::MAX_STRIPES);
            let end = old.first().map_or(0, |first| first.offset + most);
            old = old.iter().filter_map(|extent| extent.clip(0, end)).collect();
            let next = old.last().map_or(page.end, Extent::end);
            let len = old.iter().map(|extent| extent.len).sum::<u64>();
            let outcome = if old.is_empty() { Ok(true) } else { self.restripe(&session, &page, old).await };
            let passing = match outcome {
                Ok(true) => {
                    offset = next;
                    moved += len;
                    backoff = Backoff::new(self.pool.metadata.io_timeout);
                    continue;
                }
                Ok(false) => Error::Unwritable(Unwritable::WholeCopy { inode }),
                Err(error) if error == MOVED || error.errno() == libc::EAGAIN => error,
                Err(error) => return Err(error),
            };
            if !backoff.wait().await {
                return Err(passing);
            }
        }
        Ok(moved)
    }
}
