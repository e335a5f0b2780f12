//! A storage node's drives: finding them, admitting them to the pool, and watching them.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use millrace_core::ids::{PoolId, TargetId};
use millrace_meta::{
    catalog::Catalog,
    membership::Membership,
    view::{DriveReport, DriveState},
};
use millrace_target::{
    claim,
    drive::{Drive, Usage},
    select::{Selector, beneath},
    server::Server,
};
use millrace_telemetry::metrics::Gauge;
use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);

static DRIVES: Gauge<1> = Gauge::new("storage_drives", "This node's drives", ["state"]);

#[derive(Clone, Default)]
pub struct Sources {
    pub devices: Selector,
    /// Where devices are mounted.
    pub mount_root: PathBuf,
    /// Folders to use as drives; blank ones are labelled.
    pub folders: Vec<PathBuf>,
    /// Folders that were labelled before. One that is blank now is lost, not new.
    pub labelled_folders: Vec<PathBuf>,
    /// Where this process sees the host's `/`, for the paths above.
    pub host_root: PathBuf,
}

/// What the drives of a node have in common when they fail.
#[derive(Clone)]
pub enum Domain {
    Named(String),
    EachDrive,
}

pub(crate) struct Drives {
    pub sources: Sources,
    pub node: String,
    pub domain: Domain,
    pub pool: PoolId,
    pub catalog: Catalog,
    pub server: Arc<Server>,
    pub membership: Arc<Membership>,
    pub states: Mutex<BTreeMap<PathBuf, DriveState>>,
}

fn up(target: TargetId, usage: Usage) -> DriveState {
    DriveState::Up {
        target,
        disk: usage.disk,
        capacity_bytes: usage.capacity_bytes,
        free_bytes: usage.free_bytes,
    }
}

/// The drives in service, each with the task that watches it.
#[derive(Default)]
pub(crate) struct Watched {
    paths: Vec<PathBuf>,
    tasks: JoinSet<()>,
}

impl Drives {
    fn set(&self, path: &Path, state: DriveState) {
        let mut states = self.states.lock();
        if let DriveState::Failed { reason } | DriveState::Refused { reason } = &state
            && states.get(path) != Some(&state)
        {
            tracing::warn!(drive = %path.display(), "not in use: {reason}");
        }
        states.insert(path.into(), state);
        let count = |wanted: fn(&&DriveState) -> bool| states.values().filter(wanted).count() as i64;
        DRIVES.with(["up"]).set(count(|state| matches!(state, DriveState::Up { .. })));
        DRIVES.with(["failed"]).set(count(|state| matches!(state, DriveState::Failed { .. })));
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
        let (Sources { devices, mount_root, folders, labelled_folders, host_root }, pool) =
            (self.sources.clone(), self.pool);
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
            candidates.push((path, Box::new(move || claim::folder(&root, pool))));
        }
        for path in &labelled_folders {
            let root = beneath(&host_root, path);
            candidates.push((path.clone(), Box::new(move || Drive::open(&root, pool))));
        }
        for device in spawn_blocking(move || devices.find(&host_root)).await? {
            let mount_root = mount_root.clone();
            candidates.push((
                device.path.clone(),
                Box::new(move || claim::folder(&claim::device(&device, pool, &mount_root)?, pool)),
            ));
        }
        candidates.retain(|(path, _)| !watched.paths.contains(path));
        let with_usage = |drive: Drive| Ok((drive.probe()?, Arc::new(drive)));
        let opening: Vec<_> = candidates
            .into_iter()
            .map(|(path, open)| (path, spawn_blocking(move || open().and_then(with_usage))))
            .collect();
        for (path, task) in opening {
            match task.await? {
                Ok((usage, drive)) => {
                    let domain = match &self.domain {
                        Domain::Named(domain) => domain.clone(),
                        Domain::EachDrive => drive.id().to_string(),
                    };
                    let target = self
                        .catalog
                        .admit(
                            drive.id(),
                            (&self.node, &path.to_string_lossy()),
                            &domain,
                            usage.capacity_bytes,
                        )
                        .await?;
                    tracing::info!(drive = %path.display(), %target, "serving a drive");
                    self.server.add(drive.clone());
                    self.set(&path, up(target, usage));
                    watched.paths.push(path.clone());
                    watched.tasks.spawn(self.clone().watch(path, target, drive));
                }
                Err(error) if labelled_folders.contains(&path) => {
                    self.set(&path, DriveState::Failed { reason: error.to_string() })
                }
                Err(error) => self.set(&path, DriveState::Refused { reason: error.to_string() }),
            }
        }
        Ok(())
    }

    async fn watch(self: Arc<Self>, path: PathBuf, target: TargetId, drive: Arc<Drive>) {
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            let drive = drive.clone();
            let mut probe = spawn_blocking(move || drive.probe());
            match tokio::time::timeout(PROBE_TIMEOUT, &mut probe).await {
                Ok(Ok(Ok(usage))) => self.set(&path, up(target, usage)),
                Ok(Ok(Err(error))) => self.set(&path, DriveState::Failed { reason: error.to_string() }),
                Ok(Err(_)) => return,
                Err(_) => {
                    self.set(&path, DriveState::Failed { reason: "it does not answer".into() });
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
