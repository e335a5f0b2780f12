//! What is known of one directory's names.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
};

use millrace_protocol::{
    inode::{Entry, FIRST_COOKIE, Name, cookie},
    metadata::{Child, Stamp},
};

/// The cookie that a listing has reached when it has ended.
pub const END: u64 = u64::MAX;

/// A name that exists, as of an answer.
struct Present {
    child: Child,
    stamp: Stamp,
}

/// Each name has the stamp of the answer that told of it, so that an earlier answer which arrives later changes nothing.
#[derive(Default)]
pub struct Directory {
    /// By their cookies, as a listing has them.
    present: BTreeMap<(u64, Name), Present>,
    absent: HashMap<Name, Stamp>,
    /// Every name with a cookie before this is known.
    listed_to: u64,
    pub prefetch: Prefetch,
}

/// How far the attributes of a directory's entries have been fetched.
#[derive(Default)]
pub struct Prefetch {
    pub reached: u64,
    /// Whether their maps came with them.
    pub has_maps: bool,
    /// The queries that have had to be sent since the last listing.
    pub misses: u32,
}

impl Directory {
    pub fn len(&self) -> usize {
        self.present.len() + self.absent.len()
    }

    /// What a name leads to, or `None` if that is not known.
    pub fn find(&self, name: &[u8]) -> Option<Option<Child>> {
        let key = (cookie(name), Name::from(name));
        match self.present.get(&key) {
            Some(present) => Some(Some(present.child)),
            None => (key.0 < self.listed_to || self.absent.contains_key(&key.1)).then_some(None),
        }
    }

    /// Notes what a name leads to, unless a later answer has told of it.
    pub fn bind(&mut self, name: &Name, child: Option<Child>, stamp: Stamp) {
        let key = (cookie(name), name.clone());
        let known = self.present.get(&key).map(|present| present.stamp).or(self.absent.get(name).copied());
        if known > Some(stamp) {
            return;
        }
        match child {
            Some(child) => {
                self.absent.remove(name);
                self.present.insert(key, Present { child, stamp });
            }
            None => {
                self.present.remove(&key);
                self.absent.insert(key.1, stamp);
            }
        }
    }

    /// Notes that every name with a cookie between these two has been bound.
    pub fn note_listed(&mut self, after: u64, to: u64) {
        if after < FIRST_COOKIE || after <= self.listed_to {
            self.listed_to = self.listed_to.max(to);
        }
    }

    pub fn is_listed_beyond(&self, after: u64) -> bool {
        after < self.listed_to
    }

    pub fn is_whole(&self) -> bool {
        self.listed_to == END
    }

    /// The entries after a cookie, as far as all are known.
    pub fn entries(&self, after: u64) -> impl Iterator<Item = Entry> {
        let first = (after.saturating_add(1), Name::new());
        let entries = self.present.range((Bound::Included(first), Bound::Unbounded));
        entries.take_while(|((cookie, _), _)| *cookie <= self.listed_to).map(|((_, name), present)| Entry {
            name: name.clone(),
            inode: present.child.inode,
            format: present.child.format,
        })
    }

    /// Forgets the missing names that are no later than `stamp`.
    pub fn forget_absent(&mut self, stamp: Stamp) {
        self.absent.retain(|_, known| *known > stamp);
    }
}
