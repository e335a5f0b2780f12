//! Sessions, and what depends on them: which files with no name are still open.
//!
//! Opens are not recorded, since each would cost a commit. Instead a file with no name becomes an *orphan*.
//! Heartbeats tell each session of it, and it is released once every session has answered that it does not have it
//! open. A new owner simply asks again.
//!
//! In a split volume, only the first part starts and ends sessions, under a loan of all the others. Every part therefore
//! knows exactly which are live, and asks them about its own orphans.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_core::ids::{InodeId, SessionId, WriterId};
use millrace_engine::Key;
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Beat, Opened, Reply, SLOTS, Tenure},
    teams::Audience,
};
use tokio::time::Instant;

use super::{Namespace, releases::Releases, territory::Territory, transaction::Fence};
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
/// A session keeps the request slots of several earlier writer ids, for requests that outlive several crashes.
const KEPT_SLOTS: usize = 8 * SLOTS as usize;
const EXPIRED_AT_ONCE: usize = 256;

struct LiveSession {
    record: Session,
    /// When it was last heard from. Time without an owner is not counted against a session.
    heard: Instant,
}

pub struct Sessions {
    live: BTreeMap<SessionId, LiveSession>,
    timeout: Duration,
    by_client: BTreeMap<String, SessionId>,
    pub(super) orphans: Releases,
}

impl Sessions {
    pub async fn load(
        layers: &Layers,
        keys: keys::NamespaceKeys,
        territory: &Territory,
        timeout: Duration,
    ) -> Result<Self> {
        let mut sessions =
            Self { live: BTreeMap::new(), timeout, by_client: BTreeMap::new(), orphans: Releases::default() };
        for record in layers.all::<Session>(keys::under(&keys.sessions())).await? {
            sessions.insert(record);
        }
        for inode in layers.all::<InodeId>(keys::under(&keys.orphans())).await? {
            if territory.is_home(inode) {
                sessions.orphans.add(inode);
            }
        }
        Ok(sessions)
    }

    pub(super) fn insert(&mut self, record: Session) {
        let id = record.tenure.session;
        self.by_client.insert(record.client.clone(), id);
        self.live.insert(id, LiveSession { record, heard: Instant::now() });
        self.orphans.join(id);
    }

    pub(super) fn remove(&mut self, id: SessionId) {
        if let Some(ended) = self.live.remove(&id)
            && self.by_client.get(&ended.record.client) == Some(&id)
        {
            self.by_client.remove(&ended.record.client);
        }
        self.orphans.leave(id);
    }

    fn silent(&self) -> impl Iterator<Item = &Session> {
        self.live.values().filter(|live| live.heard.elapsed() > self.timeout).map(|live| &live.record)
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
        self.by_client.contains_key(client)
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
}

impl Namespace {
    /// Starts or resumes the client's session, unless a call with this nonce has done so already.
    pub(super) async fn open_session(
        &mut self,
        client: String,
        resume: bool,
        nonce: u64,
    ) -> Result<Box<Opened>> {
        let earlier = self.sessions.by_client.get(&client).map(|id| self.sessions.live[id].record.clone());
        if client.len() > MAX_CLIENT_NAME_BYTES
            || (earlier.is_none() && self.sessions.count() >= MAX_SESSIONS)
        {
            return Err(Error::Invalid(format!(
                "a volume can have {MAX_SESSIONS} mounts, each with a name of up to {MAX_CLIENT_NAME_BYTES} \
                 bytes"
            )));
        }
        let tenure = match &earlier {
            Some(earlier) if earlier.nonce == nonce => earlier.tenure,
            _ => self.begin_tenure(earlier.map(|earlier| earlier.tenure), resume).await?,
        };

        let is_resumed = tenure.session.0 != tenure.writer.0;
        let mut slots = if is_resumed { self.slots_of(tenure.session).await? } else { Vec::new() };
        let surplus = slots.len().saturating_sub(KEPT_SLOTS);
        for (key, _) in slots.drain(..surplus) {
            self.store.delete(key);
        }
        let answered = slots.iter().filter_map(|(_, slot)| Some((slot.origin?, slot.reply()))).collect();

        let session = Session { tenure, client, nonce };
        self.store.put(self.keys.session(tenure.session), &session);
        self.sessions.insert(session);

        Ok(Box::new(Opened { tenure, volume: self.volume.clone(), answered }))
    }

    /// Gives out a new writer id, which shuts out the process that had the earlier tenure.
    async fn begin_tenure(&mut self, mut earlier: Option<Tenure>, resume: bool) -> Result<Tenure> {
        if let Some(earlier) = earlier {
            self.note_crash(earlier);
        }
        if let Some(replaced) = earlier.take_if(|_| !resume) {
            self.end_session(replaced.session).await?;
        }
        let step = fastrand::u64(1..=MAX_WRITER_ID_STEP);
        let number = self.update_volume_totals(|totals| totals.last_writer += step).await?.last_writer;
        let session = earlier.map_or(SessionId(number), |earlier| earlier.session);
        Ok(Tenure { session, writer: WriterId(number) })
    }

    /// Keeps a session alive.
    pub(super) async fn heartbeat(
        &mut self,
        tenure: Tenure,
        released: Vec<InodeId>,
        audience: Option<Audience>,
    ) -> Result<Reply> {
        self.sessions.check(tenure)?;
        self.check_still_owner().await?;
        let terms = audience.map(|audience| self.terms(&audience)).transpose()?;
        let nameless = self.sessions.orphans.exchange(tenure.session, &released);
        Ok(match terms {
            Some(terms) => Beat { nameless, terms }.into(),
            None => nameless.into(),
        })
    }

    /// Every part writes them.
    async fn slots_of(&mut self, session: SessionId) -> Result<Vec<(Key, RequestSlot)>> {
        let range = keys::under(&self.keys.slots(session));
        if self.store.territory.is_split() {
            self.store.forget_under(&range.start);
        }
        self.store.scan(range, 2 * KEPT_SLOTS).await
    }

    /// Deleting a volume only fences its batches, which a client that just reads would never notice. The engine is asked
    /// only while the mirror does not show this owner.
    async fn check_still_owner(&self) -> Result<()> {
        let Fence { key, value } = &self.store.fence;
        let is_known = self.catalog.known(|picture| Ok(picture.get(key).as_ref() == Some(value)));
        if is_known == Ok(true) { Ok(()) } else { self.check_fence().await }
    }

    pub async fn check_fence(&self) -> Result<()> {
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
        for (key, _) in self.slots_of(id).await? {
            self.store.delete(key);
        }
        self.store.delete(self.keys.session(id));
        self.store.keep().await?;

        self.sessions.remove(id);
        self.readers.forget(id);
        Ok(())
    }

    /// Whether any session is due to expire, which is for the first part to say.
    pub fn has_silent_sessions(&self) -> bool {
        self.store.territory.part == 0 && self.sessions.silent().next().is_some()
    }

    /// Ends some of the sessions that have been silent for too long, provided that the owner holds every part.
    pub async fn expire_sessions(&mut self) -> Result<()> {
        if self.store.territory.part > 0 || !self.store.holds_all() {
            return Ok(());
        }
        for session in self.sessions.silent().take(EXPIRED_AT_ONCE).cloned().collect::<Vec<_>>() {
            tracing::warn!(volume = self.volume.spec.name, client = session.client, "a session expired");
            self.note_crash(session.tenure);
            self.end_session(session.tenure.session).await?;
        }
        Ok(())
    }
}
