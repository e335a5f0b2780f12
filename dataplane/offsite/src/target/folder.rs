//! An empty folder of any file system.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result};
use bytes::Bytes;
use millrace_protocol::{
    acl::{ACCESS_XATTR, DEFAULT_XATTR},
    inode::Time,
};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use super::Target;
use crate::{crypto::random, rows::Inode};

pub struct Folder {
    path: PathBuf,
    was_made: AtomicBool,
    /// A file that shows the folder to be unfinished. It is set once the folder is known to have been empty.
    marker: OnceLock<PathBuf>,
    not_owned: AtomicU64,
    left_out: Mutex<Vec<String>>,
}

/// The start of the marker's name.
const MARKER: &str = "RESTORE-UNFINISHED-";

/// What an inode could not be given.
#[derive(Default)]
struct Lacks {
    /// Only root can give it that.
    owner: bool,
    attributes: Vec<String>,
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

fn finish(path: &Path, inode: &Inode) -> io::Result<Lacks> {
    let is_root = rustix::process::geteuid().is_root();
    let mut lacks = Lacks::default();
    let mut permissions = inode.mode & 0o7777;
    match lchown(path, Some(inode.uid), Some(inode.gid)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !is_root => {
            lacks.owner = true;
            // A set-id bit must not come to stand for the restoring user.
            permissions &= !0o6000;
        }
        changed => changed?,
    }
    // An access list sets the mode, which may then forbid setting the others.
    let (lists, others): (Vec<_>, Vec<_>) =
        inode.xattrs.iter().partition(|(name, _)| name[..] == *ACCESS_XATTR);
    for (name, value) in others.into_iter().chain(lists) {
        if let Err(errno) = rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty()) {
            lacks.attributes.push(format!("its attribute {}: {errno}", name.escape_ascii()));
            // Without the list, the mode would let in those whom the list kept out.
            if name[..] == *ACCESS_XATTR {
                permissions &= !0o077;
            }
        }
    }
    if inode.format() != libc::S_IFLNK {
        fs::set_permissions(path, Permissions::from_mode(permissions))?;
    }
    let time = |Time(tv_sec, nanos): Time| Timespec { tv_sec, tv_nsec: nanos.into() };
    let times = Timestamps { last_access: time(inode.accessed), last_modification: time(inode.modified) };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(lacks)
}

fn sync(folder: &Path) -> io::Result<()> {
    let folder = File::open(folder)?;
    rustix::fs::syncfs(&folder)?;
    folder.sync_all()
}

/// Makes a folder if there is none, and fails unless it can be restored into.
fn claim(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    let names: Vec<_> = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    let user = rustix::process::geteuid();
    Err(io::Error::other(if names.iter().any(|name| name.as_bytes().starts_with(MARKER.as_bytes())) {
        "it has an unfinished restore, whose files lack bytes: delete it, or restore into a new folder"
    } else if !names.is_empty() {
        "it is not empty: restore into a new folder"
    } else if !user.is_root() && fs::metadata(path)?.uid() != user.as_raw() {
        "it belongs to another user: restore into a new folder"
    } else {
        return Ok(());
    }))
}

/// Removes all that is in a folder, and the marker last.
fn empty(path: &Path, marker: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else if Some(&*entry.file_name()) != marker.file_name() {
            fs::remove_file(entry.path())?;
        }
    }
    fs::remove_file(marker).or_else(|error| if marker.exists() { Err(error) } else { Ok(()) })
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            was_made: false.into(),
            marker: OnceLock::new(),
            not_owned: 0.into(),
            left_out: Mutex::default(),
        }
    }

    /// How many inodes belong to the restoring user, who could not give them their owner.
    pub fn not_owned(&self) -> u64 {
        self.not_owned.load(Relaxed)
    }

    /// The devices and attributes that the folder would not take, each with its path and the reason.
    pub fn left_out(&self) -> Vec<String> {
        self.left_out.lock().clone()
    }

    fn leave_out(&self, path: &Path, what: &str) {
        self.left_out.lock().push(format!("{}: {what}", path.display()));
    }
}

impl Target for Folder {
    /// `None` for what has been left out.
    type Node = Option<PathBuf>;

    async fn begin(&self) -> Result<Self::Node> {
        self.was_made.store(!self.path.exists(), Relaxed);
        at(&self.path, claim).await?;
        // The files would inherit the one, and the other is not the backup's.
        let root = self.path.canonicalize()?;
        for list in [DEFAULT_XATTR, ACCESS_XATTR] {
            let _ = rustix::fs::removexattr(&root, list);
        }
        let marker = self.marker.get_or_init(|| root.join(format!("{MARKER}{}", hex::encode(random::<4>()))));
        at(marker, |path| File::create_new(path)?.sync_all()).await?;
        Ok(Some(root))
    }

    async fn make(&self, parent: &Self::Node, name: &[u8], inode: &Inode) -> Result<Self::Node> {
        let path = parent.as_ref().context("only a folder has names")?.join(OsStr::from_bytes(name));
        let is_special = !matches!(inode.format(), libc::S_IFDIR | libc::S_IFREG | libc::S_IFLNK);
        let inode = inode.clone();
        match at(&path, move |path| make(path, &inode)).await {
            Err(error) if is_special => {
                self.leave_out(&path, &format!("a special file: {}", error.root_cause()));
                Ok(None)
            }
            made => made.map(|()| Some(path)),
        }
    }

    async fn link(&self, existing: &Self::Node, parent: &Self::Node, name: &[u8]) -> Result<()> {
        let path = parent.as_ref().context("only a folder has names")?.join(OsStr::from_bytes(name));
        let Some(existing) = existing.clone() else {
            self.leave_out(&path, "a link to a special file");
            return Ok(());
        };
        at(&path, move |path| fs::hard_link(existing, path)).await
    }

    async fn write(&self, file: &Self::Node, pieces: Vec<(u64, Bytes)>) -> Result<()> {
        at(file.as_ref().context("only a regular file has bytes")?, move |path| {
            let file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
            for (offset, bytes) in pieces {
                file.write_all_at(&bytes, offset)?;
            }
            // A network file system reports a failed write only here. Dropping the file would ignore that.
            file.sync_data()
        })
        .await
    }

    async fn finish(&self, node: &Self::Node, inode: &Inode) -> Result<()> {
        let Some(path) = node else { return Ok(()) };
        // The root is finished last. Removing the marker any later would change its time.
        if let Some(marker) = self.marker.get().filter(|marker| marker.parent() == Some(path)) {
            at(path, sync).await?;
            at(marker, |marker| fs::remove_file(marker)).await?;
        }
        let inode = inode.clone();
        let lacks = at(path, move |path| finish(path, &inode)).await?;
        self.not_owned.fetch_add(lacks.owner.into(), Relaxed);
        for attribute in lacks.attributes {
            self.leave_out(path, &attribute);
        }
        Ok(())
    }

    async fn commit(&self) -> Result<()> {
        at(&self.path, sync).await
    }

    /// It does nothing to a folder that was not found empty.
    async fn undo(&self) -> Result<()> {
        let Some(marker) = self.marker.get().cloned() else { return Ok(()) };
        let was_made = self.was_made.load(Relaxed);
        at(&self.path, move |path| {
            empty(path, &marker)?;
            if was_made { fs::remove_dir(path) } else { Ok(()) }
        })
        .await
    }
}
