//! Between Millrace's attributes and the kernel's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use millrace_meta::{
    inode::{Attr, Time},
    protocol::SetTime,
};

/// What programs that size their buffers by `st_blksize` should use.
pub const PREFERRED_IO_BYTES: u32 = 1 << 17;

pub fn file_type(format: u32) -> FileType {
    match format {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFBLK => FileType::BlockDevice,
        libc::S_IFCHR => FileType::CharDevice,
        _ => FileType::RegularFile,
    }
}

fn system_time(Time(seconds, nanos): Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let base = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    base.and_then(|base| base.checked_add(Duration::from_nanos(nanos.into()))).unwrap_or(UNIX_EPOCH)
}

pub fn set_time(time: TimeOrNow) -> SetTime {
    let TimeOrNow::SpecificTime(time) = time else { return SetTime::Now };
    let nanos = time
        .duration_since(UNIX_EPOCH)
        .map_or_else(|before| -(before.duration().as_nanos() as i128), |after| after.as_nanos() as i128);
    SetTime::To(Time(nanos.div_euclid(1_000_000_000) as i64, nanos.rem_euclid(1_000_000_000) as u32))
}

/// With a mount group, every inode appears to belong to it and to give it the owner's rights. That is
/// what the kubelet's recursive `chown` would do for `fsGroup`, at no cost and changing nothing stored.
pub fn for_kernel(attr: &Attr, group: Option<u32>) -> FileAttr {
    let own = attr.mode & 0o7777;
    let perm = match group {
        Some(_) if attr.is_directory() => own | (own & 0o700) >> 3 | libc::S_ISGID,
        // A file must never become set-group-id for a group that its owner did not choose.
        Some(_) => (own | (own & 0o700) >> 3) & !libc::S_ISGID,
        None => own,
    };
    FileAttr {
        ino: INodeNo(attr.id.0),
        size: attr.size,
        blocks: attr.stored_bytes.div_ceil(512),
        atime: system_time(attr.accessed),
        mtime: system_time(attr.modified),
        ctime: system_time(attr.changed),
        crtime: UNIX_EPOCH,
        kind: file_type(attr.format()),
        perm: perm as u16,
        nlink: attr.links,
        uid: attr.uid,
        gid: group.unwrap_or(attr.gid),
        rdev: attr.device,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_on_both_sides_of_1970_come_back_exactly() {
        for time in [Time(0, 0), Time(-1, 999_999_999), Time(-86_400, 0), Time(1 << 40, 1)] {
            assert!(
                matches!(set_time(TimeOrNow::SpecificTime(system_time(time))), SetTime::To(back) if back == time)
            );
        }
    }
}
