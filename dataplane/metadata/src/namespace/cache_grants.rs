//! Cache grants: a client's recallable right to reuse an answer about an inode without asking again.
//!
//! A mutation waits until nobody has a grant on what it would change, so a reused answer is never out of date. A
//! grantee keeps a `Watch` call open, and a recall is the answer to that call. The grantee then forgets all that it
//! has, and says so by watching again with a higher *grant epoch*. One that stays silent is waited out.

use std::collections::BTreeMap;

use millrace_core::ids::{InodeId, WriterId};
use millrace_protocol::metadata::{Reply, Response};
use millrace_telemetry::metrics::Counter;
use tokio::{sync::oneshot, time::Instant};

use super::cache_term::{HONOURED, TERM};

const MAX_INODES: usize = 65_536;

static RECALLS: Counter<0> =
    Counter::new("metadata_recalls", "Times that a client's cache grants were recalled", []);

/// A client's process that has, or may have, cache grants.
struct Grantee {
    /// It has given up the grants of earlier grant epochs.
    grant_epoch: u64,
    /// The latest grant epoch whose grants have been recalled.
    recalled: Option<u64>,
    watcher: Option<Watcher>,
    until: Instant,
}

/// A `Watch` call that is being kept open.
struct Watcher {
    caller: oneshot::Sender<Response>,
    until: Instant,
}

#[derive(Clone, Copy)]
struct CacheGrant {
    grant_epoch: u64,
    until: Instant,
}

impl Grantee {
    fn recall(&mut self, grant_epoch: u64, now: Instant) {
        let is_new = self.recalled < Some(grant_epoch);
        RECALLS.with([]).inc_by(is_new.into());
        self.recalled = self.recalled.max(Some(grant_epoch));
        self.answer(now);
    }

    /// Answers the open `Watch` call, if there is a recall to tell of or the call has waited long enough.
    fn answer(&mut self, now: Instant) {
        let is_recalled = self.recalled >= Some(self.grant_epoch);
        if let Some(watcher) = self.watcher.take_if(|watcher| is_recalled || watcher.until <= now) {
            let _ = watcher.caller.send(Ok(Reply::Recalled(is_recalled)).into());
        }
    }
}

/// A volume's cache grants. A server keeps them across the restarts of the volume's owner.
#[derive(Default)]
pub struct CacheGrants {
    grantees: BTreeMap<WriterId, Grantee>,
    granted: BTreeMap<InodeId, BTreeMap<WriterId, CacheGrant>>,
    /// An inode that has just changed is likely to again, and gets no grant until then.
    busy: BTreeMap<InodeId, Instant>,
    /// When the grants that another server gave have run out.
    inherited: Option<Instant>,
}

impl CacheGrants {
    /// Makes mutations wait for the grants that another server may have given.
    pub fn inherit(&mut self) {
        self.inherited = Some(Instant::now() + HONOURED);
    }

    pub fn is_empty(&mut self) -> bool {
        self.expire();
        self.granted.is_empty() && self.inherited.is_none()
    }

    fn grantee(&mut self, id: WriterId, until: Instant) -> &mut Grantee {
        let grantee = self.grantees.entry(id).or_insert(Grantee {
            grant_epoch: 0,
            recalled: None,
            watcher: None,
            until,
        });
        grantee.until = until;
        grantee
    }

    /// Gives a grant on all of the inodes or on none, and returns whether it did.
    pub fn grant(&mut self, grantee: WriterId, grant_epoch: u64, inodes: &[InodeId]) -> bool {
        if self.granted.len() >= MAX_INODES || inodes.iter().any(|inode| self.busy.contains_key(inode)) {
            return false;
        }
        let until = Instant::now() + HONOURED;
        self.grantee(grantee, until);
        for inode in inodes {
            let new = CacheGrant { grant_epoch, until };
            let grant = self.granted.entry(*inode).or_default().entry(grantee).or_insert(new);
            *grant = CacheGrant { grant_epoch: grant.grant_epoch.max(grant_epoch), until };
        }
        true
    }

    /// Recalls the grants on inodes that are about to change, and returns whether they can change now.
    pub fn recall(&mut self, inodes: &[InodeId]) -> bool {
        let now = Instant::now();
        let mut is_clear = self.inherited.is_none_or(|until| until <= now);
        for inode in inodes {
            self.busy.insert(*inode, now + TERM);
            for (id, grant) in self.granted.get(inode).into_iter().flatten() {
                let Some(grantee) = self.grantees.get_mut(id) else { continue };
                if grantee.grant_epoch <= grant.grant_epoch && grant.until > now {
                    grantee.recall(grant.grant_epoch, now);
                    is_clear = false;
                }
            }
        }
        is_clear
    }

    pub fn watch(&mut self, grantee: WriterId, grant_epoch: u64, caller: oneshot::Sender<Response>) {
        let now = Instant::now();
        let grantee = self.grantee(grantee, now + HONOURED);
        if grantee.grant_epoch <= grant_epoch {
            grantee.grant_epoch = grant_epoch;
            grantee.watcher = Some(Watcher { caller, until: now + TERM });
            grantee.answer(now);
        }
    }

    /// Ends the grants of a client that has unmounted.
    pub fn release(&mut self, grantee: WriterId) {
        self.grantees.remove(&grantee);
    }

    /// Has the watchers look for the volume's next owner.
    pub fn dismiss_watchers(&mut self) {
        for grantee in self.grantees.values_mut() {
            grantee.watcher = None;
        }
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        self.inherited.take_if(|until| *until <= now);
        self.busy.retain(|_, until| *until > now);
        self.granted.retain(|_, grants| {
            grants.retain(|_, grant| grant.until > now);
            !grants.is_empty()
        });
        self.grantees.retain(|_, grantee| {
            grantee.answer(now);
            grantee.until > now
        });
    }
}
