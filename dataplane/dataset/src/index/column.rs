//! An array that leaves memory for a scratch file once it is large, from where the kernel reads it a page at a time.
//!
//! If the disk is full or broken, the array stays in memory, since a tree must open without its disk.

use std::{
    fs::{self, File},
    io,
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
};

use memmap2::MmapMut;
use rustix::fs::FallocateFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Where, and from what size, columns are kept on a disk.
#[derive(Clone)]
pub struct Scratch {
    pub folder: PathBuf,
    pub from_bytes: usize,
}

impl Scratch {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), from_bytes: 16 << 20 }
    }
}

pub trait Item: Copy + FromBytes + IntoBytes + Immutable + KnownLayout {}

impl<T: Copy + FromBytes + IntoBytes + Immutable + KnownLayout> Item for T {}

pub enum Column<T> {
    Small(Vec<T>),
    Large {
        file: File,
        map: MmapMut,
        len: usize,
    },
    /// The disk has refused it.
    Homeless(Vec<T>),
}

/// The room is allocated first, so that a full disk is an error here and not a fault at a later write.
fn map_grown(file: &File, bytes: usize) -> io::Result<MmapMut> {
    rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes as u64)?;
    #[allow(unsafe_code)]
    // SAFETY: the file has no name, so only its column can change it, and that uses one map at a time.
    unsafe {
        MmapMut::map_mut(file)
    }
}

impl<T: Item> Column<T> {
    pub fn new() -> Self {
        Self::Small(Vec::new())
    }

    pub fn extend(&mut self, items: &[T], scratch: &Scratch) {
        let start = self.len();
        if let Err(error) = self.make_room(size_of::<T>() * (start + items.len()), scratch) {
            tracing::warn!(%error, "the cache's disk cannot take a Dataset's index, which stays in memory");
            *self = Self::Homeless(self.to_vec());
        }
        match self {
            Self::Small(all) | Self::Homeless(all) => all.extend(items),
            Self::Large { len, .. } => {
                *len += items.len();
                self[start..].copy_from_slice(items);
            }
        }
    }

    fn make_room(&mut self, bytes: usize, scratch: &Scratch) -> io::Result<()> {
        match self {
            Self::Small(all) if bytes >= scratch.from_bytes => {
                fs::create_dir_all(&scratch.folder)?;
                let file = tempfile::tempfile_in(&scratch.folder)?;
                let mut map = map_grown(&file, bytes + 1)?;
                map[..all.as_bytes().len()].copy_from_slice(all.as_bytes());
                *self = Self::Large { file, map, len: all.len() };
            }
            Self::Large { file, map, .. } if map.len() < bytes => *map = map_grown(file, bytes + bytes / 8)?,
            _ => {}
        }
        Ok(())
    }
}

impl<T: Item> Deref for Column<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Small(all) | Self::Homeless(all) => all,
            Self::Large { map, len, .. } => {
                <[T]>::ref_from_bytes(&map[..len * size_of::<T>()]).expect("a map is aligned to a page")
            }
        }
    }
}

impl<T: Item> DerefMut for Column<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Small(all) | Self::Homeless(all) => all,
            Self::Large { map, len, .. } => {
                <[T]>::mut_from_bytes(&mut map[..*len * size_of::<T>()]).expect("a map is aligned to a page")
            }
        }
    }
}
