//! The calls that a volume's owner answers.

use millrace_core::ids::{InodeId, VolumeId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    following::CachedFile,
    grant::{GranteeId, Stamp},
    loan::{LoanId, LoanStep},
    lock::Lock,
    mutation::Mutation,
    session::{Tenure, Ticket},
};
use crate::{
    division::Redivision,
    inode::Name,
    teams::Audience,
    volume::{Rates, VolumeCopy},
};

/// The most files in one `Touch`.
pub const MAX_TOUCHED: usize = 1024;

/// A request about one volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Starts a session named `client`. One that has the name already is resumed or, if not, ended.
    Open {
        client: String,
        resume: bool,
        /// Random, so that a repeat of the call is known, and does not end the session that the call began.
        nonce: u64,
    },
    /// Raises the quota to at least this.
    Expand {
        quota_bytes: u64,
    },
    /// Sets the quota of a Dataset's volume, which can also fall.
    SetQuota(Option<u64>),
    /// Makes a snapshot or a clone, unless it must be asked for again.
    #[serde(rename = "Fork")]
    CopyVolume(VolumeCopy),
    /// Keeps the session alive. `released` are orphans from the last reply that it does not have open.
    Heartbeat {
        tenure: Tenure,
        released: Vec<InodeId>,
        /// If it is given, the answer is a `Beat` with its terms, and otherwise only the orphans.
        audience: Option<Audience>,
    },
    /// Says how much a mount of a limited volume has been using, and asks for its rate share.
    Demand(Tenure, Rates),
    /// Says that these files are in use, so that they are not archived.
    Touch(Tenure, Vec<InodeId>),
    Close(Tenure),
    Query(Tenure, Query),
    /// A query that also asks for cache grants on its answer. It gets none unless the owner knows the caller as
    /// `grantee`.
    #[serde(rename = "Lease")]
    QueryWithGrant {
        tenure: Tenure,
        #[serde(rename = "epoch")]
        grantee: GranteeId,
        query: Query,
        /// Whether a lookup or a listing is to bring the maps of the small files that it finds.
        #[serde(default)]
        with_maps: bool,
    },
    /// Makes the caller a grantee, says that it has carried out the recalls up to `done`, and waits a while for more.
    Watch {
        tenure: Tenure,
        grantee: GranteeId,
        done: Stamp,
    },
    /// Waits a while for the session's delegation to be recalled.
    AwaitRecall(Tenure),
    /// Waits a while for other sessions to change these files. `heard` is the serial of the last answer.
    Follow {
        tenure: Tenure,
        heard: u64,
        files: Vec<CachedFile>,
    },
    /// Waits a while for other sessions to drop the pages that they have of the file's earlier versions.
    AwaitReaders(Tenure, CachedFile),
    Mutate(Tenure, Ticket, Mutation),
    /// Splits the volume among servers, or merges it.
    Divide(Redivision),
    /// From the owner of another part.
    Loan(LoanId, LoanStep),
}

impl Call {
    /// Whether the call goes to the volume's first part, however the volume is divided.
    pub fn is_for_whole_volume(&self) -> bool {
        matches!(
            self,
            Self::Open { .. }
                | Self::Close(_)
                | Self::Demand(..)
                | Self::Expand { .. }
                | Self::SetQuota(_)
                | Self::CopyVolume(_)
                | Self::Divide(_)
        )
    }
}

/// A question about a volume's files. It is safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    /// The answer is the attributes, or only the `Child` if another part of the volume has those.
    Lookup {
        parent: InodeId,
        name: Name,
    },
    GetAttr(InodeId),
    ReadLink(InodeId),
    /// The entries whose cookies come after `after`.
    List {
        directory: InodeId,
        after: u64,
        limit: u32,
        with_attrs: bool,
    },
    /// The entries whose names are `from` or come after it, in the order of their bytes. It fails with EINPROGRESS
    /// while a large directory's index is being built, and each such call builds some more of it.
    ListByName {
        directory: InodeId,
        from: Name,
        limit: u32,
        with_attrs: bool,
    },
    /// A file's attributes, and a page of the extents that end after `offset`.
    Map {
        inode: InodeId,
        offset: u64,
    },
    GetXattr {
        inode: InodeId,
        name: Name,
    },
    ListXattrs(InodeId),
    TestLock {
        inode: InodeId,
        lock: Lock,
    },
    /// The same file, if it has no name and is still being kept for this session.
    Kept(InodeId),
    Usage,
    /// The quotas of the inode, if it is a folder, and of the folders above it.
    QuotasOver(InodeId),
    /// Of a snapshot: a page of the inodes that an earlier snapshot had, and that have changed or gone since. It fails
    /// with EXDEV if the pool cannot tell, and with ENOTUNIQ if the pool has been rolled back to before that snapshot.
    ChangedSince {
        earlier: VolumeId,
        /// When the earlier snapshot was taken. A pool that is rolled back gives the same ids out again.
        taken_s: u64,
        /// Empty, or from the last page.
        from: ByteBuf,
    },
}
