//! Rebuilding archived files from the archive alone, by [its index](millrace_metadata::archive::index).
//!
//! This is for a pool that is lost. The index is loaded into a scratch engine, and the files are copied from their
//! objects into a local folder. The archive is only read. A file is written whole or not at all.

use std::{
    ffi::OsStr,
    fs,
    fs::{File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use millrace_core::{
    archive::ArchiveStore,
    blob::Blob,
    frames,
    ids::{InodeId, PoolId, VolumeId},
};
use millrace_engine::embedded::Embedded;
use millrace_metadata::{
    archive::{Archive, index::Salvaged},
    catalog::{Catalog, restore::is_same_pool},
};
use millrace_protocol::{
    inode::{Attr, Extent},
    volume::VolumeInfo,
};
use rustix::fs::FileType;
use uuid::Uuid;

/// The folder of the scratch engine, within the destination. It is removed at the end.
const SCRATCH: &str = ".millrace-index";

/// What a salvage copied, and what it left out.
#[derive(Default)]
pub struct Outcome {
    /// When the index was written, in seconds since the Unix epoch.
    pub unix_s: u64,
    pub files: u64,
    pub bytes: u64,
    /// Files that were not wholly in the archive.
    pub absent: u64,
    /// Files whose objects are missing or damaged.
    pub failed: u64,
}

/// The pool that archived here, if there is only one or `wanted` says which.
async fn find_pool(store: &dyn ArchiveStore, wanted: Option<Uuid>) -> Result<Uuid> {
    let mut pools = Vec::new();
    let mut after = None;
    while let Some(key) = store.list("", after.as_deref()).await?.first() {
        let folder = key.split('/').next().unwrap_or_default();
        if let Ok(pool) = folder.parse::<Uuid>()
            && wanted.is_none_or(|wanted| is_same_pool(pool, wanted))
        {
            pools.push(pool);
        }
        // `0` is the character after `/`, so this skips every key of that folder.
        after = Some(format!("{folder}0"));
    }

    match pools[..] {
        [only] => Ok(only),
        [] => bail!(
            "no such pool has archived there: check --archive, which is as spec.archive.url was, and any \
             --pool"
        ),
        _ => bail!("several pools have archived there: choose with --pool, of {pools:?}"),
    }
}

/// A folder that has yet to be copied.
struct PendingFolder {
    inode: InodeId,
    path: PathBuf,
}

struct Salvage<'a> {
    archive: Archive,
    catalog: Catalog,
    outcome: Outcome,
    left_out: &'a dyn Fn(&Path, &str),
}

/// Writes each volume's archived files into a folder of its name. `left_out` is told of every other file, and why.
pub async fn run(
    store: Arc<dyn ArchiveStore>,
    pool: Option<Uuid>,
    destination: &Path,
    left_out: &dyn Fn(&Path, &str),
) -> Result<Outcome> {
    let pool = PoolId { uuid: find_pool(&*store, pool).await?, incarnation: 0 };
    fs::create_dir_all(destination).with_context(|| format!("cannot create {}", destination.display()))?;
    ensure!(
        fs::read_dir(destination)?.next().is_none(),
        "{} is not empty: choose a new folder",
        destination.display()
    );

    let scratch = destination.join(SCRATCH);
    fs::create_dir(&scratch)?;
    let catalog = Catalog::new(Arc::new(Embedded::open(&scratch.join("metadata.redb"))?));
    let archive = Archive { store, pool };

    let mut salvage = Salvage { archive, catalog, outcome: Outcome::default(), left_out };
    let copied = salvage.copy_all(destination).await;
    fs::remove_dir_all(scratch)?;
    copied.map(|()| salvage.outcome)
}

/// The path of an entry, which must stay within its folder whatever the index says.
fn child(folder: &Path, name: &[u8]) -> Result<PathBuf> {
    let path = folder.join(OsStr::from_bytes(name));
    ensure!(
        path.file_name().is_some_and(|last| last.as_bytes() == name),
        "the index has a name that no file can have"
    );
    Ok(path)
}

impl Salvage<'_> {
    async fn copy_all(&mut self, destination: &Path) -> Result<()> {
        self.outcome.unix_s =
            self.archive.load_index(&self.catalog).await.context("cannot read the archive's index")?;
        for VolumeInfo { volume, .. } in self.catalog.volumes().await? {
            let root = child(destination, volume.spec.name.replace('/', "_").as_bytes())?;
            self.copy_volume(volume.id, root).await?;
        }
        Ok(rustix::fs::syncfs(File::open(destination)?)?)
    }

    async fn copy_volume(&mut self, volume: VolumeId, root: PathBuf) -> Result<()> {
        let mut pending = vec![PendingFolder { inode: InodeId::ROOT, path: root }];
        while let Some(folder) = pending.pop() {
            fs::create_dir(&folder.path)
                .with_context(|| format!("cannot create {}", folder.path.display()))?;
            for entry in self.catalog.salvage_entries(volume, folder.inode).await? {
                let path = child(&folder.path, &entry.name)?;
                match FileType::from_raw_mode(entry.format) {
                    FileType::Directory => pending.push(PendingFolder { inode: entry.inode, path }),
                    FileType::RegularFile | FileType::Symlink => {
                        self.copy_file(volume, entry.inode, &path).await?
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Copies a file or a symbolic link. A file that cannot be copied whole is counted and left out.
    async fn copy_file(&mut self, volume: VolumeId, inode: InodeId, path: &Path) -> Result<()> {
        let Salvaged { attr, target, extents } = self.catalog.salvage_inode(volume, inode).await?;
        if let Some(target) = target {
            return Ok(std::os::unix::fs::symlink(OsStr::from_bytes(&target), path)?);
        }
        let Some(extents) = extents else {
            self.outcome.absent += 1;
            (self.left_out)(path, "it was not wholly in the archive");
            return Ok(());
        };

        let file = File::create_new(path).with_context(|| format!("cannot create {}", path.display()))?;
        match self.write_contents(&file, attr, &extents).await {
            Ok(()) => {
                self.outcome.files += 1;
                self.outcome.bytes += attr.size;
            }
            Err(error) => {
                fs::remove_file(path)?;
                self.outcome.failed += 1;
                (self.left_out)(path, &format!("{error:#}"));
            }
        }
        Ok(())
    }

    async fn write_contents(&self, file: &File, attr: Attr, extents: &[(Extent, Blob)]) -> Result<()> {
        for (extent, blob) in extents {
            let range = extent.blob_offset..extent.blob_offset + extent.len;
            let span = frames::span(blob.len, &range);
            let stored =
                self.archive.store.get(&self.archive.key(blob.id), span.start, span.end - span.start).await?;
            let bytes = frames::decode(blob.id, &range, &stored).context("its object fails its checksum")?;
            file.write_all_at(&bytes, extent.offset)?;
        }

        file.set_len(attr.size)?;
        let modified = Duration::new(attr.modified.0.max(0) as u64, attr.modified.1);
        file.set_modified(UNIX_EPOCH + modified)?;
        Ok(file.set_permissions(Permissions::from_mode(attr.mode & 0o777))?)
    }
}
