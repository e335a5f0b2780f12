//! Copying a folder to S3 as plain objects, one for each file. No object there is ever deleted.
//!
//! A marker file is sent only once everything else in and beneath its folder is there.

mod markers;

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use self::markers::Turn;
use crate::source::{Filter, Kind, Object, Range, Source, directory::Directory, s3::S3};

const CONCURRENT_FILES: usize = 4;

#[derive(Default)]
pub struct Exported {
    pub files: u64,
    pub bytes: u64,
    /// Files that an earlier export had already sent.
    pub unchanged: u64,
    /// For each file that was tried and not sent, why.
    pub failures: Vec<anyhow::Error>,
}

/// The folder's files, in groups that are sent one after another.
type Rounds = BTreeMap<Option<Turn>, Vec<Object>>;

async fn list(folder: &Directory) -> Result<Rounds> {
    let everything = Filter::new(&[], &[], false)?;
    let listing = folder.list(&everything).await?;
    for (path, reason) in &listing.unusable {
        tracing::warn!("left out {:?}, which {reason}", String::from_utf8_lossy(path));
    }
    let is_file = |object: &Object| object.kind != Kind::Directory;
    let mut rounds = Rounds::new();
    for file in listing.objects.into_iter().filter(is_file) {
        rounds.entry(markers::turn(&file.path)).or_default().push(file);
    }
    // A walk can pass the place of a file before that is made, and then meet the marker that follows it.
    if rounds.keys().any(Option::is_some) {
        let mut data = folder.list(&everything).await?.objects;
        data.retain(|object| is_file(object) && markers::turn(&object.path).is_none());
        rounds.insert(None, data);
    }
    Ok(rounds)
}

/// Returns whether it had to be sent.
async fn export_file(
    folder: &Directory,
    bucket: &S3,
    object: &Object,
    stop: &CancellationToken,
) -> Result<bool> {
    let read = async |offset, len| {
        folder
            .read_all(&[Range { object, snapshot: None, offset, len }])
            .await?
            .pop()
            .context("nothing was read")
    };
    bucket.upload(object, read, stop).await
}

/// A file that changes while it is being read is not sent. Once `stop` is cancelled, it aborts its uploads and returns.
pub async fn export(folder: &Directory, bucket: &S3, stop: &CancellationToken) -> Result<Exported> {
    let prepare = async {
        // Fails at once if the bucket cannot be reached, rather than once for each file.
        bucket.check().await?;
        let rounds = list(folder).await?;
        let paths = rounds.values().flatten().map(|file| &*file.path).collect();
        if bucket.abort_leftovers(&paths).await.is_err() {
            tracing::warn!(
                "cannot look for the parts that earlier exports left: check the right s3:ListBucketMultipartUploads"
            );
        }
        anyhow::Ok(rounds)
    };
    let rounds = stop.run_until_cancelled(prepare).await.transpose()?.unwrap_or_default();

    let mut exported = Exported::default();
    let mut incomplete_folders = HashSet::<&[u8]>::new();
    for (turn, files) in &rounds {
        let withheld = if turn.is_some() { incomplete_folders.clone() } else { HashSet::new() };
        let send = async |file: &Object| {
            ensure!(
                !withheld.contains(markers::folder(&file.path)),
                "it would mark its folder as complete, and another file there was not sent"
            );
            export_file(folder, bucket, file, stop).await
        };
        let mut outcomes = stream::iter(files.iter().take_while(|_| !stop.is_cancelled()))
            .map(async |file| (file, send(file).await))
            .buffer_unordered(CONCURRENT_FILES);
        while let Some((file, outcome)) = outcomes.next().await {
            match outcome {
                Ok(true) => {
                    exported.files += 1;
                    exported.bytes += file.size;
                }
                Ok(false) => exported.unchanged += 1,
                Err(error) => {
                    exported.failures.push(error.context(format!("{:?}", file.name())));
                    incomplete_folders
                        .extend((0..=file.path.len()).map(|end| markers::folder(&file.path[..end])));
                }
            }
        }
    }
    Ok(exported)
}
