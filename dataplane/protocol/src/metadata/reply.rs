//! What a metadata server answers.

use millrace_core::{
    blob::Blob,
    crowd::Standing,
    ids::{InodeId, VolumeId},
    record,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    bundle::Verdict,
    delegation::Delegated,
    following::Stale,
    grant::{Child, Grant, Recalls},
    lock::Lock,
    session::Tenure,
};
use crate::{
    error::{Error, Result},
    folder::QuotaUse,
    inode::{Attr, Entry, Extent, Name},
    lease::Lease,
    picture::News,
    teams::Terms,
    volume::{Rates, Usage, Volume, VolumeInfo},
};

/// The most extents in a page, a copy or a compaction.
pub const PAGE_EXTENTS: usize = 256;
/// The most entries in a listing with attributes, and in one without.
pub const MAX_LISTED_ATTRS: u32 = 256;
pub const MAX_LISTED_NAMES: u32 = 4096;

/// A session that has been started or resumed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    pub tenure: Tenure,
    pub volume: Volume,
    /// What the session's earlier processes were last told, by origin.
    pub answered: Vec<(u64, Result<Reply>)>,
}

/// The answer to a heartbeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beat {
    /// The orphans that the session has yet to release.
    pub nameless: Vec<InodeId>,
    pub terms: Terms,
}

/// A page of the inodes that have changed between two snapshots. An inode can be on several pages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangedInodes {
    pub inodes: Vec<InodeId>,
    /// Where the next page begins, if there is one.
    pub next: Option<ByteBuf>,
}

/// A page of a directory's entries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub parent: InodeId,
    pub entries: Vec<Entry>,
    /// One for each entry, if they were asked for.
    pub attrs: Vec<Attr>,
}

/// A page of a file's map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub attr: Attr,
    pub extents: Vec<Extent>,
    /// The records of the extents' blobs.
    pub blobs: Vec<Blob>,
    /// The page describes the file from the offset asked for up to here.
    pub end: u64,
}

/// The outcome of a request, and for how long the client may reuse it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response {
    pub reply: Result<Reply>,
    /// For how long, from when the request was sent, no client can change the volume.
    pub cache_ms: u64,
    /// For how long, from then, the caller's cache grants last unless they are recalled.
    #[serde(rename = "lease_ms")]
    pub grant_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
    #[serde(default)]
    pub advice: Advice,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub standing: Standing,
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

impl Response {
    /// A response with a grant gives its fields by position, since their names would be most of a listing's cost. Every
    /// type in it must therefore keep the rules of a stored record.
    pub fn encode(&self) -> Vec<u8> {
        if self.grant.is_some() { record::stored(self) } else { record::message(self) }
    }
}

impl From<Result<Reply>> for Response {
    fn from(reply: Result<Reply>) -> Self {
        Self { reply, cache_ms: 0, grant_ms: 0, grant: None, advice: Advice::None, standing: Standing::Clear }
    }
}

/// Defines `Reply`, and conversions to and from the type in each variant. No two variants may have the same type.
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
    News(News),
    Volume(VolumeInfo),
    Volumes(Vec<VolumeInfo>),
    Lease(Lease),
    Opened(Box<Opened>),
    Orphans(Vec<InodeId>),
    Beat(Beat),
    Changed(ChangedInodes),
    Quotas(Vec<QuotaUse>),
    Folder(InodeId),
    Snapshots(Vec<Volume>),
    Sources(Vec<VolumeId>),
    Attr(Attr),
    Child(Child),
    Bytes(ByteBuf),
    Names(Vec<Name>),
    Listing(Listing),
    Page(Page),
    Copied((u64, Attr)),
    Lock(Option<Lock>),
    Usage(Usage),
    Number(u64),
    Recalls(Recalls),
    Delegated(Option<Delegated>),
    Whether(bool),
    Stale(Stale),
    Kept(Option<InodeId>),
    Share(Rates),
    #[serde(rename = "Forked")]
    VolumeCopy(Option<VolumeInfo>),
    Verdicts(Vec<Verdict>),
}
