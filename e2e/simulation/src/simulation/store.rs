//! What the simulated engine contains, which the checkers can look at with no request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use millrace_core::{blob::Blob, ids::PoolId, pool_map::PoolMap, record};
use millrace_engine::{Key, Value, Writes, keys};
use millrace_protocol::{
    picture::{Head, Picture},
    view::PoolView,
};
use tokio::{sync::Notify, time::Instant};

/// Which of the two engines of a move.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Side {
    #[default]
    Origin,
    Destination,
}

/// The keys, the leases and the history of changes.
#[derive(Clone, Default)]
pub struct Store {
    pub side: Side,
    pub keys: BTreeMap<Key, Value>,
    /// The lease of each key that has one.
    pub leased: BTreeMap<Key, i64>,
    /// Each lease's time-to-live, and when the lease ends.
    pub terms: BTreeMap<i64, (Duration, Instant)>,
    pub last_lease: i64,
    /// Every batch with no lease, and when it was committed. A revision is a count of these.
    pub history: Vec<(Instant, Writes)>,
    /// The revision before which changes are forgotten, and the one that the next `maintain` makes that.
    pub floor: usize,
    pub next_floor: usize,
    /// Every change to a watched key.
    pub news: Vec<Key>,
    /// Differs from that of any store that this one has replaced, which ends the watches.
    pub life: u64,
    /// Is notified of each change to a watched key.
    pub announcer: Arc<Notify>,
    /// No lease ends before this.
    next_expiry: Option<Instant>,
}

/// The letter that says what a key of a volume holds.
pub fn kind(key: &[u8]) -> Option<u8> {
    key.strip_prefix(b"v")?.get(8).copied()
}

impl Store {
    /// Its leases are not the origin's.
    pub fn destination() -> Self {
        Self { side: Side::Destination, last_lease: 1 << 32, ..Self::default() }
    }

    /// `blob` is an id as keys have it.
    pub fn is_set_aside(&self, blob: &[u8]) -> bool {
        self.keys.range(b"A".to_vec()..b"B".to_vec()).any(|(key, _)| key.ends_with(blob))
    }

    pub fn pool(&self) -> PoolId {
        Head::decode(&self.keys[keys::POOL]).unwrap().pool
    }

    pub fn view(&self) -> Arc<PoolView> {
        let watched = keys::watched().into_iter().flat_map(|range| self.keys.range(range));
        Picture::of(watched.map(|(key, value)| (key.clone(), value.clone())), false).view().unwrap()
    }

    pub fn map(&self) -> PoolMap {
        let entries =
            self.keys.range(b"p".to_vec()..b"q".to_vec()).map(|(key, value)| (key.clone(), value.clone()));
        Picture::of(entries, false).map().unwrap().unwrap()
    }

    /// The blobs that any volume has, in its keys or in its history.
    pub fn blobs(&self) -> Vec<Blob> {
        let records = self
            .keys
            .iter()
            .filter(|(key, _)| kind(key) == Some(b'b') || (kind(key) == Some(b'u') && key[10] == b'b'));
        let blobs = records.filter_map(|(_, value)| record::decode::<Option<Blob>>(value).unwrap());
        blobs.map(|blob| (blob.id, blob)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn has_local_ownership(&self) -> bool {
        self.keys.keys().any(|key| kind(key) == Some(b'h'))
    }

    pub fn values_of<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Writes {
        keys.into_iter().map(|key| (key.clone(), self.keys.get(key).cloned())).collect()
    }

    /// Becomes an earlier or an empty store, in which leases are still not given out twice.
    pub fn replace(&mut self, other: Self) -> Self {
        let last_lease = self.last_lease;
        self.announcer.notify_waiters();
        let announcer = self.announcer.clone();
        let next =
            Self { side: self.side, last_lease, life: self.life + 1, announcer, next_expiry: None, ..other };
        std::mem::replace(self, next)
    }

    /// Tells the watches of a change to a key, if it is a watched one.
    pub fn announce(&mut self, key: &Key) {
        if keys::is_watched(key) {
            self.news.push(key.clone());
            self.announcer.notify_waiters();
        }
    }

    /// Notes that a lease has been granted or revoked.
    pub fn note_leases_changed(&mut self) {
        self.next_expiry = None;
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        if self.next_expiry.is_some_and(|next| next > now) {
            return;
        }
        self.terms.retain(|_, (_, end)| *end > now);
        self.next_expiry = self.terms.values().map(|(_, end)| *end).min();
        let ended: Vec<_> = self.leased.extract_if(.., |_, lease| !self.terms.contains_key(lease)).collect();
        for (key, _) in ended {
            self.keys.remove(&key);
            self.announce(&key);
        }
    }
}
