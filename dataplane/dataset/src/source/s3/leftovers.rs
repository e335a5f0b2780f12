//! Aborting multipart uploads. Their parts are billed, and no listing of objects shows them.
//!
//! A run that is killed cannot abort its own, so the next one does. Other programs' uploads must be left alone, and a
//! listing does not say who began one. An upload is therefore aborted only if the export writes that very key, or if it
//! has lain idle and its parts have a size that only an export chooses.

use std::collections::HashSet;

use anyhow::{Result, bail};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use reqwest::{Client, StatusCode};
use rusty_s3::{Credentials, S3Action};

use super::{S3, SIGNATURE_LIFE, has_status};
use crate::source::{
    validators::server_time,
    web::{MAX_DOCUMENT_BYTES, element, elements, unescaped},
};

const MIB: u64 = 1 << 20;
/// What an export's parts have beyond a whole number of MiB.
const MARK_BYTES: u64 = 52 << 10;
/// An export that is alive sends a part far more often.
const IDLE_S: i64 = 3600;
const ABORT_ATTEMPTS: u32 = 3;

pub(super) fn marked_part_size(least_bytes: u64) -> u64 {
    least_bytes.next_multiple_of(MIB) + MARK_BYTES
}

#[derive(Clone, PartialEq)]
struct Upload {
    key: String,
    id: String,
}

impl Upload {
    fn parse(xml: &[u8], key_element: &str, id_element: &str, is_url_encoded: bool) -> Option<Self> {
        let mut key = unescaped(element(xml, key_element)?);
        if is_url_encoded {
            key = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into();
        }
        Some(Self { key, id: unescaped(element(xml, id_element)?) })
    }
}

/// What the server holds of an upload.
#[derive(Default)]
struct Parts {
    count: usize,
    is_marked: bool,
    is_idle: bool,
}

impl S3 {
    async fn uploads(&self, prefix: &str) -> Result<Vec<Upload>> {
        let mut uploads = Vec::new();
        let mut after: Option<Upload> = None;
        loop {
            let request = |client: &Client, keys: Option<&Credentials>| {
                // The library has no action for this, which is a GET of the bucket itself.
                let mut action = self.bucket.get_object(keys, "");
                let query = action.query_mut();
                query.insert("uploads", "");
                query.insert("encoding-type", "url");
                query.insert("prefix", prefix);
                if let Some(Upload { key, id }) = &after {
                    query.insert("key-marker", key);
                    query.insert("upload-id-marker", id);
                }
                client.get(action.sign(SIGNATURE_LIFE))
            };
            let page = self.send(MAX_DOCUMENT_BYTES, request).await?.body;
            let is_encoded = element(&page, "EncodingType") == Some("url");
            let listed = elements(&page, "Upload");
            uploads.extend(
                listed.into_iter().filter_map(|xml| Upload::parse(xml, "Key", "UploadId", is_encoded)),
            );
            let next = Upload::parse(&page, "NextKeyMarker", "NextUploadIdMarker", is_encoded);
            if element(&page, "IsTruncated") != Some("true") || next.is_none() || next == after {
                return Ok(uploads);
            }
            after = next;
        }
    }

    async fn parts(&self, key: &str, id: &str) -> Result<Parts> {
        let mut parts = Parts { is_idle: true, ..Parts::default() };
        let mut after = 0;
        loop {
            let request = |client: &Client, keys: Option<&Credentials>| {
                let mut action = self.bucket.list_parts(keys, key, id);
                action.query_mut().insert("part-number-marker", after.to_string());
                client.get(action.sign(SIGNATURE_LIFE))
            };
            let page = self.send(MAX_DOCUMENT_BYTES, request).await?;
            let now_s = server_time(&page).as_second();
            for part in elements(&page.body, "Part") {
                let size = element(part, "Size").and_then(|size| size.parse::<u64>().ok());
                let sent = element(part, "LastModified").and_then(|time| time.parse::<Timestamp>().ok());
                // Only the first counts, since another program's last part can have any size.
                if parts.count == 0 {
                    parts.is_marked = size.is_some_and(|size| size > MIB && size % MIB == MARK_BYTES);
                }
                parts.count += 1;
                parts.is_idle &= sent.is_some_and(|sent| sent.as_second() + IDLE_S < now_s);
            }
            match element(&page.body, "NextPartNumberMarker").and_then(|number| number.parse::<u16>().ok()) {
                Some(next) if next > after && element(&page.body, "IsTruncated") == Some("true") => {
                    after = next
                }
                _ => return Ok(parts),
            }
        }
    }

    pub(super) async fn abort(&self, key: &str, id: &str) -> Result<()> {
        let request = |client: &Client, keys: Option<&Credentials>| {
            client.delete(self.bucket.abort_multipart_upload(keys, key, id).sign(SIGNATURE_LIFE))
        };
        for _ in 0..ABORT_ATTEMPTS {
            if let Err(error) = self.send(0, request).await {
                return if has_status(&error, StatusCode::NOT_FOUND) { Ok(()) } else { Err(error) };
            }
            // A part that was on its way can land after the abort.
            if !self.parts(key, id).await.is_ok_and(|parts| parts.count > 0) {
                return Ok(());
            }
        }
        bail!("the server keeps the parts of an aborted upload")
    }

    async fn abort_leftover(&self, Upload { key, id }: &Upload) {
        if self.abort(key, id).await.is_err() {
            tracing::warn!(
                "cannot abort an earlier upload of {key:?}, whose parts may be billed: check the right s3:AbortMultipartUpload"
            );
        }
    }

    /// Aborts the uploads of one key, which is the only way in which MinIO lists them.
    pub(super) async fn abort_uploads_of(&self, key: &str) {
        // `abort_leftovers` has already reported keys that may not list uploads.
        for upload in self.uploads(key).await.unwrap_or_default() {
            if upload.key == key {
                self.abort_leftover(&upload).await;
            }
        }
    }

    /// Aborts what earlier exports left beneath the prefix. `paths` are those that this export has.
    pub(crate) async fn abort_leftovers(&self, paths: &HashSet<&[u8]>) -> Result<()> {
        for upload in self.uploads(&self.prefix).await? {
            let Some(path) = upload.key.strip_prefix(&self.prefix) else { continue };
            let is_abandoned = async || {
                self.parts(&upload.key, &upload.id).await.is_ok_and(|parts| parts.is_marked && parts.is_idle)
            };
            if paths.contains(path.as_bytes()) || is_abandoned().await {
                self.abort_leftover(&upload).await;
            }
        }
        Ok(())
    }
}
