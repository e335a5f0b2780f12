//! Carrying a process's leases over to the destination.
//!
//! The mover copies the leased keys under leases of its own, which last as long as any holder can still trust its old
//! one. When a holder next uses its lease, it gets a new one and takes its keys back, if they are still there.

use std::{collections::BTreeMap, time::Duration};

use millrace_protocol::{error::Result, lease::Lease};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Batch, Engine, Writes};

/// A lease that has not been renewed here for this many of its lengths is forgotten.
const LENGTHS_REMEMBERED: u32 = 4;

#[derive(Clone)]
struct Held {
    ttl: Duration,
    renewed: Instant,
    keys: Writes,
    /// The lease that stands for it in the destination, and whether that is known to have the keys.
    successor: Option<(Lease, bool)>,
}

/// The leases that the origin has granted to this process.
#[derive(Default)]
pub(super) struct Leases {
    held: Mutex<BTreeMap<i64, Held>>,
    carrying: tokio::sync::Mutex<()>,
}

impl Leases {
    pub fn note_grant(&self, lease: Lease, ttl: Duration) {
        let mut held = self.held.lock();
        held.retain(|_, held| held.renewed.elapsed() < held.ttl * LENGTHS_REMEMBERED);
        held.insert(lease.0, Held { ttl, renewed: Instant::now(), keys: Writes::new(), successor: None });
    }

    pub fn note_renewal(&self, lease: Lease, is_alive: bool) {
        if is_alive {
            self.update(lease, |held| held.renewed = Instant::now());
        } else {
            self.held.lock().remove(&lease.0);
        }
    }

    pub fn note_writes(&self, batch: &Batch) {
        if let Some(lease) = batch.lease {
            self.update(lease, |held| held.keys.extend(batch.writes.clone()));
        }
    }

    fn update(&self, lease: Lease, change: impl FnOnce(&mut Held)) {
        self.held.lock().get_mut(&lease.0).map(change);
    }

    /// The lease to use in the destination, or `None` if this one has ended. One that the origin did not grant to this
    /// process stands for itself.
    pub async fn carry(&self, destination: &dyn Engine, lease: Lease) -> Result<Option<Lease>> {
        if !self.held.lock().contains_key(&lease.0) {
            return Ok(Some(lease));
        }
        let _turn = self.carrying.lock().await;
        let Some(held) = self.held.lock().get(&lease.0).cloned() else { return Ok(None) };
        let successor = match held.successor {
            Some((successor, true)) => return Ok(Some(successor)),
            Some((successor, false)) if destination.renew(successor).await? => successor,
            _ => destination.grant(held.ttl).await?,
        };
        self.update(lease, |held| held.successor = Some((successor, false)));

        let batch =
            Batch { guards: Vec::from_iter(held.keys.clone()), writes: held.keys, lease: Some(successor) };
        if batch.writes.is_empty() || !destination.commit(batch).await? {
            self.note_renewal(lease, false);
            return Ok(None);
        }
        self.update(lease, |held| held.successor = Some((successor, true)));
        Ok(Some(successor))
    }
}
