//! Which block devices a selector names.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use globset::{GlobBuilder, GlobMatcher};

use crate::{remote, sysfs};

/// The unit in which sysfs gives sizes, whatever the device.
const SECTOR_BYTES: u64 = 512;
/// How far below `/dev` a path may be, which is enough for `/dev/disk/by-id`.
const PATH_DEPTH: u32 = 2;

/// Conditions on block devices. A device must meet every one that is set. Without a model or a path, a selector
/// names nothing.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    model: Option<GlobMatcher>,
    paths: Vec<GlobMatcher>,
    min_bytes: u64,
    /// Whether blank disks that are attached over a network may be formatted.
    pub formats_remote: bool,
}

/// A block device that a selector names.
#[derive(Clone, Debug)]
pub struct Device {
    /// The device's path, as the host names it.
    pub path: PathBuf,
    /// The device's path, as this process reaches it.
    pub local_path: PathBuf,
    pub sysfs: PathBuf,
    pub size_bytes: u64,
    /// Whether it is attached over a network, so that other nodes may see it too.
    pub is_remote: bool,
    /// How it is attached, if that is over a network and the selector does not ask for such disks. It is then never
    /// formatted.
    pub unwanted_attachment: Option<String>,
}

fn glob(pattern: &str) -> io::Result<GlobMatcher> {
    let glob = GlobBuilder::new(pattern).literal_separator(true).build().map_err(io::Error::other)?;
    Ok(glob.compile_matcher())
}

/// Where this process finds the host's `path`, given that it sees the host's files under `host_root`.
pub fn beneath(host_root: &Path, path: &Path) -> PathBuf {
    host_root.join(path.strip_prefix("/").unwrap_or(path))
}

impl Selector {
    pub fn new(model: Option<&str>, paths: &[String], min_bytes: u64) -> io::Result<Self> {
        if let Some(path) = paths.iter().find(|path| !path.starts_with("/dev/")) {
            return Err(io::Error::other(format!("the drive path {path:?} must begin with /dev/")));
        }
        let paths = paths.iter().map(|path| glob(path)).collect::<io::Result<_>>()?;
        Ok(Self { model: model.map(glob).transpose()?, paths, min_bytes, formats_remote: false })
    }

    pub fn is_empty(&self) -> bool {
        self.model.is_none() && self.paths.is_empty()
    }

    /// The devices that the selector names, each once, however many of its names match.
    pub fn find(&self, host_root: &Path) -> Vec<Device> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut names = Vec::new();
        let depth = if self.paths.is_empty() { 0 } else { PATH_DEPTH };
        list(host_root, Path::new("/dev"), depth, &mut names);
        names.sort();

        let mut found: Vec<Device> = Vec::new();
        for device in names.into_iter().filter_map(|path| self.consider(host_root, path)) {
            if found.iter().all(|known| known.sysfs != device.sysfs) {
                found.push(device);
            }
        }
        found
    }

    /// The device at `path`, if there is one and it meets the conditions.
    fn consider(&self, host_root: &Path, path: PathBuf) -> Option<Device> {
        if !self.paths.is_empty() && !self.paths.iter().any(|pattern| pattern.is_match(&path)) {
            return None;
        }
        let local_path = beneath(host_root, &path);
        let metadata = fs::metadata(&local_path).ok().filter(|found| found.file_type().is_block_device())?;
        let sysfs = sysfs::block_device(metadata.rdev());

        let sectors: u64 = sysfs::read(&sysfs.join("size"))?.parse().ok()?;
        let size_bytes = sectors * SECTOR_BYTES;
        if size_bytes < self.min_bytes.max(1) || !self.fits_model(&sysfs) {
            return None;
        }

        let attachment = remote::attachment(&sysfs);
        Some(Device {
            path,
            local_path,
            sysfs,
            size_bytes,
            is_remote: attachment.is_some(),
            unwanted_attachment: attachment.filter(|attachment| !self.asks_for(attachment)),
        })
    }

    /// A partition has no model, so a model names whole drives only.
    fn fits_model(&self, sysfs: &Path) -> bool {
        let Some(glob) = &self.model else { return true };
        sysfs::read(&sysfs.join("device/model")).is_some_and(|model| glob.is_match(model))
    }

    /// Whether the selector asks for network-attached disks of this kind: for all, or for exactly this model.
    fn asks_for(&self, attachment: &str) -> bool {
        self.formats_remote || self.model.as_ref().is_some_and(|model| model.glob().glob() == attachment)
    }
}

/// Adds the host's names for what is in `folder`, and in folders up to `depth` below it.
fn list(host_root: &Path, folder: &Path, depth: u32, names: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(beneath(host_root, folder)).into_iter().flatten().flatten() {
        let path = folder.join(entry.file_name());
        match entry.file_type() {
            Ok(kind) if kind.is_dir() && depth > 0 => list(host_root, &path, depth - 1, names),
            _ => names.push(path),
        }
    }
}
