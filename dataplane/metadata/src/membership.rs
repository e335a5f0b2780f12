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
    picture::Picture,
    view::{DriveReport, Moving, NodeReport},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{keys, mirror::Mirror};

const TTL: Duration = Duration::from_secs(6);
const MARGIN: Duration = Duration::from_secs(1);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// Every process hears of each report. So those that only bring figures up to date are paced, and a pool of any size
/// makes at most this many a second.
const ROUTINE_REPORTS_PER_SECOND: u32 = 16;

/// Names one unbroken membership of one node: when it began, which orders a node's restarts, and a random part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MembershipId(u64, u64);

impl MembershipId {
    pub(crate) fn of_key(key: &[u8]) -> Option<Self> {
        let ([began, random], []) = key.strip_prefix(keys::STORAGE_NODES)?.as_chunks() else { return None };
        Some(Self(u64::from_be_bytes(*began), u64::from_be_bytes(*random)))
    }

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

/// Which changes to a node's report are published.
#[derive(Clone, Copy)]
enum Detail {
    Outline,
    Figures,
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

    pub fn set_moving(&self, moving: Moving) {
        self.report.lock().moving = Some(moving);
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
        self.renew_with(Detail::Figures).await
    }

    async fn renew_with(&self, detail: Detail) -> Result<()> {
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
        let is_known = |known: &NodeReport| match detail {
            Detail::Figures => *known == report,
            Detail::Outline => known.outline() == report.outline(),
        };
        if !published.as_ref().is_some_and(is_known) {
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
    pub async fn keep(self: Arc<Self>, mirror: Arc<Mirror>) {
        let mut round = fastrand::u32(..1 << 16);
        loop {
            round = round.wrapping_add(1);
            let nodes = mirror.read(|picture| Ok(picture.node_count() as u32)).unwrap_or(0);
            let is_turn = round.is_multiple_of(nodes.div_ceil(ROUTINE_REPORTS_PER_SECOND).max(1));
            let pause = match self.renew_with(if is_turn { Detail::Figures } else { Detail::Outline }).await {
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

    /// Returns once this node is the pool's one manager. It stands whenever there is none.
    pub async fn until_elected(&self, mirror: &Mirror) {
        loop {
            let standing = |picture: &Picture| match picture.get(keys::MANAGER) {
                None => Some(Some(picture.node_count() as u64)),
                Some(manager) => self.is_named_by(&manager).then_some(None),
            };
            let Some(rivals) = mirror.until(standing).await else { return };
            // The nodes of a large pool do not all stand at once.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..=20 * rivals))).await;
            let is_vacant = mirror.read(|picture| Ok(picture.get(keys::MANAGER).is_none())) == Ok(true);
            if is_vacant && !(self.stand().await.is_ok() && mirror.make_current().await.is_ok()) {
                tokio::time::sleep(RENEW_INTERVAL).await;
            }
        }
    }

    /// Returns once this node is seen not to be the manager. An engine that does not answer deposes nobody.
    pub async fn until_deposed(&self, mirror: &Mirror) {
        mirror.until(|picture| (!self.is_manager_in(picture)).then_some(())).await;
    }

    pub fn is_manager_in(&self, picture: &Picture) -> bool {
        picture.get(keys::MANAGER).is_some_and(|id| self.is_named_by(&id))
    }

    fn is_named_by(&self, value: &[u8]) -> bool {
        self.term.lock().is_some_and(|term| record::stored(&term.id) == value)
    }

    async fn stand(&self) -> Result<()> {
        let Term { id, lease, .. } =
            (*self.term.lock()).ok_or_else(|| Error::Unavailable("no lease".into()))?;
        let mut batch = Batch { lease: Some(lease), ..Batch::default() };
        batch.guard(keys::MANAGER.to_vec(), None).put(keys::MANAGER.to_vec(), &id);
        self.engine.commit(batch).await.map(drop)
    }
}
