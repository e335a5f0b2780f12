//! `flock` and `fcntl` locks. They are stored, so they outlive an owner, and end with their session.
//!
//! Locks also give away a program that uses a mapped file as shared memory, as SQLite's WAL mode and LMDB do: it
//! writes through its mapping under an exclusive lock, and then goes on with only a shared one. Such memory cannot
//! span two kernels, so while that session keeps a shared lock on the file, no other session gets any.

use std::collections::BTreeMap;

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::Attr,
    metadata::{Lock, LockMode, MappedPages, RELEASE_DELAY},
};
use tokio::time::Instant;

use super::Namespace;

const MAX_LOCKS_PER_FILE: usize = 8192;

type Held = (SessionId, Lock);

/// When each handle that has locks last had a descriptor closed.
pub type Closing = BTreeMap<(SessionId, u64), Instant>;

fn overlap(a: &Lock, b: &Lock) -> bool {
    a.is_flock == b.is_flock && a.start <= b.end && b.start <= a.end
}

fn uses_as_memory(held: &[Held], session: SessionId) -> bool {
    held.iter().any(|(holder, lock)| *holder == session && lock.guards_memory)
}

/// Whether what the session writes through a mapping matters to nobody else when it gives up an exclusive lock.
fn has_memory_to_itself(held: &[Held], session: SessionId) -> bool {
    uses_as_memory(held, session) && held.iter().all(|(holder, _)| *holder == session)
}

/// The locks that there are once the session has `wanted`.
fn with(old: &[Held], session: SessionId, mut wanted: Lock) -> Vec<Held> {
    let mut held = Vec::new();
    let Lock { start, end, .. } = wanted;
    for &(holder, lock) in old {
        let own = (holder, lock.owner, lock.is_flock) == (session, wanted.owner, wanted.is_flock);
        let touches = lock.start <= end.saturating_add(1) && start <= lock.end.saturating_add(1);
        if own && touches && lock.mode == wanted.mode {
            wanted.start = wanted.start.min(lock.start);
            wanted.end = wanted.end.max(lock.end);
        } else if own && lock.start <= end && start <= lock.end {
            held.extend((lock.start < start).then(|| (holder, Lock { end: start - 1, ..lock })));
            held.extend((lock.end > end).then(|| (holder, Lock { start: end + 1, ..lock })));
        } else {
            held.push((holder, lock));
        }
    }
    held.extend((wanted.mode != LockMode::Unlock).then_some((session, wanted)));
    held
}

impl Namespace {
    async fn locks(&mut self, id: InodeId) -> Result<Vec<Held>> {
        let mut held: Vec<Held> = self.store.get(&self.keys.locks(id)).await?.unwrap_or_default();
        held.retain(|(session, _)| self.sessions.is_live(*session));
        Ok(held)
    }

    fn save_locks(&mut self, id: InodeId, held: &Vec<Held>) {
        if held.is_empty() {
            self.store.delete(self.keys.locks(id))
        } else {
            self.store.put(self.keys.locks(id), held)
        }
    }

    fn obstacle(&self, held: &[Held], session: SessionId, wanted: &Lock) -> Result<Option<Lock>> {
        if wanted.mode == LockMode::Unlock {
            return Ok(None);
        }
        let is_closing = |(holder, lock): &Held| {
            self.closing.get(&(*holder, lock.handle)).is_some_and(|closed| closed.elapsed() < RELEASE_DELAY)
        };
        if let Some(found) = held.iter().find(|(holder, lock)| *holder != session && lock.guards_memory) {
            let client = self.sessions.client(found.0);
            return Err(if is_closing(found) { Error::Closing } else { Error::SharedMemory { client } });
        }
        let conflicts = |(holder, lock): &&Held| {
            (*holder, lock.owner) != (session, wanted.owner)
                && overlap(lock, wanted)
                && (lock.mode == LockMode::Exclusive || wanted.mode == LockMode::Exclusive)
        };
        match held.iter().filter(conflicts).min_by_key(|found| is_closing(found)) {
            None => Ok(None),
            Some(found) if is_closing(found) => Err(Error::Closing),
            // A process id means nothing on another node.
            Some(&(holder, lock)) => {
                Ok(Some(Lock { pid: if holder == session { lock.pid } else { 0 }, ..lock }))
            }
        }
    }

    pub(super) async fn test_lock(
        &mut self,
        session: SessionId,
        id: InodeId,
        wanted: Lock,
    ) -> Result<Option<Lock>> {
        let held = self.locks(id).await?;
        self.obstacle(&held, session, &wanted)
    }

    pub(super) async fn set_lock(
        &mut self,
        session: SessionId,
        id: InodeId,
        wanted: Lock,
        pages: MappedPages,
        is_closing: bool,
    ) -> Result<Attr> {
        let attr = self.inode(id).await?.attr;
        let old = self.locks(id).await?;
        if wanted.start > wanted.end {
            return errno(libc::EINVAL);
        }
        if self.obstacle(&old, session, &wanted)?.is_some() {
            return errno(libc::EAGAIN);
        }
        let mut held = with(&old, session, Lock { guards_memory: false, ..wanted });
        if held.len() > MAX_LOCKS_PER_FILE {
            return errno(libc::ENOLCK);
        }
        let gives_up_exclusive = wanted.mode != LockMode::Exclusive
            && old.iter().any(|(holder, lock)| {
                (*holder, lock.owner, lock.mode) == (session, wanted.owner, LockMode::Exclusive)
                    && overlap(lock, &wanted)
            });
        let was_memory = uses_as_memory(&old, session);
        if was_memory || (gives_up_exclusive && pages == MappedPages::Written) {
            for (_, lock) in held.iter_mut().filter(|(holder, _)| *holder == session) {
                lock.guards_memory = lock.mode == LockMode::Shared;
            }
        }
        let lets_others_in = (gives_up_exclusive && !has_memory_to_itself(&held, session))
            || (was_memory && !uses_as_memory(&held, session));
        if lets_others_in && pages == MappedPages::Unchecked {
            return Err(Error::MustWriteBack);
        }
        if is_closing && held.iter().any(|(holder, lock)| (*holder, lock.handle) == (session, wanted.handle))
        {
            self.closing.insert((session, wanted.handle), Instant::now());
        }
        self.save_locks(id, &held);
        Ok(attr)
    }

    /// Whether the session's next unlock is likely to be refused until it has written back its mappings.
    pub(super) async fn expects_write_back(&mut self, session: SessionId, id: InodeId) -> Result<bool> {
        let held = self.locks(id).await?;
        let has_exclusive =
            held.iter().any(|(holder, lock)| (*holder, lock.mode) == (session, LockMode::Exclusive));
        Ok(has_exclusive && !has_memory_to_itself(&held, session))
    }

    pub(super) async fn drop_locks(&mut self, session: SessionId, id: InodeId, handle: u64) -> Result<()> {
        let mut held = self.locks(id).await?;
        held.retain(|(holder, lock)| (*holder, lock.handle) != (session, handle));
        self.save_locks(id, &held);
        Ok(())
    }
}
