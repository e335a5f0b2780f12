//! The change log: the changes that have returned to programs and that the owner has yet to apply, in their order.
//!
//! The log is cut into *segments*, each of which is sent as one batch. If the mount has a journal, each segment is also
//! a file there, and a change is written to that file before it returns. The successor of a crashed client daemon
//! therefore finishes the log. The file is not flushed: like the rest of the journal, it need only outlive the process.
//!
//! A segment's file is named `v1.changes.SESSION.SEQUENCE`, after its first change. It has each [`Record`] as a
//! message, after that message's length in four little-endian bytes. It is removed only once the segment has been
//! applied, so a file of a session that has ended shows that changes may have been lost.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use millrace_core::{
    ids::{InodeId, SessionId},
    record,
};
use millrace_protocol::{
    inode::Time,
    metadata::{MAX_BATCH_CHANGES, MAX_LOG_BATCHES, Mutation, Reply},
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

const PREFIX: &str = "v1.changes.";
/// A segment is full once its writes have this many bytes.
const SEGMENT_BYTES: u64 = 3 << 20;
/// How long a segment waits for more changes.
const LINGER: Duration = Duration::from_millis(100);
/// While a change is older than this, no more are taken. That bounds what a slow pool can leave undurable.
const OLDEST_CHANGE: Duration = Duration::from_secs(2);

/// One change of the log.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub time: Time,
    pub action: Action,
}

#[derive(Serialize, Deserialize)]
pub enum Action {
    Mutate {
        mutation: Mutation,
        created: Option<InodeId>,
        /// The kernel's number for the request, and its answer, for a successor that is sent the request again.
        origin: Option<u64>,
        reply: Box<Reply>,
    },
    /// Adds bytes to a file that ends at `offset`.
    Extend { inode: InodeId, offset: u64, is_append: bool, bytes: ByteBuf },
}

impl Record {
    /// How many bytes it adds to a file.
    pub fn written_bytes(&self) -> u64 {
        match &self.action {
            Action::Mutate { .. } => 0,
            Action::Extend { bytes, .. } => bytes.len() as u64,
        }
    }
}

/// A segment's file. It is removed when the segment has been applied, and the kernel has the answers that it records.
pub struct SegmentFile {
    path: PathBuf,
    is_applied: AtomicBool,
}

impl Drop for SegmentFile {
    fn drop(&mut self) {
        if *self.is_applied.get_mut() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

struct Segment {
    /// The sequence number of its last change.
    last: u64,
    /// The changes that have not been applied.
    records: Vec<Arc<Record>>,
    written_bytes: u64,
    began: Instant,
    is_closed: bool,
    file: Option<Arc<SegmentFile>>,
}

/// The start of the log, to be sent as one batch.
pub struct Outgoing {
    /// The sequence number of the change before these.
    pub follows: u64,
    pub records: Vec<Arc<Record>>,
}

pub struct ChangeLog {
    session: SessionId,
    folder: Option<PathBuf>,
    segments: VecDeque<Segment>,
    /// The file of the last segment, while that is open.
    appending: Option<File>,
    /// The sequence numbers of the last change, and of the last that has been applied.
    pub last: u64,
    pub applied: u64,
}

/// What the earlier processes of a mount left in its journal.
pub struct Recovered {
    pub log: ChangeLog,
    /// Whether there are changes of another session, which has ended and may not have applied them.
    pub has_lost_changes: bool,
}

impl ChangeLog {
    pub fn new(session: SessionId, folder: Option<PathBuf>) -> Self {
        Self { session, folder, segments: VecDeque::new(), appending: None, last: 0, applied: 0 }
    }

    /// Reads the session's segments from a journal. The owner may have applied any prefix of them.
    pub fn recover(session: SessionId, folder: &Path) -> io::Result<Recovered> {
        fs::create_dir_all(folder)?;
        let mut has_lost_changes = false;
        let mut paths = BTreeMap::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            let Some(rest) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
            match rest.strip_prefix(&format!("{session}.")).and_then(|first| first.parse::<u64>().ok()) {
                Some(first) => _ = paths.insert(first, entry.path()),
                None => has_lost_changes = true,
            }
        }

        let mut log = Self::new(session, Some(folder.into()));
        for (first, path) in paths {
            let records = read_records(&fs::read(&path)?)?;
            log.last = first.saturating_sub(1) + records.len() as u64;
            if records.is_empty() {
                fs::remove_file(path)?;
                continue;
            }
            let file = Some(Arc::new(SegmentFile { path, is_applied: false.into() }));
            log.segments.push_back(Segment { records, is_closed: true, ..Segment::new(log.last, file) });
        }
        Ok(Recovered { log, has_lost_changes })
    }

    /// The sequence number of the last change, unless all have been applied.
    pub fn last_unapplied(&self) -> Option<u64> {
        self.segments.back().map(|segment| segment.last)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.segments.iter().flat_map(|segment| &segment.records).map(|record| &**record)
    }

    pub fn files(&self) -> Vec<Arc<SegmentFile>> {
        self.segments.iter().filter_map(|segment| segment.file.clone()).collect()
    }

    fn is_open(&self) -> bool {
        self.segments.back().is_some_and(|segment| !segment.is_closed)
    }

    pub fn has_room(&self) -> bool {
        (self.is_open() || self.segments.len() < MAX_LOG_BATCHES)
            && self.segments.front().is_none_or(|oldest| oldest.began.elapsed() < OLDEST_CHANGE)
    }

    /// When the first segment is to be sent, unless it is asked for sooner.
    pub fn due(&self) -> Option<Instant> {
        self.segments.front().map(|first| if first.is_closed { first.began } else { first.began + LINGER })
    }

    /// Adds a change, and returns the file that records it. After an error the log is as it was.
    pub fn push(&mut self, change: Record) -> io::Result<Option<Arc<SegmentFile>>> {
        let mut segment = match self.segments.pop_back_if(|segment| !segment.is_closed) {
            Some(open) => open,
            None => self.begin_segment()?,
        };
        let written = self.appending.as_mut().map_or(Ok(()), |file| write_record(file, &change));
        if written.is_ok() {
            self.last += 1;
            segment.last = self.last;
            segment.written_bytes += change.written_bytes();
            segment.records.push(Arc::new(change));
        }
        // Nothing may follow a record that is partly written.
        segment.is_closed = written.is_err()
            || segment.records.len() >= MAX_BATCH_CHANGES
            || segment.written_bytes >= SEGMENT_BYTES;

        let file = segment.file.clone();
        if segment.records.is_empty() {
            segment.mark_applied();
        } else {
            self.segments.push_back(segment);
        }
        written.map(|()| file)
    }

    fn begin_segment(&mut self) -> io::Result<Segment> {
        let Some(folder) = &self.folder else { return Ok(Segment::new(self.last, None)) };
        let path = folder.join(format!("{PREFIX}{}.{}", self.session, self.last + 1));
        self.appending = Some(File::create(&path)?);
        Ok(Segment::new(self.last, Some(Arc::new(SegmentFile { path, is_applied: false.into() }))))
    }

    /// Closes the first segment, and returns what is left of it.
    pub fn outgoing(&mut self) -> Option<Outgoing> {
        let first = self.segments.front_mut()?;
        first.is_closed = true;
        Some(Outgoing { follows: first.last - first.records.len() as u64, records: first.records.clone() })
    }

    /// Drops the changes up to `applied`, and returns how many bytes they added to files.
    pub fn note_applied(&mut self, applied: u64) -> u64 {
        self.applied = applied;
        self.last = self.last.max(applied);
        let mut written_bytes = 0;
        while let Some(first) = self.segments.front_mut() {
            let left = first.last.saturating_sub(applied).min(first.records.len() as u64) as usize;
            let done = first.records.drain(..first.records.len() - left);
            written_bytes += done.map(|record| record.written_bytes()).sum::<u64>();
            if left > 0 {
                break;
            }
            first.mark_applied();
            self.segments.pop_front();
        }
        if self.segments.is_empty() {
            self.appending = None;
        }
        written_bytes
    }
}

impl Segment {
    fn new(last: u64, file: Option<Arc<SegmentFile>>) -> Self {
        Self { last, records: Vec::new(), written_bytes: 0, began: Instant::now(), is_closed: false, file }
    }

    fn mark_applied(&self) {
        if let Some(file) = &self.file {
            file.is_applied.store(true, Ordering::Relaxed);
        }
    }
}

fn write_record(file: &mut File, change: &Record) -> io::Result<()> {
    let message = record::message(change);
    file.write_all(&[&(message.len() as u32).to_le_bytes()[..], &message].concat())
}

/// Decodes a segment's file. A last record that is cut short had not returned to its program, and is left out.
fn read_records(mut bytes: &[u8]) -> io::Result<Vec<Arc<Record>>> {
    let mut records = Vec::new();
    while let Some(len) = bytes.split_off(..4).and_then(|len| len.try_into().ok()).map(u32::from_le_bytes)
        && let Some(message) = bytes.split_off(..len as usize)
    {
        records.push(Arc::new(record::decode(message).map_err(io::Error::other)?));
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: SessionId = SessionId(7);

    /// A change that can be told by its offset.
    fn change(sequence: u64) -> Record {
        let action = Action::Extend {
            inode: InodeId(2),
            offset: sequence,
            is_append: false,
            bytes: ByteBuf::from("bytes"),
        };
        Record { time: Time(1, 2), action }
    }

    fn sequences(log: &ChangeLog) -> Vec<u64> {
        let sequence = |record: &Record| match record.action {
            Action::Extend { offset, .. } => offset,
            Action::Mutate { .. } => unreachable!(),
        };
        log.records().map(sequence).collect()
    }

    #[tokio::test]
    async fn a_successor_finds_every_change_that_was_not_applied() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let folder = tempfile::tempdir().unwrap();
            let mut log = ChangeLog::new(SESSION, Some(folder.path().into()));
            for _ in 0..30 {
                for _ in 0..rng.usize(..200) {
                    log.push(change(log.last + 1)).unwrap();
                }
                if let Some(Outgoing { follows, records }) = log.outgoing() {
                    assert_eq!(follows, log.applied, "seed {seed}");
                    let count = if rng.bool() { records.len() } else { rng.usize(..=records.len()) };
                    log.note_applied(follows + count as u64);
                }
                let applied = log.applied;
                let expected: Vec<u64> = (applied + 1..=log.last).collect();
                if rng.u8(..4) == 0 {
                    drop(log);
                    log = ChangeLog::recover(SESSION, folder.path()).unwrap().log;
                    log.note_applied(applied);
                }
                assert_eq!(sequences(&log), expected, "seed {seed}");
            }
            log.note_applied(log.last);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "seed {seed}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn later_changes_do_not_put_a_change_off_and_stop_once_it_has_waited_two_seconds() {
        let mut log = ChangeLog::new(SESSION, None);
        let began = Instant::now();
        while log.has_room() {
            log.push(change(log.last + 1)).unwrap();
            assert_eq!(log.due(), Some(began + Duration::from_millis(100)));
            tokio::time::advance(Duration::from_millis(50)).await;
        }
        assert_eq!(began.elapsed(), Duration::from_secs(2));
        log.note_applied(log.last);
        assert!(log.has_room() && log.due().is_none());
    }

    #[tokio::test]
    async fn a_torn_record_is_left_out_and_damage_or_an_ended_session_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = ChangeLog::new(SESSION, Some(folder.path().into()));
        log.push(change(1)).unwrap();
        let path = log.push(change(2)).unwrap().unwrap().path.clone();
        let mut whole = fs::read(&path).unwrap();
        assert!(ChangeLog::recover(SessionId(8), folder.path()).unwrap().has_lost_changes);

        for len in whole.len() / 2..whole.len() {
            fs::write(&path, &whole[..len]).unwrap();
            let recovered = ChangeLog::recover(SESSION, folder.path()).unwrap();
            assert_eq!(sequences(&recovered.log), [1]);
            assert!(!recovered.has_lost_changes);
        }
        whole[10] ^= 1;
        fs::write(&path, whole).unwrap();
        assert!(ChangeLog::recover(SESSION, folder.path()).is_err());
    }
}
