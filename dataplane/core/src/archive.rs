//! What the archive tier asks of an object store.

use std::{fmt, io};

use async_trait::async_trait;
use bytes::Bytes;

use crate::ids::PoolId;

/// The object store that has a pool's archive.
#[async_trait]
pub trait ArchiveStore: Send + Sync {
    /// Stores an object, in place of any with that key.
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()>;

    /// Reads `len` bytes at `offset`. It fails with `NotFound` if the object is missing or too short.
    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes>;

    /// Deletes an object. One that is not there is no error.
    async fn delete(&self, key: &str) -> io::Result<()>;

    /// Some of the keys that begin with `prefix` and follow `after`, in order. An empty list means that there are no more.
    async fn list(&self, prefix: &str, after: Option<&str>) -> io::Result<Vec<String>>;
}

/// The key of one of a pool's objects, such as a blob's. Restores keep the pool's UUID, and so its keys.
pub fn object_key(pool: PoolId, name: impl fmt::Display) -> String {
    format!("{}/{name}", pool.uuid)
}
