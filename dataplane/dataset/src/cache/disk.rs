//! A tree's files, by their numbers in its index. Everything here blocks.
//!
//! Only files and directories are ever made, under names that the index has checked, so nothing can land
//! outside the tree. What is made is added to `change`, as `Room::change` asks.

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

use super::room::{DIRECTORY_BYTES, ENTRY_BYTES, cost};
use crate::index::{Index, Kind, ROOT};

pub struct Disk<'a> {
    root: PathBuf,
    index: &'a Index,
    /// The directory last used. Neighbours in the index mostly share one.
    open: Option<(u32, OwnedFd)>,
}

impl<'a> Disk<'a> {
    pub fn new(root: PathBuf, index: &'a Index) -> Self {
        Self { root, index, open: None }
    }

    pub fn path(&self, id: u32) -> PathBuf {
        self.root.join(self.index.path(id))
    }

    fn name(&self, id: u32) -> &'a OsStr {
        OsStr::from_bytes(self.index.name(id))
    }

    fn directory(&mut self, id: u32) -> io::Result<&OwnedFd> {
        let directory = match self.open.take() {
            Some((open, directory)) if open == id => directory,
            _ => rustix::fs::open(
                self.path(id),
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )?,
        };
        Ok(&self.open.insert((id, directory)).1)
    }

    /// With its ancestors. Modes are set outright: pods of any user must be able to read, whatever the umask.
    fn make_directory(&mut self, id: u32, change: &mut i64) -> io::Result<&OwnedFd> {
        let index = self.index;
        let mut absent = Vec::new();
        for id in std::iter::successors(Some(id), |&id| (id != ROOT).then(|| index.node(id).parent)) {
            match self.directory(id) {
                Ok(_) => break,
                Err(_) => absent.push(self.path(id)),
            }
        }
        for path in absent.iter().rev() {
            match fs::create_dir(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => *change += made.map(|()| DIRECTORY_BYTES as i64)?,
            }
            fs::set_permissions(path, Permissions::from_mode(Kind::Directory.mode()))?;
        }
        self.directory(id)
    }

    /// Also for one that is there with another mode.
    pub fn finish_directory(&mut self, id: u32, change: &mut i64) -> io::Result<()> {
        self.make_directory(id, change)?;
        fs::set_permissions(self.path(id), Permissions::from_mode(Kind::Directory.mode()))
    }

    pub fn has(&mut self, id: u32) -> bool {
        let node = self.index.node(id);
        let name = self.name(id);
        let stat = self
            .directory(node.parent)
            .and_then(|parent| Ok(rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?));
        stat.is_ok_and(|stat| self.matches(id, &stat))
    }

    /// A file gets its mode last, and loses its time if anything writes to it.
    fn matches(&self, id: u32, stat: &Stat) -> bool {
        let node = self.index.node(id);
        let time = UNIX_EPOCH.checked_add(Duration::from_secs(stat.st_mtime as u64));
        stat.st_mode == node.kind.mode()
            && (node.kind == Kind::Directory
                || (stat.st_size as u64, time) == (node.size, Some(self.index.modified(id))))
    }

    /// Removes whatever the index does not have.
    pub fn remove_strays(&self) -> io::Result<usize> {
        let mut walk = walkdir::WalkDir::new(&self.root).min_depth(1).into_iter();
        let mut count = 0;
        while let Some(entry) = walk.next() {
            let Ok(entry) = entry else { continue };
            let path = entry.path().strip_prefix(&self.root).unwrap_or(entry.path());
            let is_directory = entry.file_type().is_dir();
            if self
                .index
                .find(path.as_os_str().as_bytes())
                .is_none_or(|id| (self.index.node(id).kind == Kind::Directory) != is_directory)
            {
                tracing::warn!(path = %entry.path().display(), "removing what is no part of the revision");
                is_directory.then(|| walk.skip_current_dir());
                if is_directory {
                    fs::remove_dir_all(entry.path())?
                } else {
                    fs::remove_file(entry.path())?
                }
                count += 1;
            }
        }
        Ok(count)
    }

    /// What is not there, in the index's order.
    pub fn missing(mut self) -> impl Iterator<Item = u32> {
        let mut is_absent = vec![!self.root.exists()];
        (1..self.index.len()).filter(move |&id| {
            is_absent.push(is_absent[self.index.node(id).parent as usize] || !self.has(id));
            is_absent[id as usize]
        })
    }

    pub fn read(&self, id: u32, offset: u64, len: usize) -> io::Result<Bytes> {
        let file = File::open(self.path(id))?;
        if !self.matches(id, &rustix::fs::fstat(&file)?) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes.into())
    }

    /// Gives a file whose contents are complete its mode and time.
    pub fn finish(&self, id: u32, file: &File) -> io::Result<()> {
        file.set_times(FileTimes::new().set_modified(self.index.modified(id)))?;
        file.set_permissions(Permissions::from_mode(self.index.node(id).kind.mode()))
    }

    /// `parts` must have been verified.
    pub fn write(&mut self, id: u32, parts: &[Bytes], change: &mut i64) -> io::Result<()> {
        let node = self.index.node(id);
        let name = self.name(id);
        let parent = self.make_directory(node.parent, change)?;
        let create = || {
            rustix::fs::openat(
                parent,
                name,
                OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                Mode::from_raw_mode(0o600),
            )
        };
        let mut file = File::from(match create() {
            // It may be shared with another revision's tree, and so is never written to.
            Err(Errno::EXIST) => rustix::fs::unlinkat(parent, name, AtFlags::empty()).and_then(|()| create()),
            other => other.inspect(|_| *change += cost(node.size) as i64),
        }?);
        parts.iter().try_for_each(|part| file.write_all(part))?;
        self.finish(id, &file)
    }

    /// Puts a finished draft in its place.
    pub fn adopt(&mut self, id: u32, draft: &Path, change: &mut i64) -> io::Result<()> {
        let node = self.index.node(id);
        let name = self.name(id);
        rustix::fs::renameat(CWD, draft, self.make_directory(node.parent, change)?, name)?;
        *change += cost(node.size) as i64;
        Ok(())
    }

    /// Shares the file `theirs` of another tree.
    pub fn link(&mut self, id: u32, other: &mut Disk, theirs: u32, change: &mut i64) -> io::Result<()> {
        let name = self.name(id);
        let parents = (self.index.node(id).parent, other.index.node(theirs).parent);
        rustix::fs::linkat(
            other.directory(parents.1)?,
            name,
            self.make_directory(parents.0, change)?,
            name,
            AtFlags::empty(),
        )?;
        *change += ENTRY_BYTES as i64;
        Ok(())
    }
}
