//! What one reconciliation of a StorageCluster has found out, from which its status is planned.

use std::sync::Arc;

use millrace_protocol::{dataset::cache_report::CacheReport, view::PoolView};

use super::{fleet::Fleet, members::EtcdChoice};
use crate::kube::conditions::{Finding, Verdict};

/// The steps fill this in as they go, so that it is of use however early they stop.
#[derive(Default)]
pub struct Observed {
    /// The choice to record in the status.
    pub etcd: EtcdChoice,
    pub fleet: Fleet,
    /// The pool's own account of itself, if it answered.
    pub view: Option<Arc<PoolView>>,
    pub caches: Vec<CacheReport>,
    /// The first thing that was found to keep the pool from being Ready.
    pub obstacle: Option<Finding>,
    /// Why the objects of a pool that has served could not be applied.
    pub unapplied: Option<String>,
    /// Why a pod cannot be made or scheduled.
    pub unplaced: Option<Finding>,
    /// Why no further storage node may be drained or restarted.
    pub blocked_by: Option<String>,
    /// The nodes that are being removed, and still have something that the pool needs.
    pub leaving: Vec<String>,
    /// One of the nodes whose local tier is in use.
    pub tiered: Option<String>,
    /// Whether a rotation of the keys has been asked for and has not ended.
    pub is_rotating: bool,
    /// The condition `Erasing`, if the spec asks for it.
    pub erasing: Option<Verdict>,
    /// When the last lock on a snapshot or a revision ends.
    pub locked_until_s: Option<u64>,
}

impl Observed {
    /// Notes an obstacle, unless one was found earlier.
    pub fn obstruct(&mut self, obstacle: Finding) {
        self.obstacle.get_or_insert(obstacle);
    }
}
