//! File system logic, written once over the engine. Each operation reads and writes a transaction, and
//! is rolled back if it fails. Permissions are the mounting kernel's to check.

pub mod cache_grants;
pub mod transaction;

mod attributes;
mod borrowing;
mod copies;
mod directories;
mod extents;
mod files;
mod grantable;
mod history;
mod local_ownership;
mod locks;
mod rate_shares;
mod readers;
mod sessions;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use lru::LruCache;
use millrace_core::{
    ids::{InodeId, PoolId, SessionId},
    pool_map::PoolMap,
    ranges::Ranges,
};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::Time,
    metadata::{
        Advice, CachedFile, Call, Mutation, Query, RELEASE_DELAY, Reply, Response, SLOTS, Tenure, Ticket,
    },
    volume::{Usage, Volume},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use self::{
    cache_grants::CacheGrants,
    grantable::Wish,
    history::{Change, History},
    readers::Readers,
    sessions::Sessions,
    transaction::Transaction,
};
pub(crate) use crate::records::Session;
use crate::{
    keys,
    records::{Inode, Totals},
};

/// An owner with no sessions and no requests for this long frees its memory.
const IDLE_AFTER: Duration = Duration::from_secs(10);
const COUNTED_MAPS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");

pub struct Namespace {
    pub store: Transaction,
    volume: Volume,
    keys: keys::Namespace,
    map: PoolMap,
    sessions: Sessions,
    shares: rate_shares::Shares,
    forks: copies::Forks,
    leases: Arc<Mutex<CacheGrants>>,
    pub readers: Readers,
    history: History,
    closing: locks::Closing,
    /// The time of the mutation in hand.
    now: Time,
    /// The bytes that the mutation in hand changes.
    edited: Option<(CachedFile, Ranges)>,
    /// Whether any inode may have an unfinished edit; saves a scan on every round of housekeeping.
    has_unfinished: bool,
    /// Sparse files with long maps that have been found to have all their extents.
    counted_maps: LruCache<InodeId, ()>,
    last_call: Instant,
}

/// The last mutation made through a slot.
#[derive(Serialize, Deserialize)]
struct Slot {
    sequence: u64,
    origin: Option<u64>,
    /// As a message, so that it can be read whatever fields a later version gives to replies.
    #[serde(with = "serde_bytes")]
    reply: Vec<u8>,
}

impl Slot {
    fn reply(&self) -> Result<Reply> {
        millrace_core::record::decode(&self.reply)?
    }
}

impl Namespace {
    pub async fn load(
        store: Transaction,
        volume: Volume,
        map: PoolMap,
        leases: Arc<Mutex<CacheGrants>>,
        session_timeout: Duration,
    ) -> Result<Self> {
        let keys = keys::Namespace(volume.id);
        let sessions = Sessions::load(&*store.engine, keys, session_timeout).await?;
        Ok(Self {
            store,
            volume,
            keys,
            map,
            readers: Readers::new(sessions.ids()),
            history: History::default(),
            closing: Default::default(),
            now: Time::now(),
            edited: None,
            sessions,
            shares: Default::default(),
            forks: Default::default(),
            leases,
            has_unfinished: true,
            counted_maps: LruCache::new(COUNTED_MAPS),
            last_call: Instant::now(),
        })
    }

    /// An error here, rather than in the response, means that the owner must stop.
    pub async fn call(&mut self, call: Call) -> Result<Response> {
        self.last_call = Instant::now();
        let cacheable = matches!(call, Call::Query(..) | Call::QueryWithGrant { .. } | Call::Mutate(..));
        let wish = Wish::of(&call);
        let mutator = match call {
            Call::Mutate(tenure, _, ref mutation) => {
                Some((tenure.session, matches!(mutation, Mutation::SetLock { .. })))
            }
            _ => None,
        };
        let reply = self.dispatch(call).await;
        self.sessions.excuse(self.last_call.elapsed());
        match reply {
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(_) => self.store.roll_back(),
            Ok(_) => {}
        }
        self.store.keep().await?;
        let granted = cacheable && matches!(reply, Ok(_) | Err(Error::Errno(_)));
        let cache_ms = if granted { self.sessions.grant_caching_ms() } else { 0 };
        let is_leased = wish.is_some_and(|wish| self.grant(wish, &reply));
        let advice = match (mutator, &reply) {
            (Some((session, is_lock)), Ok(Reply::Attr(attr) | Reply::Copied((_, attr)))) => {
                let file = CachedFile { inode: attr.id, data_version: attr.data_version };
                if is_lock && self.expects_write_back(session, attr.id).await? {
                    Advice::WriteBackBeforeUnlock
                } else if !is_lock && self.readers.are_behind(session, file) {
                    Advice::AwaitReaders
                } else {
                    Advice::None
                }
            }
            _ => Advice::None,
        };
        Ok(Response {
            reply,
            advice,
            cache_ms,
            grant_ms: if is_leased { cache_grants::TERM.as_millis() as u64 } else { 0 },
        })
    }

    /// Whether the call only reads, so that it can run while the batch commits. Sessions are kept in memory too,
    /// where a read of an uncommitted change would not show.
    pub async fn can_overtake(&mut self, call: &Call) -> bool {
        let (Call::Query(_, query) | Call::QueryWithGrant { query, .. }) = call else { return false };
        !self.store.is_changing(keys::under(&self.keys.sessions()))
            && match query {
                Query::Lookup { .. } | Query::GetAttr(_) | Query::ReadLink(_) | Query::List { .. } => true,
                Query::Map { inode, .. } => {
                    self.inode(*inode).await.is_ok_and(|inode| inode.pending.is_empty())
                }
                _ => false,
            }
    }

    async fn dispatch(&mut self, call: Call) -> Result<Reply> {
        Ok(match call {
            Call::Open { client, resume } => self.open_session(client, resume).await?.into(),
            Call::Expand { quota_bytes } => {
                let raise = |totals: &mut Totals| {
                    totals.usage.quota_bytes = totals.usage.quota_bytes.map(|old| old.max(quota_bytes))
                };
                self.update_totals(raise).await?.usage.into()
            }
            Call::Heartbeat { tenure, released } => self.heartbeat(tenure, released).await?.into(),
            Call::CopyVolume(fork) => self.fork(fork).await?.into(),
            Call::Demand(tenure, demand) => {
                self.sessions.check(tenure)?;
                self.shares
                    .allot(self.volume.spec.limits, tenure.session, demand, self.sessions.count())
                    .into()
            }
            Call::Touch(tenure, inodes) => {
                self.sessions.check(tenure)?;
                self.touch(&inodes).await?.into()
            }
            Call::Close(tenure) => {
                self.sessions.check(tenure)?;
                self.leases.lock().release(tenure.writer);
                self.end_session(tenure.session).await?.into()
            }
            Call::Watch { .. } | Call::Follow { .. } | Call::AwaitReaders(..) => {
                unreachable!("the owner keeps these")
            }
            Call::Query(tenure, query) | Call::QueryWithGrant { tenure, query, .. } => {
                self.sessions.check(tenure)?;
                self.query(tenure.session, query).await?
            }
            Call::Mutate(tenure, ticket, mutation) => {
                self.sessions.check(tenure)?;
                self.mutate_once(tenure, ticket, mutation).await?
            }
        })
    }

    async fn query(&mut self, session: SessionId, query: Query) -> Result<Reply> {
        Ok(match query {
            Query::Lookup { parent, name } => self.lookup(parent, &name).await?.into(),
            Query::GetAttr(inode) => self.inode(inode).await?.attr.into(),
            Query::ReadLink(inode) => {
                self.inode(inode).await?.target.ok_or(Error::Errno(libc::EINVAL))?.into()
            }
            Query::List { directory, after, limit, with_attrs } => {
                self.list(directory, after, limit, with_attrs).await?.into()
            }
            Query::Map { inode, offset } => {
                self.readers.note_interest(session, inode);
                self.page(inode, offset).await?.into()
            }
            Query::GetXattr { inode, name } => self.get_xattr(inode, &name).await?.into(),
            Query::ListXattrs(inode) => self.list_xattrs(inode).await?.into(),
            Query::TestLock { inode, lock } => self.test_lock(session, inode, lock).await?.into(),
            Query::Kept(inode) => self.sessions.keeps(session, inode).then_some(inode).into(),
            Query::Usage => self.usage().await?.into(),
        })
    }

    /// A refusal is stored like a success, or a delayed copy of the request could succeed after it.
    async fn mutate_once(&mut self, tenure: Tenure, ticket: Ticket, mutation: Mutation) -> Result<Reply> {
        let key = self.keys.slot(tenure.session, tenure.writer, ticket.slot);
        match self.store.get::<Slot>(&key).await? {
            Some(last) if last.sequence == ticket.sequence => return last.reply(),
            Some(last) if last.sequence > ticket.sequence => {
                return Err(Error::Invalid("a stale request".into()));
            }
            _ if ticket.slot >= SLOTS => return Err(Error::Invalid("no such slot".into())),
            _ => {}
        }
        self.now = ticket.time.unwrap_or_else(Time::now);
        self.edited = None;
        let reply = self.mutate(tenure, &mutation).await;
        match (&reply, &mutation) {
            (Ok(Reply::Attr(attr)), Mutation::Create { .. } | Mutation::CreateNameless { .. }) => {
                self.readers.note_interest(tenure.session, attr.id)
            }
            (Ok(_), _) => self.note_edit(tenure.session, &mutation),
            (Err(Error::Unavailable(_)), _) => return reply,
            (Err(Error::Errno(_)), Mutation::Commit(commit)) => {
                self.store.roll_back();
                commit
                    .blobs
                    .iter()
                    .for_each(|written| self.discard(written.blob.clone(), written.holders.clone()));
            }
            (Err(_), _) => self.store.roll_back(),
        }
        let stored = millrace_core::record::message(&reply);
        self.store.put(key, &Slot { sequence: ticket.sequence, origin: ticket.origin, reply: stored });
        self.store.keep().await?;
        reply
    }

    fn note_edit(&mut self, session: SessionId, mutation: &Mutation) {
        let Some((file, ranges)) = self.edited.take() else { return };
        if !ranges.is_empty() {
            self.readers.note_change(session, file);
        }
        let is_append =
            matches!(mutation, Mutation::Commit(commit) if commit.pieces.iter().any(|piece| piece.append));
        let author = (!is_append).then_some(session);
        self.history.record(file.inode, Change { data_version: file.data_version, author, ranges });
    }

    async fn mutate(&mut self, tenure: Tenure, mutation: &Mutation) -> Result<Reply> {
        Ok(match *mutation {
            // Even a snapshot's bytes can move. An `Errno` for the rest would have their blobs deleted unchecked.
            Mutation::Commit(ref commit) if !self.volume.is_snapshot() || commit.replaces.is_some() => {
                self.commit(tenure, commit).await?.into()
            }
            Mutation::Commit(_) => {
                return Err(Error::Invalid("a snapshot cannot change".into()));
            }
            _ if self.volume.is_snapshot() && mutation.changes_files() => return errno(libc::EROFS),
            Mutation::Create { parent, ref name, mode, uid, gid, device, ref target } => {
                self.create(parent, name, (mode, uid, gid), device, target.clone()).await?.into()
            }
            Mutation::CreateNameless { parent, permissions, uid, gid } => {
                self.create_nameless(parent, permissions, uid, gid).await?.into()
            }
            Mutation::Link { inode, parent, ref name } => {
                self.link(tenure.session, inode, parent, name).await?.into()
            }
            Mutation::Remove { parent, ref name, directory } => {
                self.remove(parent, name, directory).await?.into()
            }
            Mutation::Rename { parent, ref name, new_parent, ref new_name, mode } => {
                self.rename((parent, name), (new_parent, new_name), mode).await?.into()
            }
            Mutation::SetAttr(inode, changes) => self.set_attr(inode, changes).await?.into(),
            Mutation::Borrow { source, source_offset, inode, offset, len } => {
                self.borrow((source, source_offset), (inode, offset), len).await?.into()
            }
            Mutation::Own(inode, ref step) => self.hold(inode, step).await?.into(),
            Mutation::Allocate { inode, offset, len, punch, keep_size } => {
                self.allocate(inode, offset, len, punch, keep_size).await?.into()
            }
            Mutation::Copy { source, source_offset, inode, offset, len } => {
                self.copy((source, source_offset), (inode, offset), len).await?.into()
            }
            Mutation::SetXattr { inode, ref name, ref value, must_exist } => {
                self.set_xattr(inode, name, value.as_ref(), must_exist).await?.into()
            }
            Mutation::SetLock { inode, lock, pages, is_closing } => {
                self.set_lock(tenure.session, inode, lock, pages, is_closing).await?.into()
            }
            Mutation::Barrier => ().into(),
            Mutation::DropLocks { inode, handle } => {
                self.drop_locks(tenure.session, inode, handle).await?.into()
            }
        })
    }

    /// Does a bounded piece of background work, and returns whether more is waiting. `is_blocking` is whether
    /// any mutation is.
    pub async fn keep_house(&mut self, is_blocking: bool) -> Result<bool> {
        self.leases.lock().expire();
        self.closing.retain(|_, closed| closed.elapsed() < RELEASE_DELAY);
        self.expire_sessions().await?;
        if self.advance_fork(is_blocking).await? {
            return Ok(true);
        }
        let reaping = self.reap_orphans().await?;
        Ok(self.advance_unfinished().await? || reaping)
    }

    pub fn pool(&self) -> PoolId {
        self.map.pool
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.count() == 0 && self.last_call.elapsed() > IDLE_AFTER
    }

    /// ESTALE makes the kernel look the name up again.
    async fn inode(&mut self, id: InodeId) -> Result<Inode> {
        self.store.get(&self.keys.inode(id)).await?.ok_or(Error::Errno(libc::ESTALE))
    }

    fn save(&mut self, inode: &Inode) {
        self.store.put(self.keys.inode(inode.attr.id), inode);
    }

    async fn totals(&mut self) -> Result<Totals> {
        self.store.get(&self.keys.totals()).await?.ok_or(Error::NoSuchVolume)
    }

    async fn usage(&mut self) -> Result<Usage> {
        Ok(self.totals().await?.usage)
    }

    async fn update_totals(&mut self, change: impl FnOnce(&mut Totals)) -> Result<Totals> {
        let mut totals = self.totals().await?;
        change(&mut totals);
        self.store.put(self.keys.totals(), &totals);
        Ok(totals)
    }

    fn check_room(&self) -> Result<()> {
        if self.store.engine.nearly_full() { errno(libc::ENOSPC) } else { Ok(()) }
    }
}
