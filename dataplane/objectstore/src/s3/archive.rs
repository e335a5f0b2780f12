//! A pool's archive in S3.

use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use millrace_core::archive::ArchiveStore;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};

use super::{
    bucket::{Bucket, Settings},
    client::{BodyLimit, Objects, escaped},
    wording,
};
use crate::{Error, Result, error::with_causes};

/// Beneath the user's prefix. It names the format of the objects.
const FOLDER: &str = "millrace-v1/";

/// An [`ArchiveStore`] beneath a bucket's prefix.
pub struct S3Archive(pub(super) Objects);

impl S3Archive {
    pub fn new(settings: Settings) -> Result<Self> {
        let mut bucket = Bucket::new(settings, &wording::ARCHIVE)?;
        bucket.prefix += FOLDER;
        Ok(Self(Objects::new(bucket)?))
    }

    async fn read(&self, key: &str, offset: u64, len: u64) -> Result<Bytes> {
        let mut options = GetOptions::new().with_range(Some(offset..offset + len));
        options.extensions.insert(BodyLimit(len));
        let read = async { self.0.store.get_opts(&escaped(key), options).await?.bytes().await };
        let bytes = read.await.map_err(|error| self.0.error(error))?;
        if bytes.len() as u64 != len {
            return Err(Error::ObjectChanged);
        }
        Ok(bytes)
    }
}

/// Only the server's word that an object is missing or short becomes `NotFound`. A missing bucket does not.
pub(super) fn io_error(error: Error) -> io::Error {
    match error {
        Error::ObjectChanged => io::Error::new(
            io::ErrorKind::NotFound,
            "its object is missing or cut short: check the archive's URL, and the bucket's lifecycle rules",
        ),
        other => io::Error::other(with_causes(other)),
    }
}

#[async_trait]
impl ArchiveStore for S3Archive {
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.0.store.put(&escaped(key), bytes.into()).await.map_err(|error| io_error(self.0.error(error)))?;
        Ok(())
    }

    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes> {
        self.read(key, offset, len).await.map_err(io_error)
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        match self.0.store.delete(&escaped(key)).await.map_err(|error| self.0.error(error)) {
            Ok(()) | Err(Error::ObjectChanged) => Ok(()),
            Err(error) => Err(io_error(error)),
        }
    }

    async fn list(&self, prefix: &str, after: Option<&str>) -> io::Result<Vec<String>> {
        let bucket = &self.0.bucket;
        let start = after.map(|after| bucket.key(after));
        let option = start.as_deref().map(|start| ("start-after", start));
        let page = bucket.list_with(&bucket.key(prefix), option).await.map_err(io_error)?;
        let keys = page.objects.iter().filter_map(|object| bucket.path(&object.key));
        // A server that ignores `after` must not be asked for ever.
        Ok(keys.filter(|key| after < Some(key)).map(String::from).collect())
    }
}
