//! Locks by which one node at a time uses a disk that several may see.

use std::time::Duration;

use millrace_core::record;
use millrace_engine::{Batch, Key, decode};
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::keys;

/// Long enough for a node's daemon to restart, and for the engine to elect a leader.
const TTL: Duration = Duration::from_secs(60);

#[derive(PartialEq, Serialize, Deserialize)]
struct Holder {
    node: String,
    /// Tells a node's takings of one lock apart.
    token: u64,
}

pub struct DeviceLock {
    catalog: Catalog,
    key: Key,
    holder: Holder,
    lease: Lease,
}

/// Whose a lock is.
#[derive(Debug, PartialEq, Eq)]
pub enum Tenancy {
    Ours,
    /// This node has taken it again, and that is the one to keep.
    Superseded,
    Theirs {
        node: String,
    },
}

impl DeviceLock {
    /// The inner error is the other node that has it.
    pub async fn take(
        catalog: &Catalog,
        name: &str,
        node: &str,
    ) -> Result<std::result::Result<Self, String>> {
        let key = [keys::DEVICE_LOCKS, name.as_bytes()].concat();
        loop {
            let stored = catalog.engine.get(&key).await?;
            if let Some(other) = decode::<Holder>(stored.as_deref())?.filter(|holder| holder.node != node) {
                return Ok(Err(other.node));
            }
            let holder = Holder { node: node.into(), token: fastrand::u64(..) };
            let lease = catalog.engine.grant(TTL).await?;
            let mut batch = Batch { lease: Some(lease), ..Batch::default() };
            batch.guard(key.clone(), stored).put(key.clone(), &holder);
            if catalog.engine.commit(batch).await? {
                return Ok(Ok(Self { catalog: catalog.clone(), key, holder, lease }));
            }
        }
    }

    /// Keeps the lock, and takes it again if it has lapsed or the metadata has been replaced.
    pub async fn renew(&mut self) -> Result<Tenancy> {
        let engine = &self.catalog.engine;
        let is_leased = engine.renew(self.lease).await?;
        let found = engine.record::<Holder>(&self.key).await?;
        match &found {
            Some(holder) if holder.node != self.holder.node => {
                return Ok(Tenancy::Theirs { node: holder.node.clone() });
            }
            Some(holder) if *holder != self.holder => return Ok(Tenancy::Superseded),
            Some(_) if is_leased => return Ok(Tenancy::Ours),
            _ => {}
        }
        self.lease = engine.grant(TTL).await?;
        let mut batch = Batch { lease: Some(self.lease), ..Batch::default() };
        batch.guard(self.key.clone(), found.as_ref().map(record::stored)).put(self.key.clone(), &self.holder);
        match engine.commit(batch).await? {
            true => Ok(Tenancy::Ours),
            false => Err(Error::Unavailable("the disk's lock changed meanwhile".into())),
        }
    }

    /// One that cannot be released lapses.
    pub async fn release(self) {
        let _ = self.catalog.engine.revoke(self.lease).await;
    }
}
