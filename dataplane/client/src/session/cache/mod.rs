//! What a session may answer by itself, under cache grants that the volume's owner can recall.
//!
//! `known` has the attributes, names and maps. `promises` has what a kernel has been told that it may keep. This module
//! says when either may be used, and takes in the owner's grants and recalls. `walk` chooses listings to fetch ahead. The
//! metadata crate's `namespace::cache_grants` has the owner's side.
//!
//! # Invariants
//!
//! - Nothing is used outside the *term*. Only an answer renews the term, and only if every recall that the owner made
//!   before that answer has been heard.
//! - A kernel is promised nothing beyond the term, so the owner can wait out a mount that has died.
//! - The session's own mutations are not recalled. The answer to each says what it has changed, and if an answer does not,
//!   everything is forgotten.

mod directory;
mod known;
mod promises;
mod walk;

use std::{collections::HashMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Result,
    inode::Attr,
    metadata::{Child, Grant, GranteeId, Query, Recall, Recalls, Reply, Response, Stamp},
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::promises::{Revoked, StaleName};
use self::{known::Known, promises::Promises, walk::Walk};

/// The owner honours a term for a little longer than it lasts here, and may make a recall meanwhile.
const WATCH_BEYOND_TERM: Duration = Duration::from_millis(200);
/// How long to wait after a failure to become a grantee.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A cache that has had no answer for this long gives its memory back.
const IDLE_AFTER: Duration = Duration::from_secs(100);
/// Lookups and listings bring maps with them for this long after a file's map was wanted.
const MAPS_WANTED_FOR: Duration = Duration::from_secs(10);

/// When a request was sent.
#[derive(Clone, Copy)]
pub struct Sent {
    pub at: Instant,
    /// How often everything had been forgotten by then.
    generation: u64,
}

/// How to put a query to the owner.
pub struct Asking {
    pub grantee: GranteeId,
    pub with_maps: bool,
}

pub struct Cache {
    known: Known,
    pub promises: Promises,
    pub walk: Walk,
    /// The directories whose listings are being fetched ahead. Each token is cancelled when the answer is in.
    pub listings_on_their_way: HashMap<InodeId, CancellationToken>,
    grantee: Option<GranteeId>,
    generation: u64,
    /// The last recall that has been taken out of `known`.
    heard: Stamp,
    term_end: Instant,
    /// Until when nothing in the volume can change.
    pub fixed_until: Instant,
    map_wanted_at: Option<Instant>,
    is_watching: bool,
    watch_until: Instant,
    watch_failed_at: Option<Instant>,
}

impl Cache {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            known: Known::default(),
            promises: Promises::default(),
            walk: Walk::default(),
            listings_on_their_way: HashMap::new(),
            grantee: None,
            generation: 0,
            heard: Stamp::default(),
            term_end: now,
            fixed_until: now,
            map_wanted_at: None,
            is_watching: false,
            watch_until: now,
            watch_failed_at: None,
        }
    }

    pub fn sending(&self) -> Sent {
        Sent { at: Instant::now(), generation: self.generation }
    }

    /// The end of the term, unless it has passed.
    fn term(&self) -> Option<Instant> {
        Some(self.term_end).filter(|end| *end > Instant::now())
    }

    /// Forgets all that is known, and all that is on its way.
    pub fn forget_everything(&mut self) {
        self.known = Known::default();
        self.generation += 1;
    }

    pub fn answer(&mut self, query: &Query) -> Option<Result<Reply>> {
        if matches!(query, Query::Map { offset: 0, .. }) {
            self.map_wanted_at = Some(Instant::now());
        }
        self.term().and_then(|_| self.known.answer(query))
    }

    pub fn attr(&self, inode: InodeId) -> Option<Attr> {
        self.term().and_then(|_| self.known.attr(inode).copied())
    }

    pub fn child(&self, parent: InodeId, name: &[u8]) -> Option<Child> {
        self.term().and_then(|_| self.known.child(parent, name))
    }

    /// Forgets an inode that the session has changed through another part, and whatever answers are on their way.
    pub fn forget_changed_elsewhere(&mut self, inode: InodeId, revoked: &mut Revoked) {
        self.known.forget(inode, Stamp::default());
        self.generation += 1;
        self.promises.revoke_attr(inode, revoked);
    }

    /// Whether the start of a directory's listing is known, with attributes.
    pub fn has_listing(&self, directory: InodeId) -> bool {
        self.known.answer(&Query::List { directory, after: 0, limit: 1, with_attrs: true }).is_some()
    }

    /// How to ask for a grant, or `None` if the session is not a grantee yet.
    pub fn asking(&self) -> Option<Asking> {
        let with_maps = self.map_wanted_at.is_some_and(|at| at.elapsed() < MAPS_WANTED_FOR);
        Some(Asking { grantee: self.grantee?, with_maps })
    }

    /// Notes that a query could not be answered, and returns a listing that is now worth fetching ahead of it.
    pub fn prefetch_for(&mut self, query: &Query) -> Option<Query> {
        let with_maps = self.term().and(self.asking())?.with_maps;
        self.known.prefetch_for(query, with_maps)
    }

    /// The query to send in place of one that asks for little of a listing.
    pub fn widen(&self, query: Query) -> Query {
        self.known.widen(query)
    }

    /// The response's grant, if it is for this grantee. It renews the term if it may.
    fn renew<'a>(&mut self, sent: Sent, response: &'a Response) -> Option<&'a Grant> {
        self.fixed_until = self.fixed_until.max(sent.at + Duration::from_millis(response.cache_ms));
        let grant = response.grant.as_ref().filter(|grant| Some(grant.grantee) == self.grantee)?;
        let term = Duration::from_millis(response.grant_ms);
        self.watch_until = Instant::now() + term + WATCH_BEYOND_TERM;
        if grant.last_recall <= self.heard {
            self.term_end = self.term_end.max(sent.at + term);
        }
        Some(grant)
    }

    /// Takes in the response to a query.
    pub fn learn(&mut self, sent: Sent, query: &Query, with_maps: bool, response: &Response) {
        if let Some(grant) = self.renew(sent, response)
            && sent.generation == self.generation
        {
            self.known.learn(query, with_maps, &response.reply, grant);
        }
    }

    /// Takes in the response to one of the session's own mutations, and returns the attributes that it has outdated.
    ///
    /// The kernel drops those itself. But unless it is told to, it then takes in an older answer that was on its way.
    pub fn apply(&mut self, sent: Sent, response: &Response) -> Revoked {
        let mut revoked = Revoked::default();
        let Some(grant) = self.renew(sent, response) else {
            self.forget_everything();
            return revoked;
        };
        if sent.generation == self.generation {
            self.known.apply(grant);
        } else {
            self.known.forget_changed(grant);
        }
        for inode in grant.changed.iter().map(|attr| attr.id).chain(grant.withheld.iter().copied()) {
            self.promises.revoke_attr(inode, &mut revoked);
        }
        revoked
    }

    /// Takes in the answer to a `Watch`, and returns what the kernel must be made to forget.
    pub fn hear(&mut self, Recalls { grantee, last, recalls }: Recalls) -> Revoked {
        if self.grantee.replace(grantee) != Some(grantee) {
            self.forget_everything();
            self.term_end = Instant::now();
        }
        let mut revoked = Revoked::default();
        for recall in recalls {
            match recall {
                Recall::Inode(inode) => {
                    self.known.forget(inode, last);
                    self.promises.revoke_attr(inode, &mut revoked);
                }
                Recall::Name { parent, name } => self.promises.revoke_name(parent, name, &mut revoked),
                Recall::Everything => self.forget_everything(),
            }
        }
        self.heard = last;
        revoked
    }

    /// The grantee and the last recall that it has heard.
    pub fn position(&self) -> (GranteeId, Stamp) {
        (self.grantee.unwrap_or_default(), self.heard)
    }

    /// Returns whether the caller must start a task that watches for recalls.
    pub fn start_watching(&mut self) -> bool {
        let has_just_failed = self.watch_failed_at.is_some_and(|at| at.elapsed() < RETRY_INTERVAL);
        !has_just_failed && !std::mem::replace(&mut self.is_watching, true)
    }

    /// Returns whether the task that watches must go on, and otherwise notes that it has ended.
    pub fn keep_watching(&mut self) -> bool {
        self.is_watching = self.watch_until > Instant::now();
        self.is_watching
    }

    pub fn note_failed_watch(&mut self) {
        self.is_watching = false;
        self.watch_failed_at = Some(Instant::now());
    }

    /// Until when a kernel may keep these attributes. It is `None` unless they are exactly those that are known.
    pub fn promise_attr(&mut self, attr: &Attr) -> Option<Instant> {
        let until = self.term().filter(|_| self.known.attr(attr.id) == Some(attr))?;
        self.promises.promise_attr(attr.id);
        Some(until)
    }

    /// Until when a kernel may keep a name as leading to `found`, or as missing.
    pub fn promise_name(&mut self, parent: InodeId, name: &[u8], found: Option<InodeId>) -> Option<Instant> {
        let until = self.term().filter(|_| self.known.find(parent, name) == Some(found))?;
        self.promises.promise_name(parent, name, found.is_none(), until).then_some(until)
    }

    /// Forgets files that the owner says have no name, since the answer to the session's own unlink can come later.
    pub fn forget_nameless(&mut self, inodes: &[InodeId]) {
        for inode in inodes {
            self.known.forget_attr(*inode);
        }
    }

    /// Frees what is no longer of use.
    pub fn tidy(&mut self) {
        self.promises.prune();
        if self.watch_until.elapsed() > IDLE_AFTER {
            self.forget_everything();
        }
    }
}
