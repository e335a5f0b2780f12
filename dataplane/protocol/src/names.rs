//! The rules of names that a volume's owner applies, and that a mount of a relaxed volume must apply alike.
//!
//! Each error is an errno.

use millrace_core::ids::InodeId;

use crate::{
    inode::{Attr, MAX_NAME_BYTES, Time},
    metadata::NewInode,
};

const MAX_TARGET_BYTES: usize = 4095;
/// The types of inode, other than a symbolic link.
const PLAIN_FORMATS: [u32; 6] =
    [libc::S_IFREG, libc::S_IFDIR, libc::S_IFIFO, libc::S_IFSOCK, libc::S_IFBLK, libc::S_IFCHR];

/// Fails if no inode could have the name.
pub fn check_name(name: &[u8]) -> Result<(), i32> {
    if name.len() > MAX_NAME_BYTES {
        return Err(libc::ENAMETOOLONG);
    }
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        return Err(libc::EINVAL);
    }
    Ok(())
}

/// The size of a new inode, provided that one can have this mode and this target of a symbolic link.
pub fn initial_size(mode: u32, target: Option<&[u8]>) -> Result<u64, i32> {
    match (mode & libc::S_IFMT, target) {
        (libc::S_IFLNK, Some(target)) if target.len() > MAX_TARGET_BYTES => Err(libc::ENAMETOOLONG),
        (libc::S_IFLNK, Some(target)) => Ok(target.len() as u64),
        (format, None) if PLAIN_FORMATS.contains(&format) => Ok(0),
        _ => Err(libc::EINVAL),
    }
}

impl NewInode {
    /// The same permissions and owner, for a regular file.
    pub fn as_file(self) -> Self {
        Self { mode: libc::S_IFREG | (self.mode & 0o7777), ..self }
    }
}

impl Attr {
    /// The attributes of a new inode, with what it inherits from this directory other than an ACL.
    pub fn new_child(&self, id: InodeId, NewInode { mode, uid, gid, umask }: NewInode, now: Time) -> Self {
        let mode = if self.acls.default { mode } else { mode & !(umask & 0o777) };
        let mut child = Self::new(id, mode & (libc::S_IFMT | 0o7777), uid, gid, now);
        child.striping = self.striping;
        if self.mode & libc::S_ISGID != 0 {
            child.gid = self.gid;
            if child.is_directory() {
                child.mode |= libc::S_ISGID;
            }
        }
        child
    }

    /// Accounts for a name that `child` has gained in this directory.
    pub fn add_entry(&mut self, child: &Self, now: Time) {
        self.size += 1;
        self.links = self.links.saturating_add(child.is_directory().into());
        self.touch(now);
    }

    /// Accounts for a name that `child` has lost in this directory.
    pub fn remove_entry(&mut self, child: &Self, now: Time) {
        self.size -= 1;
        self.links -= u32::from(child.is_directory());
        self.touch(now);
    }

    /// Accounts for a name that this inode has lost.
    pub fn lose_name(&mut self, now: Time) {
        self.links = if self.is_directory() { 0 } else { self.links - 1 };
        self.changed = now;
    }

    /// Fails unless the inode can lose a name to `rmdir` or, if not `as_directory`, to `unlink`.
    pub fn check_removable(&self, as_directory: bool) -> Result<(), i32> {
        match (self.is_directory(), as_directory) {
            (true, false) => Err(libc::EISDIR),
            (false, true) => Err(libc::ENOTDIR),
            (true, true) if self.size > 0 => Err(libc::ENOTEMPTY),
            _ => Ok(()),
        }
    }
}
