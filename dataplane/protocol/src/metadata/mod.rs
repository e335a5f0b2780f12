//! What a client can ask of a metadata server, and what it is answered.
//!
//! A [`Request`] is about the pool, or carries a [`Call`] to one volume's owner. A call is about a session, or carries
//! a [`Query`] or a [`Mutation`]. Every request gets a [`Response`].
//!
//! Messages are encoded by name (see `record::message`), so a variant or a defaulted field can be added without a new
//! protocol version. A name that has been sent must never change, which is why some have a `serde(rename)`.

mod arguments;
mod bundle;
mod call;
mod commit;
mod delegation;
mod following;
mod grant;
mod loan;
mod lock;
mod mutation;
mod reply;
mod request;
mod routing;
mod session;

pub use self::{
    arguments::{Allocation, DirectoryName, NewInode},
    bundle::{Bundle, Member, MemberSource, Verdict},
    call::{Call, MAX_TOUCHED, Query},
    commit::{Commit, MAX_BLOBS, MAX_PIECES, Piece, Written},
    delegation::{Delegated, MAX_BATCH_CHANGES, MAX_LOG_BATCHES},
    following::{CachedFile, MAX_FOLLOWED, Stale, StaleFile},
    grant::{Binding, Child, Grant, GranteeId, MAX_GRANTED_EXTENTS, Recall, Recalls, Stamp, WholeMap},
    loan::{Change, LoanId, LoanStep},
    lock::{Lock, LockMode, MappedPages, RELEASE_DELAY},
    mutation::{
        Changes, DelegationStep, FileVersion, LogBatch, LoggedChange, Mutation, OwnershipStep, RenameMode,
        SetTime,
    },
    reply::{
        Advice, Beat, ChangedInodes, Listing, MAX_LISTED_ATTRS, MAX_LISTED_NAMES, Opened, PAGE_EXTENTS, Page,
        Reply, Response,
    },
    request::{Part, Request},
    session::{
        ARCHIVER, BROWSER_PREFIX, BUNDLER, COMPACTOR, SLOTS, Tenure, Ticket, drainer, gives_way_to_deletion,
        is_background,
    },
};
