//! An empty folder of any file system.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use millrace_protocol::{
    acl::{ACCESS_XATTR, DEFAULT_XATTR},
    inode::Time,
};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use super::Target;
use crate::rows::Inode;

pub struct Folder {
    path: PathBuf,
    was_made: AtomicBool,
    not_owned: AtomicU64,
}

/// Runs a step that blocks, and names its file in the error.
async fn at<T: Send + 'static>(
    path: &Path,
    step: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let own = path.to_owned();
    tokio::task::spawn_blocking(move || step(&own))
        .await?
        .with_context(|| format!("cannot restore {}", path.display()))
}

/// Until it is finished, an inode is for the restoring user alone.
fn make(path: &Path, inode: &Inode) -> io::Result<()> {
    match inode.format() {
        libc::S_IFDIR => DirBuilder::new().mode(0o700).create(path),
        libc::S_IFREG => {
            File::options().write(true).create_new(true).mode(0o600).open(path)?.set_len(inode.size)
        }
        libc::S_IFLNK => symlink(OsStr::from_bytes(inode.target.as_deref().map_or(&[], Vec::as_slice)), path),
        format => Ok(rustix::fs::mknodat(
            CWD,
            path,
            FileType::from_raw_mode(format),
            Mode::RUSR,
            inode.device.into(),
        )?),
    }
}

/// Returns whether the inode has its owner, which only root can give it.
fn finish(path: &Path, inode: &Inode) -> io::Result<bool> {
    let is_root = rustix::process::geteuid().is_root();
    let is_owned = match lchown(path, Some(inode.uid), Some(inode.gid)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !is_root => false,
        changed => changed.map(|()| true)?,
    };
    // An access list sets the mode, which may then forbid setting the others.
    let (lists, others): (Vec<_>, Vec<_>) =
        inode.xattrs.iter().partition(|(name, _)| name[..] == *ACCESS_XATTR);
    for (name, value) in others.into_iter().chain(lists) {
        rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty())
            .map_err(|errno| io::Error::other(format!("its attribute {}: {errno}", name.escape_ascii())))?;
    }
    if inode.format() != libc::S_IFLNK {
        // A set-id bit must not come to stand for the restoring user.
        fs::set_permissions(
            path,
            Permissions::from_mode(inode.mode & if is_owned { 0o7777 } else { 0o1777 }),
        )?;
    }
    let time = |Time(tv_sec, nanos): Time| Timespec { tv_sec, tv_nsec: nanos.into() };
    let times = Timestamps { last_access: time(inode.accessed), last_modification: time(inode.modified) };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(is_owned)
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, was_made: false.into(), not_owned: 0.into() }
    }

    /// How many inodes belong to the restoring user, who could not give them their owner.
    pub fn not_owned(&self) -> u64 {
        self.not_owned.load(Relaxed)
    }
}

impl Target for Folder {
    type Node = PathBuf;

    async fn begin(&self) -> Result<PathBuf> {
        self.was_made.store(!self.path.exists(), Relaxed);
        let is_empty = at(&self.path, |path| {
            fs::create_dir_all(path)?;
            Ok(fs::read_dir(path)?.next().is_none())
        });
        ensure!(is_empty.await?, "{} is not empty: restore into a new folder", self.path.display());
        // The files would inherit the one, and the other is not the backup's.
        let root = self.path.canonicalize()?;
        for list in [DEFAULT_XATTR, ACCESS_XATTR] {
            let _ = rustix::fs::removexattr(&root, list);
        }
        Ok(root)
    }

    async fn make(&self, parent: &PathBuf, name: &[u8], inode: &Inode) -> Result<PathBuf> {
        let path = parent.join(OsStr::from_bytes(name));
        let inode = inode.clone();
        at(&path, move |path| make(path, &inode)).await?;
        Ok(path)
    }

    async fn link(&self, existing: &PathBuf, parent: &PathBuf, name: &[u8]) -> Result<()> {
        let existing = existing.clone();
        at(&parent.join(OsStr::from_bytes(name)), move |path| fs::hard_link(existing, path)).await
    }

    async fn write(&self, file: &PathBuf, pieces: Vec<(u64, Bytes)>) -> Result<()> {
        at(file, move |path| {
            let file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
            for (offset, bytes) in pieces {
                file.write_all_at(&bytes, offset)?;
            }
            // A network file system reports a failed write only here. Dropping the file would ignore that.
            file.sync_data()
        })
        .await
    }

    async fn finish(&self, node: &PathBuf, inode: &Inode) -> Result<()> {
        let inode = inode.clone();
        let is_owned = at(node, move |path| finish(path, &inode)).await?;
        self.not_owned.fetch_add((!is_owned).into(), Relaxed);
        Ok(())
    }

    async fn commit(&self) -> Result<()> {
        at(&self.path, |path| {
            let root = File::open(path)?;
            rustix::fs::syncfs(&root)?;
            root.sync_all()
        })
        .await
    }

    async fn undo(&self) -> Result<()> {
        let was_made = self.was_made.load(Relaxed);
        at(&self.path, move |path| {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    fs::remove_dir_all(entry.path())
                } else {
                    fs::remove_file(entry.path())
                }?;
            }
            if was_made { fs::remove_dir(path) } else { Ok(()) }
        })
        .await
    }
}
