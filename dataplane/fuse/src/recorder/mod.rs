//! The record of what one pod has asked of a mount lately, which `millrace profile` reads.
//!
//! | File | Job |
//! |---|---|
//! | `history` | the counts of the last hour, by the second and by the minute |
//! | `busiest` | finding the busiest folders with a table of fixed size |
//! | `places` | which folder an inode is in, and the folders' paths |
//! | `habits` | telling ways of using files apart |
//!
//! Everything is learned from the requests and their answers, so recording makes no round trip, and is the same for a
//! volume and a Dataset. It is always on, so that a profile can tell of what has already happened. A request costs two
//! short locks and a few lookups in tables. Every table is bounded: a pod's record takes under 1 MiB, and the places,
//! which the pods of a connection share, take a few MiB.

mod busiest;
mod habits;
mod history;
mod places;

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant, UNIX_EPOCH},
};

use millrace_handover::pod_mounts::Subject;
use millrace_telemetry::activity::{self, Activity, Folder, FolderCalls, Kind, Source};
use parking_lot::Mutex;

pub use self::places::Places;
use self::{
    habits::{Habits, Stream},
    history::History,
};
use crate::kernel::handler::Answered;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MountKind {
    Volume,
    Dataset,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A native read or write that has succeeded.
pub struct Transfer {
    pub direction: Direction,
    pub handle: u64,
    pub offset: u64,
    pub moved: usize,
    pub took: Duration,
}

pub struct Recorder {
    subject: Subject,
    kind: MountKind,
    places: Arc<Places>,
    record: Mutex<Record>,
}

struct Record {
    history: History,
    habits: Habits,
}

impl Recorder {
    /// `places` are those of the pod's connection.
    pub fn new(subject: &Subject, kind: MountKind, places: Arc<Places>) -> Arc<Self> {
        let record = Record { history: History::new(Instant::now()), habits: Habits::new() };
        let recorder = Arc::new(Self { subject: subject.clone(), kind, places, record: record.into() });
        let source: Weak<Self> = Arc::downgrade(&recorder);
        activity::register(source);
        recorder
    }

    pub fn note_answer(&self, answered: Answered) {
        let kind = answered.request.operation.kind();
        let place = if kind.is_metadata() { self.places.note_answer(answered) } else { None };

        let now = Instant::now();
        let Record { history, habits } = &mut *self.record.lock();
        let slice = history.at(now);
        slice.tally.calls_mut(kind).record(answered.took, answered.round_trips);
        habits.note_answer(answered, place, &mut slice.tally);
        if let Some(place) = place {
            slice.folders.add(FolderCalls {
                inode: place.folder,
                count: 1,
                without_trip: (answered.round_trips == 0).into(),
                changes: (kind.changes_names() && answered.outcome.is_ok()).into(),
            });
        }
    }

    pub fn note_transfer(&self, Transfer { direction, handle, offset, moved, took }: Transfer) {
        let Record { history, habits } = &mut *self.record.lock();
        let tally = &mut history.at(Instant::now()).tally;
        let moved = moved as u64;
        match direction {
            Direction::Read => {
                tally.calls_mut(Kind::Read).record(took, 0);
                // A volume's handles differ by themselves.
                habits.note_read(Stream { inode: 0, handle }, offset..offset + moved, &mut tally.signs);
                tally.read.record(moved);
            }
            Direction::Write => {
                tally.calls_mut(Kind::Write).record(took, 0);
                tally.write.record(moved);
            }
        }
    }

    /// Counts time, ending `now`, in which a request was unanswered.
    pub fn note_waiting(&self, now: Instant, waited: Duration) {
        self.record.lock().history.at(now).tally.waiting_seconds += waited.as_secs_f64();
    }

    pub fn note_throttled(&self, waited: Duration) {
        self.record.lock().history.at(Instant::now()).tally.throttled_seconds += waited.as_secs_f64();
    }
}

impl Source for Recorder {
    fn namespace(&self) -> &str {
        &self.subject.namespace
    }

    fn pod_uid(&self) -> &str {
        &self.subject.uid
    }

    fn activity(&self, window_seconds: u64) -> Activity {
        let window = self.record.lock().history.window(Instant::now(), window_seconds);
        let with_path = |calls: FolderCalls| Folder { path: self.places.path(calls.inode), calls };
        let Subject { volume, namespace, pod, .. } = self.subject.clone();
        Activity {
            namespace,
            pod,
            volume,
            is_dataset: self.kind == MountKind::Dataset,
            mount: self.places.mount,
            start_time_seconds: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() - window.seconds,
            seconds: window.seconds,
            tally: window.tally,
            folders: Some(window.folders.into_iter().map(with_path).collect()),
        }
    }
}
