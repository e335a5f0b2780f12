//! A whole pool on one machine, with its state in one folder:
//!
//! | Path | Holds |
//! |---|---|
//! | `pool.json` | how the pool was made; named `pool.draft` until the pool is complete |
//! | `metadata.redb`, `metadata.redb.log` | the embedded engine |
//! | `drives/` | a folder for each drive, or the mount points of block devices |
//! | `keys/`, `endpoint` | how other commands reach the running pool |
//! | `cache/` | staged Datasets |

use std::{
    fs,
    fs::{File, Permissions},
    io,
    io::Write,
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use millrace_admin::connection::Seed;
use millrace_client::pool::PoolClient;
use millrace_core::{layout::Protection, pool_map::PoolMap};
use millrace_engine::embedded::Embedded;
use millrace_metadata::catalog::{Catalog, restore::Cut, trust::Testimony};
use millrace_protocol::{view::DriveState, volume::VolumeSpec};
use millrace_storage_node::{
    backup,
    backup::{files::Root, witness},
    config::{Config, Domain, Sources, Timing},
    node::StorageNode,
    restore::{Holdings, decide, find_labelled},
};
use millrace_target::{folder::Folder, select::Selector};
use millrace_transport::{keys::Keys, peers::Mode};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const DEFAULT_VOLUME: &str = "default";
pub const MAX_DRIVES: u32 = 64;
const DEFAULT_DRIVES: u32 = 6;
const DEFAULT_PROTECTION: &str = "4+2";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DriveChoice {
    Folders(u32),
    Devices { model: Option<String>, paths: Vec<String> },
}

#[derive(Serialize, Deserialize)]
struct Shape {
    format: u32,
    drives: DriveChoice,
    protection: Protection,
}

pub struct Options {
    /// These two default to what the pool was made with. Only the number of folders can change, and only rise.
    pub drives: Option<DriveChoice>,
    pub protection: Option<Protection>,
    pub address: IpAddr,
    pub transport: Mode,
    pub data_tls: bool,
    pub timing: Timing,
    pub archive: Option<Arc<dyn millrace_core::archive::ArchiveStore>>,
}

pub struct StateDir(pub PathBuf);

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
async fn halted(catalog: &Catalog, state: &Path) -> anyhow::Error {
    loop {
        if let Ok(Some(halt)) = catalog.halted().await {
            return anyhow::anyhow!(
                "{}. Nothing has been deleted. Put the current metadata.redb back, or move it away and run `millrace restore --state {}`",
                halt.cause,
                state.display()
            );
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

impl Shape {
    fn sources(&self, root: &Path) -> Result<Sources> {
        let mut sources =
            Sources { host_root: "/".into(), mount_root: root.join("drives"), ..Sources::default() };
        match &self.drives {
            DriveChoice::Devices { model, paths } => {
                sources.devices = Selector::new(model.as_deref(), paths, 0)?;
                // No other tenant attaches volumes to a machine outside Kubernetes.
                sources.devices.formats_remote = true;
            }
            DriveChoice::Folders(count) => {
                sources.labelled_folders =
                    (0..*count).map(|number| sources.mount_root.join(number.to_string())).collect()
            }
        }
        Ok(sources)
    }

    fn folders(&self) -> usize {
        if let DriveChoice::Folders(count) = self.drives { count as usize } else { 0 }
    }
}

fn unmount_devices(mount_root: &Path) {
    for mount in fs::read_dir(mount_root).into_iter().flatten().flatten() {
        let _ = rustix::mount::unmount(mount.path(), rustix::mount::UnmountFlags::DETACH);
    }
}

impl StateDir {
    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    fn shape(&self) -> Result<Option<Shape>> {
        let path = self.0.join("pool.json");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let shape: Shape =
            serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))?;
        ensure!(
            shape.format == FORMAT,
            "{} has format {}, and this build reads {FORMAT}: upgrade Millrace",
            path.display(),
            shape.format
        );
        Ok(Some(shape))
    }

    /// Fails unless the folder holds a pool.
    pub fn protection(&self) -> Result<Protection> {
        let dir = self.0.display();
        Ok(self
            .shape()?
            .with_context(|| {
                format!("{dir} holds no pool: make one with `millrace local --state {dir} --mount MNT`")
            })?
            .protection)
    }

    pub fn is_running(&self) -> bool {
        File::open(&self.0).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Connects to the pool that `millrace local` is running here.
    pub async fn connect(&self, transport: Mode, io_timeout: Duration) -> Result<Arc<PoolClient>> {
        self.protection()?;
        ensure!(
            self.is_running(),
            "the pool is not running: start it with `millrace local --state {} --mount MNT`",
            self.0.display()
        );
        let identity = Keys::load(&self.0.join("keys"))
            .context("only the user who runs the pool, or root, can reach it")?
            .identity();
        Ok(PoolClient::connect(Seed::File(self.0.join("endpoint")), &identity, transport, io_timeout).await?)
    }

    /// Makes the metadata again from the best backup on the drives, and returns the instant that it has.
    pub async fn restore(&self, incomplete: bool) -> Result<Cut> {
        self.protection()?;
        ensure!(!self.is_running(), "the pool is running: stop it first");
        let (_lock, root) = (self.lock().await?, self.0.canonicalize()?);
        let shape = self.shape()?.context("the pool has gone")?;
        let database = root.join("metadata.redb");
        ensure!(
            !fs::metadata(&database).is_ok_and(|file| file.len() > 0),
            "{} exists, and a restore would replace it; if it is damaged or an old copy, move it away first",
            database.display()
        );
        let sources = shape.sources(&root)?;
        // A device's mount point is named for its file system, whose UUID begins as the pool's does.
        let pool_of = |drive: fs::DirEntry| match Folder::identify(&drive.path()) {
            Ok(Some((pool, _))) => Some(pool.uuid),
            _ => drive.file_name().to_str()?.parse().ok(),
        };
        let pools: Vec<Uuid> =
            fs::read_dir(&sources.mount_root).into_iter().flatten().flatten().filter_map(pool_of).collect();
        let pool = *pools
            .iter()
            .max_by_key(|pool| pools.iter().filter(|other| other == pool).count())
            .context("none of the pool's drives is there")?;
        let draft = database.with_extension("new");
        let load = async {
            let holdings =
                Holdings::of("local", pool, find_labelled(&sources, Vec::new(), pool).await?).await;
            let (choice, _) = decide(std::slice::from_ref(&holdings.offer), incomplete)?;
            let stamp = choice.backup;
            let _ = fs::remove_file(&draft);
            let engine = Arc::new(Embedded::open(&draft)?);
            let catalog = Catalog { engine: engine.clone() };
            fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
            catalog.begin_restore(pool).await?;
            holdings.load(&catalog, &catalog.choose(pool, choice).await?).await?;
            engine.close()?;
            anyhow::Ok(stamp)
        };
        let loaded = load.await;
        if shape.folders() == 0 {
            unmount_devices(&sources.mount_root);
        }
        let stamp = loaded?;
        fs::rename(draft, database)?;
        File::open(root)?.sync_all()?;
        Ok(stamp)
    }

    /// Other commands take the lock for an instant to see whether the pool is running.
    async fn lock(&self) -> Result<File> {
        let folder = File::open(&self.0)?;
        for _ in 0..40 {
            if folder.try_lock().is_ok() {
                return Ok(folder);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        bail!(
            "a pool is already running in {0}; for a second client use `millrace mount --state {0} MNT`",
            self.0.display()
        )
    }

    /// Nothing stored depends on the keys, so lost ones are simply made again.
    fn keys(&self) -> Result<Keys> {
        let folder = self.0.join("keys");
        Ok(Keys::load(&folder)
            .or_else(|_| Keys::generate(&[]).and_then(|keys| keys.save(&folder).map(|()| keys)))?)
    }
}

fn settle_shape(stored: Option<Shape>, options: &Options) -> Result<Shape> {
    let Some(mut shape) = stored else {
        let drives = options.drives.clone().unwrap_or(DriveChoice::Folders(DEFAULT_DRIVES));
        let protection = options.protection.map_or_else(|| DEFAULT_PROTECTION.parse(), Ok)?;
        if let DriveChoice::Folders(count) = drives {
            let width = protection.width();
            ensure!(
                count >= width.into(),
                "protection {protection} needs {width} drives, not {count}: raise --drives or choose another --protection"
            );
        }
        return Ok(Shape { format: FORMAT, drives, protection });
    };
    if let (DriveChoice::Folders(count), Some(DriveChoice::Folders(wanted))) =
        (&mut shape.drives, &options.drives)
    {
        *count = (*count).max(*wanted);
    }
    let made_with = match &shape.drives {
        DriveChoice::Folders(count) => format!("--drives {count}"),
        DriveChoice::Devices { .. } => "block devices".into(),
    };
    ensure!(
        options.drives.as_ref().is_none_or(|drives| *drives == shape.drives)
            && options.protection.is_none_or(|wanted| wanted == shape.protection),
        "this pool has {made_with} and --protection {}, and can only gain folders: leave those options out, or use another --state",
        shape.protection
    );
    Ok(shape)
}

pub struct LocalPool {
    node: StorageNode,
    engine: Arc<Embedded>,
    device_mounts: Option<PathBuf>,
    _lock: File,
}

impl LocalPool {
    pub async fn start(state: &StateDir, options: Options) -> Result<Self> {
        let shape = settle_shape(state.shape()?, &options)?;
        fs::create_dir_all(&state.0).with_context(|| format!("cannot create {}", state.0.display()))?;
        let lock = state.lock().await?;
        let stored = state.shape()?;
        let is_new = stored.is_none();
        let stored_folders = stored.map_or(0, |stored| stored.folders());
        let root = state.0.canonicalize()?;
        let database = root.join("metadata.redb");
        let drives = root.join("drives");

        let holds_data = |drive: io::Result<fs::DirEntry>| {
            drive.is_ok_and(|drive| !Folder::is_blank(&drive.path()).unwrap_or(false))
        };
        ensure!(
            fs::metadata(&database).is_ok_and(|file| file.len() > 0)
                || (is_new && !fs::read_dir(&drives).into_iter().flatten().any(holds_data)),
            "{} is missing, and the drives cannot be read without it; they are untouched. Put it back, or run `millrace restore --state {}`",
            database.display(),
            state.0.display()
        );
        let restoring = format!("move it away and run `millrace restore --state {}`", state.0.display());
        let engine = Arc::new(
            Embedded::open(&database)
                .with_context(|| format!("cannot open the metadata; if it is damaged, {restoring}"))?,
        );
        fs::set_permissions(&database, Permissions::from_mode(0o600))?;

        let catalog = Catalog { engine: engine.clone() };
        ensure!(
            !is_new || catalog.volumes().await?.is_empty() || root.join("pool.draft").exists(),
            "{} is missing; the pool is untouched. Put it back: docs/tasks/local-pool.md shows what it holds",
            root.join("pool.json").display()
        );
        if catalog.halted().await?.is_some() {
            return Err(halted(&catalog, &state.0).await);
        }
        if let Some(map) = catalog.find_map().await? {
            ensure!(
                !is_old_copy(&catalog, &map, &drives).await?,
                "{} is an old copy: the drives have served later metadata, and are untouched. Put the current file back, or {restoring}",
                database.display()
            );
            let made_with = map.groups.first().map_or(shape.protection, |group| group.protection);
            ensure!(
                is_new || made_with == shape.protection,
                "the pool's protection is {made_with}: correct {}",
                root.join("pool.json").display()
            );
        }
        ensure!(
            options.archive.is_some() || !catalog.has_archived().await?,
            "the pool has archived files: give --archive and its options, as before"
        );
        if is_new {
            write_atomically(&root.join("pool.draft"), &serde_json::to_vec(&shape)?)?;
        }

        let sources = shape.sources(&root)?;
        let pool = catalog.open_pool().await?.context("the metadata holds an unfinished restore")?;
        for folder in sources.labelled_folders.iter().skip(stored_folders) {
            let format = || {
                fs::create_dir_all(folder).and_then(|()| {
                    if Folder::is_blank(folder)? { Folder::format(folder, pool) } else { Ok(()) }
                })
            };
            format()
                .and_then(|()| File::open(&drives)?.sync_all())
                .with_context(|| format!("cannot make the drive {}", folder.display()))?;
        }
        if !is_new && shape.folders() > stored_folders {
            write_atomically(&root.join("pool.json"), &serde_json::to_vec(&shape)?)?;
        }
        let Options { address, transport, data_tls, timing, archive, .. } = options;
        let data_address = (address, 0).into();
        let metadata_address = (address, 0).into();
        let keys = state.keys()?;
        let config = Config {
            node: "local".into(),
            domain: Domain::EachDrive,
            sources,
            data_address,
            storage_addresses: Vec::new(),
            metadata_address,
            transport,
            data_tls,
            timing,
            keys,
            archive,
            known_pool: None,
        };
        let node = tokio::select! {
            node = StorageNode::start(config, engine.clone()) => node?,
            error = halted(&catalog, &state.0) => return Err(error),
        };
        let device_mounts = matches!(shape.drives, DriveChoice::Devices { .. }).then_some(drives);
        let local = Self { node, engine, device_mounts, _lock: lock };

        write_atomically(&root.join("endpoint"), local.node.metadata_address.to_string().as_bytes())?;
        if is_new {
            if let Err(error) =
                catalog.create_volume(VolumeSpec::new(DEFAULT_VOLUME, shape.protection), None).await
            {
                let reports = catalog.view().await?.nodes.into_iter().flat_map(|member| member.drives);
                let reasons = reports.filter_map(|drive| match drive.state {
                    DriveState::Failed { reason } | DriveState::Refused { reason } => {
                        Some(format!("\n  {}: {reason}", drive.path))
                    }
                    DriveState::Up { .. } | DriveState::Hung { .. } => None,
                });
                let message = format!("{error}{}", reasons.collect::<String>());
                local.stop().await;
                bail!(message);
            }
            fs::rename(root.join("pool.draft"), root.join("pool.json"))?;
            File::open(&root)?.sync_all()?;
        }
        Ok(local)
    }

    /// Returns if the pool stops by itself.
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
