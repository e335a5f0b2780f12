//! Writing to S3: plain objects, and the pool's archive. The server checks each body against its MD5.

use std::io;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use md5::{Digest, Md5};
use millrace_core::archive::ArchiveStore;
use reqwest::{Client, Url};
use rusty_s3::{Credentials, S3Action};

use super::{S3, SIGNATURE_LIFE, Settings};
use crate::source::{
    Changed,
    web::{Answer, MAX_DOCUMENT_BYTES, ranged},
};

pub(super) const VERSION_HEADER: &str = "x-amz-meta-millrace-version";

impl S3 {
    pub(super) async fn put(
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

    pub(super) async fn put_object(&self, key: &str, bytes: Bytes, version: Option<&str>) -> Result<Answer> {
        let sign = |keys: Option<&Credentials>| {
            let mut action = self.bucket.put_object(keys, key);
            version.inspect(|version| action.headers_mut().insert(VERSION_HEADER, *version));
            action.sign(SIGNATURE_LIFE)
        };
        self.put(bytes, version, sign).await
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
}

pub struct S3Archive(S3);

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

impl S3Archive {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let mut s3 = S3::new(settings).map_err(archives)?;
        s3.prefix += "millrace-v1/";
        Ok(Self(s3))
    }
}

#[async_trait]
impl ArchiveStore for S3Archive {
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.0.put_object(&self.0.key(key), bytes, None).await.map(drop).map_err(archives)
    }

    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes> {
        let s3 = &self.0;
        let key = self.0.key(key);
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
        let s3 = &self.0;
        let key = self.0.key(key);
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
