//! For how long the kernel may keep the names and attributes that it is told.
//!
//! It may keep an answer while the mount has a cache grant on it, up to the end of the grant's term, and is made to
//! forget the answer if the grant is recalled. It may keep an answer about a snapshot for good.

use std::time::Duration;

use millrace_core::ids::InodeId;
use millrace_protocol::{inode::Attr, metadata::DirectoryName};
use tokio::time::Instant;

use super::{Context, FileSystem};

/// The time that the answer in `context` allows or, failing that, the time of a promise.
fn time(context: &Context, promise: impl FnOnce() -> Option<Instant>) -> Duration {
    match context.cache_time() {
        Duration::ZERO => {
            promise().map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
        }
        fixed => fixed,
    }
}

impl FileSystem {
    /// Whether the volume cannot change, so that the kernel may keep even its listings, which no recall reaches.
    pub fn is_snapshot(&self) -> bool {
        self.session.read().volume.is_snapshot()
    }

    /// For how long the kernel may keep attributes that a query has just returned. The caller must pass them on.
    ///
    /// It is not for a mutation's answer. The kernel takes such attributes in even if it has just been told to forget
    /// the inode's.
    pub fn attr_time(&self, context: &Context, attr: &Attr) -> Duration {
        time(context, || self.session.read().promise_attr(attr))
    }

    /// For how long the kernel may keep a name that has just been found to lead to `found`, or to be missing.
    pub fn name_time(&self, context: &Context, at: DirectoryName<'_>, found: Option<InodeId>) -> Duration {
        time(context, || self.session.read().promise_name(at, found))
    }
}
