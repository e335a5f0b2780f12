//! Limits on the bytes that one kind of work may have at once.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// A taker goes beyond its portion once none of that has been given back for this long. It may hold the portion itself.
const PORTION_PATIENCE: Duration = Duration::from_millis(250);

/// A limit on the bytes that one kind of work may have at once. Waiters are served in order. Clones share the limit.
#[derive(Clone)]
pub struct Budget {
    semaphore: Arc<Semaphore>,
    limit_bytes: usize,
    portion: Option<Arc<Portion>>,
}

/// What one of a budget's users has of it, and may have.
struct Portion {
    held_bytes: AtomicUsize,
    most_bytes: AtomicUsize,
    was_used: AtomicBool,
    line: Mutex<()>,
    freed: Notify,
}

impl Portion {
    fn has_room(&self, bytes: usize) -> bool {
        self.was_used.store(true, Relaxed);
        let held = self.held_bytes.load(Relaxed);
        held == 0 || bytes == 0 || held.saturating_add(bytes) <= self.most_bytes.load(Relaxed)
    }

    async fn await_room(&self, bytes: usize) {
        loop {
            let freed = pin!(self.freed.notified());
            if self.has_room(bytes) || timeout(PORTION_PATIENCE, freed).await.is_err() {
                return;
            }
        }
    }
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Self {
        Self { semaphore: Arc::new(Semaphore::new(limit_bytes)), limit_bytes, portion: None }
    }

    /// The same budget, for one more user, who can be [kept to a portion](Self::set_portion) of it.
    pub fn for_user(&self) -> Self {
        let portion = Portion {
            held_bytes: 0.into(),
            most_bytes: usize::MAX.into(),
            was_used: false.into(),
            line: Mutex::default(),
            freed: Notify::new(),
        };
        Self { portion: Some(Arc::new(portion)), ..self.clone() }
    }

    pub fn portion_bytes(&self) -> usize {
        self.portion.as_ref().map_or(usize::MAX, |portion| portion.most_bytes.load(Relaxed))
    }

    pub fn set_portion(&self, bytes: usize) {
        if let Some(portion) = &self.portion
            && portion.most_bytes.swap(bytes, Relaxed) < bytes
        {
            portion.freed.notify_waiters();
        }
    }

    /// Whether this user has asked for any of the budget since the last call.
    pub fn take_was_used(&self) -> bool {
        self.portion.as_ref().is_some_and(|portion| portion.was_used.swap(false, Relaxed))
    }

    /// A request for more than the whole budget gets the whole budget, rather than waiting for ever.
    fn clamp(&self, bytes: usize) -> u32 {
        bytes.min(self.limit_bytes).try_into().unwrap_or(u32::MAX)
    }

    fn share(&self, permit: OwnedSemaphorePermit) -> Share {
        if let Some(portion) = &self.portion {
            portion.held_bytes.fetch_add(permit.num_permits(), Relaxed);
        }
        Share { permit, portion: self.portion.clone() }
    }

    pub async fn take(&self, bytes: usize) -> Share {
        // A user with a portion has one place in the budget's line, however many of its takers wait.
        let mut _place = None;
        if let Some(portion) = &self.portion {
            portion.was_used.store(true, Relaxed);
            if bytes > 0 && self.portion_bytes() < usize::MAX {
                _place = Some(portion.line.lock().await);
                portion.await_room(bytes).await;
            }
        }
        self.share(self.semaphore.clone().acquire_many_owned(self.clamp(bytes)).await.expect("never closed"))
    }

    pub fn free_bytes(&self) -> usize {
        self.semaphore.available_permits()
    }

    pub fn try_take(&self, bytes: usize) -> Option<Share> {
        if self.portion.as_ref().is_some_and(|portion| !portion.has_room(bytes)) {
            return None;
        }
        Some(self.share(self.semaphore.clone().try_acquire_many_owned(self.clamp(bytes)).ok()?))
    }
}

/// Some of a [`Budget`]. It is given back when dropped.
pub struct Share {
    permit: OwnedSemaphorePermit,
    portion: Option<Arc<Portion>>,
}

impl Share {
    /// Makes a share of some of this one's bytes, if it has that many.
    pub fn split(&mut self, bytes: usize) -> Option<Self> {
        Some(Self { permit: self.permit.split(bytes)?, portion: self.portion.clone() })
    }

    /// Adds another share that the same user has of the same budget.
    pub fn merge(&mut self, mut other: Self) {
        debug_assert_eq!(self.portion.as_ref().map(Arc::as_ptr), other.portion.as_ref().map(Arc::as_ptr));
        self.permit.merge(other.permit.split(other.permit.num_permits()).expect("it has that many"));
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let bytes = self.permit.num_permits();
        if let Some(portion) = self.portion.as_ref().filter(|_| bytes > 0) {
            portion.held_bytes.fetch_sub(bytes, Relaxed);
            portion.freed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_portion_leaves_room_for_others_and_never_stops_its_user_for_good() {
        let budget = Budget::new(100);
        let [greedy, modest] = [(); 2].map(|()| budget.for_user());
        greedy.set_portion(50);
        let mut held = greedy.take(30).await;
        held.merge(greedy.take(20).await);
        assert!(greedy.try_take(1).is_none());
        assert!(greedy.take_was_used() && !greedy.take_was_used() && !modest.take_was_used());
        assert!(modest.try_take(50).is_some());

        drop(held.split(10));
        assert!(greedy.try_take(10).is_some() && greedy.try_take(11).is_none());
        let began = Instant::now();
        held.merge(greedy.take(40).await);
        assert_eq!(began.elapsed(), PORTION_PATIENCE);
        drop(held);
        assert_eq!(budget.free_bytes(), 100);
        assert!(greedy.try_take(100).is_some());
    }
}
