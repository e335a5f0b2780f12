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
    Gauge::new("pool_moves", "Places in groups that are moving to other drives", ["purpose"]);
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

/// `None` withdraws them.
pub fn pool(view: Option<&PoolView>) {
    let known = view.and_then(|view| Some((view, view.map.groups.first()?.protection)));
    let view = known.map(|(view, _)| view);
    let set = |gauge: &Gauge<0>, value: &dyn Fn(&PoolView) -> f64| {
        gauge.replace(view.map(|view| ([], value(view))))
    };
    set(&CAN_LOSE, &|view| view.can_lose().unwrap_or(0).into());
    set(&WRITABLE, &|view| view.unwritable().is_none().into());
    set(&STALLED, &|view| view.is_stalled().into());
    set(&BACKUP, &|view| view.backup().map_or(0, |stamp| stamp.unix_s) as f64);
    set(&BACKUP_CURRENT, &|view| view.is_backup_current().into());
    set(&COPIED, &|view| match view.copied() {
        (_, 0) => 1.0,
        (done, all) => done.min(all) as f64 / all as f64,
    });
    USABLE.replace(known.map(|(view, protection)| ([], protection.usable(view.raw_bytes().0) as f64)));
    FREE.replace(known.map(|(view, protection)| ([], protection.usable(view.raw_bytes().1) as f64)));
    TRASH.replace(known.map(|(view, protection)| ([], protection.usable(view.notices.trash_bytes) as f64)));
    HEALTH.replace(view.map(PoolView::health).into_iter().flat_map(|now| {
        [Health::Healthy, Health::Degraded, Health::Unavailable]
            .map(|health| ([health.to_string()], (health == now).into()))
    }));
    MOVES.replace(view.into_iter().flat_map(|view| {
        [Purpose::Rebuild, Purpose::Spread, Purpose::Drain, Purpose::Balance].map(|purpose| {
            let moves = view.map.groups.iter().flat_map(|group| &group.moves);
            ([format!("{purpose:?}")], moves.filter(|step| step.purpose == purpose).count() as f64)
        })
    }));
    let drives = view
        .into_iter()
        .flat_map(PoolView::drives)
        .filter(|drive| !matches!(drive.state, Standing::Up | Standing::Refused));
    TROUBLED.replace(drives.map(|drive| ([drive.node, drive.path, format!("{:?}", drive.state)], 1.0)));
}

pub fn volumes(volumes: &[VolumeInfo]) {
    let volumes = volumes.iter().filter(|VolumeInfo { volume, .. }| !volume.is_snapshot());
    let set = |gauge: &Gauge<1>, value: fn(&Usage) -> Option<u64>| {
        gauge.replace(volumes.clone().filter_map(|VolumeInfo { volume, usage }| {
            Some(([volume.spec.name.clone()], value(usage)? as f64))
        }))
    };
    set(&USED, |usage| Some(usage.stored_bytes));
    set(&QUOTA, |usage| usage.quota_bytes);
    set(&INODES, |usage| Some(usage.inodes));
}
