//! Why an operation on a pool failed.

use millrace_protocol::error::Error as MetadataError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error("cannot read {0}")]
    Unreadable(String),
    /// Drives that may yet answer have not.
    #[error("cannot reach {0}")]
    OutOfReach(String),
    #[error("cannot write {0}")]
    Unwritable(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn from_errno(number: i32) -> Self {
        Self::Metadata(MetadataError::Errno(number))
    }

    /// What an application is told.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Metadata(MetadataError::Errno(number)) => *number,
            _ => libc::EIO,
        }
    }
}
