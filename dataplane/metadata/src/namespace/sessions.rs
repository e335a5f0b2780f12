//! Sessions, and what depends on them: which files with no name are still open.
//!
//! Opens are not recorded, since each would cost a commit. Instead a file with no name becomes an *orphan*.
//! Heartbeats tell each session of it, and it is released once every session has answered that it does not have it
//! open. A new owner simply asks again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId, WriterId};
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Opened, SLOTS, Tenure},
};
use tokio::time::Instant;

use super::{Namespace, transaction::Fence};
use crate::{
    catalog::crashes::Crash,
    keys,
    layers::Layers,
    records::{RequestSlot, Session},
};

const MAX_SESSIONS: usize = 65_536;
/// Writer ids are numbered in random steps, so that an engine that has lost its last commits unnoticed does not
/// give out the same blob ids again.
const MAX_WRITER_ID_STEP: u64 = 1 << 24;
const MAX_CLIENT_NAME_BYTES: usize = 4400;
const ORPHANS_PER_HEARTBEAT: usize = 16_384;
/// A session keeps the request slots of several earlier writer ids, for requests that outlive several crashes.
const KEPT_SLOTS: usize = 8 * SLOTS as usize;

struct LiveSession {
    record: Session,
    /// When it was last heard from. Time without an owner is not counted against a session.
    heard: Instant,
}

pub struct Sessions {
    live: BTreeMap<SessionId, LiveSession>,
    timeout: Duration,
    /// For each orphan, the sessions that may have it open.
    orphans: BTreeMap<InodeId, BTreeSet<SessionId>>,
    /// Orphans that no session has open.
    released: BTreeSet<InodeId>,
}

impl Sessions {
    pub async fn load(layers: &Layers, keys: keys::NamespaceKeys, timeout: Duration) -> Result<Self> {
        let stored = layers.all::<Session>(keys::under(&keys.sessions())).await?;
        let orphans = layers.all::<InodeId>(keys::under(&keys.orphans())).await?;
        let now = Instant::now();
        let live: BTreeMap<_, _> = stored
            .into_iter()
            .map(|record| (record.tenure.session, LiveSession { record, heard: now }))
            .collect();
        let mut sessions = Self { live, timeout, orphans: BTreeMap::new(), released: BTreeSet::new() };
        for inode in orphans {
            sessions.add_orphan(inode);
        }
        Ok(sessions)
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    pub fn ids(&self) -> BTreeSet<SessionId> {
        self.live.keys().copied().collect()
    }

    pub fn client(&self, session: SessionId) -> String {
        self.live.get(&session).map(|live| live.record.client.clone()).unwrap_or_default()
    }

    pub fn has_client(&self, client: &str) -> bool {
        self.live.values().any(|live| live.record.client == client)
    }

    pub fn is_live(&self, session: SessionId) -> bool {
        self.live.contains_key(&session)
    }

    /// Fails unless this process still has its session, and notes that the session has been heard from.
    pub fn check(&mut self, tenure: Tenure) -> Result<()> {
        let found = self.live.get_mut(&tenure.session).filter(|live| live.record.tenure == tenure);
        found.ok_or(Error::SessionEnded)?.heard = Instant::now();
        Ok(())
    }

    /// Gives every session back the time that the owner was busy. Heartbeats queue behind a long call, which is not
    /// their senders' fault.
    pub fn excuse(&mut self, busy: Duration) {
        if busy > self.timeout / 100 {
            for live in self.live.values_mut() {
                live.heard += busy;
            }
        }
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
        self.orphans.get(&inode).is_some_and(|sessions| sessions.contains(&session))
    }

    /// Notes that the session does not have these orphans open.
    fn release(&mut self, session: SessionId, inodes: Vec<InodeId>) {
        for inode in inodes {
            let Some(sessions) = self.orphans.get_mut(&inode) else { continue };
            if sessions.remove(&session) && sessions.is_empty() {
                self.orphans.remove(&inode);
                self.released.insert(inode);
            }
        }
    }

    /// An orphan that no session has open.
    pub fn first_released(&self) -> Option<InodeId> {
        self.released.first().copied()
    }

    pub fn forget_released(&mut self, inode: InodeId) {
        self.released.remove(&inode);
    }
}

impl Namespace {
    /// Starts or resumes the client's session, under a new writer id that shuts out any earlier process.
    pub(super) async fn open_session(&mut self, client: String, resume: bool) -> Result<Box<Opened>> {
        if client.len() > MAX_CLIENT_NAME_BYTES || self.sessions.live.len() >= MAX_SESSIONS {
            return Err(Error::Invalid(format!(
                "a volume can have {MAX_SESSIONS} mounts, each with a name of up to {MAX_CLIENT_NAME_BYTES} \
                 bytes"
            )));
        }

        let mut earlier =
            self.sessions.live.iter().find(|(_, live)| live.record.client == client).map(|(id, _)| *id);
        if let Some(id) = earlier {
            self.note_crash(self.sessions.live[&id].record.tenure);
        }
        if let Some(id) = earlier.take_if(|_| !resume) {
            self.end_session(id).await?;
        }

        let step = fastrand::u64(1..=MAX_WRITER_ID_STEP);
        let number = self.update_totals(|totals| totals.last_writer += step).await?.last_writer;
        let tenure = Tenure { session: earlier.unwrap_or(SessionId(number)), writer: WriterId(number) };

        let mut slots = self
            .store
            .scan::<RequestSlot>(keys::under(&self.keys.slots(tenure.session)), 2 * KEPT_SLOTS)
            .await?;
        let surplus = slots.len().saturating_sub(KEPT_SLOTS);
        for (key, _) in slots.drain(..surplus) {
            self.store.delete(key);
        }
        let answered = slots.iter().filter_map(|(_, slot)| Some((slot.origin?, slot.reply()))).collect();

        let session = Session { tenure, client };
        self.store.put(self.keys.session(tenure.session), &session);
        self.sessions.live.insert(tenure.session, LiveSession { record: session, heard: Instant::now() });

        Ok(Box::new(Opened { tenure, volume: self.volume.clone(), wait_ms: 0, answered }))
    }

    /// Keeps a session alive, and returns the orphans that it has yet to release.
    pub(super) async fn heartbeat(&mut self, tenure: Tenure, released: Vec<InodeId>) -> Result<Vec<InodeId>> {
        self.sessions.check(tenure)?;
        self.check_still_owner().await?;
        self.sessions.release(tenure.session, released);
        let unanswered =
            self.sessions.orphans.iter().filter(|(_, sessions)| sessions.contains(&tenure.session));
        Ok(unanswered.map(|(inode, _)| *inode).take(ORPHANS_PER_HEARTBEAT).collect())
    }

    /// Deleting a volume only fences its batches, which a client that just reads would never notice. The engine is asked
    /// only while the mirror does not show this owner.
    async fn check_still_owner(&self) -> Result<()> {
        let Fence { key, value } = &self.store.fence;
        let is_known = self.catalog.known(|picture| Ok(picture.get(key).as_ref() == Some(value)));
        if is_known == Ok(true) { Ok(()) } else { self.check_fence().await }
    }

    pub(super) async fn check_fence(&self) -> Result<()> {
        let Fence { key, value } = &self.store.fence;
        if self.store.engine.get(key).await?.as_ref() == Some(value) {
            Ok(())
        } else {
            Err(Error::Unavailable("the volume is being deleted, or has a new owner".into()))
        }
    }

    /// Has each drive look at the blobs that a writer sent it, which it may never have committed. The notice must be in
    /// the same operation as the end of the writer id.
    fn note_crash(&mut self, tenure: Tenure) {
        let crash = Crash { volume: self.volume.id, writer: tenure.writer };
        self.store.put(keys::crash(crash.volume, crash.writer), &crash);
    }

    /// Ends a session. Its locks need no visit, since those of a session that is not live count for nothing.
    pub(super) async fn end_session(&mut self, id: SessionId) -> Result<()> {
        for (key, _) in
            self.store.scan::<RequestSlot>(keys::under(&self.keys.slots(id)), 2 * KEPT_SLOTS).await?
        {
            self.store.delete(key);
        }
        self.store.delete(self.keys.session(id));
        self.store.keep().await?;

        self.sessions.live.remove(&id);
        self.readers.forget(id);
        self.sessions.release(id, self.sessions.orphans.keys().copied().collect());
        Ok(())
    }

    pub(super) async fn expire_sessions(&mut self) -> Result<()> {
        let silent = self.sessions.live.values().filter(|live| live.heard.elapsed() > self.sessions.timeout);
        for session in silent.map(|live| live.record.clone()).collect::<Vec<_>>() {
            tracing::warn!(volume = self.volume.spec.name, client = session.client, "a session expired");
            self.note_crash(session.tenure);
            self.end_session(session.tenure.session).await?;
        }
        Ok(())
    }
}
