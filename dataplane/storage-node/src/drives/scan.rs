//! Finding and opening the real folders and devices that a node's sources name.
//!
//! Blank ones are formatted, except for a folder that is known to have been a drive. That is more likely the mount
//! point of an unmounted disk than a new drive.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use millrace_protocol::view::DriveState;
use millrace_target::{
    backend::Usage,
    drive::Drive,
    enrol,
    folder::OpenError,
    select::{Device, beneath},
};
use tokio::{
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};

use super::{Drives, OpenDrives, shared_disks};
use crate::{backup::files::Root, config::Opened};

const RESCAN_INTERVAL: Duration = Duration::from_secs(30);
/// A drive that hangs as it is opened must not keep the others from serving.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);

/// Something that may be a drive.
struct Candidate {
    /// The path as the host names it.
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    /// A folder that is labelled if it is blank.
    NewFolder,
    /// A folder that has been a drive, and is never labelled again.
    LabelledFolder,
    /// A device, and the outcome of reserving it against other nodes.
    Device { device: Device, reserved: io::Result<()> },
}

/// A candidate that is being opened on a thread.
struct Opening {
    path: PathBuf,
    task: JoinHandle<Result<Drive, OpenError>>,
}

/// The sources' folders, by whether they have been drives before.
struct Folders {
    new: Vec<PathBuf>,
    labelled: Vec<PathBuf>,
}

impl Drives {
    pub async fn keep_scanning(self: Arc<Self>, mut open_drives: OpenDrives) {
        loop {
            tokio::time::sleep(RESCAN_INTERVAL).await;
            if let Err(error) = self.scan(&mut open_drives).await {
                tracing::warn!(%error, "cannot admit drives");
            }
        }
    }

    /// Tries to admit every drive that the sources name and that is not in service yet.
    pub async fn scan(self: &Arc<Self>, open_drives: &mut OpenDrives) -> Result<()> {
        if self.sources.is_empty() {
            return Ok(());
        }
        let folders = self.folders().await?;
        let mut candidates = folders.candidates();
        candidates.extend(self.reserve_devices().await?);
        // A failed drive stays locked, so opening its path succeeds only if something else is there now.
        candidates.retain(|candidate| !self.is_up(&candidate.path));

        let deadline = Instant::now() + OPEN_TIMEOUT;
        let openings: Vec<Opening> = candidates.into_iter().map(|candidate| self.open(candidate)).collect();
        for Opening { path, task } in openings {
            let outcome = timeout_at(deadline, probe_when_open(task)).await;
            match outcome.unwrap_or_else(|_| Err(io::Error::other("it does not answer").into())) {
                Ok((opened, usage)) => self.admit(open_drives, path, opened, usage).await?,
                Err(OpenError::RestoredLater) => return self.halt().await,
                // The drive's own watch says what is wrong with it.
                Err(_) if open_drives.contains_key(&path) => {}
                Err(error) if folders.labelled.contains(&path) => {
                    self.publish(&path, DriveState::Failed { reason: error.to_string() });
                }
                Err(error) => {
                    let other_pool = error.other_pool();
                    self.publish(&path, DriveState::Refused { reason: error.to_string(), other_pool });
                }
            }
        }
        Ok(())
    }

    async fn folders(&self) -> Result<Folders> {
        let targets = self.catalog.map().await?.targets;
        let was_a_drive = |path: &PathBuf| {
            self.sources.labelled_folders.contains(path)
                || targets.iter().any(|target| target.node == self.node && Path::new(&target.path) == path)
        };
        let (labelled, new) = self.sources.all_folders().cloned().partition(was_a_drive);
        Ok(Folders { new, labelled })
    }

    /// Finds the devices that are not in service, and reserves those that other nodes may see too.
    async fn reserve_devices(&self) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for device in self.sources.find_devices().await? {
            if self.is_up(&device.path) {
                continue;
            }
            let reserve = async {
                shared_disks::format_in_turn(&self.catalog, &self.node, &device, self.pool).await?;
                shared_disks::reserve(&self.catalog, &self.node, &device).await
            };
            let reserved = timeout(OPEN_TIMEOUT, reserve).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            candidates.push(Candidate { path: device.path.clone(), kind: Kind::Device { device, reserved } });
        }
        Ok(candidates)
    }

    #[cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]
    fn open(&self, Candidate { path, kind }: Candidate) -> Opening {
        let pool = self.pool;
        let root = beneath(&self.sources.host_root, &path);
        let mount_root = self.sources.mount_root.clone();
        let task = tokio::task::spawn_blocking(move || match kind {
            Kind::NewFolder => enrol::folder(&root, pool),
            Kind::LabelledFolder => Drive::open(&root, pool),
            Kind::Device { device, reserved } => {
                reserved?;
                let mount_point = enrol::device(&device, pool, &mount_root)?;
                enrol::folder(&mount_point, pool)
            }
        });
        Opening { path, task }
    }
}

impl Folders {
    fn candidates(&self) -> Vec<Candidate> {
        let new = self.new.iter().map(|path| Candidate { path: path.clone(), kind: Kind::NewFolder });
        let labelled =
            self.labelled.iter().map(|path| Candidate { path: path.clone(), kind: Kind::LabelledFolder });
        new.chain(labelled).collect()
    }
}

async fn probe_when_open(task: JoinHandle<Result<Drive, OpenError>>) -> Result<(Opened, Usage), OpenError> {
    let drive = task.await.map_err(io::Error::from)??;
    let root = drive.root().ok_or_else(|| io::Error::other("it has no folder"))?;
    let files = Arc::new(Root(root.into()));
    let usage = drive.probe().await?;
    Ok((Opened { drive: Arc::new(drive), files }, usage))
}
