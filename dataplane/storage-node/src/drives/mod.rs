//! A storage node's drives: finding them, admitting them to the pool, and watching them.
#![cfg_attr(
    not(test),
    expect(clippy::disallowed_methods, reason = "the simulation has no real device to look for")
)]

mod health;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::{
    ids::{DriveId, PoolId, TargetId},
    pool_map::PoolMap,
};
use millrace_metadata::{catalog::Catalog, membership::Membership};
use millrace_protocol::{
    error::Error,
    view::{Activity, DriveReport, DriveState},
};
use millrace_target::{
    backend::Usage, drive::Drive, enrol, folder::RestoredLater, select::beneath, server::Server,
};
use millrace_telemetry::metrics::Gauge;
use parking_lot::Mutex;
use tokio::{sync::SetOnce, task::spawn_blocking, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    backup,
    backup::{
        files::Root,
        logger::Logger,
        witness::{OLD_METADATA, Vouching},
    },
    config::{Domain, Opened, Sources, Timing},
    maintenance::Maintenance,
    shared_disks,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
/// A drive is slow while this many probes in a row have taken this long.
const SLOW_PROBES: (u32, Duration) = (3, Duration::from_millis(500));
const BUSY_FOR: Duration = Duration::from_secs(3);
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
/// A drive that hangs as it is opened must not keep the others from serving.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);

static DRIVES: Gauge<1> = Gauge::new("storage_drives", "This node's drives", ["state"]);

pub(crate) struct Drives {
    pub sources: Sources,
    pub node: String,
    pub domain: Domain,
    pub pool: PoolId,
    pub catalog: Catalog,
    pub server: Arc<Server>,
    pub membership: Arc<Membership>,
    pub timing: Timing,
    /// The node's own client, which can be made only once the node is serving.
    pub client: SetOnce<Arc<PoolClient>>,
    pub states: Mutex<BTreeMap<PathBuf, DriveState>>,
}

fn up(target: TargetId, Usage { disk, capacity_bytes, free_bytes }: Usage, activity: Activity) -> DriveState {
    DriveState::Up { target, disk, capacity_bytes, free_bytes, activity }
}

/// The drives that have been opened, each with the task that watches and keeps it.
pub(crate) type Watched = BTreeMap<PathBuf, (DriveId, AbortOnDropHandle<()>)>;

impl Drives {
    fn set(&self, path: &Path, state: DriveState) {
        let mut states = self.states.lock();
        if let DriveState::Failed { reason } | DriveState::Refused { reason } = &state
            && states.get(path) != Some(&state)
        {
            tracing::warn!(drive = %path.display(), "not in use: {reason}");
        }
        states.insert(path.into(), state);
        let count = |wanted: fn(&&DriveState) -> bool| states.values().filter(wanted).count() as f64;
        DRIVES.with(["up"]).set(count(|state| matches!(state, DriveState::Up { .. })));
        DRIVES
            .with(["failed"])
            .set(count(|state| matches!(state, DriveState::Failed { .. } | DriveState::Hung { .. })));
        DRIVES.with(["refused"]).set(count(|state| matches!(state, DriveState::Refused { .. })));
        let report = |(path, state): (&PathBuf, &DriveState)| DriveReport {
            path: path.display().to_string(),
            state: state.clone(),
        };
        self.membership.set_drives(states.iter().map(report).collect());
    }

    /// Tries every drive that the sources name and that is not in service yet.
    pub async fn scan(self: &Arc<Self>, watched: &mut Watched) -> Result<()> {
        type Open = Box<dyn FnOnce() -> io::Result<Drive> + Send>;
        let Sources { devices, mount_root, folders, labelled_folders, host_root } = self.sources.clone();
        let pool = self.pool;
        if devices.is_empty() && folders.is_empty() && labelled_folders.is_empty() {
            return Ok(());
        }
        let mut candidates: Vec<(PathBuf, Open)> = Vec::new();
        // A folder that was a drive and is now empty is more likely an unmounted disk than a new one.
        let known = self.catalog.map().await?.targets;
        let (labelled_folders, folders): (Vec<_>, Vec<_>) =
            folders.into_iter().chain(labelled_folders).partition(|path| {
                self.sources.labelled_folders.contains(path)
                    || known.iter().any(|target| target.node == self.node && Path::new(&target.path) == path)
            });
        for path in folders {
            let root = beneath(&host_root, &path);
            candidates.push((path, Box::new(move || enrol::folder(&root, pool))));
        }
        for path in &labelled_folders {
            let root = beneath(&host_root, path);
            candidates.push((path.clone(), Box::new(move || Drive::open(&root, pool))));
        }
        for device in spawn_blocking(move || devices.find(&host_root)).await? {
            if matches!(self.states.lock().get(&device.path), Some(DriveState::Up { .. })) {
                continue;
            }
            let reserve = async {
                shared_disks::format_in_turn(&self.catalog, &self.node, &device, pool).await?;
                shared_disks::reserve(&self.catalog, &self.node, &device).await
            };
            let reserved = tokio::time::timeout(OPEN_TIMEOUT, reserve).await;
            let path = device.path.clone();
            let mount_root = mount_root.clone();
            let open = move || {
                reserved??;
                enrol::folder(&enrol::device(&device, pool, &mount_root)?, pool)
            };
            candidates.push((path, Box::new(open)));
        }
        // A failed drive stays locked, so opening its path succeeds only if something else is there now.
        candidates.retain(|(path, _)| !matches!(self.states.lock().get(path), Some(DriveState::Up { .. })));
        let deadline = Instant::now() + OPEN_TIMEOUT;
        let opening: Vec<_> =
            candidates.into_iter().map(|(path, open)| (path, spawn_blocking(open))).collect();
        for (path, task) in opening {
            let open = async {
                let drive = task.await??;
                let root = drive.root().ok_or_else(|| io::Error::other("it has no folder"))?;
                let files = Arc::new(Root(root.into()));
                Ok((drive.probe().await?, Opened { drive: Arc::new(drive), files }))
            };
            match tokio::time::timeout_at(deadline, open)
                .await
                .unwrap_or_else(|_| Err(io::Error::other("it does not answer")))
            {
                Ok((usage, opened)) => self.serve(watched, path, opened, usage).await?,
                Err(error) if error.get_ref().is_some_and(|cause| cause.is::<RestoredLater>()) => {
                    return self.halt().await;
                }
                Err(_) if watched.contains_key(&path) => {}
                Err(error) if labelled_folders.contains(&path) => {
                    self.set(&path, DriveState::Failed { reason: error.to_string() })
                }
                Err(error) => self.set(&path, DriveState::Refused { reason: error.to_string() }),
            }
        }
        Ok(())
    }

    async fn halt(&self) -> Result<()> {
        self.catalog.halt(self.pool, OLD_METADATA).await?;
        Err(Error::Unavailable(OLD_METADATA.into()).into())
    }

    pub async fn serve(
        self: &Arc<Self>,
        watched: &mut Watched,
        path: PathBuf,
        opened: Opened,
        usage: Usage,
    ) -> Result<()> {
        let Opened { drive, files } = &opened;
        let twin = watched
            .iter()
            .find(|(other, (id, _))| *id == drive.id() && **other != path)
            .map(|(other, _)| other.clone());
        if let Some(twin) = twin {
            if matches!(self.states.lock().get(&twin), Some(DriveState::Up { .. })) {
                let reason = format!("it is a copy of {}", twin.display());
                self.set(&path, DriveState::Refused { reason });
                return Ok(());
            }
            watched.remove(&twin);
            self.states.lock().remove(&twin);
        }
        let domain = match &self.domain {
            Domain::Named(domain) => domain.clone(),
            Domain::EachDrive => drive.id().to_string(),
        };
        let saved = backup::saved_map(&**files).await.ok();
        let admit = |map: &mut PoolMap| {
            if map.pool != self.pool {
                return Err(Error::Conflict("the engine now holds another pool".into()));
            }
            if saved.as_ref().is_some_and(|saved| map.predates(saved)) {
                return Ok(None);
            }
            map.epoch += u64::from(map.targets.iter().any(|target| target.drive == drive.id()));
            Ok(Some((
                map.admit(drive.id(), (&self.node, &path.to_string_lossy()), &domain, usage.capacity_bytes),
                map.clone(),
            )))
        };
        let Some((target, map)) = self.catalog.update_map(admit).await? else {
            return self.halt().await;
        };
        let vouching = Vouching::admit(self.catalog.clone(), self.pool, target, files.clone()).await?;
        // A full drive must still serve, and its keeper tries again.
        if let Err(error) = backup::save_map(&**files, &map).await {
            tracing::warn!(drive = %path.display(), %error, "cannot save the pool map");
        }
        tracing::info!(drive = %path.display(), %target, "serving a drive");
        watched.remove(&path);
        self.server.add(drive.clone(), &path.to_string_lossy());
        let activity = Activity { is_unverified: vouching.is_unverified, ..Activity::default() };
        self.set(&path, up(target, usage, activity.clone()));
        let id = drive.id();
        let task = tokio::spawn(self.clone().attend(path.clone(), target, opened, vouching, activity));
        watched.insert(path, (id, AbortOnDropHandle::new(task)));
        Ok(())
    }

    async fn attend(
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
            let pool = self.client.wait().await;
            let maintenance = Maintenance {
                drive: drive.clone(),
                files: files.clone(),
                target,
                pool_id: self.pool,
                catalog: self.catalog.clone(),
                pool: pool.clone(),
                timing: self.timing,
                activity: activity.clone(),
            };
            let logger = Logger {
                catalog: self.catalog.clone(),
                pool: pool.clone(),
                pool_id: self.pool,
                target,
                drive: drive.clone(),
                files,
                vouching,
                activity: activity.clone(),
            };
            tokio::join!(maintenance.run(), logger.run())
        };
        tokio::join!(
            self.watch(&path, target, &drive, &activity),
            maintain,
            health::watch_drive(&self.sources.host_root, &path, &drive)
        );
    }

    async fn watch(&self, path: &Path, target: TargetId, drive: &Drive, activity: &Mutex<Activity>) {
        let mut slow_probes = 0;
        let mut busy_until = Instant::now();
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let began = Instant::now();
            let mut probe = std::pin::pin!(drive.probe());
            let outcome = tokio::time::timeout(PROBE_TIMEOUT, &mut probe).await;
            slow_probes = if began.elapsed() > SLOW_PROBES.1 { slow_probes + 1 } else { 0 };
            if drive.client_requests.swap(0, Ordering::Relaxed) > 0 {
                busy_until = Instant::now() + BUSY_FOR;
            }
            let activity = Activity {
                is_busy: Instant::now() < busy_until,
                is_slow: slow_probes >= SLOW_PROBES.0,
                ..activity.lock().clone()
            };
            match outcome {
                Ok(Ok(usage)) => self.set(path, up(target, usage, activity)),
                Ok(Err(error)) => self.set(path, DriveState::Failed { reason: error.to_string() }),
                Err(_) => {
                    tracing::warn!(drive = %path.display(), "it does not answer");
                    self.set(path, DriveState::Hung { target });
                    let _ = probe.await;
                }
            }
        }
    }

    pub async fn keep_scanning(self: Arc<Self>, mut watched: Watched) {
        loop {
            tokio::time::sleep(RESCAN_INTERVAL).await;
            if let Err(error) = self.scan(&mut watched).await {
                tracing::warn!(%error, "cannot admit drives");
            }
        }
    }
}
