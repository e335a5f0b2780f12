//! Recallable leases: a client's right to reuse an answer about an inode without asking again.
//!
//! A mutation waits until nobody holds a lease on what it would change, so a reused answer is never out of
//! date. A holder keeps a `Watch` call open, and a recall is the answer to it. The holder then forgets all
//! that it has, and says so by watching again with a higher *epoch*. One that stays silent is waited out.

use std::{collections::BTreeMap, time::Duration};

use millrace_core::ids::{InodeId, WriterId};
use millrace_protocol::metadata::{Reply, Response};
use millrace_telemetry::metrics::Counter;
use tokio::{sync::oneshot, time::Instant};

/// From when the request was sent. It is also the longest that a dead client holds up a mutation.
pub const TERM: Duration = Duration::from_secs(1);
/// With a margin for clocks that run at different rates.
pub const HONOURED: Duration = Duration::from_millis(1100);
const MAX_INODES: usize = 65_536;

static RECALLS: Counter<0> =
    Counter::new("metadata_recalls", "Times that a client's leases were recalled", []);

/// A client's process, which its session's blob lease names.
struct Holder {
    /// It has given up the leases of earlier epochs.
    epoch: u64,
    recalled: Option<u64>,
    watcher: Option<(oneshot::Sender<Response>, Instant)>,
    until: Instant,
}

impl Holder {
    fn answer(&mut self, now: Instant) {
        let is_recalled = self.recalled >= Some(self.epoch);
        if let Some((watcher, _)) = self.watcher.take_if(|(_, until)| is_recalled || *until <= now) {
            let _ = watcher.send(Ok(Reply::Recalled(is_recalled)).into());
        }
    }
}

/// A server keeps these across the restarts of a volume's owner.
#[derive(Default)]
pub struct CacheGrants {
    holders: BTreeMap<WriterId, Holder>,
    /// Each with its epoch and its end.
    granted: BTreeMap<InodeId, BTreeMap<WriterId, (u64, Instant)>>,
    /// An inode that has just changed is likely to again, and gets no lease until then.
    busy: BTreeMap<InodeId, Instant>,
    /// When the leases that another server granted have run out.
    inherited: Option<Instant>,
}

impl CacheGrants {
    pub fn inherit(&mut self) {
        self.inherited = Some(Instant::now() + HONOURED);
    }

    pub fn is_empty(&mut self) -> bool {
        self.expire();
        self.granted.is_empty() && self.inherited.is_none()
    }

    fn holder(&mut self, id: WriterId, until: Instant) -> &mut Holder {
        let holder =
            self.holders.entry(id).or_insert(Holder { epoch: 0, recalled: None, watcher: None, until });
        holder.until = until;
        holder
    }

    /// On all of the inodes, or none.
    pub fn grant(&mut self, holder: WriterId, epoch: u64, inodes: &[InodeId]) -> bool {
        if self.granted.len() >= MAX_INODES || inodes.iter().any(|inode| self.busy.contains_key(inode)) {
            return false;
        }
        let until = Instant::now() + HONOURED;
        self.holder(holder, until);
        for inode in inodes {
            let lease = self.granted.entry(*inode).or_default().entry(holder).or_insert((epoch, until));
            *lease = (lease.0.max(epoch), until);
        }
        true
    }

    /// Recalls the leases on inodes that are about to change, and returns whether they can change now.
    pub fn clear(&mut self, inodes: &[InodeId]) -> bool {
        let now = Instant::now();
        let mut is_clear = self.inherited.is_none_or(|until| until <= now);
        for inode in inodes {
            self.busy.insert(*inode, now + TERM);
            for (id, &(epoch, until)) in self.granted.get(inode).into_iter().flatten() {
                if let Some(holder) =
                    self.holders.get_mut(id).filter(|holder| holder.epoch <= epoch && until > now)
                {
                    RECALLS.with([]).inc_by((holder.recalled < Some(epoch)).into());
                    holder.recalled = holder.recalled.max(Some(epoch));
                    holder.answer(now);
                    is_clear = false;
                }
            }
        }
        is_clear
    }

    pub fn watch(&mut self, holder: WriterId, epoch: u64, watcher: oneshot::Sender<Response>) {
        let now = Instant::now();
        let holder = self.holder(holder, now + HONOURED);
        if holder.epoch <= epoch {
            holder.epoch = epoch;
            holder.watcher = Some((watcher, now + TERM));
            holder.answer(now);
        }
    }

    /// For a client that has unmounted.
    pub fn release(&mut self, holder: WriterId) {
        self.holders.remove(&holder);
    }

    /// Has the watchers look for the volume's next owner.
    pub fn dismiss_watchers(&mut self) {
        self.holders.values_mut().for_each(|holder| holder.watcher = None);
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        self.inherited.take_if(|until| *until <= now);
        self.busy.retain(|_, until| *until > now);
        self.granted.retain(|_, leases| {
            leases.retain(|_, (_, until)| *until > now);
            !leases.is_empty()
        });
        self.holders.retain(|_, holder| {
            holder.answer(now);
            holder.until > now
        });
    }
}
