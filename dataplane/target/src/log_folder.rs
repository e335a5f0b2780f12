//! The files of a drive's shard log, which are `shards/log/NUMBER`.
//!
//! The drive's label says that the drive has a log before the first of them is made. A release that knows of no log
//! then refuses the drive, rather than serving it without its small shards.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use tokio::sync::OnceCell;

use crate::{
    backend::{Backend, BlobFile},
    direct_io::{blocking, sync_blocking},
    flush::Flusher,
    folder::{Folder, SHARDS},
    label::Label,
    log::{Limits, Parts, Recovered, Segment, SegmentStore, record},
    shard_file::ShardFile,
};

/// Where a shard is in a drive's log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoggedShard {
    pub segment: PathBuf,
    /// Where the record begins. Its first page describes the shard, and the shard's bytes follow.
    pub offset: u64,
    /// The room that the record takes.
    pub stored_bytes: u64,
}

/// Lists the shards in the log of the drive at `root`, without opening the drive. If the drive is in use, shards that
/// come or go meanwhile may be left out.
pub fn logged_shards(root: &Path) -> io::Result<Vec<LoggedShard>> {
    let mut shards = Vec::new();
    for number in segment_numbers(root)? {
        let segment = segment_path(root, number);
        let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(&segment);
        let file = match direct.or_else(|_| File::open(&segment)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        for placed in scan(&file)? {
            let stored_bytes = placed.record.stored_bytes();
            shards.push(LoggedShard { segment: segment.clone(), offset: placed.offset, stored_bytes });
        }
    }
    Ok(shards)
}

/// Reads a drive's log. It blocks, and changes nothing.
pub(crate) fn open(folder: &Arc<Folder>) -> io::Result<Parts> {
    let mut recovered = Vec::new();
    let numbers = segment_numbers(&folder.root)?;
    if !numbers.is_empty() {
        let parent = Arc::new(Flusher::new(File::open(log_path(&folder.root))?));
        for number in numbers {
            let file = folder.file_options().open(segment_path(&folder.root, number))?;
            let records = scan(&file)?;
            // A process that was killed may have left records or erasures that can be read and are not durable.
            sync_blocking(&file)?;
            let bytes = file.metadata()?.len();
            let file = Arc::new(ShardFile::new(file, parent.clone(), folder.io.clone()));
            recovered.push(Recovered { segment: Segment { number, bytes, file }, records });
        }
    }

    let limits = Limits::for_drive(folder.usage()?.capacity_bytes);
    let store = Box::new(LogFolder { folder: folder.clone(), parent: OnceCell::new() });
    Ok(Parts { store, recovered, limits })
}

fn log_path(root: &Path) -> PathBuf {
    root.join(SHARDS).join("log")
}

fn segment_path(root: &Path, number: u64) -> PathBuf {
    log_path(root).join(number.to_string())
}

fn segment_numbers(root: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(log_path(root)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut numbers = Vec::new();
    for entry in entries {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

fn scan(segment: &File) -> io::Result<Vec<record::Placed>> {
    record::scan(segment.metadata()?.len(), |buffer, offset| segment.read_exact_at(buffer, offset))
}

struct LogFolder {
    folder: Arc<Folder>,
    /// The log's own folder, once that and the drive's label are durable.
    parent: OnceCell<Arc<Flusher>>,
}

/// Marks the drive as having a log, and makes the log's folder.
fn prepare(folder: &Folder) -> io::Result<Arc<Flusher>> {
    folder.check_in_place()?;
    // A folder that has been emptied or formatted again is no longer this drive, and must not get its label back.
    if Label::read(&folder.root)?.map(|label| label.with_log()) != Some(folder.label.with_log()) {
        return Err(io::ErrorKind::NotFound.into());
    }
    if !folder.label.has_log() {
        folder.label.with_log().write(&folder.root, || folder.check_in_place())?;
    }
    match fs::create_dir(log_path(&folder.root)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        other => other?,
    }
    // An earlier process may have been killed before it flushed either name.
    sync_blocking(&File::open(&folder.root)?)?;
    sync_blocking(&File::open(folder.root.join(SHARDS))?)?;
    Ok(Arc::new(Flusher::new(File::open(log_path(&folder.root))?)))
}

#[async_trait]
impl SegmentStore for LogFolder {
    async fn create(&self, number: u64) -> io::Result<Arc<dyn BlobFile>> {
        let folder = self.folder.clone();
        let parent = self.parent.get_or_try_init(|| blocking(move || prepare(&folder))).await?;

        let folder = self.folder.clone();
        let file = blocking(move || {
            folder.check_in_place()?;
            folder.file_options().create_new(true).open(segment_path(&folder.root, number))
        });
        Ok(Arc::new(ShardFile::new(file.await?, parent.clone(), self.folder.io.clone())))
    }

    /// The deletion is not flushed, since a segment that comes back is empty.
    async fn delete(&self, number: u64) -> io::Result<()> {
        let folder = self.folder.clone();
        blocking(move || {
            folder.check_in_place()?;
            fs::remove_file(segment_path(&folder.root, number))
        })
        .await
    }
}
