//! Sessions, and what hangs on them: the right to cache, and files that have lost their last name.
//!
//! Opens are not recorded, which would cost a commit each. Instead a file with no name becomes an
//! *orphan*; heartbeats tell each session of it, and it is removed once every session has answered that
//! it does not have it open. A new owner simply asks again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId, WriterId};
use millrace_engine::Engine;
use millrace_protocol::{
    error::{Error, Result},
    inode::MAX_FILE_BYTES,
    metadata::{Opened, SLOTS, Tenure},
};
use tokio::time::Instant;

use super::{Namespace, Slot, attributes::FEW_XATTRS};
use crate::{
    keys,
    records::{Replacement, Session},
};

/// How long a volume's only client may cache an answer. A second client waits this out as it mounts.
const CACHE_TIME: Duration = Duration::from_secs(1);
const CACHE_MARGIN: Duration = Duration::from_millis(100);
const MAX_SESSIONS: usize = 65_536;
/// Leases are numbered in random steps, so that an engine that has lost its last commits unnoticed does not give
/// out the same blob ids again.
const MAX_LEASE_STEP: u64 = 1 << 24;
const MAX_CLIENT_NAME_BYTES: usize = 4400;
const ORPHANS_PER_HEARTBEAT: usize = 16_384;
const ORPHANS_PER_ROUND: usize = 128;
/// A session keeps the slots of this many earlier leases, for requests that outlive several crashes.
const KEPT_SLOTS: usize = 8 * SLOTS as usize;

pub struct Sessions {
    /// With when each was last heard from. Time without an owner is not counted against a session.
    live: BTreeMap<SessionId, (Session, Instant)>,
    timeout: Duration,
    cached_until: Instant,
    /// For each orphan, the sessions that may have it open.
    orphans: BTreeMap<InodeId, BTreeSet<SessionId>>,
    /// Orphans that no session has open.
    released: BTreeSet<InodeId>,
}

impl Sessions {
    pub async fn load(engine: &dyn Engine, keys: keys::Namespace, timeout: Duration) -> Result<Self> {
        let stored = engine.all::<Session>(keys::under(&keys.sessions())).await?;
        let orphans = engine.all::<InodeId>(keys::under(&keys.orphans())).await?;
        let now = Instant::now();
        let live: BTreeMap<_, _> =
            stored.into_iter().map(|session| (session.tenure.session, (session, now))).collect();
        let mut sessions = Self {
            live,
            timeout,
            cached_until: now + CACHE_TIME,
            orphans: BTreeMap::new(),
            released: BTreeSet::new(),
        };
        orphans.into_iter().for_each(|inode| sessions.add_orphan(inode));
        Ok(sessions)
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    pub fn ids(&self) -> BTreeSet<SessionId> {
        self.live.keys().copied().collect()
    }

    pub fn client(&self, session: SessionId) -> String {
        self.live.get(&session).map(|(session, _)| session.client.clone()).unwrap_or_default()
    }

    pub fn has_client(&self, client: &str) -> bool {
        self.live.values().any(|(session, _)| session.client == client)
    }

    pub fn is_live(&self, session: SessionId) -> bool {
        self.live.contains_key(&session)
    }

    pub fn check(&mut self, tenure: Tenure) -> Result<()> {
        let found = self.live.get_mut(&tenure.session).filter(|(session, _)| session.tenure == tenure);
        found.ok_or(Error::SessionEnded)?.1 = Instant::now();
        Ok(())
    }

    /// Heartbeats queue behind a long call, which is not their senders' fault.
    pub fn excuse(&mut self, busy: Duration) {
        if busy > self.timeout / 100 {
            self.live.values_mut().for_each(|(_, heard)| *heard += busy);
        }
    }

    pub fn grant_caching_ms(&mut self) -> u64 {
        if self.live.len() != 1 {
            return 0;
        }
        self.cached_until = Instant::now() + CACHE_TIME;
        CACHE_TIME.as_millis() as u64
    }

    pub fn add_orphan(&mut self, inode: InodeId) {
        if self.live.is_empty() {
            self.released.insert(inode);
        } else {
            self.orphans.insert(inode, self.ids());
        }
    }

    pub fn remove_orphan(&mut self, inode: InodeId) {
        self.orphans.remove(&inode);
    }

    /// Whether the inode is an orphan that the session has not released.
    pub fn keeps(&self, session: SessionId, inode: InodeId) -> bool {
        self.orphans.get(&inode).is_some_and(|holders| holders.contains(&session))
    }

    fn release(&mut self, session: SessionId, inodes: Vec<InodeId>) {
        for inode in inodes {
            if self
                .orphans
                .get_mut(&inode)
                .is_some_and(|holders| holders.remove(&session) && holders.is_empty())
            {
                self.orphans.remove(&inode);
                self.released.insert(inode);
            }
        }
    }
}

impl Namespace {
    pub(super) async fn open_session(&mut self, client: String, resume: bool) -> Result<Box<Opened>> {
        if client.len() > MAX_CLIENT_NAME_BYTES || self.sessions.live.len() >= MAX_SESSIONS {
            return Err(Error::Invalid(format!(
                "a volume can have {MAX_SESSIONS} mounts, each with a name of up to {MAX_CLIENT_NAME_BYTES} bytes"
            )));
        }
        let mut earlier =
            self.sessions.live.iter().find(|(_, (session, _))| session.client == client).map(|(id, _)| *id);
        if let Some(id) = earlier {
            self.note_crash(self.sessions.live[&id].0.tenure);
        }
        if let Some(id) = earlier.take_if(|_| !resume) {
            self.end_session(id).await?;
        }
        let step = fastrand::u64(1..=MAX_LEASE_STEP);
        let number = self.update_totals(|totals| totals.last_writer += step).await?.last_writer;
        let tenure = Tenure { session: earlier.unwrap_or(SessionId(number)), writer: WriterId(number) };
        let mut slots =
            self.store.scan::<Slot>(keys::under(&self.keys.slots(tenure.session)), 2 * KEPT_SLOTS).await?;
        slots.drain(..slots.len().saturating_sub(KEPT_SLOTS)).for_each(|(key, _)| self.store.delete(key));
        let answered = slots.iter().filter_map(|(_, slot)| Some((slot.origin?, slot.reply()))).collect();

        let session = Session { tenure, client };
        self.store.put(keys::with(&self.keys.sessions(), tenure.session.0), &session);
        self.sessions.live.insert(tenure.session, (session, Instant::now()));
        let wait = (self.sessions.cached_until + CACHE_MARGIN).saturating_duration_since(Instant::now());
        let wait_ms = if self.sessions.live.len() > 1 { wait.as_millis() as u64 } else { 0 };
        Ok(Box::new(Opened { tenure, volume: self.volume.clone(), wait_ms, answered }))
    }

    pub(super) async fn heartbeat(&mut self, tenure: Tenure, released: Vec<InodeId>) -> Result<Vec<InodeId>> {
        self.sessions.check(tenure)?;
        // Deleting a volume only fences its batches, which a client that just reads would never notice.
        if self.store.engine.get(&keys::owner(self.volume.id)).await?.is_none() {
            return Err(Error::Unavailable("the volume is being deleted".into()));
        }
        self.sessions.release(tenure.session, released);
        let unanswered =
            self.sessions.orphans.iter().filter(|(_, holders)| holders.contains(&tenure.session));
        Ok(unanswered.map(|(inode, _)| *inode).take(ORPHANS_PER_HEARTBEAT).collect())
    }

    /// Has every drive look for shards that were never committed. The number only has to differ from the last.
    fn note_crash(&mut self, tenure: Tenure) {
        self.store.put(keys::LAST_CRASH.to_vec(), &(self.volume.id.0.rotate_left(32) ^ tenure.writer.0));
    }

    /// Its locks need no visit: those of a session that is not live count for nothing.
    pub(super) async fn end_session(&mut self, id: SessionId) -> Result<()> {
        for (key, _) in self.store.scan::<Slot>(keys::under(&self.keys.slots(id)), 2 * KEPT_SLOTS).await? {
            self.store.delete(key);
        }
        self.store.delete(keys::with(&self.keys.sessions(), id.0));
        self.store.keep().await?;
        self.sessions.live.remove(&id);
        self.readers.forget(id);
        self.sessions.release(id, self.sessions.orphans.keys().copied().collect());
        Ok(())
    }

    pub(super) async fn expire_sessions(&mut self) -> Result<()> {
        let silent = self.sessions.live.values().filter(|(_, heard)| heard.elapsed() > self.sessions.timeout);
        for session in silent.map(|(session, _)| session.clone()).collect::<Vec<_>>() {
            tracing::warn!(volume = self.volume.spec.name, client = session.client, "a session expired");
            self.note_crash(session.tenure);
            self.end_session(session.tenure.session).await?;
        }
        Ok(())
    }

    pub(super) async fn reap_orphans(&mut self) -> Result<bool> {
        for _ in 0..ORPHANS_PER_ROUND {
            let Some(&id) = self.sessions.released.first() else { return Ok(false) };
            let mut inode = self.inode(id).await?;
            self.end_hold(&mut inode).await?;
            if inode.pending.is_empty() {
                self.edit(&mut inode, vec![Replacement::hole(0, MAX_FILE_BYTES)]).await?;
            } else {
                self.advance(&mut inode).await?;
            }
            let emptied = inode.pending.is_empty() && inode.attr.extents == 0 && inode.xattrs <= FEW_XATTRS;
            if emptied {
                self.erase(&mut inode).await?;
                self.store.delete(keys::with(&self.keys.orphans(), id.0));
                self.sessions.released.remove(&id);
            } else {
                // Its data is partly gone, so no reader may take the rest for the file.
                inode.attr.size = 0;
                self.erase_xattrs(&mut inode).await?;
                self.save(&inode);
            }
            self.store.keep().await?;
            if !emptied {
                break;
            }
        }
        Ok(true)
    }
}
