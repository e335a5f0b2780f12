//! The kernel's mount table. Unlike `stat`, it answers even when a mount's server is dead or stopped.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

pub const FILE_SYSTEM_TYPE: &str = "fuse.millrace";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// `major:minor`
    pub device: String,
    pub read_only: bool,
    pub file_system_type: String,
    pub source: PathBuf,
}

/// Resolves links in all of a path but its last component, which may be a mount that does not answer.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(parent.canonicalize()?.join(name)),
        _ => path.canonicalize(),
    }
}

/// The topmost mount at exactly this path.
pub fn mount_at(path: &Path) -> io::Result<Option<Mount>> {
    match resolve(path) {
        Ok(path) => Ok(find(&std::fs::read("/proc/self/mountinfo")?, &path)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// How many mounts there are of the file system of this `major:minor`.
pub fn count(device: &str) -> io::Result<usize> {
    let table = std::fs::read("/proc/self/mountinfo")?;
    Ok(parse(&table).filter(|(_, mount)| mount.device == device).count())
}

fn find(table: &[u8], path: &Path) -> Option<Mount> {
    parse(table).find(|(at, _)| at == path).map(|(_, mount)| mount)
}

/// Each mount with its place, the latest first.
fn parse(table: &[u8]) -> impl Iterator<Item = (PathBuf, Mount)> {
    table.rsplit(|&byte| byte == b'\n').filter_map(|line| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let dash = fields.iter().position(|field| field == b"-").filter(|&dash| dash > 5)?;
        let text = |at: usize| Some(String::from_utf8_lossy(fields.get(at)?).into_owned());
        let mount = Mount {
            device: text(2)?,
            read_only: fields[5].starts_with(b"ro"),
            file_system_type: text(dash + 1)?,
            source: unescape(fields.get(dash + 2)?),
        };
        Some((unescape(fields[4]), mount))
    })
}

fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = rest
            .get(..3)
            .filter(|_| *first == b'\\')
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(octal.unwrap_or(*first));
        field = if octal.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(bytes).into()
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
