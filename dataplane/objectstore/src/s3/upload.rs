//! Sending a file as one object, which appears whole or not at all.
//!
//! A server can answer 200 and then fail, so an upload counts only once the object has been seen. That costs one more
//! request for each file. The file's version is kept in the object's metadata, so that a later export can pass it over.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    Attribute, Attributes, GetOptions, MultipartId, ObjectStore,
    multipart::{MultipartStore, PartId},
    path::Path,
};
use tokio_util::sync::CancellationToken;

use super::{
    bucket::{Bucket, Settings},
    client::{Objects, UNKNOWN_SIZE, escaped},
    leftovers::{self, marked_part_size},
    wording,
};
use crate::Error;

const LEAST_PART_BYTES: u64 = 16 << 20;
/// S3's own limit.
const MAX_PARTS: u64 = 10_000;
const CONCURRENT_PARTS: usize = 4;
const COMPLETION_ATTEMPTS: u32 = 3;
const VERSION: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("millrace-version"));
const STOPPED: &str = "the export was stopped";

/// One version of a file.
#[derive(Clone, Copy)]
pub struct File<'a> {
    /// The file's path beneath the bucket's prefix.
    pub path: &'a str,
    pub size: u64,
    pub version: &'a str,
}

impl File<'_> {
    fn location(self) -> Path {
        escaped(self.path)
    }

    fn attributes(self) -> Attributes {
        Attributes::from_iter([(VERSION, self.version.to_owned())])
    }

    fn part_size(self) -> u64 {
        marked_part_size(LEAST_PART_BYTES.max(self.size.div_ceil(MAX_PARTS)))
    }
}

/// What an upload had to do.
pub enum Uploaded {
    Sent,
    /// The bucket already had this version.
    Unchanged,
}

/// Writes an export's files to a bucket. It never deletes an object.
pub struct Uploader(Objects);

fn is_same_etag(a: Option<&str>, b: Option<&str>) -> bool {
    a.zip(b).is_some_and(|(a, b)| !a.is_empty() && a.trim_matches('"') == b.trim_matches('"'))
}

impl Uploader {
    pub fn new(settings: Settings) -> crate::Result<Self> {
        Ok(Self(Objects::new(Bucket::new(settings, &wording::EXPORT)?)?))
    }

    /// Fails unless the bucket can be reached.
    pub async fn check(&self) -> crate::Result<()> {
        self.0.bucket.check().await
    }

    /// Aborts the uploads that earlier exports left beneath the prefix. `paths` are those that this export has.
    pub async fn abort_leftovers(&self, paths: &HashSet<&[u8]>) -> crate::Result<()> {
        leftovers::abort_all(&self.0, paths).await
    }

    /// Sends a file, unless the bucket has this version. `read` is given an offset and a length.
    ///
    /// To end it early, cancel `stop` and wait. Dropping it would leave parts behind.
    pub async fn upload(
        &self,
        file: File<'_>,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
        stop: &CancellationToken,
    ) -> Result<Uploaded> {
        let has_parts = file.size > file.part_size();
        let is_there = async {
            if has_parts {
                leftovers::abort_those_of(&self.0, file.path).await;
            }
            self.is_stored(file, None).await
        };
        if stop.run_until_cancelled(is_there).await.context(STOPPED)?? {
            return Ok(Uploaded::Unchanged);
        }
        if has_parts {
            self.send_in_parts(file, read, stop).await?;
        } else {
            stop.run_until_cancelled(self.send_whole(file, read)).await.context(STOPPED)??;
        }
        Ok(Uploaded::Sent)
    }

    /// Whether the bucket is seen to have this version of the file. `etag` is what the server has just called it, and
    /// stands in for the version where the server drops metadata, or the keys may write and list but not read.
    async fn is_stored(&self, file: File<'_>, etag: Option<&str>) -> crate::Result<bool> {
        let head = self.0.store.get_opts(&file.location(), GetOptions::new().with_head(true)).await;
        match head.map_err(|error| self.0.error(error)) {
            Ok(found) => {
                let has_version = match found.attributes.get(&VERSION) {
                    Some(version) => version.as_ref() == file.version,
                    None => is_same_etag(found.meta.e_tag.as_deref(), etag),
                };
                Ok(has_version && [file.size, UNKNOWN_SIZE].contains(&found.meta.size))
            }
            Err(error) if error.is_not_found() || etag.is_none() => Ok(false),
            Err(_) => {
                let listed = self.0.bucket.listed(&self.0.bucket.key(file.path)).await?;
                Ok(listed.is_some_and(|object| {
                    object.size == Some(file.size) && is_same_etag(object.etag.as_deref(), etag)
                }))
            }
        }
    }

    async fn send_whole(&self, file: File<'_>, read: impl AsyncFn(u64, u64) -> Result<Bytes>) -> Result<()> {
        let bytes = read(0, file.size).await?;
        let put = self.0.store.put_opts(&file.location(), bytes.into(), file.attributes().into()).await;
        let put = put.map_err(|error| self.0.error(error))?;
        ensure!(
            self.is_stored(file, put.e_tag.as_deref()).await?,
            "the server took the object, but does not have it: check {}",
            self.0.bucket.wording.endpoint
        );
        Ok(())
    }

    async fn send_in_parts(
        &self,
        file: File<'_>,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
        stop: &CancellationToken,
    ) -> Result<()> {
        // This is not cancelled, since only its answer names what to abort.
        let begun = self.0.store.create_multipart_opts(&file.location(), file.attributes().into()).await;
        let id = begun.map_err(|error| self.0.error(error))?;

        let send = async {
            let parts = self.send_parts(file, &id, read).await?;
            self.complete(file, &id, &parts).await
        };
        let Err(error) = stop.run_until_cancelled(send).await.context(STOPPED).flatten() else {
            return Ok(());
        };
        match leftovers::abort(&self.0, file.path, &id).await {
            Ok(()) => Err(error),
            Err(cause) => {
                Err(anyhow!("{error:#}; its parts stay in the bucket until the next export: {cause:#}"))
            }
        }
    }

    async fn send_parts(
        &self,
        file: File<'_>,
        id: &MultipartId,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
    ) -> Result<Vec<PartId>> {
        let part_bytes = file.part_size();
        let send_part = async |(index, offset): (usize, u64)| {
            let bytes = read(offset, part_bytes.min(file.size - offset)).await?;
            let part = self.0.store.put_part(&file.location(), id, index, bytes.into()).await;
            Ok(part.map_err(|error| self.0.error(error))?)
        };
        let offsets = (0..file.size).step_by(part_bytes as usize).enumerate();
        stream::iter(offsets).map(send_part).buffered(CONCURRENT_PARTS).try_collect().await
    }

    async fn complete(&self, file: File<'_>, id: &MultipartId, parts: &[PartId]) -> Result<()> {
        let mut reported = None;
        for _ in 0..COMPLETION_ATTEMPTS {
            let completed = self.0.store.complete_multipart(&file.location(), id, parts.to_vec()).await;
            let etag = completed.as_ref().ok().and_then(|completed| completed.e_tag.as_deref());
            // This is asked after an error too, since a request that succeeded and lost its answer is refused when it
            // is repeated.
            if self.is_stored(file, etag).await? {
                return Ok(());
            }
            reported = match completed.map_err(|error| self.0.error(error)) {
                Ok(_) => None,
                Err(Error::NotS3 { code, .. }) => code,
                Err(error) => return Err(error.into()),
            };
        }
        let reported = reported.as_deref().unwrap_or("no error");
        Err(anyhow!("the server took every part and reported {reported:.64}, but did not make the object"))
    }
}
