//! What becomes of a commit's blobs when the commit is refused.
//!
//! A client has already stored a commit's blobs on the drives, and nothing else refers to them. Every refusal must
//! therefore say whether they are deleted. [`Refusal`] has no `From<Error>`, so that `?` cannot choose unseen.
//!
//! | Refusal | Blobs | Why |
//! |---|---|---|
//! | `Invalid`: the commit is malformed, or would change a snapshot | kept | They have not been shown to be the caller's new blobs, and could be another file's. |
//! | `Moved`: a group has changed since they were written | kept | The writer reads them back, to write their bytes elsewhere. |
//! | `LocallyOwned`: the file is in a node's local tier | kept | The same commit can succeed once the file has drained. |
//! | `Unavailable`: the engine failed | kept | Nothing is known, and the client sends the commit again. |
//! | `Damaged`, `NoSuchVolume`: a record is unreadable or missing | kept | Nothing is deleted on the strength of metadata that is wrong. |
//! | ESTALE, EISDIR, EINVAL: the file has gone or is no regular file, or its local ownership has ended | discarded | The bytes have nowhere to go. |
//! | EAGAIN: the file has changed under a rewrite or a mapping, or is in use and so not to be archived | discarded | The caller starts again from the file's new bytes. |
//! | EFBIG, ENOSPC: the file, the quota or the engine has no room | discarded | The write has failed for good. |
//!
//! Keeping is always safe, and costs only space. A blob that is never committed becomes an orphan when its writer id
//! ends, and the sweep finds it (see [`crate::catalog::orphans`]).

use millrace_protocol::error::Error;

/// What becomes of the blobs that a refused mutation brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlobFate {
    /// They stay on the drives.
    Kept,
    /// They become garbage, in the batch that stores the refusal.
    Discarded,
}

/// Why a mutation was not applied, and what becomes of its blobs.
#[derive(Debug)]
pub struct Refusal {
    pub error: Error,
    pub blobs: BlobFate,
}

impl Refusal {
    pub fn keeping_blobs(error: Error) -> Self {
        Self { error, blobs: BlobFate::Kept }
    }

    /// A refusal that deletes data. It may be given only once the blobs are known to be the caller's new ones.
    pub fn discarding_blobs(error: Error) -> Self {
        debug_assert!(
            matches!(error, Error::Errno(_)),
            "a client knows only from an errno that its blobs are gone"
        );
        Self { error, blobs: BlobFate::Discarded }
    }
}
