//! Identifiers. None is ever reused.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A drive's identity, which is written in its label when it is formatted.
    DriveId(Uuid)
}
id! {
    /// The pool map's short name for a drive.
    TargetId(u32)
}
id! {
    /// A placement group.
    GroupId(u32)
}
id! {
    /// A namespace of files: a claim's volume, or the files behind a Dataset.
    VolumeId(u64)
}
id! {
    /// An inode's number within its volume. In a volume that is split among servers, its top 16 bits say which part has it.
    InodeId(u64)
}
id! {
    /// One mount's registration with a volume. It outlives the process that serves the mount.
    SessionId(u64)
}
id! {
    /// One process's tenure of a session, and so the range of blob ids that it may write.
    WriterId(u64)
}
id! {
    /// A hash of a team's name. Two teams with one hash would only be treated as one when a busy pool is shared.
    TeamId(u64)
}

impl InodeId {
    pub const ROOT: Self = Self(1);
}

/// A pool's identity, which the engine and every label carry. Drives that disagree with the engine are left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolId {
    pub uuid: Uuid,
    /// A number that each restore raises, so that ids handed out after the backup are not used again.
    pub incarnation: u32,
}

impl PoolId {
    #[cfg_attr(
        not(test),
        expect(
            clippy::disallowed_methods,
            reason = "a pool's UUID must be unique in the world, and is only compared"
        )
    )]
    pub fn generate() -> Self {
        Self { uuid: Uuid::new_v4(), incarnation: 1 }
    }
}

/// A blob's identity. It names the volume that wrote the blob, so that a target can check a credential without
/// metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlobId {
    pub volume: VolumeId,
    pub incarnation: u32,
    #[serde(rename = "lease")]
    pub writer: WriterId,
    pub serial: u64,
}

impl BlobId {
    /// The id's bytes. They are part of the stored formats, in engine keys and under checksums.
    pub fn to_bytes(self) -> [u8; 28] {
        let mut bytes = [0; 28];
        bytes[..8].copy_from_slice(&self.volume.0.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.incarnation.to_be_bytes());
        bytes[12..20].copy_from_slice(&self.writer.0.to_be_bytes());
        bytes[20..].copy_from_slice(&self.serial.to_be_bytes());
        bytes
    }

    pub fn from_bytes(bytes: [u8; 28]) -> Self {
        let number = |range: std::ops::Range<usize>| {
            bytes[range].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
        };
        Self {
            volume: VolumeId(number(0..8)),
            incarnation: number(8..12) as u32,
            writer: WriterId(number(12..20)),
            serial: number(20..28),
        }
    }

    /// A number that differs between consecutive blobs. Part of the stored formats: it decides which
    /// drive has which shard, and in which folder.
    pub fn spread(self) -> u64 {
        self.volume.0.wrapping_add(self.writer.0).wrapping_add(self.serial)
    }

    /// Parses what `to_string` writes, and no other spelling of the same id.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let mut next = || numbers.next().flatten();
        let id = Self {
            volume: VolumeId(next()?),
            incarnation: next()?.try_into().ok()?,
            writer: WriterId(next()?),
            serial: next()?,
        };
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}-{:x}-{:x}", self.volume.0, self.incarnation, self.writer.0, self.serial)
    }
}

/// One cell, data or parity, of one stripe. Data cells have the indexes from 0, and parity follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardId {
    pub blob: BlobId,
    pub stripe: u32,
    pub index: u8,
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.blob, self.stripe, self.index)
    }
}
