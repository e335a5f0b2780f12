//! Making a staged tree immutable, as `chattr +i` does.
//!
//! A read-only mount is not enough for a pod that did not ask for one: runc 1.2 and later clear the flag
//! when they bind the mount into such a container, and root could then change what other pods read.

use std::{fs::File, io, path::Path};

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

pub fn is_frozen(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::IMMUTABLE)))
}

/// The root comes last, so it says whether all of the tree is done. This blocks.
pub fn set(root: &Path, frozen: bool) -> io::Result<()> {
    for entry in walkdir::WalkDir::new(root).contents_first(true) {
        let file = File::open(entry?.path())?;
        let mut flags = ioctl_getflags(&file)?;
        if flags.contains(IFlags::IMMUTABLE) != frozen {
            flags.toggle(IFlags::IMMUTABLE);
            ioctl_setflags(&file, flags)?;
        }
    }
    Ok(())
}
