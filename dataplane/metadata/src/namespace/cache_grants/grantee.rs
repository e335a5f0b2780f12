//! One process's cache grants, and the recalls that it has yet to carry out.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::{
    inode::Name,
    metadata::{Change, GranteeId, Recall, Recalls, Reply, Response, Stamp},
};
use millrace_telemetry::metrics::Counter;
use tokio::{sync::oneshot, time::Instant};

use crate::namespace::cache_term::TERM;

/// A grantee that is this far behind is told to forget everything, which makes further recalls needless.
const MAX_QUEUED_RECALLS: usize = 4096;

static RECALLS: Counter<0> =
    Counter::new("metadata_recalls", "Cache grants on files and folders that were recalled from clients", []);

/// A grant that has been recalled, under which a kernel may still have answers.
struct Fading {
    /// The end of the term that was running at the recall.
    until: Instant,
    /// When the inode was recalled, if it has been by itself.
    inode: Option<Stamp>,
    names: BTreeMap<Name, Stamp>,
}

impl Fading {
    fn until(until: Instant) -> Box<Self> {
        Box::new(Self { until, inode: None, names: BTreeMap::new() })
    }
}

/// A `Watch` call that is being kept open.
struct Watcher {
    caller: oneshot::Sender<Response>,
    until: Instant,
}

pub struct Grantee {
    pub id: GranteeId,
    pub session: SessionId,
    /// The end of its term.
    pub until: Instant,
    pub last_recall: Stamp,
    /// It has carried out the recalls up to this one.
    done: Stamp,
    /// The later recalls, in order.
    queue: VecDeque<(Stamp, Recall)>,
    watcher: Option<Watcher>,
    /// Its grants. One that has not been recalled is `None`.
    grants: BTreeMap<InodeId, Option<Box<Fading>>>,
    /// How many of them have not been recalled.
    held: usize,
}

impl Grantee {
    pub fn new(session: SessionId) -> Self {
        Self {
            // Small numbers are what a client that has never been a grantee sends.
            id: GranteeId(fastrand::u64(1 << 32..)),
            session,
            until: Instant::now(),
            last_recall: Stamp::default(),
            done: Stamp::default(),
            queue: VecDeque::new(),
            watcher: None,
            grants: BTreeMap::new(),
            held: 0,
        }
    }

    pub fn is_over(&self, share: usize) -> bool {
        self.held > share
    }

    pub fn holds(&self, inode: InodeId) -> bool {
        matches!(self.grants.get(&inode), Some(None))
    }

    /// Adds a grant, or makes a fading one whole. Returns whether there was none.
    pub fn hold(&mut self, inode: InodeId) -> bool {
        let earlier = self.grants.insert(inode, None);
        self.held += usize::from(!matches!(earlier, Some(None)));
        earlier.is_none()
    }

    /// Until when its kernel may have answers about an inode.
    pub fn cached_until(&self, inode: InodeId) -> Option<Instant> {
        Some(self.grants.get(&inode)?.as_ref().map_or(self.until, |fading| fading.until))
    }

    /// Notes that its kernel may have a name, even if that name has been recalled or its directory was never granted.
    pub fn note_cached_name(&mut self, directory: InodeId, name: &Name, until: Instant) {
        if let Some(fading) = self.grants.entry(directory).or_insert_with(|| Some(Fading::until(until))) {
            fading.until = fading.until.max(until);
            fading.names.remove(name);
        }
    }

    /// Makes a grant fade until the end of the present term.
    fn fade(&mut self, inode: InodeId) {
        let earlier = self.grants.insert(inode, Some(Fading::until(self.until)));
        self.held -= usize::from(matches!(earlier, Some(None)));
    }

    pub fn remove(&mut self, inode: InodeId) {
        self.held -= usize::from(matches!(self.grants.remove(&inode), Some(None)));
    }

    /// Removes a grant whose term ended at least `linger` ago, and returns whether it did.
    pub fn remove_if_faded(&mut self, inode: InodeId, linger: Duration) -> bool {
        let has_faded =
            matches!(self.grants.get(&inode), Some(Some(fading)) if fading.until + linger <= Instant::now());
        has_faded && self.grants.remove(&inode).is_some()
    }

    pub fn into_inodes(self) -> impl Iterator<Item = InodeId> {
        self.grants.into_keys()
    }

    /// Recalls what has not been recalled yet of a change, and returns whether the grantee is out of the change's way.
    pub fn recall(&mut self, change: &Change, stamp: Stamp) -> bool {
        let was_held = self.holds(change.inode);
        if was_held {
            self.fade(change.inode);
            RECALLS.with([]).inc();
        }
        let Some(Some(fading)) = self.grants.get_mut(&change.inode) else { return true };
        let has_run_out = fading.until <= Instant::now();
        if has_run_out && !was_held {
            return true;
        }

        let mut recalls = Vec::new();
        let mut awaited = *fading.inode.get_or_insert_with(|| {
            recalls.push(Recall::Inode(change.inode));
            stamp
        });
        if let Some(name) = change.name.as_ref().filter(|_| !has_run_out) {
            awaited = awaited.max(*fading.names.entry(name.clone()).or_insert_with(|| {
                recalls.push(Recall::Name { parent: change.inode, name: name.clone() });
                stamp
            }));
        }

        if has_run_out && self.queue.len() >= MAX_QUEUED_RECALLS {
            // No kernel has anything under a term that has ended, so one recall can stand for all.
            self.queue.clear();
            recalls.push(Recall::Everything);
        }
        for recall in recalls {
            self.enqueue(stamp, recall);
        }
        has_run_out || awaited <= self.done
    }

    /// Makes all grants fade, and returns the inodes of those that were not fading already.
    pub fn recall_everything(&mut self, stamp: Stamp) -> Vec<InodeId> {
        let held: Vec<_> = self.grants.keys().copied().filter(|inode| self.holds(*inode)).collect();
        for inode in &held {
            self.fade(*inode);
        }
        debug_assert_eq!(self.held, 0);
        self.enqueue(stamp, Recall::Everything);
        self.answer_if_due();
        held
    }

    fn enqueue(&mut self, stamp: Stamp, recall: Recall) {
        self.queue.push_back((stamp, recall));
        self.last_recall = stamp;
    }

    /// Takes a `Watch` call. One that names another grantee is answered at once, so that the caller learns this one's id.
    pub fn watch(&mut self, id: GranteeId, done: Stamp, caller: oneshot::Sender<Response>) {
        let mut until = Instant::now();
        if id == self.id {
            until += TERM;
            self.done = self.done.max(done);
            while self.queue.pop_front_if(|(stamp, _)| *stamp <= done).is_some() {}
        }
        self.watcher = Some(Watcher { caller, until });
        self.answer_if_due();
    }

    /// Answers the open `Watch` call, if there are recalls to tell of or the call has waited long enough.
    pub fn answer_if_due(&mut self) {
        let is_due = |watcher: &mut Watcher| !self.queue.is_empty() || watcher.until <= Instant::now();
        let Some(watcher) = self.watcher.take_if(is_due) else { return };

        // One mutation's recalls share a stamp, and so must go together.
        let last = self.queue.get(MAX_QUEUED_RECALLS).map_or(self.last_recall, |(stamp, _)| *stamp);
        let due = self.queue.iter().take_while(|(stamp, _)| *stamp <= last);
        let recalls =
            Recalls { grantee: self.id, last, recalls: due.map(|(_, recall)| recall.clone()).collect() };
        let _ = watcher.caller.send(Ok(Reply::Recalls(recalls)).into());
    }

    pub fn dismiss_watcher(&mut self) {
        self.watcher = None;
    }
}
