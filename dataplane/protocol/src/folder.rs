//! The total size of a folder, and its quota. Programs reach both through extended attributes.

use std::ops::{Add, AddAssign, Neg};

use millrace_core::size;
use serde::{Deserialize, Serialize};

/// What is beneath a folder, at any depth. It is also used for a change to that, which can be less than nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderSize {
    /// The sizes of the files, less their holes.
    pub bytes: i64,
    /// Inodes of every kind.
    pub files: i64,
}

impl Add for FolderSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.wrapping_add(other.bytes), files: self.files.wrapping_add(other.files) }
    }
}

impl AddAssign for FolderSize {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Neg for FolderSize {
    type Output = Self;

    fn neg(self) -> Self {
        Self { bytes: self.bytes.wrapping_neg(), files: self.files.wrapping_neg() }
    }
}

/// The most that may be beneath a folder. `None` is without limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderQuota {
    pub bytes: Option<u64>,
    pub files: Option<u64>,
}

impl FolderQuota {
    pub fn exists(self) -> bool {
        self != Self::default()
    }

    /// Whether a folder that has grown by `growth`, to `size`, has gone too far. It may always shrink.
    pub fn refuses(self, growth: FolderSize, size: FolderSize) -> bool {
        let is_over = |most: Option<u64>, growth: i64, size: i64| {
            growth > 0 && most.is_some_and(|most| size.max(0) as u64 > most)
        };
        is_over(self.bytes, growth.bytes, size.bytes) || is_over(self.files, growth.files, size.files)
    }
}

/// How far one folder has used its quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaUse {
    pub quota: FolderQuota,
    pub size: FolderSize,
}

/// The extended attributes of a folder's size and quota. They are not listed, so that no copy carries them along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderXattr {
    Bytes,
    Files,
    MaxBytes,
    MaxFiles,
}

impl FolderXattr {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bytes => "user.millrace.bytes",
            Self::Files => "user.millrace.files",
            Self::MaxBytes => "user.millrace.maxBytes",
            Self::MaxFiles => "user.millrace.maxFiles",
        }
    }

    pub fn of(name: &[u8]) -> Option<Self> {
        [Self::Bytes, Self::Files, Self::MaxBytes, Self::MaxFiles]
            .into_iter()
            .find(|xattr| xattr.name().as_bytes() == name)
    }

    pub fn is_quota(self) -> bool {
        matches!(self, Self::MaxBytes | Self::MaxFiles)
    }
}

/// Reads a limit, such as `500Gi` or `100000`. Whoever writes `500m` does not mean the half byte that Kubernetes would.
pub fn parse_limit(value: &[u8]) -> Option<u64> {
    let text = str::from_utf8(value).ok()?.trim();
    size::parse(text).ok().filter(|_| !text.ends_with('m'))
}
