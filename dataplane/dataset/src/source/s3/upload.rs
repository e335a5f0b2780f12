//! Sending a file as one object, which appears whole or not at all.
//!
//! A server can answer 200 and then fail, so an upload counts only once the object has been seen.

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{
    Client, StatusCode,
    header::{CONTENT_LENGTH, ETAG},
};
use rusty_s3::{Credentials, S3Action};
use tokio_util::sync::CancellationToken;

use super::{S3, SIGNATURE_LIFE, has_status, leftovers::marked_part_size, writing::VERSION_HEADER};
use crate::source::{
    Object,
    web::{MAX_DOCUMENT_BYTES, element, unescaped},
};

const LEAST_PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const CONCURRENT_PARTS: usize = 4;
const COMPLETION_ATTEMPTS: u32 = 3;
const STOPPED: &str = "the export was stopped";

fn part_size(size: u64) -> u64 {
    marked_part_size(LEAST_PART_BYTES.max(size.div_ceil(MAX_PARTS)))
}

fn is_same_etag(a: Option<&str>, b: Option<&str>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a.trim_matches('"') == b.trim_matches('"'))
}

impl S3 {
    /// Whether the bucket is seen to have this version of the file. `etag` is what the server has just called it, and stands in for
    /// the version where the server drops metadata, or the keys may write and list but not read.
    async fn holds(&self, key: &str, file: &Object, etag: Option<&str>) -> Result<bool> {
        let head =
            self.send(0, |client, keys| client.head(self.bucket.head_object(keys, key).sign(SIGNATURE_LIFE)));
        match head.await {
            Ok(found) => {
                let has_version = match found.header(VERSION_HEADER) {
                    Some(version) => *version == *file.version,
                    None => is_same_etag(found.header(ETAG), etag),
                };
                let size = found.header(CONTENT_LENGTH).and_then(|size| size.parse().ok());
                Ok(has_version && size.is_none_or(|size: u64| size == file.size))
            }
            Err(error) if has_status(&error, StatusCode::NOT_FOUND) => Ok(false),
            Err(_) if etag.is_none() => Ok(false),
            Err(_) => {
                let listed = self.listed(key).await?;
                Ok(listed.is_some_and(|item| {
                    item.size == Some(file.size) && is_same_etag(item.etag.as_deref(), etag)
                }))
            }
        }
    }

    /// Returns whether the file had to be sent. `read` is given an offset and a length.
    ///
    /// To end it early, cancel `stop` and wait. Dropping it would leave parts behind.
    pub(crate) async fn upload(
        &self,
        file: &Object,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
        stop: &CancellationToken,
    ) -> Result<bool> {
        let key = self.key(str::from_utf8(&file.path).ok().context("S3 takes only UTF-8 names")?);
        let has_parts = file.size > part_size(file.size);
        let is_there = async {
            if has_parts {
                self.abort_uploads_of(&key).await;
            }
            self.holds(&key, file, None).await
        };
        if stop.run_until_cancelled(is_there).await.context(STOPPED)?? {
            return Ok(false);
        }
        if !has_parts {
            stop.run_until_cancelled(self.send_whole(&key, file, read)).await.context(STOPPED)??;
            return Ok(true);
        }
        // This is not cancelled, since only its answer names what to abort.
        let id = self.begin(&key, file).await?;
        let sent = stop.run_until_cancelled(self.send_parts(&key, &id, file, read)).await;
        let Err(error) = sent.context(STOPPED).flatten() else { return Ok(true) };
        match self.abort(&key, &id).await {
            Ok(()) => Err(error),
            Err(cause) => {
                Err(anyhow!("{error:#}; its parts stay in the bucket until the next export: {cause:#}"))
            }
        }
    }

    async fn send_whole(
        &self,
        key: &str,
        file: &Object,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
    ) -> Result<()> {
        let answer = self.put_object(key, read(0, file.size).await?, Some(&file.version)).await?;
        ensure!(
            self.holds(key, file, answer.header(ETAG)).await?,
            "the server took the object, but does not have it: check spec.source.s3.endpoint"
        );
        Ok(())
    }

    /// Returns the id of a new multipart upload.
    async fn begin(&self, key: &str, file: &Object) -> Result<String> {
        let request = |client: &Client, keys: Option<&Credentials>| {
            let mut action = self.bucket.create_multipart_upload(keys, key);
            action.headers_mut().insert(VERSION_HEADER, &*file.version);
            client
                .post(action.sign(SIGNATURE_LIFE))
                .header(VERSION_HEADER, &*file.version)
                .header(CONTENT_LENGTH, 0)
        };
        let begun = self.send(MAX_DOCUMENT_BYTES, request).await?;
        element(&begun.body, "UploadId").map(unescaped).context("the server gave the upload no id")
    }

    async fn send_parts(
        &self,
        key: &str,
        id: &str,
        file: &Object,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
    ) -> Result<()> {
        let part_bytes = part_size(file.size);
        let send_part = async |(number, offset): (u16, u64)| {
            let sign = |keys: Option<&Credentials>| {
                self.bucket.upload_part(keys, key, number, id).sign(SIGNATURE_LIFE)
            };
            let answer =
                self.put(read(offset, part_bytes.min(file.size - offset)).await?, None, sign).await?;
            answer.header(ETAG).map(str::to_owned).context("the server gave a part no ETag")
        };
        let parts = stream::iter((1..).zip((0..file.size).step_by(part_bytes as usize))).map(send_part);
        let etags: Vec<String> = parts.buffered(CONCURRENT_PARTS).try_collect().await?;
        self.complete(key, id, file, &etags).await
    }

    async fn complete(&self, key: &str, id: &str, file: &Object, etags: &[String]) -> Result<()> {
        let request = |client: &Client, keys: Option<&Credentials>| {
            let action =
                self.bucket.complete_multipart_upload(keys, key, id, etags.iter().map(String::as_str));
            client.post(action.sign(SIGNATURE_LIFE)).body(action.body())
        };
        let mut code = String::new();
        for _ in 0..COMPLETION_ATTEMPTS {
            match self.send(MAX_DOCUMENT_BYTES, request).await {
                Ok(answer) => {
                    let etag = element(&answer.body, "ETag").map(unescaped);
                    if self.holds(key, file, etag.as_deref()).await? {
                        return Ok(());
                    }
                    code = element(&answer.body, "Code").unwrap_or("no error").into();
                }
                // A request that succeeded and lost its answer is refused when it is repeated.
                Err(_) if self.holds(key, file, None).await? => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        Err(anyhow!("the server took every part and reported {code:.64}, but did not make the object"))
    }
}
