//! Writing to S3: plain objects, and the pool's archive. The server checks each body against its MD5.

use std::io;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use md5::{Digest, Md5};
use millrace_meta::vault::Store;
use reqwest::{Client, Url, header::ETAG};
use rusty_s3::{Credentials, S3Action};

use super::{S3, SIGNATURE_LIFE, Settings};
use crate::source::{
    Changed,
    web::{Answer, MAX_DOCUMENT_BYTES, element, ranged},
};

const VERSION_HEADER: &str = "x-amz-meta-millrace-version";
const PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const CONCURRENT_PARTS: usize = 4;

impl S3 {
    async fn put(
        &self,
        bytes: Bytes,
        version: Option<&str>,
        sign: impl Fn(Option<&Credentials>) -> Url,
    ) -> Result<Answer> {
        let body = bytes.clone();
        let md5 = BASE64_STANDARD.encode(tokio::task::spawn_blocking(move || Md5::digest(body)).await?);
        let request = |client: &Client, keys: Option<&Credentials>| {
            let request = client
                .put(sign(keys))
                .header("content-md5", &md5)
                .header("content-length", bytes.len())
                .body(bytes.clone());
            version.into_iter().fold(request, |request, version| request.header(VERSION_HEADER, version))
        };
        self.send(MAX_DOCUMENT_BYTES, request).await
    }

    async fn put_object(&self, key: &str, bytes: Bytes, version: Option<&str>) -> Result<()> {
        let sign = |keys: Option<&Credentials>| {
            let mut action = self.bucket.put_object(keys, key);
            version.inspect(|version| action.headers_mut().insert(VERSION_HEADER, *version));
            action.sign(SIGNATURE_LIFE)
        };
        self.put(bytes, version, sign).await.map(drop)
    }

    pub(crate) async fn check(&self) -> Result<()> {
        let request = |client: &Client, keys: Option<&Credentials>| {
            let mut action = self.bucket.list_objects_v2(keys);
            action.with_prefix(&self.prefix);
            action.with_max_keys(1);
            client.get(action.sign(SIGNATURE_LIFE))
        };
        self.send(MAX_DOCUMENT_BYTES, request).await.map(drop)
    }

    /// Whether the object is there as `upload` left it.
    pub(crate) async fn has(&self, path: &str, version: &str) -> bool {
        let key = self.key(path);
        let found = self
            .send(0, |client, keys| client.head(self.bucket.head_object(keys, &key).sign(SIGNATURE_LIFE)))
            .await;
        found.is_ok_and(|answer| answer.header(VERSION_HEADER) == Some(version))
    }

    /// The object appears whole or not at all. `read` is given an offset and a length.
    pub(crate) async fn upload(
        &self,
        path: &str,
        size: u64,
        version: &str,
        read: impl AsyncFn(u64, u64) -> Result<Bytes>,
    ) -> Result<()> {
        let (key, part_bytes) = (&self.key(path), PART_BYTES.max(size.div_ceil(MAX_PARTS)));
        if size <= part_bytes {
            return self.put_object(key, read(0, size).await?, Some(version)).await;
        }
        let begin = |client: &Client, keys: Option<&Credentials>| {
            let mut action = self.bucket.create_multipart_upload(keys, key);
            action.headers_mut().insert(VERSION_HEADER, version);
            client
                .post(action.sign(SIGNATURE_LIFE))
                .header(VERSION_HEADER, version)
                .header("content-length", 0)
        };
        let begun = self.send(MAX_DOCUMENT_BYTES, begin).await?;
        let id = element(&begun.body, "UploadId").context("the server gave the upload no id")?;
        let part = async |(number, offset): (u16, u64)| {
            let sign = |keys: Option<&Credentials>| {
                self.bucket.upload_part(keys, key, number, id).sign(SIGNATURE_LIFE)
            };
            let answer = self.put(read(offset, part_bytes.min(size - offset)).await?, None, sign).await?;
            answer.header(ETAG).map(str::to_owned).context("the server gave a part no ETag")
        };
        let finish = async {
            let parts = stream::iter((1..).zip((0..size).step_by(part_bytes as usize))).map(part);
            let etags: Vec<String> = parts.buffered(CONCURRENT_PARTS).try_collect().await?;
            let complete = |client: &Client, keys: Option<&Credentials>| {
                let action =
                    self.bucket.complete_multipart_upload(keys, key, id, etags.iter().map(String::as_str));
                client.post(action.sign(SIGNATURE_LIFE)).body(action.body())
            };
            // This one can fail after its status has been sent.
            let answer = self.send(MAX_DOCUMENT_BYTES, complete).await?;
            element(&answer.body, "Code")
                .map_or(Ok(()), |code| Err(anyhow!("the server answered {code:.64}")))
        };
        let outcome = finish.await;
        if outcome.is_err() {
            let _ = self
                .send(0, |client, keys| {
                    client.delete(self.bucket.abort_multipart_upload(keys, key, id).sign(SIGNATURE_LIFE))
                })
                .await;
        }
        outcome
    }
}

pub struct Archive(S3);

fn archives(error: anyhow::Error) -> io::Error {
    if error.is::<Changed>() {
        return io::Error::new(
            io::ErrorKind::NotFound,
            "its object is missing or cut short: check the archive's URL, and the bucket's lifecycle rules",
        );
    }
    // The advice is written for a Dataset.
    let words = [
        (", or set spec.source.s3.serviceAccountName", ""),
        (", or leave it out with spec.exclude", ""),
        (" (spec.source.s3.secretName)", ""),
        ("secretName must name a Secret of this namespace that has", "Secret must exist, and have"),
        ("spec.source.s3.caBundle", "ca.crt"),
        ("spec.source.s3.stsEndpoint", "AWS_ENDPOINT_URL_STS"),
        ("spec.source.s3.", "the archive's "),
    ];
    io::Error::other(words.iter().fold(format!("{error:#}"), |text, (old, new)| text.replace(old, new)))
}

impl Archive {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let mut s3 = S3::new(settings).map_err(archives)?;
        s3.prefix += "millrace-v1/";
        Ok(Self(s3))
    }
}

#[async_trait]
impl Store for Archive {
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.0.put_object(&self.0.key(key), bytes, None).await.map_err(archives)
    }

    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes> {
        let (s3, key) = (&self.0, self.0.key(key));
        let get = async {
            let answer = s3
                .send(len, |client, keys| {
                    ranged(client.get(s3.bucket.get_object(keys, &key).sign(SIGNATURE_LIFE)), offset, len)
                })
                .await?;
            ensure!(answer.body.len() as u64 == len, Changed(key.clone()));
            Ok(answer.body)
        };
        get.await.map_err(archives)
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        let (s3, key) = (&self.0, self.0.key(key));
        match s3
            .send(0, |client, keys| client.delete(s3.bucket.delete_object(keys, &key).sign(SIGNATURE_LIFE)))
            .await
        {
            Err(error) if !error.is::<Changed>() => Err(archives(error)),
            _ => Ok(()),
        }
    }

    async fn list(&self, prefix: &str, after: Option<&str>) -> io::Result<Vec<String>> {
        let s3 = &self.0;
        let request = |client: &Client, keys: Option<&Credentials>| {
            let mut action = s3.bucket.list_objects_v2(keys);
            action.with_prefix(s3.key(prefix));
            if let Some(after) = after {
                action.with_start_after(s3.key(after));
            }
            client.get(action.sign(SIGNATURE_LIFE))
        };
        let page = s3.list_page(request).await.map_err(archives)?;
        let keys =
            page.items.into_iter().filter_map(|item| Some(item.key.strip_prefix(&s3.prefix)?.to_owned()));
        // A server that ignores `after` must not be asked for ever.
        Ok(keys.filter(|key| after < Some(key.as_str())).collect())
    }
}
