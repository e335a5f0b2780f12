//! The metrics of an NVMe drive's own health log.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{path::Path, time::Duration};

use millrace_target::{drive::Drive, smart, smart::Health};
use millrace_telemetry::metrics::{Count, Counter, Gauge, Level, Scoped};

const READ_INTERVAL: Duration = Duration::from_secs(60);

static WEAR: Gauge<1> =
    Gauge::new("nvme_wear_ratio", "How much of its rated life an NVMe drive has used", ["drive"]);

static SPARE: Gauge<1> =
    Gauge::new("nvme_spare_ratio", "How much of its spare space an NVMe drive has left", ["drive"]);

static TEMPERATURE: Gauge<1> =
    Gauge::new("nvme_temperature_celsius", "An NVMe drive's temperature", ["drive"]);

static WARNINGS: Gauge<1> =
    Gauge::new("nvme_critical_warning", "An NVMe drive's critical warning bits; 0 is none", ["drive"]);

static MEDIA_ERRORS: Counter<1> =
    Counter::new("nvme_media_errors", "Errors that an NVMe drive could not correct", ["drive"]);

/// One drive's series, which are withdrawn when this is dropped.
struct Series {
    wear: Scoped<Level>,
    spare: Scoped<Level>,
    temperature: Scoped<Level>,
    warnings: Scoped<Level>,
    media_errors: Scoped<Count>,
}

impl Series {
    fn of(drive: &str) -> Self {
        Self {
            wear: WEAR.scoped([drive]),
            spare: SPARE.scoped([drive]),
            temperature: TEMPERATURE.scoped([drive]),
            warnings: WARNINGS.scoped([drive]),
            media_errors: MEDIA_ERRORS.scoped([drive]),
        }
    }

    fn set(&self, health: &Health) {
        self.wear.set(f64::from(health.used_percent) / 100.0);
        self.spare.set(f64::from(health.spare_percent) / 100.0);
        self.temperature.set(health.celsius);
        self.warnings.set(health.warnings.into());
        self.media_errors.inc_by(health.media_errors.saturating_sub(self.media_errors.get()));
    }
}

/// Keeps a drive's health metrics up to date. It returns at once if the drive is not on NVMe.
pub(super) async fn keep_measuring(host_root: &Path, path: &Path, drive: &Drive) {
    // A simulated drive has no folder.
    if drive.root().is_none() {
        return;
    }
    let Ok(usage) = drive.usage() else { return };

    let name = path.to_string_lossy();
    let mut series = None;
    loop {
        let host_root = host_root.to_owned();
        match tokio::task::spawn_blocking(move || smart::read(&host_root, usage.disk)).await {
            Ok(Ok(Some(health))) => series.get_or_insert_with(|| Series::of(&name)).set(&health),
            Ok(Err(error)) => tracing::debug!(drive = %name, %error, "cannot read its health log"),
            Ok(Ok(None)) | Err(_) => return,
        }
        tokio::time::sleep(READ_INTERVAL).await;
    }
}
