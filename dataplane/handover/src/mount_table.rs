//! The kernel's mount table. Unlike `stat`, it answers even when a mount's server is dead or stopped.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

const TABLE: &str = "/proc/self/mountinfo";
const FILE_SYSTEM_TYPE: &str = "fuse.millrace";

/// What the table says of one mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The file system's `major:minor`.
    pub device: String,
    /// The mount's own flag. Its file system may be unwritable even if this is not set.
    pub read_only: bool,
    pub file_system_type: String,
    pub source: PathBuf,
}

impl Mount {
    /// Whether it is a mount of one of Millrace's FUSE connections. A staged tree's is not.
    pub fn is_millrace_fuse(&self) -> bool {
        self.file_system_type == FILE_SYSTEM_TYPE
    }
}

/// One line of the table.
struct Entry {
    mount_point: PathBuf,
    mount: Mount,
}

/// The topmost mount at exactly this path.
pub fn mount_at(path: &Path) -> io::Result<Option<Mount>> {
    match resolve(path) {
        Ok(path) => Ok(find(&std::fs::read(TABLE)?, &path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// How many mounts there are of the file system of this `major:minor`.
pub fn count(device: &str) -> io::Result<usize> {
    let table = std::fs::read(TABLE)?;
    Ok(entries(&table).filter(|entry| entry.mount.device == device).count())
}

/// Resolves links in all of a path but its last component, which may be a mount that does not answer.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(parent.canonicalize()?.join(name)),
        _ => path.canonicalize(),
    }
}

fn find(table: &[u8], path: &Path) -> Option<Mount> {
    entries(table).find(|entry| entry.mount_point == path).map(|entry| entry.mount)
}

/// The table's entries, the latest first.
fn entries(table: &[u8]) -> impl Iterator<Item = Entry> {
    table.rsplit(|&byte| byte == b'\n').filter_map(parse_line)
}

/// Parses `ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE ...`.
fn parse_line(line: &[u8]) -> Option<Entry> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields.iter().position(|field| field == b"-")?;
    let [_id, _parent, device, _root, mount_point, options, ..] = fields[..dash] else { return None };
    let [file_system_type, source, ..] = fields[dash + 1..] else { return None };

    let mount = Mount {
        device: String::from_utf8_lossy(device).into_owned(),
        read_only: options.starts_with(b"ro"),
        file_system_type: String::from_utf8_lossy(file_system_type).into_owned(),
        source: unescape(source),
    };
    Some(Entry { mount_point: unescape(mount_point), mount })
}

/// Undoes the table's octal escapes, such as `\040` for a space.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        if *first == b'\\'
            && let Some((digits, after)) = rest.split_at_checked(3)
            && let Some(byte) = parse_octal(digits)
        {
            bytes.push(byte);
            field = after;
        } else {
            bytes.push(*first);
            field = rest;
        }
    }
    OsString::from_vec(bytes).into()
}

fn parse_octal(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_topmost_mount_is_found_by_its_unescaped_path() {
        let table = b"1 0 8:1 / /a\\040b rw - ext4 /dev/x rw\n2 1 0:50 / /a\\040b ro,nosuid shared:7 - fuse.millrace fast/v rw\n";
        let expected = Mount {
            device: "0:50".into(),
            read_only: true,
            file_system_type: FILE_SYSTEM_TYPE.into(),
            source: "fast/v".into(),
        };
        assert_eq!(find(table, Path::new("/a b")), Some(expected));
        assert_eq!(find(table, Path::new("/a")), None);
    }
}
