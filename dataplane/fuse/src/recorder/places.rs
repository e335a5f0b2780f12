//! Which folder each inode is in, and what the folders are called.
//!
//! A request names an inode by its number, and the metadata has no way from a file to its folder. But the kernel learns
//! every number from an answer to a lookup, a listing or a create, so the latest of those are remembered here.
//!
//! This serves reports, and finding the kernel's old name for a folder that has moved. It may be incomplete or behind.
//! A request about a forgotten file counts for no folder. A
//! folder whose name is not known, as just after a hand-over, is shown by its number. One that another mount has renamed
//! keeps its old name until it is next looked up.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    num::NonZeroUsize,
    sync::Arc,
};

use lru::LruCache;
use parking_lot::Mutex;

use crate::kernel::{abi, handler::Answered, request::Operation};

const FOLDERS: NonZeroUsize = NonZeroUsize::new(8192).expect("not zero");
const FILES: NonZeroUsize = NonZeroUsize::new(32_768).expect("not zero");
/// Ends a walk towards the root. Names that are out of date can make a loop.
const MAX_DEPTH: usize = 64;

/// Everything beneath a folder with one of these names is taken for code.
const CODE_FOLDERS: [&[u8]; 5] =
    [b"site-packages", b"dist-packages", b"__pycache__", b"node_modules", b".git"];
const CODE_EXTENSIONS: [&[u8]; 18] = [
    b"py", b"pyc", b"pyi", b"so", b"o", b"a", b"c", b"cc", b"cpp", b"cu", b"cuh", b"h", b"hpp", b"rs", b"go",
    b"js", b"java", b"class",
];

/// What is known of one connection's inodes.
pub struct Places {
    /// A random number that tells this connection from others to the same volume.
    pub(super) mount: u64,
    known: Mutex<Known>,
}

/// Where a request was at work.
#[derive(Clone, Copy)]
pub struct Place {
    pub folder: u64,
    /// Whether its inode seems to be part of an environment or a source tree.
    pub is_code: bool,
}

/// A name in a folder.
#[derive(Clone, Copy, Hash)]
struct Link<'a> {
    parent: u64,
    name: &'a [u8],
}

struct Folder {
    parent: u64,
    name: Box<[u8]>,
    is_code: bool,
}

struct Known {
    /// By inode, as `files` is. The root is not among them.
    folders: LruCache<u64, Folder>,
    /// The folders' inodes, by the digests of their links. A rename does not say which inode it moves.
    linked: LruCache<u64, u64>,
    files: LruCache<u64, Place>,
}

impl Link<'_> {
    fn digest(self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

fn has_code_extension(name: &[u8]) -> bool {
    let dot = name.iter().rposition(|byte| *byte == b'.');
    dot.is_some_and(|dot| CODE_EXTENSIONS.contains(&&name[dot + 1..]))
}

impl Places {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { mount: fastrand::u64(..), known: Known::new().into() })
    }

    /// Learns the names in an answer, and returns the request's place if that is known.
    pub(super) fn note_answer(&self, answered: Answered) -> Option<Place> {
        use Operation::{Create, CreateNameless, Lookup, Make, ReadDirectory, Remove, Rename};
        let inode = answered.request.header.inode;
        let reply = answered.outcome.as_ref().ok();
        let link = |name| Link { parent: inode, name };
        let mut known = self.known.lock();

        match answered.request.operation {
            Lookup(name) | Create(_, name) | Make { name, .. } | Operation::Link { name, .. } => {
                if let Some(attr) = reply.and_then(|reply| reply.as_entry()) {
                    return Some(known.learn(link(name), &attr));
                }
            }
            ReadDirectory(asked) if asked.with_attrs => {
                for entry in reply.into_iter().flat_map(|reply| reply.as_listing_with_attrs()) {
                    known.learn(link(entry.name), &entry.attr);
                }
            }
            Rename { name, new_parent, new_name, flags } if reply.is_some() => {
                known.rename(link(name), Link { parent: new_parent, name: new_name }, flags);
            }
            ReadDirectory(_) | Rename { .. } | Remove { .. } | CreateNameless(_) => {}
            _ => return known.place_of(inode),
        }
        Some(known.inside(inode))
    }

    /// Where the kernel last saw a folder, if that was in another folder than `parent`.
    pub fn elsewhere(&self, folder: u64, parent: u64) -> Option<(u64, Box<[u8]>)> {
        let mut known = self.known.lock();
        let last = known.folders.peek(&folder).filter(|last| last.parent != parent)?;
        let parent = last.parent;
        let name = last.name.clone();
        // The kernel may have given the name to another folder since.
        (known.folder_at(Link { parent, name: &name }) == Some(folder)).then_some((parent, name))
    }

    /// A folder's path from the volume's root, or else from the number of the first folder whose name is not known.
    pub(super) fn path(&self, folder: u64) -> Vec<u8> {
        self.known.lock().path(folder)
    }
}

impl Known {
    fn new() -> Self {
        Self { folders: LruCache::new(FOLDERS), linked: LruCache::new(FOLDERS), files: LruCache::new(FILES) }
    }

    /// The place of what is in a folder.
    fn inside(&mut self, folder: u64) -> Place {
        Place { folder, is_code: self.folders.get(&folder).is_some_and(|known| known.is_code) }
    }

    /// The place of a request about an inode itself. A folder is its own place.
    fn place_of(&mut self, inode: u64) -> Option<Place> {
        let is_folder = inode == abi::ROOT || self.folders.contains(&inode);
        if is_folder { Some(self.inside(inode)) } else { self.files.get(&inode).copied() }
    }

    /// Remembers where an inode is, and returns that.
    fn learn(&mut self, link: Link, attr: &abi::Attr) -> Place {
        let mut place = self.inside(link.parent);
        if attr.mode & libc::S_IFMT != libc::S_IFDIR {
            place.is_code |= has_code_extension(link.name);
            self.files.put(attr.inode, place);
        } else if !matches!(link.name, b"." | b"..") {
            self.name_folder(attr.inode, link);
        }
        place
    }

    fn name_folder(&mut self, inode: u64, link: Link) {
        if self.is_at(inode, link) {
            return;
        }

        // The kernel does not look a folder up again while it works beneath it, so its ancestors must be kept fresh.
        let mut ancestor = link.parent;
        for _ in 0..MAX_DEPTH {
            let Some(folder) = self.folders.get(&ancestor) else { break };
            ancestor = folder.parent;
        }

        let is_code = self.inside(link.parent).is_code || CODE_FOLDERS.contains(&link.name);
        self.folders.put(inode, Folder { parent: link.parent, name: link.name.into(), is_code });
        self.linked.put(link.digest(), inode);
    }

    fn is_at(&mut self, inode: u64, link: Link) -> bool {
        self.folders
            .get(&inode)
            .is_some_and(|folder| folder.parent == link.parent && *folder.name == *link.name)
    }

    fn folder_at(&mut self, link: Link) -> Option<u64> {
        let inode = *self.linked.get(&link.digest())?;
        self.is_at(inode, link).then_some(inode)
    }

    fn rename(&mut self, from: Link, to: Link, flags: u32) {
        let moved = self.folder_at(from);
        if flags & libc::RENAME_EXCHANGE != 0
            && let Some(exchanged) = self.folder_at(to)
        {
            self.name_folder(exchanged, from);
        }
        if let Some(moved) = moved {
            self.name_folder(moved, to);
        }
    }

    fn path(&self, mut inode: u64) -> Vec<u8> {
        if inode == abi::ROOT {
            return b"/".into();
        }
        let mut names = Vec::new();
        while let Some(folder) = self.folders.peek(&inode).filter(|_| names.len() < MAX_DEPTH) {
            names.push(&folder.name);
            inode = folder.parent;
        }

        let mut path = if inode == abi::ROOT { Vec::new() } else { format!("<inode {inode}>").into_bytes() };
        for name in names.into_iter().rev() {
            path.push(b'/');
            path.extend_from_slice(name);
        }
        path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(parent: u64, name: &str) -> Link<'_> {
        Link { parent, name: name.as_bytes() }
    }

    fn learn(known: &mut Known, link: Link, inode: u64, mode: u32) -> Place {
        known.learn(link, &abi::Attr { inode, mode, ..Default::default() })
    }

    fn path(known: &Known, inode: u64) -> String {
        String::from_utf8(known.path(inode)).unwrap()
    }

    #[test]
    fn paths_follow_renames_and_say_what_is_not_known() {
        let known = &mut Known::new();
        learn(known, link(abi::ROOT, "a"), 2, libc::S_IFDIR);
        learn(known, link(2, "b"), 3, libc::S_IFDIR);
        learn(known, link(3, ".."), 2, libc::S_IFDIR);
        learn(known, link(abi::ROOT, "c"), 4, libc::S_IFDIR);
        learn(known, link(99, "d"), 5, libc::S_IFDIR);
        assert_eq!([1, 3, 5].map(|inode| path(known, inode)), ["/", "/a/b", "<inode 99>/d"]);

        known.rename(link(abi::ROOT, "a"), link(abi::ROOT, "e"), 0);
        known.rename(link(abi::ROOT, "a"), link(abi::ROOT, "once-a-file"), 0);
        assert_eq!(path(known, 3), "/e/b");
        known.rename(link(abi::ROOT, "e"), link(abi::ROOT, "c"), libc::RENAME_EXCHANGE);
        assert_eq!([3, 4].map(|inode| path(known, inode)), ["/c/b", "/e"]);

        // Another mount has turned the two round, and this one has seen only half of that.
        learn(known, link(3, "f"), 2, libc::S_IFDIR);
        assert!(path(known, 2).ends_with("/b/f"));
    }

    #[test]
    fn a_walk_of_more_folders_than_fit_keeps_the_names_above_it() {
        let known = &mut Known::new();
        learn(known, link(abi::ROOT, "data"), 2, libc::S_IFDIR);
        learn(known, link(2, "train"), 3, libc::S_IFDIR);
        for inode in 10..=20_000 {
            learn(known, link(3, &inode.to_string()), inode, libc::S_IFDIR);
        }
        assert_eq!([20_000, 10].map(|inode| path(known, inode)), ["/data/train/20000", "<inode 10>"]);
    }

    #[test]
    fn code_is_known_by_its_name_or_by_a_folder_above_it() {
        let known = &mut Known::new();
        learn(known, link(abi::ROOT, "site-packages"), 2, libc::S_IFDIR);
        learn(known, link(2, "torch"), 3, libc::S_IFDIR);
        let files = [link(3, "LICENSE"), link(1, "train.py"), link(1, "cat.jpg"), link(1, "py")];
        let are_code = files.map(|file| learn(known, file, 4, libc::S_IFREG).is_code);
        assert_eq!(are_code, [true, true, false, false]);
    }
}
