//! Cache grants: a client's recallable right to reuse what it knows of an inode, and to let its kernel do so.
//!
//! A grant covers an inode's attributes, its map and, for a directory, all of its names. A client's grants share one
//! *term*, which every answer renews, so a busy client keeps them all at the cost of one request a second. They are
//! kept when the term runs out, and count again from the next answer.
//!
//! A mutation waits until no other client can be reusing what it would change. A *grantee* keeps a `Watch` call open,
//! and the answer to that call is its recalls. The next `Watch` says that they have been carried out. A grantee that
//! stays silent is waited out. The mutation's own client is not recalled from: the answer tells it what has changed.
//!
//! # Invariants
//!
//! - No answer renews a grantee's term until the grantee has heard of all earlier recalls. A recalled grant therefore
//!   cannot be used beyond the term that was running at the recall, whether or not the recall arrives.
//! - A recalled grant *fades* until that term ends, and every name that changes meanwhile is recalled by itself. A
//!   kernel can be made to forget one name, but not all of a directory's.
//! - A *contended* inode is granted only to the client that has just changed it, and to none if two have. It therefore
//!   costs no recalls, and a mutation that waits is not overtaken by new grants. A directory is contended for a term
//!   after any change of its names. Any inode is contended from a change that waits or meets another client's grant,
//!   until a term passes with no change.
//!
//! # Trade-offs
//!
//! Nothing here is stored, so a new owner makes every mutation wait for one term. Two kernels that each have a directory
//! locked cannot forget its names for each other, and then one of them is waited out too.

mod grantee;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId, WriterId};
use millrace_protocol::metadata::{Binding, Change, Grant, GranteeId, Response, Stamp, Tenure};
use tokio::{sync::oneshot, time::Instant};

use self::grantee::Grantee;
use super::cache_term::HONOURED;

/// How many grants a volume's clients share equally. One that has more than its share loses them all, and starts again.
const SHARED_GRANTS: usize = 1 << 19;
const LEAST_SHARE: usize = 1024;
/// A faded grant is remembered for this long, by when a file that was opened under it is listed in a `Follow` call.
const LINGER: Duration = Duration::from_secs(3);
/// A grantee whose term ended this long ago is forgotten.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(120);

/// Who has lately changed a contended inode, or is waiting to.
struct LastChange {
    latest_writer: WriterId,
    /// Until when a client other than the latest counts as having changed it.
    shared_until: Instant,
    until: Instant,
}

/// A grant to remove, unless it has been given again.
struct Expiry {
    at: Instant,
    writer: WriterId,
    inode: InodeId,
}

/// A volume's cache grants. A server keeps them across the restarts of the volume's owner.
#[derive(Default)]
pub struct CacheGrants {
    grantees: BTreeMap<WriterId, Grantee>,
    /// Every grant of every grantee, by its inode.
    index: BTreeSet<(InodeId, WriterId)>,
    /// The grants that are fading, in about the order of their ends.
    expiries: VecDeque<Expiry>,
    changes: BTreeMap<InodeId, LastChange>,
    last_stamp: Stamp,
    /// When the grants that another server gave have run out.
    inherited: Option<Instant>,
    /// The generation of the volume's division under which they were given.
    generation: u32,
}

impl CacheGrants {
    /// Voids this server's grants, since another has had the volume, and makes mutations wait for that server's.
    pub fn inherit(&mut self) {
        *self = Self {
            inherited: Some(Instant::now() + HONOURED),
            generation: self.generation,
            ..Self::default()
        };
    }

    /// Does the same if the volume has been divided anew, since other parts may then have granted these inodes.
    pub fn enter_generation(&mut self, generation: u32) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.inherit();
        }
    }

    pub fn is_empty(&mut self) -> bool {
        self.expire();
        self.grantees.is_empty() && self.inherited.is_none()
    }

    pub fn grantee(&self, writer: WriterId) -> Option<GranteeId> {
        self.grantees.get(&writer).map(|grantee| grantee.id)
    }

    fn stamp(&mut self) -> Stamp {
        self.last_stamp.0 += 1;
        self.last_stamp
    }

    /// Renews a grantee's term, and begins the grant that goes with an answer.
    pub fn renew(&mut self, writer: WriterId) -> Option<Grant> {
        let share = (SHARED_GRANTS / self.grantees.len().max(1)).max(LEAST_SHARE);
        if self.grantees.get(&writer)?.is_over(share) {
            let stamp = self.stamp();
            for inode in self.grantees.get_mut(&writer)?.recall_everything(stamp) {
                self.schedule_expiry(writer, inode);
            }
        }
        let stamp = self.stamp();
        let grantee = self.grantees.get_mut(&writer)?;
        grantee.until = Instant::now() + HONOURED;
        Some(Grant { grantee: grantee.id, stamp, last_recall: grantee.last_recall, ..Grant::default() })
    }

    /// Gives a grant unless another client has just changed a contended inode, and returns whether it did.
    pub fn grant(&mut self, writer: WriterId, inode: InodeId) -> bool {
        let is_anothers = self.changes.get(&inode).is_some_and(|last| last.keeps_out(writer));
        let Some(grantee) = self.grantees.get_mut(&writer).filter(|_| !is_anothers) else { return false };
        if grantee.hold(inode) {
            self.index.insert((inode, writer));
        }
        true
    }

    /// Notes that a client's kernel has moved names. One that it had cached keeps its time, and so is cached in its new
    /// directory even if that is withheld.
    pub fn note_rename(&mut self, writer: WriterId, names: &[Binding], withheld: &[InodeId]) {
        let Some(grantee) = self.grantees.get(&writer) else { return };
        let cached_until = names.iter().filter_map(|binding| grantee.cached_until(binding.parent)).max();
        let Some(until) = cached_until.filter(|until| *until > Instant::now()) else { return };
        for binding in names.iter().filter(|binding| withheld.contains(&binding.parent)) {
            if let Some(grantee) = self.grantees.get_mut(&writer) {
                grantee.note_cached_name(binding.parent, &binding.name, until);
            }
            self.index.insert((binding.parent, writer));
            self.schedule_expiry(writer, binding.parent);
        }
    }

    /// Ends the grants on an orphan that is being removed. All were recalled or withheld when it lost its name.
    pub fn remove(&mut self, inode: InodeId) {
        for writer in self.grantees_of(inode).collect::<Vec<_>>() {
            self.index.remove(&(inode, writer));
            if let Some(grantee) = self.grantees.get_mut(&writer) {
                grantee.remove(inode);
            }
        }
    }

    fn schedule_expiry(&mut self, writer: WriterId, inode: InodeId) {
        self.expiries.push_back(Expiry { at: Instant::now() + HONOURED + LINGER, writer, inode });
    }

    fn grantees_of(&self, inode: InodeId) -> impl Iterator<Item = WriterId> {
        self.index.range((inode, WriterId(0))..=(inode, WriterId(u64::MAX))).map(|(_, writer)| *writer)
    }

    /// The other grantees that have a grant on the inode.
    fn others(&self, writer: WriterId, inode: InodeId) -> impl Iterator<Item = WriterId> {
        self.grantees_of(inode).filter(move |other| *other != writer)
    }

    /// The other sessions that can have opened the file without asking.
    pub fn other_sessions(&self, writer: WriterId, inode: InodeId) -> impl Iterator<Item = SessionId> {
        self.others(writer, inode).filter_map(|other| Some(self.grantees.get(&other)?.session))
    }

    /// Recalls other clients' grants on what `writer` is about to change, and returns whether it can do so now.
    pub fn recall(&mut self, writer: WriterId, changes: &[Change]) -> bool {
        let now = Instant::now();
        let stamp = self.stamp();
        let mut is_clear = self.inherited.is_none_or(|until| until <= now);
        let mut recalled = BTreeSet::new();
        for change in changes {
            for other in self.others(writer, change.inode).collect::<Vec<_>>() {
                if self.grantees.get(&other).is_some_and(|grantee| grantee.holds(change.inode)) {
                    self.schedule_expiry(other, change.inode);
                }
                if let Some(grantee) = self.grantees.get_mut(&other) {
                    is_clear &= grantee.recall(change, stamp);
                    recalled.insert(other);
                }
            }
        }
        // Most files are written once and then read, and their readers need not wait a term for a grant.
        for change in changes {
            let is_disputed = !is_clear || self.others(writer, change.inode).next().is_some();
            if is_disputed || change.name.is_some() || self.changes.contains_key(&change.inode) {
                self.changes.entry(change.inode).or_insert_with(|| LastChange::first(writer)).note(writer);
            }
        }
        for other in recalled {
            if let Some(grantee) = self.grantees.get_mut(&other) {
                grantee.answer_if_due();
            }
        }
        is_clear
    }

    /// Recalls all grants of every other client, provided that none of them has a term running. Returns whether it did.
    pub fn void_others(&mut self, writer: WriterId) -> bool {
        let now = Instant::now();
        let others = Vec::from_iter(self.grantees.keys().copied().filter(|other| *other != writer));
        let is_running = |other: &WriterId| self.grantees[other].until > now;
        if self.inherited.is_some_and(|until| until > now) || others.iter().any(is_running) {
            return false;
        }

        let stamp = self.stamp();
        for other in others {
            let holder = self.grantees.get_mut(&other).filter(|grantee| grantee.is_over(0));
            for inode in holder.map(|grantee| grantee.recall_everything(stamp)).unwrap_or_default() {
                self.schedule_expiry(other, inode);
            }
        }
        true
    }

    /// Takes a `Watch` call, which makes its caller a grantee if it is not one yet.
    pub fn watch(&mut self, tenure: Tenure, id: GranteeId, done: Stamp, caller: oneshot::Sender<Response>) {
        let grantee = self.grantees.entry(tenure.writer).or_insert_with(|| Grantee::new(tenure.session));
        grantee.watch(id, done, caller);
    }

    /// Ends the grants of a client that has unmounted, or has long been silent. What it alone has just changed is no
    /// longer contended.
    pub fn release(&mut self, writer: WriterId) {
        self.changes.retain(|_, last| last.keeps_out(writer));
        for inode in self.grantees.remove(&writer).into_iter().flat_map(Grantee::into_inodes) {
            self.index.remove(&(inode, writer));
        }
    }

    /// Has the watchers look for the volume's next owner.
    pub fn dismiss_watchers(&mut self) {
        for grantee in self.grantees.values_mut() {
            grantee.dismiss_watcher();
        }
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        self.inherited.take_if(|until| *until <= now);
        self.changes.retain(|_, last| last.until > now);

        while let Some(Expiry { writer, inode, .. }) = self.expiries.pop_front_if(|expiry| expiry.at <= now) {
            let grantee = self.grantees.get_mut(&writer);
            if grantee.is_some_and(|grantee| grantee.remove_if_faded(inode, LINGER)) {
                self.index.remove(&(inode, writer));
            }
        }

        let mut silent = Vec::new();
        for (writer, grantee) in &mut self.grantees {
            grantee.answer_if_due();
            if grantee.until + FORGOTTEN_AFTER <= now {
                silent.push(*writer);
            }
        }
        for writer in silent {
            self.release(writer);
        }
    }
}

impl LastChange {
    fn first(writer: WriterId) -> Self {
        let now = Instant::now();
        Self { latest_writer: writer, shared_until: now, until: now }
    }

    fn note(&mut self, writer: WriterId) {
        if writer != self.latest_writer {
            self.shared_until = self.until;
            self.latest_writer = writer;
        }
        self.until = Instant::now() + HONOURED;
    }

    /// Whether a client other than `writer` has just changed the inode.
    fn keeps_out(&self, writer: WriterId) -> bool {
        Instant::now() < if writer == self.latest_writer { self.shared_until } else { self.until }
    }
}
