//! Why an operation on a pool failed.
//!
//! An error is cloned to every handle and waiter that it concerns. A cause that cannot be cloned, such as an
//! `io::Error`, is therefore kept as its text.
//!
//! No variant says by itself that data may be dropped. Where the kind of an error bears on that, it is first turned
//! into a named decision, whose type's name ends in `Fate`.

use millrace_core::{
    ids::{BlobId, InodeId, ShardId, TargetId, VolumeId},
    layout::Protection,
};
use millrace_protocol::{error::Error as MetadataError, target::Error as TargetError};
use tokio::task::JoinError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A metadata server's answer, the lack of one, or a plain errno.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error("cannot read {0}")]
    Unreadable(Unreadable),
    /// A shard cannot be rebuilt for now: drives that may yet answer have not.
    #[error("cannot reach {0}")]
    OutOfReach(UnrecoveredShard),
    #[error("cannot write {0}")]
    Unwritable(Unwritable),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn from_errno(number: i32) -> Self {
        Self::Metadata(MetadataError::Errno(number))
    }

    /// Whether a call was refused because the volume has been divided anew.
    pub fn is_redivision(&self) -> bool {
        matches!(self, Self::Metadata(MetadataError::Divided(_)))
    }

    /// The error number that an application is given.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Metadata(MetadataError::Errno(number)) => *number,
            _ => libc::EIO,
        }
    }

    /// For a task that was reading, and panicked or was cancelled.
    pub(crate) fn reader_crashed(error: JoinError) -> Self {
        Self::Unreadable(Unreadable::TaskCrashed { cause: error.to_string() })
    }

    /// For a task that was writing, and panicked or was cancelled.
    pub(crate) fn writer_crashed(error: JoinError) -> Self {
        Self::Unwritable(Unwritable::TaskCrashed { cause: error.to_string() })
    }
}

/// What could not be read. Its text follows "cannot read".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("blob {blob}: its record does not fit the pool")]
    BlobRecord { blob: BlobId },
    #[error("an extent that is not within blob {blob}")]
    Extent { blob: BlobId },
    /// Too few of the stripe's shards are left, or too few answered within the I/O timeout.
    #[error("stripe {stripe} of blob {blob}: {}", join(.failures, ShardFailure::to_string))]
    Stripe { blob: BlobId, stripe: u32, failures: Vec<ShardFailure> },
    /// The shard is lost, and waiting would not help.
    #[error("{0}")]
    Shard(UnrecoveredShard),
    #[error("the archived blob {blob}: {cause}")]
    Archive { blob: BlobId, cause: MetadataError },
    #[error("the archived blob {blob}: it fails its checksum")]
    ArchiveChecksum { blob: BlobId },
    #[error("the spool {file}: {cause}")]
    Spool { file: String, cause: SpoolDamage },
    #[error("{cause}")]
    TaskCrashed { cause: String },
}

/// Why one shard of a stripe could not be fetched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shard {index}: {cause}")]
pub struct ShardFailure {
    /// The shard's index in its stripe.
    pub index: u8,
    /// The target that was asked, or `None` if the pool map names none.
    pub target: Option<TargetId>,
    pub cause: TargetError,
}

/// A shard that could be neither fetched nor rebuilt from the rest of its stripe.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("shard {shard}: {}", join(.failures, |failure| failure.cause.to_string()))]
pub struct UnrecoveredShard {
    pub shard: ShardId,
    pub failures: Vec<ShardFailure>,
}

fn join(failures: &[ShardFailure], describe: impl Fn(&ShardFailure) -> String) -> String {
    failures.iter().map(describe).collect::<Vec<_>>().join("; ")
}

/// What is wrong with a spool that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpoolDamage {
    #[error("{0}")]
    Disk(String),
    #[error("a header is damaged")]
    Header,
    #[error("it fails its checksum")]
    Checksum,
}

/// What could not be written. Its text follows "cannot write".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unwritable {
    #[error("a {protection} stripe safely: {} of its drives failed ({cause})", .targets.len())]
    Stripe {
        blob: BlobId,
        stripe: u32,
        protection: Protection,
        /// The target of each shard that was not stored, or `None` where the pool map names none.
        targets: Vec<Option<TargetId>>,
        /// The first of their failures.
        cause: TargetError,
    },
    /// A recall could not store the file with its full protection.
    #[error("a whole copy: the pool is full, or lacks drives")]
    WholeCopy { inode: InodeId },
    #[error("to the archive: {cause}")]
    Archive { blob: BlobId, cause: String },
    #[error("to the archive: it gave other bytes back")]
    ArchiveMismatch { blob: BlobId },
    #[error("to the local tier: {cause}")]
    Spool { inode: InodeId, cause: String },
    #[error("to the local tier: it is full, and does not drain")]
    LocalTierFull { volume: VolumeId },
    #[error("the mount's journal: {cause}")]
    Journal { cause: String },
    #[error("what was buffered when the client stopped")]
    LostInCrash,
    #[error("changes that had not been synced: the mount has lost them, and is read-only")]
    LostChanges,
    /// A truncation that may be the kernel's own, to undo a failed write, would cut off other mounts' bytes.
    #[error("a size that may be from before another mount's writes")]
    StaleSize { inode: InodeId },
    /// The kernel could not be made to write back and drop the file's pages.
    #[error("the kernel's pages: {cause}")]
    KernelPages { inode: InodeId, cause: String },
    /// No merge of written-back pages succeeded within the I/O timeout.
    #[error("the pages of a mapping: {cause}")]
    MappedPages { inode: InodeId, cause: Box<Error> },
    #[error("inode {inode}: {conflict}")]
    Conflict { inode: InodeId, conflict: Conflict },
    #[error("{cause}")]
    TaskCrashed { cause: String },
    /// A write that an adapter, such as FUSE's, refused before it reached the file system.
    #[error("{what}")]
    Refused { what: &'static str },
}

impl From<&'static str> for Unwritable {
    fn from(what: &'static str) -> Self {
        Self::Refused { what }
    }
}

/// A use of a mapped file that cannot work between mounts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error(
        "a mapping here and a program on another mount both changed byte {offset}, so the mapping's writes \
         were refused"
    )]
    SameByte { offset: u64 },
    /// The page has no baseline.
    #[error(
        "a mapping here and a program on another mount both wrote to the page at byte {offset}, and this \
         node had no copy to merge them by, so the mapping's writes were refused"
    )]
    SamePage { offset: u64 },
    #[error(
        "a program on the mount {client} uses it as shared memory, as SQLite in WAL mode and LMDB do, so \
         its locks are refused here"
    )]
    SharedMemory { client: String },
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::WriterId;

    use super::*;

    #[test]
    fn a_message_lists_each_failed_shard() {
        let blob = BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(2), serial: 3 };
        let shard = ShardId { blob, stripe: 4, index: 0 };
        let failures = vec![
            ShardFailure { index: 0, target: Some(TargetId(7)), cause: TargetError::Corrupt },
            ShardFailure { index: 2, target: None, cause: TargetError::NotFound },
        ];
        let corrupt = TargetError::Corrupt;
        let missing = TargetError::NotFound;

        let stripe = Unreadable::Stripe { blob, stripe: 4, failures: failures.clone() };
        assert_eq!(
            Error::Unreadable(stripe).to_string(),
            format!("cannot read stripe 4 of blob {blob}: shard 0: {corrupt}; shard 2: {missing}")
        );
        assert_eq!(
            Error::OutOfReach(UnrecoveredShard { shard, failures }).to_string(),
            format!("cannot reach shard {shard}: {corrupt}; {missing}")
        );
    }
}
