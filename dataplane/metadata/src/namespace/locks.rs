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

/// A lock, and the session that has it. A file's are stored as a list of these pairs.
type SessionLock = (SessionId, Lock);

/// When each handle that has locks last had a descriptor closed.
pub type Closing = BTreeMap<(SessionId, u64), Instant>;

fn overlap(a: &Lock, b: &Lock) -> bool {
    a.is_flock == b.is_flock && a.start <= b.end && b.start <= a.end
}

fn uses_as_memory(locks: &[SessionLock], session: SessionId) -> bool {
    locks.iter().any(|(other, lock)| *other == session && lock.guards_memory)
}

/// Whether what the session writes through a mapping matters to nobody else when it gives up an exclusive lock.
fn has_memory_to_itself(locks: &[SessionLock], session: SessionId) -> bool {
    uses_as_memory(locks, session) && locks.iter().all(|(other, _)| *other == session)
}

/// The locks that there are once the session has `wanted`. The same owner's locks are merged with it or cut around
/// it.
fn after_setting(old: &[SessionLock], session: SessionId, mut wanted: Lock) -> Vec<SessionLock> {
    let mut locks = Vec::new();
    let Lock { start, end, .. } = wanted;
    for &(other, lock) in old {
        let is_own = other == session && lock.owner == wanted.owner && lock.is_flock == wanted.is_flock;
        let touches = lock.start <= end.saturating_add(1) && start <= lock.end.saturating_add(1);
        if is_own && touches && lock.mode == wanted.mode {
            wanted.start = wanted.start.min(lock.start);
            wanted.end = wanted.end.max(lock.end);
        } else if is_own && lock.start <= end && start <= lock.end {
            if lock.start < start {
                locks.push((other, Lock { end: start - 1, ..lock }));
            }
            if lock.end > end {
                locks.push((other, Lock { start: end + 1, ..lock }));
            }
        } else {
            locks.push((other, lock));
        }
    }
    if wanted.mode != LockMode::Unlock {
        locks.push((session, wanted));
    }
    locks
}

/// Marks the session's shared locks if it uses the file as shared memory. It fails with `MustWriteBack` if the change
/// from `old` to `locks` would let other sessions in while the kernel may have pages that it has not written back.
fn guard_shared_memory(
    old: &[SessionLock],
    locks: &mut [SessionLock],
    session: SessionId,
    wanted: &Lock,
    pages: MappedPages,
) -> Result<()> {
    let gives_up_exclusive = wanted.mode != LockMode::Exclusive
        && old.iter().any(|(other, lock)| {
            (*other, lock.owner, lock.mode) == (session, wanted.owner, LockMode::Exclusive)
                && overlap(lock, wanted)
        });
    let was_memory = uses_as_memory(old, session);
    if was_memory || (gives_up_exclusive && pages == MappedPages::Written) {
        for (_, lock) in locks.iter_mut().filter(|(other, _)| *other == session) {
            lock.guards_memory = lock.mode == LockMode::Shared;
        }
    }

    let lets_others_in = (gives_up_exclusive && !has_memory_to_itself(locks, session))
        || (was_memory && !uses_as_memory(locks, session));
    if lets_others_in && pages == MappedPages::Unchecked {
        return Err(Error::MustWriteBack);
    }
    Ok(())
}

impl Namespace {
    /// The file's locks, less those of sessions that have ended.
    async fn locks(&mut self, id: InodeId) -> Result<Vec<SessionLock>> {
        let mut locks: Vec<SessionLock> = self.store.get(&self.keys.locks(id)).await?.unwrap_or_default();
        locks.retain(|(session, _)| self.sessions.is_live(*session));
        Ok(locks)
    }

    fn save_locks(&mut self, id: InodeId, locks: &Vec<SessionLock>) {
        if locks.is_empty() {
            self.store.delete(self.keys.locks(id))
        } else {
            self.store.put(self.keys.locks(id), locks)
        }
    }

    /// The lock that stands in the way of `wanted`, if any does. It fails if that lock may be about to go, or if
    /// another session uses the file as shared memory.
    fn obstacle(&self, locks: &[SessionLock], session: SessionId, wanted: &Lock) -> Result<Option<Lock>> {
        if wanted.mode == LockMode::Unlock {
            return Ok(None);
        }
        let is_closing = |(other, lock): &SessionLock| {
            self.closing.get(&(*other, lock.handle)).is_some_and(|closed| closed.elapsed() < RELEASE_DELAY)
        };
        if let Some(found) = locks.iter().find(|(other, lock)| *other != session && lock.guards_memory) {
            let client = self.sessions.client(found.0);
            return Err(if is_closing(found) { Error::Closing } else { Error::SharedMemory { client } });
        }

        let conflicts = |(other, lock): &&SessionLock| {
            (*other, lock.owner) != (session, wanted.owner)
                && overlap(lock, wanted)
                && (lock.mode == LockMode::Exclusive || wanted.mode == LockMode::Exclusive)
        };
        match locks.iter().filter(conflicts).min_by_key(|found| is_closing(found)) {
            None => Ok(None),
            Some(found) if is_closing(found) => Err(Error::Closing),
            // A process id means nothing on another node.
            Some(&(other, lock)) => {
                Ok(Some(Lock { pid: if other == session { lock.pid } else { 0 }, ..lock }))
            }
        }
    }

    pub(super) async fn test_lock(
        &mut self,
        session: SessionId,
        id: InodeId,
        wanted: Lock,
    ) -> Result<Option<Lock>> {
        let locks = self.locks(id).await?;
        self.obstacle(&locks, session, &wanted)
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

        let mut locks = after_setting(&old, session, Lock { guards_memory: false, ..wanted });
        if locks.len() > MAX_LOCKS_PER_FILE {
            return errno(libc::ENOLCK);
        }
        guard_shared_memory(&old, &mut locks, session, &wanted, pages)?;

        if is_closing && locks.iter().any(|(other, lock)| (*other, lock.handle) == (session, wanted.handle)) {
            self.closing.insert((session, wanted.handle), Instant::now());
        }
        self.save_locks(id, &locks);
        Ok(attr)
    }

    /// Whether the session's next unlock is likely to be refused until it has written back its mappings.
    pub(super) async fn expects_write_back(&mut self, session: SessionId, id: InodeId) -> Result<bool> {
        let locks = self.locks(id).await?;
        let has_exclusive =
            locks.iter().any(|(other, lock)| (*other, lock.mode) == (session, LockMode::Exclusive));
        Ok(has_exclusive && !has_memory_to_itself(&locks, session))
    }

    pub(super) async fn drop_locks(&mut self, session: SessionId, id: InodeId, handle: u64) -> Result<()> {
        let mut locks = self.locks(id).await?;
        locks.retain(|(other, lock)| (*other, lock.handle) != (session, handle));
        self.save_locks(id, &locks);
        Ok(())
    }
}
