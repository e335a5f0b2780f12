//! `flock` and `fcntl` locks. They are stored, so they outlive an owner, and end with their session.

use millrace_core::ids::{InodeId, SessionId};

use super::Namespace;
use crate::{
    error::{Result, errno},
    protocol::{Lock, LockMode},
};

const MAX_LOCKS_PER_FILE: usize = 8192;

type Held = (SessionId, Lock);

fn overlap(a: &Lock, b: &Lock) -> bool {
    a.is_flock == b.is_flock && a.start <= b.end && b.start <= a.end
}

fn obstacle(held: &[Held], session: SessionId, wanted: &Lock) -> Option<Lock> {
    let conflicts = |(holder, lock): &&Held| {
        (*holder, lock.owner) != (session, wanted.owner)
            && overlap(lock, wanted)
            && wanted.mode != LockMode::Unlock
            && (lock.mode == LockMode::Exclusive || wanted.mode == LockMode::Exclusive)
    };
    // A process id means nothing on another node.
    held.iter()
        .find(conflicts)
        .map(|&(holder, lock)| Lock { pid: if holder == session { lock.pid } else { 0 }, ..lock })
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

    pub(super) async fn test_lock(
        &mut self,
        session: SessionId,
        id: InodeId,
        wanted: Lock,
    ) -> Result<Option<Lock>> {
        Ok(obstacle(&self.locks(id).await?, session, &wanted))
    }

    pub(super) async fn set_lock(
        &mut self,
        session: SessionId,
        id: InodeId,
        mut wanted: Lock,
    ) -> Result<crate::inode::Attr> {
        let attr = self.inode(id).await?.attr;
        let old = self.locks(id).await?;
        if wanted.start > wanted.end {
            return errno(libc::EINVAL);
        }
        if obstacle(&old, session, &wanted).is_some() {
            return errno(libc::EAGAIN);
        }
        let mut held = Vec::new();
        let (start, end) = (wanted.start, wanted.end);
        for (holder, lock) in old {
            let own = (holder, lock.owner, lock.is_flock) == (session, wanted.owner, wanted.is_flock);
            let touches = lock.start <= end.saturating_add(1) && start <= lock.end.saturating_add(1);
            if own && touches && lock.mode == wanted.mode {
                (wanted.start, wanted.end) = (wanted.start.min(lock.start), wanted.end.max(lock.end));
            } else if own && lock.start <= end && start <= lock.end {
                held.extend((lock.start < start).then(|| (holder, Lock { end: start - 1, ..lock })));
                held.extend((lock.end > end).then(|| (holder, Lock { start: end + 1, ..lock })));
            } else {
                held.push((holder, lock));
            }
        }
        held.extend((wanted.mode != LockMode::Unlock).then_some((session, wanted)));
        if held.len() > MAX_LOCKS_PER_FILE {
            return errno(libc::ENOLCK);
        }
        self.save_locks(id, &held);
        Ok(attr)
    }

    pub(super) async fn drop_locks(&mut self, session: SessionId, id: InodeId, handle: u64) -> Result<()> {
        let mut held = self.locks(id).await?;
        held.retain(|(holder, lock)| (*holder, lock.handle) != (session, handle));
        self.save_locks(id, &held);
        Ok(())
    }
}
