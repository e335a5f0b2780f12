//! The attributes and names that a kernel has been told that it may keep, so that a recall disturbs no others.

use std::{collections::HashMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::inode::Name;
use tokio::time::Instant;

/// A kernel counts a time from when it takes the answer in, so a promise is remembered for this long after its end.
const REMEMBERED_FOR: Duration = Duration::from_secs(1);
/// A kernel may keep a name as missing once it has missed this often. Making a file or a folder misses once or twice,
/// and two nodes that then raced to make one name would each wait out the other's kernel.
const MISSES_BEFORE_PROMISE: u8 = 3;
/// After a kernel has had to be waited out, it is promised no name for this long.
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
    /// Each with the end of its promise.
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
    attrs: HashMap<InodeId, Instant>,
    names: HashMap<(InodeId, Name), NamePromise>,
    /// The names of the renames that have no answer yet.
    renaming: Vec<(InodeId, Name)>,
    wary_until: Option<Instant>,
}

fn is_remembered(until: Instant) -> bool {
    until + REMEMBERED_FOR > Instant::now()
}

impl Promises {
    pub fn promise_attr(&mut self, inode: InodeId, until: Instant) {
        self.attrs.insert(inode, until);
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
        if self.renaming.contains(&key) || self.wary_until.is_some_and(|until| until > Instant::now()) {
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

    /// Takes one of a rename's names to be promised for the present term, and promises no more of it until the answer.
    pub fn begin_rename(&mut self, parent: InodeId, name: &[u8], term_end: Instant) {
        let key = (parent, Name::from(name));
        self.renaming.push(key.clone());
        let promise = self.name(key);
        promise.until = promise.until.max(Some(term_end));
        promise.is_missing = false;
    }

    pub fn end_rename(&mut self, parent: InodeId, name: &[u8]) {
        if let Some(at) = self.renaming.iter().position(|key| key.0 == parent && key.1 == name) {
            self.renaming.swap_remove(at);
        }
    }

    pub fn revoke_attr(&mut self, inode: InodeId, revoked: &mut Revoked) {
        if let Some(until) = self.attrs.remove(&inode).filter(|until| is_remembered(*until)) {
            revoked.attrs.push((inode, until));
        }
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

    /// Notes that the kernel could not forget a name in time, as when it has the directory locked for a change that is
    /// itself waiting for a recall.
    pub fn become_wary(&mut self) {
        self.wary_until = Some(Instant::now() + WARY_FOR);
    }

    pub fn prune(&mut self) {
        self.attrs.retain(|_, until| is_remembered(*until));
        self.names.retain(|_, promise| {
            is_remembered(promise.until.unwrap_or(promise.touched).max(promise.touched))
        });
    }
}
