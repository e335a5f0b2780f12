//! The metrics of an NVMe drive's own health log.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{path::Path, time::Duration};

use millrace_target::{drive::Drive, smart};
use millrace_telemetry::metrics::{Counter, Gauge};

const DRIVE_INTERVAL: Duration = Duration::from_secs(60);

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

/// Returns at once if the drive is not on NVMe.
pub(crate) async fn watch_drive(host_root: &Path, path: &Path, drive: &Drive) {
    let Some(usage) = drive.root().and_then(|_| drive.backend().usage().ok()) else { return };
    let name = path.to_string_lossy();
    let mut held = None;
    loop {
        let host_root = host_root.to_owned();
        match tokio::task::spawn_blocking(move || smart::read(&host_root, usage.disk)).await {
            Ok(Ok(Some(health))) => {
                let ([wear, spare, temperature, warnings], errors) = held.get_or_insert_with(|| {
                    (
                        [&WEAR, &SPARE, &TEMPERATURE, &WARNINGS].map(|gauge| gauge.scoped([&name])),
                        MEDIA_ERRORS.scoped([&name]),
                    )
                });
                wear.set(f64::from(health.used_percent) / 100.0);
                spare.set(f64::from(health.spare_percent) / 100.0);
                temperature.set(health.celsius);
                warnings.set(health.warnings.into());
                errors.inc_by(health.media_errors.saturating_sub(errors.get()));
            }
            Ok(Err(error)) => tracing::debug!(drive = %name, %error, "cannot read its health log"),
            Ok(Ok(None)) | Err(_) => return,
        }
        tokio::time::sleep(DRIVE_INTERVAL).await;
    }
}
