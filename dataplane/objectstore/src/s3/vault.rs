//! The objects of off-site backups, which Object Lock may keep.

use std::{collections::BTreeMap, io, ops::Range};

use bytes::Bytes;
use http::{Method, Request, request::Builder};
use millrace_core::{archive::ArchiveStore, clock::date};

use super::{
    archive::{S3Archive, io_error},
    bucket::{Bucket, ListedObject, Settings},
    client::{BodyLimit, Objects},
    wording,
};
use crate::{Error, Result};

/// Beneath the user's prefix. It names the format of the objects.
const FOLDER: &str = "millrace-backup-v1/";
const MAX_OBJECT_BYTES: u64 = 1 << 30;
/// Not even the bucket's owner can lift such a lock.
const LOCK_MODE: &str = "COMPLIANCE";

/// An object that is missing or short gives the error `NotFound`.
pub struct Vault(S3Archive);

impl Vault {
    pub fn new(settings: Settings) -> Result<Self> {
        let mut bucket = Bucket::new(settings, &wording::BACKUP)?;
        bucket.prefix += FOLDER;
        Ok(Self(S3Archive(Objects::new(bucket)?)))
    }

    pub fn location(&self) -> String {
        self.0.0.bucket.location().replace(FOLDER, "")
    }

    pub fn url_of(&self, key: &str) -> String {
        let bucket = &self.0.0.bucket;
        format!("s3://{}/{}", bucket.urls.name(), bucket.key(key))
    }

    async fn request(&self, head: Builder, key: &str, query: &str, body: Bytes) -> io::Result<Bytes> {
        self.0.0.request(head, key, query, body).await.map_err(|error| {
            match error.chain().find_map(|cause| cause.downcast_ref::<Error>()) {
                Some(own) => io_error(own.clone()),
                None => io::Error::other(format!("{error:#}")),
            }
        })
    }

    /// The same for a request that sets a lock, which a bucket without Object Lock refuses as invalid.
    async fn request_lock(&self, head: Builder, key: &str, query: &str, body: Bytes) -> io::Result<()> {
        match self.request(head.method(Method::PUT), key, query, body).await {
            Err(error) if error.to_string().contains("InvalidRequest") => Err(io::Error::other(
                "the bucket refuses to lock objects: make it with Object Lock turned on, or ask for no lock",
            )),
            outcome => outcome.map(drop),
        }
    }

    pub async fn put(&self, key: &str, bytes: Bytes, locked_until_s: Option<u64>) -> io::Result<()> {
        let Some(until_s) = locked_until_s else { return self.0.put(key, bytes).await };
        let head = Request::builder()
            .header("x-amz-object-lock-mode", LOCK_MODE)
            .header("x-amz-object-lock-retain-until-date", date(until_s));
        self.request_lock(head, key, "", bytes).await
    }

    /// Locks an object, or extends its lock.
    pub async fn lock(&self, key: &str, until_s: u64) -> io::Result<()> {
        let body = format!(
            "<Retention xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Mode>{LOCK_MODE}</Mode><RetainUntilDate>{}\
             </RetainUntilDate></Retention>",
            date(until_s)
        );
        self.request_lock(Request::builder(), key, "?retention=", body.into()).await
    }

    pub async fn get(&self, key: &str) -> io::Result<Bytes> {
        self.request(Request::builder().extension(BodyLimit(MAX_OBJECT_BYTES)), key, "", Bytes::new()).await
    }

    pub async fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.0.get(key, range.start, range.end - range.start).await
    }

    pub async fn delete(&self, key: &str) -> io::Result<()> {
        self.0.delete(key).await
    }

    /// Every object whose key has a prefix, by its key.
    pub async fn list(&self, prefix: &str) -> Result<BTreeMap<String, ListedObject>> {
        let bucket = &self.0.0.bucket;
        let mut objects = BTreeMap::new();
        let mut token: Option<String> = None;
        loop {
            // A page can be empty and not be the last, as it is among deleted versions.
            let page = bucket
                .list_with(&bucket.key(prefix), token.as_deref().map(|token| ("continuation-token", token)))
                .await?;
            objects.extend(
                page.objects
                    .into_iter()
                    .filter_map(|object| Some((bucket.path(&object.key)?.into(), object))),
            );
            token = page.next_token;
            if token.is_none() {
                return Ok(objects);
            }
        }
    }
}
