//! The metrics of the pool as a whole. Only the manager has them, and only while it can read metadata.

use millrace_core::pool_map::Purpose;
use millrace_protocol::{
    report::Standing,
    view::{Health, PoolView},
    volume::{Usage, VolumeInfo},
};
use millrace_telemetry::metrics::Gauge;

static HEALTH: Gauge<1> = Gauge::new(
    "pool_health",
    "1 for the pool's health, of Healthy, Degraded and Unavailable, and 0 for the others",
    ["health"],
);
static CAN_LOSE: Gauge<0> =
    Gauge::new("pool_can_lose", "How many more failure domains can go with no loss of data", []);
static WRITABLE: Gauge<0> =
    Gauge::new("pool_writable", "1 while the pool takes writes, and 0 while they would fail", []);
static TRASH: Gauge<0> =
    Gauge::new("pool_trash_bytes", "About what the trash holds, after parity; it counts as free", []);
static USABLE: Gauge<0> =
    Gauge::new("pool_usable_bytes", "What the drives that are up hold after parity", []);
static FREE: Gauge<0> = Gauge::new("pool_free_bytes", "What can still be written, after parity", []);
static TROUBLED: Gauge<3> = Gauge::new(
    "pool_troubled_drive",
    "1 for each of the pool's drives that is not simply up",
    ["drive_node", "drive", "state"],
);
static MOVES: Gauge<1> =
    Gauge::new("pool_moves", "Positions in groups that are moving to other drives", ["purpose"]);
static COPIED: Gauge<0> =
    Gauge::new("pool_moves_done_ratio", "How much of the moves under way has been copied", []);
static STALLED: Gauge<0> =
    Gauge::new("pool_repair_stalled", "1 while shards should be rebuilt or moved, and none can be", []);
static BACKUP: Gauge<0> = Gauge::new(
    "pool_backup_time_seconds",
    "When metadata was last backed up on all the drives that should have it, or 0",
    [],
);
static BACKUP_CURRENT: Gauge<0> = Gauge::new(
    "pool_backup_current",
    "1 while every drive that should have a backup of metadata is logging its changes",
    [],
);
static USED: Gauge<1> = Gauge::new("volume_used_bytes", "The bytes in a volume's files", ["volume"]);
static QUOTA: Gauge<1> = Gauge::new("volume_quota_bytes", "A volume's size", ["volume"]);
static INODES: Gauge<1> = Gauge::new("volume_inodes", "A volume's files and folders", ["volume"]);
static PARTS: Gauge<1> =
    Gauge::new("volume_parts", "Among how many metadata servers a volume is split", ["volume"]);

/// Withdraws every gauge, when this node is no longer the manager.
pub(super) fn withdraw() {
    set_pool(None);
    set_volumes(&[]);
}

/// Sets the pool's gauges. They are withdrawn if there is no view, or if the pool has no group yet.
pub(super) fn set_pool(view: Option<&PoolView>) {
    let view = view.filter(|view| !view.map.groups.is_empty());

    set(&CAN_LOSE, view, |view| view.can_lose().unwrap_or(0).into());
    set(&WRITABLE, view, |view| view.unwritable().is_none().into());
    set(&STALLED, view, |view| view.is_stalled().into());
    set(&BACKUP, view, |view| view.backup().map_or(0, |stamp| stamp.unix_s) as f64);
    set(&BACKUP_CURRENT, view, |view| view.is_backup_current().into());
    set(&COPIED, view, copied_ratio);
    set(&USABLE, view, |view| after_parity(view, view.raw_room().total_bytes));
    set(&FREE, view, |view| after_parity(view, view.raw_room().free_bytes));
    set(&TRASH, view, |view| after_parity(view, view.notices.trash_bytes));

    HEALTH.replace(view.map(health_series).unwrap_or_default());
    MOVES.replace(view.map(move_series).unwrap_or_default());
    TROUBLED.replace(view.map(troubled_drive_series).unwrap_or_default());
}

fn set(gauge: &Gauge<0>, view: Option<&PoolView>, value: fn(&PoolView) -> f64) {
    gauge.replace(view.map(|view| ([], value(view))));
}

fn copied_ratio(view: &PoolView) -> f64 {
    let (done, all) = view.copied();
    if all == 0 { 1.0 } else { done.min(all) as f64 / all as f64 }
}

/// What `raw_bytes` of drives come to in files, at the protection of the pool's first group.
fn after_parity(view: &PoolView, raw_bytes: u64) -> f64 {
    view.map.groups.first().map_or(0, |group| group.protection.usable(raw_bytes)) as f64
}

/// The labels and the value of each series of a gauge.
type Series<const LABELS: usize> = Vec<([String; LABELS], f64)>;

fn health_series(view: &PoolView) -> Series<1> {
    let current = view.health();
    let all = [Health::Healthy, Health::Degraded, Health::Unavailable];
    all.into_iter().map(|health| ([health.to_string()], (health == current).into())).collect()
}

fn move_series(view: &PoolView) -> Series<1> {
    let count = |purpose: Purpose| {
        let moves = view.map.groups.iter().flat_map(|group| &group.moves);
        moves.filter(|step| step.purpose == purpose).count() as f64
    };
    let all = [Purpose::Rebuild, Purpose::Spread, Purpose::Drain, Purpose::Balance];
    all.into_iter().map(|purpose| ([format!("{purpose:?}")], count(purpose))).collect()
}

fn troubled_drive_series(view: &PoolView) -> Series<3> {
    let troubled =
        view.drives().into_iter().filter(|drive| !matches!(drive.state, Standing::Up | Standing::Refused));
    troubled.map(|drive| ([drive.node, drive.path, format!("{:?}", drive.state)], 1.0)).collect()
}

/// Sets the gauges of these volumes, and withdraws those of all others.
pub(super) fn set_volumes(volumes: &[VolumeInfo]) {
    USED.replace(volume_series(volumes, |usage| Some(usage.stored_bytes)));
    QUOTA.replace(volume_series(volumes, |usage| usage.quota_bytes));
    INODES.replace(volume_series(volumes, |usage| Some(usage.inodes)));
    let parts = |info: &VolumeInfo| ([info.volume.spec.name.clone()], info.volume.division.parts.into());
    PARTS.replace(volumes.iter().map(parts).collect::<Series<1>>());
}

fn volume_series(volumes: &[VolumeInfo], value: fn(&Usage) -> Option<u64>) -> Series<1> {
    volumes
        .iter()
        .filter_map(|info| Some(([info.volume.spec.name.clone()], value(&info.usage)? as f64)))
        .collect()
}
