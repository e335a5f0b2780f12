//! Checking a volume's metadata against the drives, while it is in use. Each shard is verified where it
//! lies, and its drive repairs what it can.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use futures::{StreamExt, stream};
use lru::LruCache;
use millrace_core::{
    blob::Blob,
    ids::{BlobId, InodeId, ShardId},
};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::cookie,
    metadata::{Page, Query},
};
use parking_lot::Mutex;

use super::{Context, FileSystem};
use crate::{
    blob::{reader, repair},
    error::{Error, Result},
};

const CONCURRENT_FILES: usize = 8;
const CONCURRENT_SHARDS: usize = 8;
/// Enough for the bundles of 16 million files.
const REMEMBERED_BUNDLES: NonZeroUsize = NonZeroUsize::new(65_536).expect("not zero");
const NEIGHBOURS_LOST: &str = "its bytes are whole, but their stripe is lost, and cannot be repaired: replace the \
                               file with a copy of its bytes";
const UNUSED_STRIPE_LOST: &str = "a stripe that it no longer uses is lost, and cannot be repaired: replace \
                                  the file with a copy of its bytes";

/// The totals of a check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checked {
    pub files: u64,
    pub shards: u64,
    /// Files that can be read, with shards that are missing, corrupt or on drives that are down.
    pub degraded: u64,
    /// Files with bytes that the drives have lost.
    pub unreadable: u64,
    /// Files that could not be checked, and may be whole: a drive, a node, the archive or the metadata did not answer.
    pub unreachable: u64,
}

/// What is wrong with one file, with the reason as it is shown. [`Checked`] explains the kinds.
#[derive(Debug)]
pub enum Finding {
    Degraded(String),
    Unreadable(String),
    Unreachable(String),
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreadable(_) | Error::Metadata(MetadataError::Damaged(_)) => {
                Self::Unreadable(error.to_string())
            }
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl FileSystem {
    /// Checks the whole volume. `found` is given the path of each file or directory that is not whole.
    pub async fn check(self: &Arc<Self>, mut found: impl FnMut(&str, &Finding)) -> Result<Checked> {
        let mut checked = Checked::default();
        let sound_bundles = Mutex::new(LruCache::new(REMEMBERED_BUNDLES));
        let mut directories = vec![(InodeId::ROOT, String::new(), 0)];
        let mut note = |checked: &mut Checked, path: &str, finding: Finding| {
            match finding {
                Finding::Degraded(_) => checked.degraded += 1,
                Finding::Unreadable(_) => checked.unreadable += 1,
                Finding::Unreachable(_) => checked.unreachable += 1,
            }
            found(path, &finding);
        };
        while let Some((directory, path, after)) = directories.pop() {
            let entries = match self.list(directory, after, 256).await {
                Ok(listing) => listing.entries,
                Err(error) if error.errno() != libc::EIO => continue,
                Err(error) => {
                    note(&mut checked, &format!("{path}/"), error.into());
                    continue;
                }
            };
            if let Some(last) = entries.last() {
                directories.push((directory, path.clone(), cookie(&last.name)));
            }

            let mut files = Vec::new();
            for entry in entries {
                let path = format!("{path}/{}", String::from_utf8_lossy(&entry.name));
                match entry.format {
                    libc::S_IFDIR => directories.push((entry.inode, path, 0)),
                    libc::S_IFREG => files.push((entry.inode, path)),
                    _ => {}
                }
            }
            let checks = stream::iter(files)
                .map(async |(inode, path)| (path, self.check_file(inode, &sound_bundles).await));
            for (path, outcome) in checks.buffered(CONCURRENT_FILES).collect::<Vec<_>>().await {
                let (shards, finding) = match outcome {
                    Ok(outcome) => outcome,
                    Err(error @ Error::Metadata(MetadataError::LocallyOwned { is_draining, .. })) => {
                        let kind = if is_draining { Finding::Degraded } else { Finding::Unreachable };
                        (0, Some(kind(error.to_string())))
                    }
                    // It has been removed meanwhile.
                    Err(error) if error.errno() != libc::EIO => continue,
                    Err(error) => (0, Some(error.into())),
                };
                checked.files += 1;
                checked.shards += shards;
                if let Some(finding) = finding {
                    note(&mut checked, &path, finding);
                }
            }
        }
        Ok(checked)
    }

    /// Returns how many shards were looked at, and the worst that was found. A bundle that has been found sound for
    /// another file is not read again.
    async fn check_file(
        &self,
        inode: InodeId,
        sound_bundles: &Mutex<LruCache<BlobId, ()>>,
    ) -> Result<(u64, Option<Finding>)> {
        let session = self.session().await?;
        let map = async |offset| {
            session.query_now::<Page>(&mut Context::default(), Query::Map { inode, offset }).await
        };
        let mut offset = 0;
        let mut shards = 0;
        let mut finding = None;
        let mut seen = BTreeSet::new();
        while offset < u64::MAX {
            let page = map(offset).await?;
            for blob in &page.blobs {
                // A flawed blob is looked at again, since this page may use other stripes of it.
                if !seen.insert(blob.id) || sound_bundles.lock().get(&blob.id).is_some() {
                    continue;
                }
                shards += blob.shards().count() as u64;
                let Some(flaw) = self.check_blob(blob, &page).await? else {
                    if blob.len > page.attr.stored_bytes {
                        sound_bundles.lock().put(blob.id, ());
                    }
                    continue;
                };
                seen.remove(&blob.id);
                // An overwrite may have deleted it meanwhile.
                if map(offset).await?.blobs.contains(blob) {
                    if !matches!(flaw, Finding::Degraded(_)) {
                        return Ok((shards, Some(flaw)));
                    }
                    finding = Some(flaw);
                }
            }
            offset = page.end;
        }
        Ok((shards, finding))
    }

    async fn check_blob(&self, blob: &Blob, page: &Page) -> Result<Option<Finding>> {
        // Only that the object is there to its end: reading it all would be a recall's worth of traffic.
        if blob.is_archived() {
            let last = reader::read(&self.pool, blob, None, blob.len - 1, 1).await;
            return Ok(last.err().map(|error| Finding::Unreachable(error.to_string())));
        }
        let check = async |shard: ShardId| {
            let target = blob.target(&self.pool.view().map, shard.stripe, shard.index);
            let len = blob.shard_len(shard.stripe, shard.index);
            match target {
                Some(target) => self
                    .pool
                    .check(target, shard, blob.layout.cell_bytes, len)
                    .await
                    .map_err(|error| (shard, error.to_string())),
                None => Err((shard, "its group is not in the pool map".into())),
            }
        };
        let outcomes: Vec<_> =
            stream::iter(blob.shards()).map(check).buffered(CONCURRENT_SHARDS).collect().await;
        let mut finding = None;
        for (shard, _) in outcomes.into_iter().filter_map(std::result::Result::err) {
            // It may only have moved.
            self.pool.refresh().await?;
            let Err((_, reason)) = check(shard).await else { continue };
            let start = u64::from(shard.stripe) * blob.layout.stripe_bytes();
            let uses = |start: u64, len: u64| {
                let mut extents = page.extents.iter().filter(|extent| extent.blob == blob.id);
                extents
                    .any(|extent| extent.blob_offset < start + len && start < extent.blob_offset + extent.len)
            };
            let cell_bytes = u64::from(blob.layout.cell_bytes);
            let is_used = shard.index < blob.layout.protection.data()
                && uses(start + u64::from(shard.index) * cell_bytes, cell_bytes);
            let is_stripe_used = uses(start, blob.layout.stripe_bytes());
            let mut recovered = repair::recover(&self.pool, blob, shard).await;
            // A connection may have closed, or the map may have been out of date.
            if recovered.is_err() {
                self.pool.refresh().await?;
                recovered = repair::recover(&self.pool, blob, shard).await;
            }
            match recovered {
                Err(error) if is_used || matches!(error, Error::OutOfReach(_)) => {
                    return Ok(Some(error.into()));
                }
                Err(_) if is_stripe_used => finding = Some(Finding::Degraded(NEIGHBOURS_LOST.into())),
                Err(_) => finding = Some(Finding::Degraded(UNUSED_STRIPE_LOST.into())),
                Ok(_) if finding.is_none() => {
                    finding = Some(Finding::Degraded(format!("shard {shard}: {reason}")))
                }
                Ok(_) => {}
            }
        }
        Ok(finding)
    }
}
