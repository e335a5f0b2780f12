//! Starting and stopping a pool.
//!
//! Every check that the metadata belongs with the drives comes before the first write to a drive. A new pool's record is
//! a draft until its first volume exists, so a first start that is interrupted can be run again.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_core::{archive::ArchiveStore, ids::PoolId, layout::Protection, pool_map::PoolMap};
use millrace_engine::embedded::Embedded;
use millrace_metadata::catalog::{Catalog, trust::Testimony};
use millrace_protocol::{view::DriveState, volume::VolumeSpec};
use millrace_storage_node::{
    backup,
    backup::{files::Root, witness},
    config::{Config, Domain, Timing},
    node::StorageNode,
};
use millrace_target::folder::Folder;
use millrace_transport::peers::Mode;

use crate::{
    shape::{DriveChoice, Shape, unmount_devices},
    state_dir::StateDir,
};

/// The volume that every pool has, and that `millrace local` mounts.
pub const DEFAULT_VOLUME: &str = "default";

/// How to run a pool.
pub struct Options {
    /// By default, the drives that the pool has. Only the number of folders can change, and only rise.
    pub drives: Option<DriveChoice>,
    /// By default, the protection that the pool was made with. It cannot change.
    pub protection: Option<Protection>,
    pub address: IpAddr,
    pub transport: Mode,
    pub data_tls: bool,
    pub timing: Timing,
    pub archive: Option<Arc<dyn ArchiveStore>>,
}

fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
}

/// Whether a drive's folder shows the metadata to be an old copy. Unlike a node, it leaves the metadata as it is.
async fn is_old_copy(catalog: &Catalog, map: &PoolMap, drives: &Path) -> Result<bool> {
    for entry in fs::read_dir(drives).into_iter().flatten().flatten() {
        let files = Root(entry.path());
        if backup::saved_map(&files).await.is_ok_and(|saved| map.predates(&saved)) {
            return Ok(true);
        }
        let Ok(Some((_, drive))) = Folder::identify(&files.0) else { continue };
        let Some(target) = map.targets.iter().find(|target| target.drive == drive) else { continue };
        let known = catalog.witness(map.pool, target.id).await?.witness;
        if known.against(witness::saved_count(&files, map.pool).await) == Testimony::OldMetadata {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns once the pool is halted, with what to do about it.
async fn halted(catalog: &Catalog, state: &StateDir) -> anyhow::Error {
    loop {
        if let Ok(Some(halt)) = catalog.halted().await {
            return anyhow!(
                "{}. Nothing has been deleted. Put the current metadata.redb back, or move it away and run \
                 `millrace restore --state {}`",
                halt.cause,
                state.0.display()
            );
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// A line for each drive that has failed or was refused, with the reason.
async fn drive_failures(catalog: &Catalog) -> Result<String> {
    let view = catalog.view().await?;
    let reports = view.nodes.iter().flat_map(|node| node.drives.clone());
    let lines = reports.filter_map(|drive| match drive.state {
        DriveState::Failed { reason } | DriveState::Refused { reason, .. } => {
            Some(format!("\n  {}: {reason}", drive.path))
        }
        DriveState::Up { .. } | DriveState::Hung { .. } => None,
    });
    Ok(lines.collect())
}

/// A pool's folder, which this process has locked in order to start the pool.
struct Startup<'a> {
    state: &'a StateDir,
    /// The folder's canonical path.
    root: PathBuf,
    /// The shape that the pool is to have from now on.
    shape: Shape,
    is_new: bool,
    /// How many drive folders have been made before.
    stored_folders: usize,
}

impl Startup<'_> {
    fn database(&self) -> PathBuf {
        self.root.join("metadata.redb")
    }

    fn drives(&self) -> PathBuf {
        self.root.join("drives")
    }

    fn how_to_restore(&self) -> String {
        format!("move it away and run `millrace restore --state {}`", self.state.0.display())
    }

    /// Opens the metadata. Empty metadata is made only for a new pool whose drives are blank.
    fn open_engine(&self) -> Result<Arc<Embedded>> {
        let database = self.database();
        let has_data = |drive: io::Result<fs::DirEntry>| {
            drive.is_ok_and(|drive| !Folder::is_blank(&drive.path()).unwrap_or(false))
        };
        ensure!(
            fs::metadata(&database).is_ok_and(|file| file.len() > 0)
                || (self.is_new && !fs::read_dir(self.drives()).into_iter().flatten().any(has_data)),
            "{} is missing, and the drives cannot be read without it; they are untouched. Put it back, or \
             run `millrace restore --state {}`",
            database.display(),
            self.state.0.display()
        );

        let engine = Embedded::open(&database).with_context(|| {
            format!("cannot open the metadata; if it is damaged, {}", self.how_to_restore())
        })?;
        fs::set_permissions(&database, Permissions::from_mode(0o600))?;
        Ok(Arc::new(engine))
    }

    /// Fails unless the metadata can be trusted, and agrees with the drives and with `pool.json`.
    async fn check_metadata(&self, catalog: &Catalog) -> Result<()> {
        let record = self.root.join("pool.json");
        ensure!(
            !self.is_new || catalog.volumes().await?.is_empty() || self.root.join("pool.draft").exists(),
            "{} is missing; the pool is untouched. Put it back: docs/tasks/local-pool.md shows what it holds",
            record.display()
        );
        if catalog.halted().await?.is_some() {
            return Err(halted(catalog, self.state).await);
        }

        let Some(map) = catalog.find_map().await? else { return Ok(()) };
        ensure!(
            !is_old_copy(catalog, &map, &self.drives()).await?,
            "{} is an old copy: the drives have served later metadata, and are untouched. Put the current \
             file back, or {}",
            self.database().display(),
            self.how_to_restore()
        );
        let made_with = map.groups.first().map_or(self.shape.protection, |group| group.protection);
        ensure!(
            self.is_new || made_with == self.shape.protection,
            "the pool's protection is {made_with}: correct {}",
            record.display()
        );
        Ok(())
    }

    fn write_shape(&self, name: &str) -> Result<()> {
        Ok(write_atomically(&self.root.join(name), &serde_json::to_vec(&self.shape)?)?)
    }

    fn make_drive(&self, folder: &Path, pool: PoolId) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        if Folder::is_blank(folder)? {
            Folder::format(folder, pool)?;
        }
        File::open(self.drives())?.sync_all()
    }

    /// Makes the drive folders that are new, and returns the storage node's configuration. A folder that was made
    /// before is never made again, since its absence means a lost drive.
    async fn prepare_node(&self, catalog: &Catalog, options: Options) -> Result<Config> {
        if self.is_new {
            self.write_shape("pool.draft")?;
        }
        let sources = self.shape.sources(&self.root)?;
        let pool = catalog.open_pool().await?.context("the metadata holds an unfinished restore")?;
        for folder in sources.labelled_folders.iter().skip(self.stored_folders) {
            self.make_drive(folder, pool)
                .with_context(|| format!("cannot make the drive {}", folder.display()))?;
        }
        if !self.is_new && self.shape.folders() > self.stored_folders {
            self.write_shape("pool.json")?;
        }

        Ok(Config {
            node: "local".into(),
            domain: Domain::EachDrive,
            sources,
            data_address: (options.address, 0).into(),
            storage_addresses: Vec::new(),
            metadata_address: (options.address, 0).into(),
            transport: options.transport,
            data_tls: options.data_tls,
            timing: options.timing,
            keys: self.state.keys()?,
            archive: options.archive,
            known_pool: None,
        })
    }
}

/// A pool that this process runs.
pub struct LocalPool {
    node: StorageNode,
    engine: Arc<Embedded>,
    /// The folder under which its block devices are mounted, if it has any.
    device_mounts: Option<PathBuf>,
    _lock: File,
}

impl LocalPool {
    /// Starts the pool in `state`, and first makes it if there is none.
    pub async fn start(state: &StateDir, options: Options) -> Result<Self> {
        let shape = match state.shape()? {
            Some(stored) => stored.grown(options.drives.as_ref(), options.protection)?,
            None => Shape::new(options.drives.as_ref(), options.protection)?,
        };
        fs::create_dir_all(&state.0).with_context(|| format!("cannot create {}", state.0.display()))?;
        let lock = state.lock().await?;
        let stored = state.shape()?;
        let startup = Startup {
            state,
            root: state.0.canonicalize()?,
            shape,
            is_new: stored.is_none(),
            stored_folders: stored.map_or(0, |stored| stored.folders()),
        };

        let engine = startup.open_engine()?;
        let catalog = Catalog::new(engine.clone());
        startup.check_metadata(&catalog).await?;
        ensure!(
            options.archive.is_some() || !catalog.has_archived().await?,
            "the pool has archived files: give --archive and its options, as before"
        );

        let config = startup.prepare_node(&catalog, options).await?;
        let node = tokio::select! {
            node = StorageNode::start(config, engine.clone()) => node?,
            error = halted(&catalog, state) => return Err(error),
        };
        let device_mounts =
            matches!(startup.shape.drives, DriveChoice::Devices { .. }).then(|| startup.drives());
        let pool = Self { node, engine, device_mounts, _lock: lock };

        let Startup { root, shape, is_new, .. } = startup;
        write_atomically(&root.join("endpoint"), pool.node.metadata_address.to_string().as_bytes())?;
        if is_new {
            let spec = VolumeSpec::new(DEFAULT_VOLUME, shape.protection);
            if let Err(error) = catalog.create_volume(spec, None).await {
                let failures = drive_failures(&catalog).await?;
                pool.stop().await;
                bail!("{error}{failures}");
            }
            fs::rename(root.join("pool.draft"), root.join("pool.json"))?;
            File::open(&root)?.sync_all()?;
        }
        Ok(pool)
    }

    /// Returns if the pool stops by itself, with the reason.
    pub async fn orphaned(&self) -> anyhow::Error {
        self.node.orphaned().await
    }

    pub async fn stop(self) {
        self.node.stop().await;
        if let Err(error) = self.engine.close() {
            tracing::warn!(%error, "the metadata still needs its log");
        }
        if let Some(mount_root) = self.device_mounts {
            unmount_devices(&mount_root);
        }
    }
}
