//! Keeping a kernel's promised names right through a rename, which moves a name together with its time.
//!
//! The owner of the new name knows of that time only if it also had the old one. So in a split volume a kernel is
//! promised only the names of folders, which it needs most and which are seldom renamed. A rename of one between parts
//! first waits for its promise to run out.

use std::sync::Arc;

use millrace_core::ids::InodeId;
use millrace_protocol::metadata::DirectoryName;
use tokio::time::{Instant, sleep_until};

use super::{Parts, Session, recalls::KERNEL_DELAY};

#[derive(Default)]
pub(super) struct Renames {
    under_way: usize,
    /// Whether some of them began before the present caches, which therefore do not know their names.
    are_unknown: bool,
}

impl Renames {
    pub fn note_redivision(&mut self) {
        self.are_unknown = self.under_way > 0;
    }
}

/// Keeps a kernel from being promised either of a rename's names, until it is dropped.
pub struct Renaming<'a> {
    session: &'a Session,
    parts: Arc<Parts>,
    names: [DirectoryName<'a>; 2],
}

impl Drop for Renaming<'_> {
    fn drop(&mut self) {
        for DirectoryName { parent, name } in self.names {
            self.parts.of_name(parent, name).cache.lock().promises.end_rename(parent, name);
        }
        let mut renames = self.session.renames.lock();
        renames.under_way -= 1;
        renames.are_unknown &= renames.under_way > 0;
    }
}

impl Session {
    /// Until when the kernel may keep a name as leading to `found`, or as missing.
    pub fn promise_name(&self, at: DirectoryName<'_>, found: Option<InodeId>) -> Option<Instant> {
        self.kernel.get()?;
        let parts = self.parts();
        let mut cache = self.usable_cache(parts.of_name(at.parent, at.name))?;
        if parts.division.generation > 0 && self.renames.lock().are_unknown {
            return None;
        }
        if parts.division.is_split()
            && cache.child(at.parent, at.name).is_some_and(|child| child.format != libc::S_IFDIR)
        {
            return None;
        }
        cache.promise_name(at.parent, at.name, found)
    }

    /// Must be awaited before a rename is sent, and the result kept until it is answered.
    pub async fn begin_rename<'a>(&'a self, from: DirectoryName<'a>, to: DirectoryName<'a>) -> Renaming<'a> {
        self.renames.lock().under_way += 1;
        let renaming = Renaming { session: self, parts: self.parts(), names: [from, to] };
        let [source, destination] = renaming.names.map(|at| renaming.parts.of_name(at.parent, at.name));
        if source.index == destination.index {
            source.cache.lock().promises.begin_rename(&renaming.names);
        } else {
            let promised = source.cache.lock().promises.begin_rename(&[from]);
            let other = destination.cache.lock().promises.begin_rename(&[to]);
            if let Some(until) = promised.max(other) {
                sleep_until(until + KERNEL_DELAY).await;
            }
        }
        renaming
    }
}
