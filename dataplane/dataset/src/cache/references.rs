//! Mount references: the record of which trees pods have mounted. Everything here blocks.
//!
//! A reference is a file that reads `VOLUME DIGEST WHOLE`, where the last is `true` if the tree was whole when it was
//! mounted. They are files so that they outlive this process, as the mounts do.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use millrace_core::ids::VolumeId;
use parking_lot::{Mutex, MutexGuard};

use super::{tree::Key, trees::names_in};

pub struct MountReferences {
    folder: Option<PathBuf>,
    lock: Mutex<()>,
}

/// The references, while this process can add none elsewhere.
///
/// An eviction looks for a reference and unseals the tree under one such lock. A new reference therefore either stops
/// the eviction, or finds that the tree is not whole.
pub struct LockedReferences<'a> {
    folder: Option<&'a Path>,
    _guard: MutexGuard<'a, ()>,
}

impl MountReferences {
    pub fn open(folder: Option<PathBuf>) -> io::Result<Self> {
        if let Some(folder) = &folder {
            fs::create_dir_all(folder)?;
        }
        Ok(Self { folder, lock: Mutex::default() })
    }

    pub fn lock(&self) -> LockedReferences<'_> {
        LockedReferences { folder: self.folder.as_deref(), _guard: self.lock.lock() }
    }
}

impl LockedReferences<'_> {
    pub fn add(&self, name: &str, Key { volume, digest }: &Key, is_whole: bool) -> Result<()> {
        let folder = self.folder.context("this cache keeps no mount references")?;
        fs::write(folder.join(name), format!("{volume} {digest} {is_whole}"))?;
        Ok(())
    }

    /// The trees that have references, each with whether any of those found it whole. A file that cannot be read or
    /// parsed is skipped.
    pub fn read(&self) -> HashMap<Key, bool> {
        let mut referenced = HashMap::new();
        let Some(folder) = self.folder else { return referenced };
        for name in names_in(folder) {
            let Ok(text) = fs::read_to_string(folder.join(name)) else { continue };
            if let [volume, digest, whole] = text.split(' ').collect::<Vec<_>>()[..]
                && let Ok(volume) = volume.parse()
            {
                let key = Key { volume: VolumeId(volume), digest: digest.to_owned() };
                *referenced.entry(key).or_default() |= whole == "true";
            }
        }
        referenced
    }
}
