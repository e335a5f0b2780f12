//! A storage node's standing in the pool: a leased key, kept alive for as long as the node runs.
//!
//! Everything that a node owns, it owns as a member id. Once the key has gone, others may take over, and
//! that id is never valid again. The node times its lease from when it sent the renewal, less a margin,
//! so it has stopped answering before anyone can see the key gone.

use std::{sync::Arc, time::Duration};

use millrace_core::record;
use millrace_engine::{Batch, Engine, Key};
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
    view::{DriveReport, NodeReport},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::keys;

const TTL: Duration = Duration::from_secs(6);
const MARGIN: Duration = Duration::from_secs(1);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);

/// When it was made, which orders a node's restarts, and a random part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberId(u64, u64);

impl MemberId {
    pub(crate) fn key(self) -> Key {
        keys::with(&keys::with(keys::MEMBERS, self.0), self.1)
    }
}

#[derive(Clone, Copy)]
struct Standing {
    id: MemberId,
    lease: Lease,
    until: Instant,
}

pub struct Membership {
    engine: Arc<dyn Engine>,
    member: Mutex<NodeReport>,
    standing: Mutex<Option<Standing>>,
    /// What the engine was last told. Held while renewing.
    published: tokio::sync::Mutex<Option<NodeReport>>,
}

impl Membership {
    pub fn new(engine: Arc<dyn Engine>, member: NodeReport) -> Self {
        Self { engine, member: Mutex::new(member), standing: Mutex::default(), published: Default::default() }
    }

    /// This node's id, while it is sure to be valid.
    pub fn current(&self) -> Result<MemberId> {
        let standing = self.standing.lock().filter(|standing| Instant::now() < standing.until);
        standing
            .map(|standing| standing.id)
            .ok_or_else(|| Error::Unavailable("this server has lost touch with the engine".into()))
    }

    /// Published with the next renewal.
    pub fn set_drives(&self, drives: Vec<DriveReport>) {
        self.member.lock().drives = drives;
    }

    pub fn set_archive(&self, outcome: std::result::Result<(), String>) {
        self.member.lock().archive = Some(outcome);
    }

    pub(crate) fn set_metadata_address(&self, address: std::net::SocketAddr) {
        self.member.lock().metadata = address;
    }

    pub async fn renew(&self) -> Result<()> {
        let mut published = self.published.lock().await;
        let old = *self.standing.lock();
        let until = Instant::now() + TTL - MARGIN;
        let standing = match old {
            Some(old) if self.engine.renew(old.lease).await? => Standing { until, ..old },
            _ => {
                *self.standing.lock() = None;
                *published = None;
                let made_us = millrace_core::clock::since_epoch().as_micros() as u64;
                Standing {
                    id: MemberId(made_us, fastrand::u64(..)),
                    lease: self.engine.grant(TTL).await?,
                    until,
                }
            }
        };
        let member = self.member.lock().clone();
        if published.as_ref() != Some(&member) {
            let mut batch = Batch { lease: Some(standing.lease), ..Batch::default() };
            batch.put(standing.id.key(), &member);
            // A commit that fails may still have been applied.
            *published = None;
            self.engine.commit(batch).await?;
            *published = Some(member);
        }
        *self.standing.lock() = Some(standing);
        Ok(())
    }

    pub async fn keep(self: Arc<Self>) {
        loop {
            let outcome = self
                .renew()
                .await
                .inspect_err(|error| tracing::warn!(%error, "cannot renew this node's lease"));
            tokio::time::sleep(if outcome.is_ok() { RENEW_INTERVAL } else { RENEW_INTERVAL / 4 }).await;
        }
    }

    /// Lets others take over at once. `keep` must have stopped.
    pub async fn leave(&self) -> Result<()> {
        let Some(standing) = self.standing.lock().take() else { return Ok(()) };
        self.engine.revoke(standing.lease).await
    }

    /// Whether this node is the pool's one manager; it takes the post if that is free.
    pub async fn is_manager(&self) -> Result<bool> {
        let Some(Standing { id, lease, .. }) = *self.standing.lock() else { return Ok(false) };
        if let Some(holder) = self.engine.get(keys::MANAGER).await? {
            return Ok(holder == record::stored(&id));
        }
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.guard(keys::MANAGER.to_vec(), None).put(keys::MANAGER.to_vec(), &id);
        self.engine.commit(batch).await
    }
}
