//! A tree's files, by their numbers in its index. Everything here blocks.
//!
//! Only files and directories are ever made, under names that the index has checked, so nothing can land outside the
//! tree. Whatever is made is recorded in a [`UsageChange`].

use std::{
    ffi::OsStr,
    fs::{self, File, FileTimes, Permissions},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, PermissionsExt},
        },
    },
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, Stat},
    io::Errno,
};
use walkdir::WalkDir;

use super::room::{DIRECTORY_BYTES, ENTRY_BYTES, UsageChange, file_cost};
use crate::index::{Index, Kind, ROOT};

/// One task's view of a tree's `files/`.
pub struct Disk<'a> {
    root: PathBuf,
    index: &'a Index,
    /// The directory that was used last. Neighbours in the index mostly share one.
    last_directory: Option<OpenDirectory>,
}

struct OpenDirectory {
    id: u32,
    descriptor: OwnedFd,
}

/// Creates a file with a mode that no finished file has.
fn create_new(parent: &OwnedFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o600))
}

/// Sets the mode outright, because pods of any user must be able to read, whatever the umask.
fn set_directory_mode(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(Kind::Directory.mode()))
}

impl<'a> Disk<'a> {
    pub fn new(root: PathBuf, index: &'a Index) -> Self {
        Self { root, index, last_directory: None }
    }

    pub fn path(&self, id: u32) -> PathBuf {
        self.root.join(self.index.path(id))
    }

    fn name(&self, id: u32) -> &'a OsStr {
        OsStr::from_bytes(self.index.name(id))
    }

    fn directory(&mut self, id: u32) -> io::Result<&OwnedFd> {
        let directory = match self.last_directory.take() {
            Some(last) if last.id == id => last,
            _ => {
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                OpenDirectory { id, descriptor: rustix::fs::open(self.path(id), flags, Mode::empty())? }
            }
        };
        Ok(&self.last_directory.insert(directory).descriptor)
    }

    /// Opens a directory, after making it and its ancestors if they are absent.
    fn make_directory(&mut self, id: u32, change: &mut UsageChange) -> io::Result<&OwnedFd> {
        let mut absent = Vec::new();
        let mut ancestor = id;
        while self.directory(ancestor).is_err() {
            absent.push(self.path(ancestor));
            if ancestor == ROOT {
                break;
            }
            ancestor = self.index.node(ancestor).parent;
        }

        for path in absent.iter().rev() {
            match fs::create_dir(path) {
                Ok(()) => change.store(DIRECTORY_BYTES),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
            set_directory_mode(path)?;
        }
        self.directory(id)
    }

    /// Makes a directory, or corrects the mode of one that is there.
    pub fn finish_directory(&mut self, id: u32, change: &mut UsageChange) -> io::Result<()> {
        self.make_directory(id, change)?;
        set_directory_mode(&self.path(id))
    }

    /// Whether the entry is there and finished.
    pub fn has(&mut self, id: u32) -> bool {
        let name = self.name(id);
        let Ok(parent) = self.directory(self.index.node(id).parent) else { return false };
        rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|stat| self.is_finished(id, &stat))
    }

    /// Whether these are the attributes of the finished entry. A file gets its mode last, and loses its time if
    /// anything writes to it.
    fn is_finished(&self, id: u32, stat: &Stat) -> bool {
        let node = self.index.node(id);
        if stat.st_mode != node.kind.mode() {
            return false;
        }
        if node.kind == Kind::Directory {
            return true;
        }
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(stat.st_mtime as u64));
        stat.st_size as u64 == node.size && modified == Some(self.index.modified(id))
    }

    /// Removes whatever the index does not have, or has as another kind. Returns how many entries that was.
    pub fn remove_strays(&self) -> io::Result<usize> {
        let mut walk = WalkDir::new(&self.root).min_depth(1).into_iter();
        let mut count = 0;
        while let Some(entry) = walk.next() {
            let Ok(entry) = entry else { continue };
            let relative = entry.path().strip_prefix(&self.root).unwrap_or(entry.path());
            let is_directory = entry.file_type().is_dir();
            let id = self.index.find(relative.as_os_str().as_bytes());
            if id.is_some_and(|id| (self.index.node(id).kind == Kind::Directory) == is_directory) {
                continue;
            }

            tracing::warn!(path = %entry.path().display(), "removing what is no part of the revision");
            if is_directory {
                walk.skip_current_dir();
                fs::remove_dir_all(entry.path())?;
            } else {
                fs::remove_file(entry.path())?;
            }
            count += 1;
        }
        Ok(count)
    }

    /// The entries that are not there, in the index's order. The disk is not asked about those in a missing directory.
    pub fn missing(mut self) -> impl Iterator<Item = u32> {
        let mut is_missing = vec![!self.root.exists()];
        (1..self.index.len()).filter(move |&id| {
            let parent = self.index.node(id).parent;
            is_missing.push(is_missing[parent as usize] || !self.has(id));
            is_missing[id as usize]
        })
    }

    /// Reads exactly `len` bytes. A file that is not finished counts as not found.
    pub fn read(&self, id: u32, offset: u64, len: usize) -> io::Result<Bytes> {
        let file = File::open(self.path(id))?;
        if !self.is_finished(id, &rustix::fs::fstat(&file)?) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes.into())
    }

    /// Gives a file its time and then its mode. Its contents must be complete and verified.
    pub fn finish(&self, id: u32, file: &File) -> io::Result<()> {
        file.set_times(FileTimes::new().set_modified(self.index.modified(id)))?;
        file.set_permissions(Permissions::from_mode(self.index.node(id).kind.mode()))
    }

    /// Writes and finishes a file. `parts` must have been verified.
    pub fn write(&mut self, id: u32, parts: &[Bytes], change: &mut UsageChange) -> io::Result<()> {
        let node = self.index.node(id);
        let name = self.name(id);
        let parent = self.make_directory(node.parent, change)?;
        let descriptor = match create_new(parent, name) {
            Ok(descriptor) => {
                change.store(file_cost(node.size));
                descriptor
            }
            // An unfinished or altered file has the name. Another revision's tree may share it, so it is never written
            // to.
            Err(Errno::EXIST) => {
                rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
                create_new(parent, name)?
            }
            Err(error) => return Err(error.into()),
        };

        let mut file = File::from(descriptor);
        for part in parts {
            file.write_all(part)?;
        }
        self.finish(id, &file)
    }

    /// Renames a finished draft into the tree.
    pub fn adopt(&mut self, id: u32, draft: &Path, change: &mut UsageChange) -> io::Result<()> {
        let node = self.index.node(id);
        let name = self.name(id);
        let parent = self.make_directory(node.parent, change)?;
        rustix::fs::renameat(CWD, draft, parent, name)?;
        change.store(file_cost(node.size));
        Ok(())
    }

    /// Makes the file a hard link to `twin`, which has the same path in another tree.
    pub fn link(&mut self, id: u32, other: &mut Disk, twin: u32, change: &mut UsageChange) -> io::Result<()> {
        let name = self.name(id);
        let their_parent = other.directory(other.index.node(twin).parent)?;
        let parent = self.make_directory(self.index.node(id).parent, change)?;
        rustix::fs::linkat(their_parent, name, parent, name, AtFlags::empty())?;
        change.store(ENTRY_BYTES);
        Ok(())
    }
}
