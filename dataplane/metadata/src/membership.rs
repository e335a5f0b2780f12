//! A storage node's membership of the pool: a leased key, kept alive for as long as the node runs.
//!
//! Everything that a node owns, it owns under a [`MembershipId`]. Once the key has gone, others may take over, and
//! that id is never valid again. The node times its lease from when it sent the renewal, less a margin, so it has
//! stopped answering before anyone can see the key gone.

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

/// Names one unbroken membership of one node: when it began, which orders a node's restarts, and a random part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MembershipId(u64, u64);

impl MembershipId {
    pub(crate) fn key(self) -> Key {
        keys::with(&keys::with(keys::STORAGE_NODES, self.0), self.1)
    }
}

/// The present membership, and until when its lease is sure to be valid.
#[derive(Clone, Copy)]
struct Term {
    id: MembershipId,
    lease: Lease,
    until: Instant,
}

pub struct Membership {
    engine: Arc<dyn Engine>,
    report: Mutex<NodeReport>,
    term: Mutex<Option<Term>>,
    /// What the engine was last told. It is locked throughout a renewal.
    published: tokio::sync::Mutex<Option<NodeReport>>,
}

impl Membership {
    pub fn new(engine: Arc<dyn Engine>, report: NodeReport) -> Self {
        Self { engine, report: Mutex::new(report), term: Mutex::default(), published: Default::default() }
    }

    /// This node's id, while it is sure to be valid.
    pub fn current(&self) -> Result<MembershipId> {
        let term = self.term.lock().filter(|term| Instant::now() < term.until);
        term.map(|term| term.id)
            .ok_or_else(|| Error::Unavailable("this server has lost touch with the engine".into()))
    }

    /// Sets the drives that the next renewal publishes.
    pub fn set_drives(&self, drives: Vec<DriveReport>) {
        self.report.lock().drives = drives;
    }

    pub fn set_archive(&self, outcome: std::result::Result<(), String>) {
        self.report.lock().archive = Some(outcome);
    }

    /// Has the next renewal publish that shards are served over RDMA at this address.
    pub fn offer_rdma(&self, address: std::net::SocketAddr) {
        let NodeReport { data, rails, .. } = &mut *self.report.lock();
        for endpoint in rails.iter_mut().chain([data]).filter(|endpoint| endpoint.address == address) {
            endpoint.rdma = true;
        }
    }

    pub(crate) fn set_metadata_address(&self, address: std::net::SocketAddr) {
        self.report.lock().metadata = address;
    }

    /// Renews the lease, or joins under a new id if it has ended, and publishes the node's report if that has
    /// changed.
    pub async fn renew(&self) -> Result<()> {
        let mut published = self.published.lock().await;
        let old = *self.term.lock();
        let until = Instant::now() + TTL - MARGIN;
        let term = match old {
            Some(old) if self.engine.renew(old.lease).await? => Term { until, ..old },
            _ => {
                *self.term.lock() = None;
                *published = None;
                let made_us = millrace_core::clock::since_epoch().as_micros() as u64;
                Term {
                    id: MembershipId(made_us, fastrand::u64(..)),
                    lease: self.engine.grant(TTL).await?,
                    until,
                }
            }
        };

        let report = self.report.lock().clone();
        if published.as_ref() != Some(&report) {
            let mut batch = Batch { lease: Some(term.lease), ..Batch::default() };
            batch.put(term.id.key(), &report);
            // A commit that fails may still have been applied.
            *published = None;
            self.engine.commit(batch).await?;
            *published = Some(report);
        }
        *self.term.lock() = Some(term);
        Ok(())
    }

    /// Renews the membership for ever.
    pub async fn keep(self: Arc<Self>) {
        loop {
            let pause = match self.renew().await {
                Ok(()) => RENEW_INTERVAL,
                Err(error) => {
                    tracing::warn!(%error, "cannot renew this node's lease");
                    RENEW_INTERVAL / 4
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Lets others take over at once. `keep` must have stopped.
    pub async fn leave(&self) -> Result<()> {
        let Some(term) = self.term.lock().take() else { return Ok(()) };
        self.engine.revoke(term.lease).await
    }

    /// Whether this node is the pool's one manager. It becomes the manager if there is none.
    pub async fn is_manager(&self) -> Result<bool> {
        let Some(Term { id, lease, .. }) = *self.term.lock() else { return Ok(false) };
        if let Some(manager) = self.engine.get(keys::MANAGER).await? {
            return Ok(manager == record::stored(&id));
        }
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.guard(keys::MANAGER.to_vec(), None).put(keys::MANAGER.to_vec(), &id);
        self.engine.commit(batch).await
    }
}
