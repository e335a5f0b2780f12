//! Copying a folder to S3 as plain objects, one for each file. Nothing there is ever deleted.

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};

use crate::source::{Filter, Kind, Object, Range, Source, directory::Directory, s3::S3};

const CONCURRENT_FILES: usize = 4;

#[derive(Default)]
pub struct Exported {
    pub files: u64,
    pub bytes: u64,
    /// Files that an earlier export had already sent.
    pub unchanged: u64,
    /// For each file that was not sent, why.
    pub failures: Vec<anyhow::Error>,
}

/// Returns whether it had to be sent.
async fn export_file(folder: &Directory, bucket: &S3, object: &Object) -> Result<bool> {
    let Ok(path) = str::from_utf8(&object.path) else { bail!("S3 takes only UTF-8 names") };
    if bucket.has(path, &object.version).await {
        return Ok(false);
    }
    let read = async |offset, len| {
        folder
            .read_all(&[Range { object, snapshot: None, offset, len }])
            .await?
            .pop()
            .context("nothing was read")
    };
    bucket.upload(path, object.size, &object.version, read).await.and(Ok(true))
}

/// A file that changes while it is being read is not sent.
pub async fn export(folder: &Directory, bucket: &S3) -> Result<Exported> {
    // Fails at once if the bucket cannot be reached, rather than once for each file.
    bucket.check().await?;
    let (listing, mut exported) = (folder.list(&Filter::new(&[], &[], false)?).await?, Exported::default());
    for (path, reason) in &listing.unusable {
        tracing::warn!("left out {:?}, which {reason}", String::from_utf8_lossy(path));
    }
    let files = stream::iter(listing.objects.iter().filter(|object| object.kind != Kind::Directory));
    let mut outcomes = files
        .map(async |object| (object, export_file(folder, bucket, object).await))
        .buffer_unordered(CONCURRENT_FILES);
    while let Some((object, outcome)) = outcomes.next().await {
        match outcome {
            Ok(true) => (exported.files, exported.bytes) = (exported.files + 1, exported.bytes + object.size),
            Ok(false) => exported.unchanged += 1,
            Err(error) => exported.failures.push(error.context(format!("{:?}", object.name()))),
        }
    }
    Ok(exported)
}
