//! The attributes and names that a kernel has been told that it may keep, so that a recall disturbs no others.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use millrace_core::ids::InodeId;
use millrace_protocol::{inode::Name, metadata::DirectoryName};
use tokio::time::Instant;

/// A kernel counts a time from when it takes the answer in, so a promise is remembered for a term after its end.
const REMEMBERED_FOR: Duration = Duration::from_secs(1);
/// A kernel may keep a name as missing once it has missed this often. Making a file or a folder misses once or twice,
/// and two nodes that then raced to make one name would each wait out the other's kernel.
const MISSES_BEFORE_PROMISE: u8 = 3;
/// After a kernel has had to be waited out, it is promised no name in those directories for this long.
const WARY_FOR: Duration = Duration::from_secs(30);

/// A name that a kernel must forget.
#[derive(Clone, Debug)]
pub struct StaleName {
    pub parent: InodeId,
    pub name: Name,
    /// Whether the kernel has it as missing.
    pub is_missing: bool,
}

/// What a kernel must forget before a recall has been carried out.
#[derive(Default)]
pub struct Revoked {
    /// Each with the time at which it was promised.
    pub attrs: Vec<(InodeId, Instant)>,
    pub names: Vec<StaleName>,
    /// When the last of the names runs out by itself.
    pub names_until: Option<Instant>,
}

struct NamePromise {
    /// `None` while the name has only been missed.
    until: Option<Instant>,
    is_missing: bool,
    misses: u8,
    touched: Instant,
}

#[derive(Default)]
pub struct Promises {
    /// When each was last promised. That was for no more than a term.
    attrs: HashMap<InodeId, Instant>,
    names: HashMap<(InodeId, Name), NamePromise>,
    /// The names of the renames that have no answer yet.
    renaming: Vec<(InodeId, Name)>,
    wariness: Option<Wariness>,
}

/// Where a kernel is promised no name, and until when.
struct Wariness {
    /// `None` is everywhere.
    directories: Option<HashSet<InodeId>>,
    until: Instant,
}

impl Wariness {
    fn covers(&self, directory: InodeId) -> bool {
        self.until > Instant::now() && self.directories.as_ref().is_none_or(|all| all.contains(&directory))
    }
}

fn is_remembered(until: Instant) -> bool {
    until + REMEMBERED_FOR > Instant::now()
}

impl Promises {
    pub fn promise_attr(&mut self, inode: InodeId) {
        self.attrs.insert(inode, Instant::now());
    }

    fn name(&mut self, key: (InodeId, Name)) -> &mut NamePromise {
        let touched = Instant::now();
        let promise = self.names.entry(key).or_insert(NamePromise {
            until: None,
            is_missing: true,
            misses: 0,
            touched,
        });
        promise.touched = touched;
        promise
    }

    /// Returns whether the kernel may keep the name.
    pub fn promise_name(&mut self, parent: InodeId, name: &[u8], is_missing: bool, until: Instant) -> bool {
        let key = (parent, Name::from(name));
        if self.renaming.contains(&key)
            || self.wariness.as_ref().is_some_and(|wariness| wariness.covers(parent))
        {
            return false;
        }
        let promise = self.name(key);
        promise.misses = if is_missing { promise.misses.saturating_add(1) } else { 0 };
        if is_missing && promise.misses < MISSES_BEFORE_PROMISE {
            return false;
        }
        promise.until = promise.until.max(Some(until));
        promise.is_missing = is_missing;
        true
    }

    /// Gives both of a rename's names the later of their promises, since the kernel moves a name with its time. No more
    /// is promised of either until the answer. It returns when that promise runs out.
    pub fn begin_rename(&mut self, names: &[DirectoryName<'_>]) -> Option<Instant> {
        let keys = Vec::from_iter(names.iter().map(|at| (at.parent, Name::from(at.name))));
        let until = keys
            .iter()
            .filter_map(|key| self.names.get(key).filter(|promise| !promise.is_missing)?.until)
            .max();
        for key in keys {
            self.renaming.push(key.clone());
            if until.is_some() {
                let promise = self.name(key);
                promise.until = promise.until.max(until);
                promise.is_missing = false;
            }
        }
        until
    }

    pub fn end_rename(&mut self, parent: InodeId, name: &[u8]) {
        if let Some(at) = self.renaming.iter().position(|key| key.0 == parent && key.1 == name) {
            self.renaming.swap_remove(at);
        }
    }

    pub fn revoke_attr(&mut self, inode: InodeId, revoked: &mut Revoked) {
        revoked.attrs.extend(self.attrs.remove_entry(&inode));
    }

    /// Revokes all attributes, and returns when the last of the missing names runs out.
    pub fn revoke_after_doubt(&mut self, revoked: &mut Revoked) -> Option<Instant> {
        revoked.attrs.extend(self.attrs.drain());
        self.names.values().filter(|promise| promise.is_missing).filter_map(|promise| promise.until).max()
    }

    pub fn revoke_name(&mut self, parent: InodeId, name: Name, revoked: &mut Revoked) {
        let key = (parent, name);
        // A rename that is still to come may yet move a promised name here.
        let promise = match self.renaming.contains(&key) {
            true => self.names.get(&key).map(|promise| (promise.until, promise.is_missing)),
            false => self.names.remove(&key).map(|promise| (promise.until, promise.is_missing)),
        };
        if let Some((Some(until), is_missing)) = promise
            && is_remembered(until)
        {
            revoked.names.push(StaleName { parent, name: key.1, is_missing });
            revoked.names_until = revoked.names_until.max(Some(until));
        }
    }

    /// Notes that the kernel could not forget names of these directories in time, as when it has one locked for a change
    /// that is itself waiting for a recall. Two nodes that go through one tree would be waited out in each of its
    /// directories, so a second time covers them all.
    pub fn become_wary(&mut self, directories: HashSet<InodeId>) {
        let is_first = self.wariness.as_ref().is_none_or(|last| last.until <= Instant::now());
        self.wariness =
            Some(Wariness { directories: is_first.then_some(directories), until: Instant::now() + WARY_FOR });
    }

    pub fn prune(&mut self) {
        self.attrs.retain(|_, promised| promised.elapsed() < 2 * REMEMBERED_FOR);
        self.names.retain(|_, promise| {
            is_remembered(promise.until.unwrap_or(promise.touched).max(promise.touched))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn being_waited_out_costs_other_directories_their_names_only_the_second_time() {
        let promised = |promises: &mut Promises| {
            [1, 2, 3].map(|directory| promises.promise_name(InodeId(directory), b"f", false, Instant::now()))
        };
        let mut promises = Promises::default();
        for _ in 0..2 {
            promises.become_wary([InodeId(1)].into());
            assert_eq!(promised(&mut promises), [false, true, true]);
            promises.become_wary([InodeId(2)].into());
            assert_eq!(promised(&mut promises), [false; 3]);
            tokio::time::advance(WARY_FOR).await;
            assert_eq!(promised(&mut promises), [true; 3]);
        }
    }
}
