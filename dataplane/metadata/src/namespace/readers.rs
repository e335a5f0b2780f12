//! Keeping the page caches of other mounts right.
//!
//! A kernel serves `splice`, `sendfile` and mappings from cached pages without asking. So each mount keeps a
//! `Follow` call open that lists its open files, and is answered when another session changes one of them. It drops
//! the stale pages, and says so by following again. A writer's sync waits for that with `AwaitReaders`.
//!
//! Nothing here is stored. A new owner compares the versions that each mount lists with the files' own. A mount that
//! does not answer delays a writer for [`LONGEST_WAIT`], and catches up when it returns.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::{
    error::{Error, Result},
    metadata::{CachedFile, MAX_FOLLOWED, Reply, Response, Stale, StaleFile, Tenure},
};
use tokio::{sync::oneshot, time::Instant};

use super::Namespace;

/// How long a call is kept waiting. It must be well within a client's timeout for one call.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// A follower lasts this long after its last answer, and its interests outlast it.
const FOLLOWER_TERM: Duration = Duration::from_secs(4);
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);
const MAX_STALE_FILES: usize = 1024;

/// How far a follower is behind on a file, in data versions.
#[derive(Default)]
struct Lag {
    /// The file's newest version.
    latest: u64,
    /// The version that the follower was last told of.
    told: u64,
    /// The version that the follower's cached pages are known to agree with.
    dropped: u64,
}

/// A `Follow` call that has not been answered yet.
struct OpenCall {
    caller: oneshot::Sender<Response>,
    files: Vec<StaleFile>,
    /// Whether its list may have been made long ago, for another owner.
    is_outdated: bool,
}

/// A session that follows changes to its open files.
struct Follower {
    /// When it last called or, if it has no call open, was answered.
    since: Instant,
    /// The serial number of the last answer.
    serial: u64,
    call: Option<OpenCall>,
    listed: BTreeSet<InodeId>,
    lags: BTreeMap<InodeId, Lag>,
}

impl Follower {
    fn is_silent(&self) -> bool {
        self.call.is_none() && self.since.elapsed() > LONGEST_WAIT
    }

    fn answer_if_due(&mut self) {
        let has_news = self.lags.values().any(|lag| lag.told < lag.latest);
        let is_due = |call: &mut OpenCall| {
            has_news || call.is_outdated || !call.files.is_empty() || self.since.elapsed() > LONGEST_WAIT
        };
        let Some(OpenCall { caller, files, .. }) = self.call.take_if(is_due) else { return };
        for lag in self.lags.values_mut() {
            lag.told = lag.latest;
        }
        self.serial = self.serial.wrapping_add(1);
        self.since = Instant::now();
        let _ = caller.send(Ok(Reply::Stale(Stale { serial: self.serial, files })).into());
    }
}

/// An `AwaitReaders` call that has not been answered yet.
struct WaitingWriter {
    session: SessionId,
    file: CachedFile,
    caller: oneshot::Sender<Response>,
    since: Instant,
}

/// Which session may have which file open. An interest that is not renewed ages from `newer` to `older`, and then goes.
#[derive(Default)]
struct Interests {
    newer: BTreeSet<(InodeId, SessionId)>,
    older: BTreeSet<(InodeId, SessionId)>,
}

impl Interests {
    fn generations(&self) -> impl Iterator<Item = &BTreeSet<(InodeId, SessionId)>> {
        [&self.newer, &self.older].into_iter()
    }
}

pub struct Readers {
    followers: BTreeMap<SessionId, Follower>,
    interests: Interests,
    /// When the interests last aged.
    aged: Instant,
    /// The followers that may have an answer due. The rest are looked at only in a sweep.
    stirred: BTreeSet<SessionId>,
    swept: Instant,
    /// The sessions that an earlier owner had, and that have yet to say what they have open.
    unheard: BTreeSet<SessionId>,
    began: Instant,
    writers: Vec<WaitingWriter>,
}

impl Readers {
    pub fn new(inherited: BTreeSet<SessionId>) -> Self {
        Self {
            followers: BTreeMap::new(),
            interests: Interests::default(),
            aged: Instant::now(),
            stirred: BTreeSet::new(),
            swept: Instant::now(),
            unheard: inherited,
            began: Instant::now(),
            writers: Vec::new(),
        }
    }

    /// Notes that the session may be opening the file, which its open `Follow` call cannot list yet.
    pub fn note_interest(&mut self, session: SessionId, inode: InodeId) {
        if self.followers.contains_key(&session) {
            self.interests.newer.insert((inode, session));
        }
    }

    /// The sessions, other than `writer`, that may have the file open.
    fn interested(&self, writer: SessionId, inode: InodeId) -> impl Iterator<Item = SessionId> {
        let of_file = (inode, SessionId(0))..=(inode, SessionId(u64::MAX));
        let interests =
            self.interests.generations().flat_map(move |generation| generation.range(of_file.clone()));
        interests.map(|(_, session)| *session).filter(move |session| *session != writer)
    }

    pub fn note_change(&mut self, writer: SessionId, file: CachedFile) {
        for session in self.interested(writer, file.inode).collect::<Vec<_>>() {
            if let Some(follower) = self.followers.get_mut(&session) {
                follower.lags.entry(file.inode).or_default().latest = file.data_version;
                self.stirred.insert(session);
            }
        }
    }

    /// Whether another session's kernel may have pages that are older than this version.
    pub fn are_behind(&self, writer: SessionId, file: CachedFile) -> bool {
        let is_behind = |follower: &Follower| {
            follower.lags.get(&file.inode).is_some_and(|lag| lag.dropped < file.data_version)
                && !follower.is_silent()
        };
        let mut followers =
            self.interested(writer, file.inode).filter_map(|session| self.followers.get(&session));
        self.unheard.iter().any(|session| *session != writer) || followers.any(is_behind)
    }

    pub fn forget(&mut self, session: SessionId) {
        self.followers.remove(&session);
        self.unheard.remove(&session);
    }

    fn sweep(&mut self) {
        self.swept = Instant::now();
        if self.began.elapsed() > LONGEST_WAIT {
            self.unheard.clear();
        }
        for follower in self.followers.values_mut() {
            follower.answer_if_due();
        }
        self.followers.retain(|_, follower| follower.since.elapsed() < FOLLOWER_TERM);
        if self.aged.elapsed() > FOLLOWER_TERM + LONGEST_WAIT {
            self.aged = Instant::now();
            self.interests.older = std::mem::take(&mut self.interests.newer);
        }
    }

    /// Answers the calls that are due. It must be called only while all that the owner has done is committed.
    pub fn answer(&mut self) {
        for session in std::mem::take(&mut self.stirred) {
            if let Some(follower) = self.followers.get_mut(&session) {
                follower.answer_if_due();
            }
        }
        if self.swept.elapsed() > SWEEP_INTERVAL {
            self.sweep();
        }
        for writer in std::mem::take(&mut self.writers) {
            if writer.since.elapsed() < LONGEST_WAIT && self.are_behind(writer.session, writer.file) {
                self.writers.push(writer);
            } else {
                let _ = writer.caller.send(Ok(Reply::Done(())).into());
            }
        }
    }

    /// Whether the session is known to have heard of every change to the file.
    fn is_current(&self, session: SessionId, inode: InodeId) -> bool {
        self.followers
            .get(&session)
            .is_some_and(|follower| follower.listed.contains(&inode) && !follower.lags.contains_key(&inode))
            && self.interests.generations().any(|generation| generation.contains(&(inode, session)))
    }

    fn follow(&mut self, session: SessionId, heard: u64, listed: &[CachedFile], mut call: OpenCall) {
        self.interests.newer.extend(listed.iter().map(|file| (file.inode, session)));
        let follower = self.followers.entry(session).or_insert_with(|| Follower {
            since: Instant::now(),
            serial: fastrand::u64(..),
            call: None,
            listed: BTreeSet::new(),
            lags: BTreeMap::new(),
        });

        // It made this list after the last answer, so it had no pages of a file that the list leaves out.
        call.is_outdated = heard != follower.serial;
        if !call.is_outdated {
            self.unheard.remove(&session);
            for lag in follower.lags.values_mut() {
                lag.dropped = lag.told;
            }
        }

        let stale: BTreeMap<_, _> = call.files.iter().map(|file| (file.inode, file.data_version)).collect();
        for file in listed {
            match stale.get(&file.inode) {
                Some(&latest) => {
                    follower.lags.insert(file.inode, Lag { latest, told: 0, dropped: file.data_version })
                }
                None => follower.lags.remove(&file.inode),
            };
        }
        follower.lags.retain(|inode, lag| lag.dropped < lag.latest || stale.contains_key(inode));

        follower.listed = listed.iter().map(|file| file.inode).collect();
        call.files.truncate(MAX_STALE_FILES);
        follower.since = Instant::now();
        follower.call = Some(call);
        self.stirred.insert(session);
    }
}

impl Namespace {
    pub async fn follow(
        &mut self,
        tenure: Tenure,
        heard: u64,
        listed: &[CachedFile],
        caller: oneshot::Sender<Response>,
    ) -> Result<()> {
        if let Err(error) = self.sessions.check(tenure) {
            let _ = caller.send(Err(error).into());
            return Ok(());
        }

        let session = tenure.session;
        let own = listed.iter().filter(|file| self.store.territory.is_home(file.inode));
        let listed = &Vec::from_iter(own.take(MAX_FOLLOWED).copied());
        let doubtful: Vec<_> =
            listed.iter().filter(|file| !self.readers.is_current(session, file.inode)).collect();
        self.store.prefetch(doubtful.iter().map(|file| self.keys.inode(file.inode)).collect()).await?;

        let mut files = Vec::new();
        for file in doubtful {
            let attr = match self.inode(file.inode).await {
                Ok(inode) => inode.attr,
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(_) => continue,
            };
            // The holder of a delegation has versions that are still in its log.
            if file.data_version > attr.data_version && self.delegation.held_by(session).is_some() {
                continue;
            }
            let ranges = self.history.by_others(&attr, file.data_version, session);
            if !ranges.is_empty() {
                files.push(StaleFile {
                    inode: attr.id,
                    data_version: attr.data_version,
                    size: attr.size,
                    ranges,
                });
            }
        }
        self.readers.follow(session, heard, listed, OpenCall { caller, files, is_outdated: false });
        Ok(())
    }

    pub fn await_readers(&mut self, tenure: Tenure, file: CachedFile, caller: oneshot::Sender<Response>) {
        match self.sessions.check(tenure) {
            Ok(()) => self.readers.writers.push(WaitingWriter {
                session: tenure.session,
                file,
                caller,
                since: Instant::now(),
            }),
            Err(error) => {
                let _ = caller.send(Err(error).into());
            }
        }
    }
}
