//! A storage node's drives: finding them, admitting them to the pool, and watching them.
//!
//! [`scan`] opens what the sources name. [`admit`] compares each opened drive with the metadata, and puts it in
//! service. [`watch`] then probes the drive, and runs its maintenance and its backup. Each step publishes the drive's
//! state in the node's report, from which the rest of the pool learns it.
//!
//! A drive that fails, hangs or is refused never stops the node's other drives. The one exception is a drive that has
//! served later metadata than the engine has, which halts the whole pool.

mod admit;
mod health;
mod scan;
pub(crate) mod shared_disks;
mod watch;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use millrace_client::pool::PoolClient;
use millrace_core::ids::{DriveId, PoolId, TargetId};
use millrace_metadata::{catalog::Catalog, membership::Membership};
use millrace_protocol::view::{Activity, DriveReport, DriveState};
use millrace_target::{backend::Usage, server::Server};
use millrace_telemetry::metrics::Gauge;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;

use crate::config::{Config, Domain, Sources, Timing};

static DRIVES: Gauge<1> = Gauge::new("storage_drives", "This node's drives", ["state"]);

/// What the tasks of a node's drives share.
pub(crate) struct Drives {
    sources: Sources,
    node: String,
    domain: Domain,
    pool: PoolId,
    catalog: Catalog,
    server: Arc<Server>,
    membership: Arc<Membership>,
    timing: Timing,
    /// The node's own client, which can be made only once the node is serving.
    client: SetOnce<Arc<PoolClient>>,
    /// The state of every drive that has been tried, by its path on the host.
    states: Mutex<BTreeMap<PathBuf, DriveState>>,
}

/// A drive that has been admitted. Dropping this stops the drive's watch, maintenance and backup.
pub(crate) struct OpenDrive {
    id: DriveId,
    _task: AbortOnDropHandle<()>,
}

/// The admitted drives, by their paths on the host. Their tasks own [`Drives`], so this is kept apart from it.
pub(crate) type OpenDrives = BTreeMap<PathBuf, OpenDrive>;

impl Drives {
    pub fn new(
        config: &Config,
        pool: PoolId,
        catalog: Catalog,
        server: Arc<Server>,
        membership: Arc<Membership>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sources: config.sources.clone(),
            node: config.node.clone(),
            domain: config.domain.clone(),
            pool,
            catalog,
            server,
            membership,
            timing: config.timing,
            client: SetOnce::new(),
            states: Mutex::default(),
        })
    }

    /// Provides the client for which each drive's maintenance and backup wait.
    pub fn start_maintenance(&self, client: Arc<PoolClient>) {
        let _ = self.client.set(client);
    }

    fn is_up(&self, path: &Path) -> bool {
        matches!(self.states.lock().get(path), Some(DriveState::Up { .. }))
    }

    fn publish_up(&self, path: &Path, target: TargetId, usage: Usage, activity: Activity) {
        let Usage { disk, capacity_bytes, free_bytes } = usage;
        self.publish(path, DriveState::Up { target, disk, capacity_bytes, free_bytes, activity });
    }

    /// Records a drive's state, in the metrics and in the node's report.
    fn publish(&self, path: &Path, state: DriveState) {
        let mut states = self.states.lock();
        if let DriveState::Failed { reason } | DriveState::Refused { reason, .. } = &state
            && states.get(path) != Some(&state)
        {
            tracing::warn!(drive = %path.display(), "not in use: {reason}");
        }
        states.insert(path.into(), state);

        for label in ["up", "failed", "refused"] {
            let count = states.values().filter(|state| metric_label(state) == label).count();
            DRIVES.with([label]).set(count as f64);
        }

        let reports = states
            .iter()
            .map(|(path, state)| DriveReport { path: path.display().to_string(), state: state.clone() });
        self.membership.set_drives(reports.collect());
    }
}

fn metric_label(state: &DriveState) -> &'static str {
    match state {
        DriveState::Up { .. } => "up",
        DriveState::Failed { .. } | DriveState::Hung { .. } => "failed",
        DriveState::Refused { .. } => "refused",
    }
}
