//! A node's staged copies: plain directory trees, at `v1/POOL/VOLUME/DIGEST` in the cache's folder.
//!
//! A tree is built under another name, verified, synced and then renamed, so one that exists is whole.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::Pool,
};
use millrace_core::{
    ids::{InodeId, VolumeId},
    size,
};
use millrace_meta::volume::Revision;
use millrace_telemetry::metrics::Counter;
use tokio_util::sync::CancellationToken;

use crate::{
    manifest::{Entry, Kind, read_page},
    pool_file::{MANIFEST, PACK, Reader},
};

const PARTIAL: &str = "partial";

static STAGED: Counter<0> =
    Counter::new("dataset_staged_bytes", "Bytes staged from the pool into this node's cache", []);

pub struct Cache {
    pool: Arc<Pool>,
    root: PathBuf,
    /// Names this node's sessions.
    node: String,
    /// How much of the disk staging leaves free.
    reserve_percent: u64,
}

impl Cache {
    pub fn open(folder: &Path, pool: Arc<Pool>, node: &str, reserve_percent: u64) -> io::Result<Self> {
        let root = folder.join("v1").join(pool.view().map.pool.uuid.to_string());
        fs::create_dir_all(&root)?;
        Ok(Self { pool, root, node: node.into(), reserve_percent })
    }

    fn folder(&self, volume: VolumeId) -> PathBuf {
        self.root.join(volume.to_string())
    }

    /// The revision's tree, if it is staged.
    pub fn find(&self, volume: VolumeId, revision: &Revision) -> Option<PathBuf> {
        Some(self.folder(volume).join(&revision.digest))
            .filter(|tree| revision.is_well_formed() && tree.is_dir())
    }

    pub fn volumes(&self) -> Vec<VolumeId> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(VolumeId)).collect()
    }

    /// Removes every tree of a Dataset that no longer exists. This blocks.
    pub fn remove(&self, volume: VolumeId) -> io::Result<()> {
        let folder = self.folder(volume);
        fs::remove_dir_all(&folder)
            .or_else(|_| crate::freeze::set(&folder, false).and_then(|()| fs::remove_dir_all(&folder)))
    }

    /// Waits until no other process of this machine holds the result, so that their imports take turns.
    pub async fn take_turn(&self, volume: VolumeId) -> Result<File> {
        lock(&self.folder(volume), "import.lock").await
    }

    /// Stages the revision unless it is there already. Dropping the future stops the work.
    pub async fn stage(
        &self,
        volume: VolumeId,
        revision: &Revision,
        on_bytes: impl Fn(u64) + Send + 'static,
    ) -> Result<PathBuf> {
        ensure!(revision.is_well_formed(), "the revision is malformed");
        let folder = self.folder(volume);
        let lock = lock(&folder, "staging.lock").await?;
        if let Some(tree) = self.find(volume, revision) {
            return Ok(tree);
        }
        let fs = FileSystem::mount(
            self.pool.clone(),
            volume,
            Options { client: format!("stage:{}", self.node), journal: None },
        )
        .await?;
        let cancel = CancellationToken::new();
        let _stop_on_drop = cancel.drop_guard_ref();
        let staged = async {
            let directory =
                fs.lookup(&mut Context::default(), InodeId::ROOT, revision.directory.as_bytes()).await?.id;
            let (pack, manifest) = (
                Reader::open(&fs, directory, PACK, &cancel).await?,
                Reader::open(&fs, directory, MANIFEST, &cancel).await?,
            );
            let (revision, reserve_percent) = (revision.clone(), self.reserve_percent);
            tokio::task::spawn_blocking(move || {
                let (partial, tree) = (folder.join(PARTIAL), folder.join(&revision.digest));
                let built =
                    build(&partial, &revision, reserve_percent, manifest, pack, &on_bytes).and_then(|()| {
                        rustix::fs::syncfs(&lock)?;
                        fs::rename(&partial, &tree)?;
                        Ok(File::open(&folder)?.sync_all()?)
                    });
                built.map(|()| tree).inspect_err(|_| drop(fs::remove_dir_all(&partial)))
            })
            .await?
        };
        let staged = staged.await;
        let _ = fs.unmount().await;
        staged
    }
}

async fn lock(folder: &Path, name: &str) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(name)));
    let file = file.with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await??)
}

/// Modes are set outright, since pods of any user must be able to read the tree whatever the umask.
fn make_directories(root: &Path, path: &Path) -> io::Result<()> {
    if root.join(path).is_dir() {
        return Ok(());
    }
    fs::create_dir_all(root.join(path))?;
    path.ancestors().try_for_each(|made| fs::set_permissions(root.join(made), Permissions::from_mode(0o755)))
}

fn check_room(root: &Path, needed_bytes: u64, reserve_percent: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(root)?;
    let wanted = needed_bytes.saturating_add(disk.f_blocks * reserve_percent / 100 * disk.f_frsize);
    let short = wanted.saturating_sub(disk.f_bavail * disk.f_frsize);
    ensure!(short == 0, "the cache's disk needs {} more free space", size::display(short));
    Ok(())
}

/// Only files and directories are ever made, so with checked paths nothing can land outside `root`.
fn build(
    root: &Path,
    revision: &Revision,
    reserve_percent: u64,
    mut manifest: Reader,
    mut pack: Reader,
    on_bytes: &dyn Fn(u64),
) -> Result<()> {
    if root.exists() {
        fs::remove_dir_all(root)?;
    }
    make_directories(root, Path::new(""))?;
    let (mut digest, mut offset, mut files, mut entries) = (blake3::Hasher::new(), 0u64, 0, 0u64);
    while let Some(page) = read_page(&mut manifest)? {
        for entry in page {
            // Again and again, since others fill the disk too, and small files take more than their size.
            if entry.size > 1 << 20 || entries % 64 == 0 {
                check_room(root, revision.bytes - offset, reserve_percent)?;
            }
            entries += 1;
            files += u64::from(entry.kind != Kind::Directory);
            let declared =
                entry.offset == offset && entry.size <= revision.bytes - offset && files <= revision.files;
            ensure!(declared, "the manifest does not match its revision");
            let path = Path::new(OsStr::from_bytes(&entry.path));
            place(root, path, &entry, &mut pack, on_bytes)
                .with_context(|| format!("cannot stage {}", path.display()))?;
            entry.add_to(&mut digest);
            offset += entry.size;
        }
    }
    ensure!(digest.finalize().to_string() == revision.digest, "the manifest does not match its revision");
    Ok(())
}

fn place(root: &Path, path: &Path, entry: &Entry, pack: &mut Reader, on_bytes: &dyn Fn(u64)) -> Result<()> {
    if entry.kind == Kind::Directory {
        return Ok(make_directories(root, path)?);
    }
    make_directories(root, path.parent().unwrap_or(Path::new("")))?;
    let mut file = File::create_new(root.join(path))?;
    let (mut digest, mut left) = (blake3::Hasher::new(), entry.size);
    while left > 0 {
        let bytes = pack.next(usize::try_from(left).unwrap_or(usize::MAX))?;
        ensure!(!bytes.is_empty(), "the pack ends early");
        digest.update(&bytes);
        file.write_all(&bytes)?;
        left -= bytes.len() as u64;
        STAGED.with([]).inc_by(bytes.len() as u64);
        on_bytes(bytes.len() as u64);
    }
    ensure!(digest.finalize() == entry.digest, "its contents do not match their digest");
    Ok(file.set_permissions(Permissions::from_mode(if entry.kind == Kind::Executable {
        0o555
    } else {
        0o444
    }))?)
}
