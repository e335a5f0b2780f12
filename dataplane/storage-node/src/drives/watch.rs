//! What runs for each drive that is in service: its probes, its maintenance, its backup and its health metrics.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use millrace_core::ids::TargetId;
use millrace_protocol::view::{Activity, DriveState};
use millrace_target::drive::Drive;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Drives, health};
use crate::{
    backup::{logger::Logger, witness::Vouching},
    config::Opened,
    maintenance::Maintenance,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A drive is reported as hung while a probe has taken longer than this.
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
const SLOW_PROBE: Duration = Duration::from_millis(500);
/// A drive is reported as slow while this many probes in a row have been slow.
const SLOW_PROBES_IN_A_ROW: u32 = 3;
/// How long a drive counts as busy after a client's request.
const BUSY_FOR: Duration = Duration::from_secs(3);

impl Drives {
    /// Does all of one drive's background work. It never returns.
    pub(super) async fn run_drive(
        self: Arc<Self>,
        path: PathBuf,
        target: TargetId,
        opened: Opened,
        vouching: Vouching,
        activity: Activity,
    ) {
        let Opened { drive, files } = opened;
        let activity = Arc::new(Mutex::new(activity));
        let maintain = async {
            let client = self.client.wait().await;
            let maintenance = Maintenance {
                drive: drive.clone(),
                files: files.clone(),
                target,
                pool: self.pool,
                catalog: self.catalog.clone(),
                client: client.clone(),
                timing: self.timing,
                activity: activity.clone(),
            };
            let logger = Logger {
                catalog: self.catalog.clone(),
                client: client.clone(),
                pool: self.pool,
                target,
                drive: drive.clone(),
                files,
                vouching,
                activity: activity.clone(),
            };
            tokio::join!(maintenance.run(), logger.run())
        };
        tokio::join!(
            self.keep_probing(&path, target, &drive, &activity),
            maintain,
            health::keep_measuring(&self.sources.host_root, &path, &drive)
        );
    }

    /// Probes the drive, and publishes its state together with the `activity` of its other tasks.
    async fn keep_probing(&self, path: &Path, target: TargetId, drive: &Drive, activity: &Mutex<Activity>) {
        let mut slow_probes = 0;
        let mut busy_until = Instant::now();
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let began = Instant::now();
            let mut probe = std::pin::pin!(drive.probe());
            let outcome = tokio::time::timeout(PROBE_TIMEOUT, &mut probe).await;

            slow_probes = if began.elapsed() > SLOW_PROBE { slow_probes + 1 } else { 0 };
            if drive.client_requests.swap(0, Ordering::Relaxed) > 0 {
                busy_until = Instant::now() + BUSY_FOR;
            }
            let activity = Activity {
                is_busy: Instant::now() < busy_until,
                is_slow: slow_probes >= SLOW_PROBES_IN_A_ROW,
                ..activity.lock().clone()
            };

            match outcome {
                Ok(Ok(usage)) => self.publish_up(path, target, usage, activity),
                Ok(Err(error)) => self.publish(path, DriveState::Failed { reason: error.to_string() }),
                Err(_) => {
                    tracing::warn!(drive = %path.display(), "it does not answer");
                    self.publish(path, DriveState::Hung { target });
                    // Further probes would only pile up behind this one.
                    let _ = probe.await;
                }
            }
        }
    }
}
