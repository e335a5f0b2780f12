//! Aborting multipart uploads. Their parts are billed, and no listing of objects shows them.
//!
//! A run that is killed cannot abort its own, so the next one does. Other programs' uploads must be left alone, and a
//! listing does not say who began one. An upload is therefore aborted only if the export writes that very key, or if it
//! has lain idle and its parts have a size that only an export chooses.

use std::collections::HashSet;

use anyhow::bail;
use jiff::Timestamp;
use object_store::multipart::MultipartStore;
use percent_encoding::percent_decode_str;
use rusty_s3::{Credentials, S3Action};

use super::{
    bucket::{Bucket, SIGNATURE_LIFE},
    client::{Objects, escaped},
};
use crate::{Result, xml};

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

/// What the server has of an upload.
struct Parts {
    count: usize,
    /// Whether they have a size that only an export chooses.
    is_marked: bool,
    is_idle: bool,
}

/// The unfinished uploads whose keys begin with `prefix`.
async fn uploads(bucket: &Bucket, prefix: &str) -> Result<Vec<Upload>> {
    let mut uploads = Vec::new();
    let mut after: Option<Upload> = None;
    loop {
        let sign = |keys: Option<&Credentials>| {
            // The library has no action for this, which is a GET of the bucket itself.
            let mut action = bucket.urls.get_object(keys, "");
            let query = action.query_mut();
            query.insert("uploads", "");
            query.insert("encoding-type", "url");
            query.insert("prefix", prefix);
            if let Some(Upload { key, id }) = &after {
                query.insert("key-marker", key);
                query.insert("upload-id-marker", id);
            }
            action.sign(SIGNATURE_LIFE)
        };
        let page = bucket.document(sign).await?.body;

        let is_url_encoded = xml::text(&page, "EncodingType").as_deref() == Some("url");
        let parse = |markup: &[u8], key_element: &str, id_element: &str| {
            let mut key = xml::text(markup, key_element)?;
            if is_url_encoded {
                key = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into();
            }
            Some(Upload { key, id: xml::text(markup, id_element)? })
        };
        uploads.extend(
            xml::elements(&page, "Upload").iter().filter_map(|upload| parse(upload, "Key", "UploadId")),
        );

        let next = parse(&page, "NextKeyMarker", "NextUploadIdMarker");
        if !is_truncated(&page) || next.is_none() || next == after {
            return Ok(uploads);
        }
        after = next;
    }
}

fn is_truncated(page: &[u8]) -> bool {
    xml::text(page, "IsTruncated").as_deref() == Some("true")
}

async fn parts(bucket: &Bucket, key: &str, id: &str) -> Result<Parts> {
    let mut parts = Parts { count: 0, is_marked: false, is_idle: true };
    let mut after = 0;
    loop {
        let sign = |keys: Option<&Credentials>| {
            let mut action = bucket.urls.list_parts(keys, key, id);
            action.query_mut().insert("part-number-marker", after.to_string());
            action.sign(SIGNATURE_LIFE)
        };
        let page = bucket.document(sign).await?;

        let now_s = page.server_time().as_second();
        for part in xml::elements(&page.body, "Part") {
            let size = xml::text(&part, "Size").and_then(|size| size.parse::<u64>().ok());
            let sent = xml::text(&part, "LastModified").and_then(|time| time.parse::<Timestamp>().ok());
            // Only the first counts, since another program's last part can have any size.
            if parts.count == 0 {
                parts.is_marked = size.is_some_and(|size| size > MIB && size % MIB == MARK_BYTES);
            }
            parts.count += 1;
            parts.is_idle &= sent.is_some_and(|sent| sent.as_second() + IDLE_S < now_s);
        }

        match xml::text(&page.body, "NextPartNumberMarker").and_then(|number| number.parse::<u16>().ok()) {
            Some(next) if next > after && is_truncated(&page.body) => after = next,
            _ => return Ok(parts),
        }
    }
}

/// Aborts one upload, and sees that its parts are gone.
pub(super) async fn abort(objects: &Objects, path: &str, id: &str) -> anyhow::Result<()> {
    let key = objects.bucket.key(path);
    for _ in 0..ABORT_ATTEMPTS {
        let aborted = objects.store.abort_multipart(&escaped(path), &id.to_owned()).await;
        match aborted.map_err(|error| objects.error(error)) {
            Ok(()) => {}
            Err(error) if error.is_not_found() => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        // A part that was on its way can land after the abort.
        if !parts(&objects.bucket, &key, id).await.is_ok_and(|parts| parts.count > 0) {
            return Ok(());
        }
    }
    bail!("the server keeps the parts of an aborted upload")
}

async fn abort_or_warn(objects: &Objects, path: &str, Upload { key, id }: &Upload) {
    if abort(objects, path, id).await.is_err() {
        tracing::warn!(
            "cannot abort an earlier upload of {key:?}, whose parts may be billed: check the right \
             s3:AbortMultipartUpload"
        );
    }
}

/// Aborts the uploads of one path, which is the only way in which MinIO lists them.
pub(super) async fn abort_those_of(objects: &Objects, path: &str) {
    let key = objects.bucket.key(path);
    // If the keys may not list uploads, `abort_all` has already failed, and that has been reported.
    for upload in uploads(&objects.bucket, &key).await.unwrap_or_default() {
        if upload.key == key {
            abort_or_warn(objects, path, &upload).await;
        }
    }
}

/// Aborts what earlier exports left beneath the prefix. `paths` are those that this export has.
pub(super) async fn abort_all(objects: &Objects, paths: &HashSet<&[u8]>) -> Result<()> {
    let bucket = &objects.bucket;
    for upload in uploads(bucket, &bucket.prefix).await? {
        let Some(path) = bucket.path(&upload.key) else { continue };
        let is_abandoned = async || {
            parts(bucket, &upload.key, &upload.id).await.is_ok_and(|parts| parts.is_marked && parts.is_idle)
        };
        if paths.contains(path.as_bytes()) || is_abandoned().await {
            abort_or_warn(objects, path, &upload).await;
        }
    }
    Ok(())
}
