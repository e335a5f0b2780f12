//! What a client can ask of a metadata server. Messages are encoded by name (see `record::message`), so
//! a variant or a defaulted field can be added without a new protocol version.

use std::{collections::BTreeSet, time::Duration};

use millrace_core::{
    blob::Blob,
    ids::{BlobId, InodeId, PoolId, SessionId, ShardId, TargetId, VolumeId, WriterId},
    layout::Protection,
    ranges::Ranges,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    dataset::{DatasetUpdate, cache_report::CacheReport},
    error::{Error, Result},
    inode::{Attr, Entry, Extent, LocalOwnership, Name, Time},
    lease::Lease,
    view::PoolView,
    volume::{Label, Rates, Usage, Volume, VolumeCopy, VolumeInfo, VolumeSpec},
};

/// How many mutations one session can have in flight.
pub const SLOTS: u16 = 128;
/// The most extents in a page, a copy or a compaction.
pub const PAGE_EXTENTS: usize = 256;
/// The most pieces, and the most blobs, in one commit.
pub const MAX_PIECES: usize = 1024;
pub const MAX_BLOBS: usize = 256;
/// The most files in one `Touch`.
pub const MAX_TOUCHED: usize = 1024;
/// The most files in one `Follow`.
pub const MAX_FOLLOWED: usize = 65_536;
/// For this long after a `close`, the locks of its handle may be about to go. The kernel releases them only after
/// the last `close` has returned, and does not say which is the last.
pub const RELEASE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    View,
    /// Makes sure that the pool has groups of this protection.
    Cover(Protection),
    /// Returns the existing volume if it has the same spec.
    CreateVolume {
        spec: VolumeSpec,
        quota_bytes: Option<u64>,
    },
    FindVolume(String),
    GetVolume(VolumeId),
    ListVolumes,
    ListDatasets,
    /// Moves a volume to the trash.
    DeleteVolume(VolumeId),
    ListTrash,
    UndeleteVolume {
        volume: VolumeId,
        name: String,
    },
    /// Deletes a volume that is in the trash, for good.
    PurgeVolume(VolumeId),
    LabelVolume(VolumeId, Label),
    /// Gives a Dataset's volume to the Dataset whose own is called `name`.
    AdoptDataset {
        volume: VolumeId,
        name: String,
    },
    UpdateDataset(VolumeId, DatasetUpdate),
    /// `lease` is what the last report returned.
    ReportCache {
        report: CacheReport,
        lease: Option<Lease>,
    },
    ListCaches,
    /// Exactly these targets are to be drained.
    SetDraining(BTreeSet<TargetId>),
    /// Exactly these nodes are about to be removed.
    SetLeaving(BTreeSet<String>),
    /// Asks for a backup of metadata, and returns its serial number.
    BackUp,
    /// Returns once the backups of this pool have every change that has been committed.
    Secure(PoolId),
    /// Lets drives set aside, and later delete, the shards that restored metadata does not know.
    Reclaim,
    /// A range of an archived blob's object. Only storage nodes can reach the archive.
    ReadArchive {
        blob: BlobId,
        offset: u64,
        len: u32,
    },
    /// For the volume's owner.
    Namespace(VolumeId, Call),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Starts a session named `client`. One that has the name already is resumed or, if not, ended.
    Open {
        client: String,
        resume: bool,
    },
    /// Raises the quota to at least this.
    Expand {
        quota_bytes: u64,
    },
    /// Begins a snapshot or a clone, or asks how it is going.
    #[serde(rename = "Fork")]
    CopyVolume(VolumeCopy),
    /// Keeps the session alive. `released` are orphans from the last reply that it does not have open.
    Heartbeat {
        tenure: Tenure,
        released: Vec<InodeId>,
    },
    /// Says how much a mount of a limited volume has been using, and asks for its share.
    Demand(Tenure, Rates),
    /// Says that these files are in use, so that they are not archived.
    Touch(Tenure, Vec<InodeId>),
    Close(Tenure),
    Query(Tenure, Query),
    /// A query that also asks for a lease on its answer, in the client's current epoch.
    #[serde(rename = "Lease")]
    QueryWithGrant {
        tenure: Tenure,
        epoch: u64,
        query: Query,
    },
    /// Gives up the leases of earlier epochs, and waits a while for this one's to be recalled.
    Watch {
        tenure: Tenure,
        epoch: u64,
    },
    /// Waits a while for other sessions to change these files. `heard` is the serial of the last answer.
    Follow {
        tenure: Tenure,
        heard: u64,
        files: Vec<CachedFile>,
    },
    /// Waits a while for other sessions to drop the pages that they have of the file's earlier versions.
    AwaitReaders(Tenure, CachedFile),
    Mutate(Tenure, Ticket, Mutation),
}

/// A file, and a data version that a kernel's cached pages agree with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(InodeId, u64)", into = "(InodeId, u64)")]
pub struct CachedFile {
    pub inode: InodeId,
    pub data_version: u64,
}

impl From<(InodeId, u64)> for CachedFile {
    fn from((inode, data_version): (InodeId, u64)) -> Self {
        Self { inode, data_version }
    }
}

/// A mount lists tens of thousands, so they are sent without the names of their fields.
impl From<CachedFile> for (InodeId, u64) {
    fn from(file: CachedFile) -> Self {
        (file.inode, file.data_version)
    }
}

/// The answer to `Follow`. With no files, it asks for the list again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stale {
    pub serial: u64,
    pub files: Vec<StaleFile>,
}

/// The pages to drop, after which the rest agree with this data version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StaleFile {
    pub inode: InodeId,
    pub data_version: u64,
    /// The file's, at that version.
    pub size: u64,
    pub ranges: Ranges,
}

/// A session, as held by one process. Resuming it takes a new lease, which shuts out the old process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub session: SessionId,
    #[serde(rename = "lease")]
    pub writer: WriterId,
}

/// Makes a mutation apply once. A slot carries one mutation at a time, with rising sequence numbers, and
/// the owner stores the last one's result in the batch that applied it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub slot: u16,
    pub sequence: u64,
    /// The kernel's number for the request, by which a successor of this process finds the result.
    pub origin: Option<u64>,
    /// The time that the files get. It is the caller's, so that all times made on one node are in order.
    pub time: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mutation {
    /// Any kind of inode, as the type bits of `mode` say.
    Create {
        parent: InodeId,
        name: Name,
        mode: u32,
        uid: u32,
        gid: u32,
        device: u32,
        target: Option<ByteBuf>,
    },
    /// A regular file that has no name until it is linked.
    CreateNameless {
        parent: InodeId,
        permissions: u32,
        uid: u32,
        gid: u32,
    },
    Link {
        inode: InodeId,
        parent: InodeId,
        name: Name,
    },
    Remove {
        parent: InodeId,
        name: Name,
        directory: bool,
    },
    Rename {
        parent: InodeId,
        name: Name,
        new_parent: InodeId,
        new_name: Name,
        mode: RenameMode,
    },
    SetAttr(InodeId, Changes),
    Commit(Commit),
    /// Extends the file to cover the range unless `keep_size`, and makes the range a hole if `punch`.
    Allocate {
        inode: InodeId,
        offset: u64,
        len: u64,
        punch: bool,
        keep_size: bool,
    },
    /// Shares blobs between two files. It may copy less than `len`.
    Copy {
        source: InodeId,
        source_offset: u64,
        inode: InodeId,
        offset: u64,
        len: u64,
    },
    /// Shares a range of another volume's file. Fails with EXDEV if its bytes must be copied instead.
    Borrow {
        source: FileVersion,
        source_offset: u64,
        inode: InodeId,
        offset: u64,
        len: u64,
    },
    #[serde(rename = "Hold")]
    Own(InodeId, OwnershipStep),
    /// `value: None` removes. `must_exist` is XATTR_REPLACE if true, and XATTR_CREATE if false.
    SetXattr {
        inode: InodeId,
        name: Name,
        value: Option<ByteBuf>,
        must_exist: Option<bool>,
    },
    /// Fails with EAGAIN if another holder is in the way.
    SetLock {
        inode: InodeId,
        lock: Lock,
        #[serde(default)]
        pages: MappedPages,
        /// Whether a descriptor of the lock's handle is being closed.
        #[serde(default)]
        is_closing: bool,
    },
    /// Drops the locks that were taken through a handle.
    DropLocks {
        inode: InodeId,
        handle: u64,
    },
    /// Changes nothing, but ensures that the slot's last mutation, if not applied yet, never will be.
    Barrier,
}

/// A file of the pool, with one content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileVersion {
    pub volume: VolumeId,
    pub inode: InodeId,
    pub data_version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OwnershipStep {
    /// Fails with EAGAIN unless the file is empty, and of this version.
    #[serde(rename = "Take")]
    Acquire { token: u64, data_version: u64, node: String },
    /// Ensures that a `Acquire` for this version, if not applied yet, never will be.
    Confirm { data_version: u64 },
    /// Makes more of the spool count. Fails with ESTALE if the hold has ended.
    Sync {
        #[serde(rename = "hold")]
        ownership: LocalOwnership,
        size: u64,
        stored_bytes: u64,
    },
    /// Fails with EAGAIN unless this is the hold as it stands.
    Release(LocalOwnership),
}

/// The names of the manager's sessions.
pub const ARCHIVER: &str = "archiver";
pub const COMPACTOR: &str = "compactor";

/// The name of the session in which a node drains its local tier.
pub fn drainer(node: &str) -> String {
    format!("tier:{node}")
}

impl Mutation {
    pub fn changes_files(&self) -> bool {
        !matches!(self, Self::SetLock { .. } | Self::DropLocks { .. } | Self::Barrier)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SetTime {
    Now,
    To(Time),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub permissions: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<SetTime>,
    pub modified: Option<SetTime>,
}

/// Seals blobs and maps them into a file, all at once. A blob that no piece uses is deleted, and so are
/// all of them if the commit is refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub inode: InodeId,
    pub blobs: Vec<Written>,
    /// In the order they were written.
    pub pieces: Vec<Piece>,
    /// For draining: the token of the file's hold.
    #[serde(rename = "hold")]
    pub ownership: Option<u64>,
    /// For compaction, archiving and recall: the pieces hold the same bytes as these extents, which must still be in place.
    pub replaces: Option<Vec<Extent>>,
    /// For a mapping's pages: fails with EAGAIN if another session may have changed them since this data version.
    pub unchanged_since: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub blob: Blob,
    /// Shards that could not be stored, and need repair.
    pub missing: Vec<ShardId>,
    /// Of the blob's groups, as they were when it was written. If one has changed, the commit is refused.
    pub generations: Vec<u32>,
    /// Where it was sent, which may no longer be where the map says.
    pub holders: BTreeSet<TargetId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub extent: Extent,
    /// The owner puts the piece at the end of the file, whatever the extent's offset says.
    pub append: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    /// `flock` and `fcntl` locks do not see each other.
    pub is_flock: bool,
    pub mode: LockMode,
    /// The kernel's id for the holder, unique within a session.
    pub owner: u64,
    pub handle: u64,
    pub pid: u32,
    pub start: u64,
    /// Inclusive.
    pub end: u64,
    /// Set by the owner on the shared locks of a session that uses the file as shared memory.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub guards_memory: bool,
}

/// What a session knows of its kernel's mappings of a file whose locks it changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MappedPages {
    /// Nothing has been written through a mapping.
    #[default]
    Clean,
    /// Something has, and it is committed.
    Written,
    /// The kernel may have changes that it has not written back.
    Unchecked,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    pub tenure: Tenure,
    pub volume: Volume,
    /// How long to wait before the first mutation, for another client's cached answers to run out.
    pub wait_ms: u64,
    /// What earlier holders of the session were last told, by origin.
    pub answered: Vec<(u64, Result<Reply>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub parent: InodeId,
    pub entries: Vec<Entry>,
    /// One for each entry, if they were asked for.
    pub attrs: Vec<Attr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub attr: Attr,
    pub extents: Vec<Extent>,
    /// The records of the extents' blobs.
    pub blobs: Vec<Blob>,
    /// The page describes the file from the offset asked for up to here.
    pub end: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response {
    pub reply: Result<Reply>,
    /// For how long, from when the request was sent, no other client can change the volume.
    pub cache_ms: u64,
    /// For how long, from then, the reply holds unless it is recalled.
    #[serde(rename = "lease_ms")]
    pub grant_ms: u64,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub advice: Advice,
}

/// What the caller of a mutation should do next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Advice {
    #[default]
    None,
    /// Other kernels have pages of the changed file.
    AwaitReaders,
    /// The next unlock of the file is likely to fail with `MustWriteBack`.
    WriteBackBeforeUnlock,
}

impl From<Result<Reply>> for Response {
    fn from(reply: Result<Reply>) -> Self {
        Self { reply, cache_ms: 0, grant_ms: 0, advice: Advice::None }
    }
}

macro_rules! replies {
    ($($(#[$attribute:meta])* $variant:ident($type:ty),)*) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        pub enum Reply {
            $($(#[$attribute])* $variant($type),)*
        }

        $(impl From<$type> for Reply {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }

        impl TryFrom<Reply> for $type {
            type Error = Error;

            fn try_from(reply: Reply) -> Result<Self> {
                match reply {
                    Reply::$variant(value) => Ok(value),
                    _ => Err(Error::Invalid(concat!("expected a reply of ", stringify!($variant)).into())),
                }
            }
        })*
    };
}

replies! {
    Done(()),
    View(PoolView),
    Volume(VolumeInfo),
    Volumes(Vec<VolumeInfo>),
    Datasets(Vec<Volume>),
    Lease(Lease),
    Caches(Vec<CacheReport>),
    Opened(Box<Opened>),
    Orphans(Vec<InodeId>),
    Attr(Attr),
    Bytes(ByteBuf),
    Names(Vec<Name>),
    Listing(Listing),
    Page(Page),
    Copied((u64, Attr)),
    Lock(Option<Lock>),
    Usage(Usage),
    Serial(u64),
    Recalled(bool),
    Stale(Stale),
    Kept(Option<InodeId>),
    Share(Rates),
    #[serde(rename = "Forked")]
    VolumeCopy(Option<VolumeInfo>),
}
