//! The backup file: a copy of all metadata, and a log of the changes since just before that copy began.
//!
//! It is `MAGIC`, a `Stamp`, and then [`Record`]s. Logging goes on while the copy is made, so the two are interleaved,
//! and a restore loads the copy first and the log second. A log entry gives the values that its keys had at one
//! instant, so replaying one that is older than the copy does no harm, as long as the log reaches past the copy.
//! `Whole` says that it does. Later entries are appended in place, and a torn one is ignored.
//!
//! Format 1 has no log: its records are `Some(page)`, and `None` at the end.

use std::io;

use futures::{Stream, StreamExt, stream};
use millrace_core::{clock::unix_seconds, pool_map::PoolMap};
use millrace_engine::{Changes, Key, MAX_BATCH_BYTES, Position, Value, Writes};
use millrace_metadata::catalog::restore::{Cut, is_of_map};
use millrace_protocol::{picture::Picture, view::Stamp};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    files::Files,
    framing::{Reader, damaged, draft_of, framed},
};

pub(super) const FILE: &str = "backup";
const MAGIC: &[u8] = b"millrace backup 2\n";
const MAGIC_1: &[u8] = b"millrace backup 1\n";
const PAGE_BYTES: usize = MAX_BATCH_BYTES / 8;

/// Keys with their values, or with `None` for a key that was deleted.
type Page = Vec<(ByteBuf, Option<ByteBuf>)>;

#[derive(Serialize, Deserialize)]
enum Record {
    /// Part of the full copy.
    Copied(Page),
    /// Part of a log entry, which counts once its `Logged` follows.
    Changed(Page),
    /// The end of a log entry.
    Logged { until: Position, barrier: u64, unix_s: u64 },
    /// The copy has ended, and the log reaches past it.
    Whole,
}

/// Cuts entries into pages, and frames each as a record of this `kind`.
fn framed_pages(entries: impl Iterator<Item = (Key, Option<Value>)>, kind: fn(Page) -> Record) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut page = Page::new();
    let mut page_bytes = 0;
    let mut entries = entries.peekable();
    while let Some((key, value)) = entries.next() {
        page_bytes += key.len() + value.as_ref().map_or(0, Vec::len);
        page.push((key.into(), value.map(Into::into)));
        if page_bytes >= PAGE_BYTES || entries.peek().is_none() {
            bytes.extend(framed(&kind(std::mem::take(&mut page))));
            page_bytes = 0;
        }
    }
    bytes
}

fn writes_of(page: Page) -> Writes {
    page.into_iter().map(|(key, value)| (key.into_vec(), value.map(ByteBuf::into_vec))).collect()
}

/// A log this short is never long, so that what a backup itself changes calls for no other.
const SHORT_LOG_BYTES: u64 = 16 << 10;

/// A backup that is being added to. After an error it is as it was before the call.
pub(super) struct Writer {
    pub stamp: Stamp,
    name: String,
    end: u64,
    /// How much of the file is the full copy.
    copied_bytes: u64,
}

impl Writer {
    /// Begins a draft. The drive's earlier backup stays until `finish`.
    pub async fn begin(files: &dyn Files, stamp: Stamp) -> io::Result<Self> {
        let mut writer = Self { stamp, name: draft_of(FILE), end: 0, copied_bytes: 0 };
        writer.append(files, [MAGIC, &framed(&stamp)].concat()).await?;
        Ok(writer)
    }

    /// Goes on with the backup that `summary` describes. Whatever follows its last whole entry is overwritten.
    pub fn resume(summary: &Summary) -> Self {
        Self { stamp: summary.stamp, name: FILE.into(), end: summary.end, copied_bytes: summary.copied_bytes }
    }

    /// Whether the log has grown enough for a new full copy to be worth its cost.
    pub fn has_long_log(&self) -> bool {
        self.end - self.copied_bytes > SHORT_LOG_BYTES.max(self.copied_bytes / 2)
    }

    async fn append(&mut self, files: &dyn Files, bytes: Vec<u8>) -> io::Result<()> {
        let len = bytes.len() as u64;
        files.write(&self.name, self.end, bytes).await?;
        self.end += len;
        Ok(())
    }

    async fn append_durably(&mut self, files: &dyn Files, bytes: Vec<u8>) -> io::Result<()> {
        let start = self.end;
        self.append(files, bytes).await?;
        let flushed = files.flush(&self.name).await;
        if flushed.is_err() {
            self.end = start;
        }
        flushed
    }

    /// Appends a page of the full copy, without flushing it.
    pub async fn copy(&mut self, files: &dyn Files, page: Vec<(Key, Value)>) -> io::Result<()> {
        let entries = page.into_iter().map(|(key, value)| (key, Some(value)));
        let start = self.end;
        self.append(files, framed_pages(entries, Record::Copied)).await?;
        self.copied_bytes += self.end - start;
        Ok(())
    }

    /// Appends a log entry, durably.
    pub async fn log(&mut self, files: &dyn Files, changes: &Changes, barrier: u64) -> io::Result<()> {
        let entries = changes.writes.iter().map(|(key, value)| (key.clone(), value.clone()));
        let mut bytes = framed_pages(entries, Record::Changed);
        bytes.extend(framed(&Record::Logged {
            until: changes.until.clone(),
            barrier,
            unix_s: unix_seconds(),
        }));
        self.append_durably(files, bytes).await
    }

    /// Makes the draft the drive's backup. An entry must have been logged since the copy ended.
    pub async fn finish(&mut self, files: &dyn Files) -> io::Result<()> {
        self.append_durably(files, framed(&Record::Whole)).await?;
        files.rename(&self.name, FILE).await?;
        self.name = FILE.into();
        Ok(())
    }
}

/// Reads the records of a backup of either format.
struct Records<'a> {
    reader: Reader<'a>,
    stamp: Stamp,
    has_log: bool,
}

impl<'a> Records<'a> {
    async fn open(files: &'a dyn Files) -> io::Result<Self> {
        let mut reader = Reader::new(files, FILE);
        let has_log = match reader.bytes(MAGIC.len()).await? {
            MAGIC => true,
            MAGIC_1 => false,
            _ => return Err(damaged("it is not a backup that this build reads")),
        };
        Ok(Self { stamp: reader.record().await?, reader, has_log })
    }

    async fn next(&mut self) -> io::Result<Record> {
        if self.has_log {
            return self.reader.record().await;
        }
        match self.reader.record::<Option<Page>>().await? {
            Some(page) => Ok(Record::Copied(page)),
            None => Ok(Record::Whole),
        }
    }
}

/// What a backup has, as far as it reads without damage.
pub struct Summary {
    pub stamp: Stamp,
    /// The instant that it would restore.
    pub cut: Cut,
    /// Where its log ends in the engine's history, if it has one.
    pub position: Option<Position>,
    /// The pool map as of its last entry.
    pub map: Option<PoolMap>,
    /// The offset at which its last whole log entry ends.
    end: u64,
    copied_bytes: u64,
}

/// The records of the pool map that a backup has.
#[derive(Default)]
struct MapRecords {
    copied: Writes,
    logged: Writes,
    /// Those of a log entry whose end has not been read.
    unfinished: Writes,
}

impl MapRecords {
    fn into_map(mut self) -> Option<PoolMap> {
        self.copied.append(&mut self.logged);
        let entries = self.copied.into_iter().filter_map(|(key, value)| Some((key, value?)));
        Picture::of(entries, false).map().ok().flatten()
    }
}

fn map_writes(mut page: Page) -> Writes {
    page.retain(|(key, _)| is_of_map(key));
    writes_of(page)
}

/// Reads the drive's backup through. It fails unless the backup can be restored.
pub async fn verify(files: &dyn Files) -> io::Result<Summary> {
    let mut records = Records::open(files).await?;
    let stamp = records.stamp;
    let cut = Cut { incarnation: stamp.incarnation, barrier: 0, serial: stamp.serial, unix_s: stamp.unix_s };
    let mut summary = Summary { stamp, cut, position: None, map: None, end: 0, copied_bytes: 0 };
    let mut map = MapRecords::default();
    let mut is_whole = false;

    loop {
        let start = records.reader.offset;
        // A page counts only once the record that ends its entry has been read.
        match records.next().await {
            Ok(Record::Copied(page)) => {
                map.copied.extend(map_writes(page));
                summary.copied_bytes += records.reader.offset - start;
                continue;
            }
            Ok(Record::Changed(page)) => {
                map.unfinished.extend(map_writes(page));
                continue;
            }
            Ok(Record::Logged { until, barrier, unix_s }) => {
                map.logged.append(&mut map.unfinished);
                summary.position = Some(until);
                summary.cut = Cut { barrier, unix_s, ..cut };
            }
            Ok(Record::Whole) => is_whole = true,
            // This is the end of the file, or a torn entry.
            Err(error) if is_whole && error.kind() == io::ErrorKind::InvalidData => {
                return Ok(Summary { map: map.into_map(), ..summary });
            }
            Err(error) => return Err(error),
        }
        summary.end = records.reader.offset;
    }
}

/// The writes that put what `summary` describes into an empty engine, in order: the copy, and then the log.
pub fn pages<'a>(
    files: &'a dyn Files,
    summary: &Summary,
) -> impl Stream<Item = io::Result<Writes>> + use<'a> {
    pages_of(files, Part::Copy, summary.end).chain(pages_of(files, Part::Log, summary.end))
}

#[derive(Clone, Copy)]
enum Part {
    Copy,
    Log,
}

/// Reads the file up to `end`, and yields the pages of one of its two interleaved parts.
fn pages_of<'a>(
    files: &'a dyn Files,
    part: Part,
    end: u64,
) -> impl Stream<Item = io::Result<Writes>> + use<'a> {
    stream::try_unfold(None, move |opened: Option<Records<'a>>| async move {
        let mut records = match opened {
            Some(records) => records,
            None => Records::open(files).await?,
        };
        while records.reader.offset < end {
            match (part, records.next().await?) {
                (Part::Copy, Record::Copied(page)) | (Part::Log, Record::Changed(page)) => {
                    return Ok(Some((writes_of(page), Some(records))));
                }
                _ => {}
            }
        }
        Ok(None)
    })
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;

    use super::*;
    use crate::backup::files::Root;

    fn setting(revision: u8, writes: &[(u8, Option<u8>)]) -> Changes {
        let writes = writes.iter().map(|(key, value)| (vec![*key], value.map(|value| vec![value]))).collect();
        Changes { writes, until: Position::numbered(0, revision.into()) }
    }

    async fn restored(files: &Root) -> io::Result<(u64, Vec<(u8, u8)>)> {
        let summary = verify(files).await?;
        let all: Writes =
            pages(files, &summary).try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        Ok((
            summary.cut.barrier,
            all.into_iter().filter_map(|(key, value)| Some((key[0], value?[0]))).collect(),
        ))
    }

    #[tokio::test]
    async fn any_damage_gives_an_error_or_a_state_that_the_metadata_had() {
        let dir = tempfile::tempdir().unwrap();
        let files = Root(dir.path().into());
        let stamp = Stamp { incarnation: 1, serial: 2, unix_s: 3 };
        let mut writer = Writer::begin(&files, stamp).await.unwrap();
        writer.copy(&files, vec![(vec![1], vec![1])]).await.unwrap();
        writer.log(&files, &setting(1, &[(2, None), (3, Some(9))]), 1).await.unwrap();
        writer.copy(&files, vec![(vec![2], vec![1]), (vec![3], vec![1])]).await.unwrap();
        writer.log(&files, &setting(2, &[]), 2).await.unwrap();
        assert!(verify(&files).await.is_err());
        writer.finish(&files).await.unwrap();
        writer.log(&files, &setting(3, &[(1, None), (4, Some(4))]), 3).await.unwrap();
        Writer::begin(&files, stamp).await.unwrap();
        let earlier = (2, vec![(1, 1), (3, 9)]);
        assert_eq!(restored(&files).await.unwrap(), (3, vec![(3, 9), (4, 4)]));

        let path = dir.path().join(FILE);
        let good = std::fs::read(&path).unwrap();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1 << (at % 8);
            for bad in [&flipped, &good[..at]] {
                std::fs::write(&path, bad).unwrap();
                assert!(restored(&files).await.ok().is_none_or(|state| state == earlier), "byte {at}");
            }
        }
        let mut resumed = Writer::resume(&verify(&files).await.unwrap());
        resumed.log(&files, &setting(4, &[(5, Some(5))]), 4).await.unwrap();
        assert_eq!(restored(&files).await.unwrap(), (4, vec![(1, 1), (3, 9), (5, 5)]));
    }
}
