//! Noticing a walk of a tree, and choosing the directories whose listings are worth fetching ahead of it.
//!
//! The subdirectories that listings show are kept in the order in which a depth-first walk would reach them. Listing one
//! of those is taken for a step of a walk, and earns the fetching of a few of those that follow it. A walk in another
//! order, such as by name, still reaches them sooner or later. What is fetched in vain is therefore in proportion to
//! what is listed, and is bounded.

use std::time::Duration;

use millrace_core::ids::InodeId;
use millrace_protocol::inode::{Entry, FIRST_COOKIE};
use tokio::time::Instant;

/// How many listings each step may start.
const FETCHES_PER_STEP: usize = 2;
/// How far beyond a step they may be.
const WINDOW: usize = 8;
/// The most directories that may have been fetched and not yet reached.
const MAX_UNREACHED: usize = 32;
/// The most directories that are remembered.
const MAX_UPCOMING: usize = 4096;
/// A walk that has listed nothing for this long may have ended.
const PAUSE: Duration = Duration::from_secs(2);

struct Upcoming {
    directory: InodeId,
    is_fetched: bool,
}

#[derive(Default)]
pub struct Walk {
    upcoming: Vec<Upcoming>,
    /// Where in `upcoming` the directory that was last entered stood.
    position: usize,
    /// The directory of the last page, and where in `upcoming` the subdirectories of its next page belong.
    next_page: Option<(InodeId, usize)>,
    last_listed: Option<Instant>,
}

impl Walk {
    /// Notes a page of a directory's listing, and returns the directories to fetch ahead.
    pub fn note_page(&mut self, directory: InodeId, after: u64, entries: &[Entry]) -> Vec<InodeId> {
        if self.last_listed.is_some_and(|at| at.elapsed() > PAUSE) {
            self.resume(directory);
        }
        self.last_listed = Some(Instant::now());

        let is_step = after < FIRST_COOKIE && self.enter(directory);
        let at = match self.next_page {
            Some((last, at)) if last == directory && after >= FIRST_COOKIE => at,
            _ => self.position,
        };
        let subdirectories = entries.iter().filter(|entry| entry.format == libc::S_IFDIR);
        let before = self.upcoming.len();
        let added = subdirectories.map(|entry| Upcoming { directory: entry.inode, is_fetched: false });
        self.upcoming.splice(at..at, added.take(MAX_UPCOMING - before));
        self.next_page = Some((directory, at + self.upcoming.len() - before));

        if is_step { self.choose() } else { Vec::new() }
    }

    /// Forgets the walk, unless this directory carries it on, as when a program has been copying the last one's files.
    fn resume(&mut self, directory: InodeId) {
        if self.upcoming.iter().all(|upcoming| upcoming.directory != directory) {
            *self = Self::default();
        }
        for upcoming in &mut self.upcoming {
            upcoming.is_fetched = false;
        }
    }

    /// Moves to a directory, and returns whether it was expected.
    fn enter(&mut self, directory: InodeId) -> bool {
        let found = self.upcoming.iter().position(|upcoming| upcoming.directory == directory);
        match found {
            Some(position) => {
                self.upcoming.remove(position);
                self.position = position;
            }
            // Otherwise, directories that no walk reaches would keep those of every later walk out.
            None if self.upcoming.len() == MAX_UPCOMING => *self = Self::default(),
            None => {}
        }
        found.is_some()
    }

    fn choose(&mut self) -> Vec<InodeId> {
        let unreached = self.upcoming.iter().filter(|upcoming| upcoming.is_fetched).count();
        let window = self.upcoming[self.position..].iter_mut().take(WINDOW);
        let chosen = window.filter(|upcoming| !upcoming.is_fetched);
        let mark = |upcoming: &mut Upcoming| {
            upcoming.is_fetched = true;
            upcoming.directory
        };
        chosen.take(FETCHES_PER_STEP.min(MAX_UNREACHED - unreached)).map(mark).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A walk of a tree in which directory `n` has the subdirectories from `width * n + 1` on.
    #[derive(Default)]
    struct Replay {
        walk: Walk,
        fetched: BTreeSet<u64>,
        listed: usize,
        misses: usize,
    }

    impl Replay {
        fn list(&mut self, directory: u64, children: &[u64]) {
            self.listed += 1;
            self.misses += usize::from(!self.fetched.contains(&directory));
            let entry =
                |id: &u64| Entry { name: Default::default(), inode: InodeId(*id), format: libc::S_IFDIR };
            let pages = children.chunks(100).chain([&[][..]]);
            for (number, page) in (0..).zip(pages) {
                let entries = Vec::from_iter(page.iter().map(entry));
                let ahead = self.walk.note_page(InodeId(directory), number * FIRST_COOKIE, &entries);
                self.fetched.extend(ahead.iter().map(|inode| inode.0));
            }
        }

        fn descend(&mut self, directory: u64, width: u64, depth: u32) {
            let children = Vec::from_iter((1..=width).filter(|_| depth > 0).map(|n| width * directory + n));
            self.list(directory, &children);
            for child in children {
                self.descend(child, width, depth - 1);
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn all_but_the_first_steps_of_a_wide_or_a_deep_walk_are_fetched_ahead() {
        for (width, depth) in [(1000, 1), (3, 6), (20, 2)] {
            let mut replay = Replay::default();
            replay.descend(0, width, depth);
            assert_eq!(replay.misses, 2, "{width} wide and {depth} deep");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_walk_is_fetched_ahead_too() {
        let mut replay = Replay::default();
        replay.list(0, &Vec::from_iter(1..=50));
        for directory in 1..=50 {
            tokio::time::advance(2 * PAUSE).await;
            replay.list(directory, &[]);
        }
        assert_eq!(replay.misses, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn listings_that_make_no_walk_fetch_little_and_never_crowd_out_a_walk() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut replay = Replay::default();
        for _ in 0..5000 {
            let children = Vec::from_iter((0..rng.usize(..300)).map(|_| rng.u64(10_000..60_000)));
            replay.list(rng.u64(10_000..60_000), &children);
            assert!(replay.walk.upcoming.len() <= MAX_UPCOMING);
        }
        assert!(replay.fetched.len() < replay.listed / 5, "{} were fetched", replay.fetched.len());

        tokio::time::advance(2 * PAUSE).await;
        replay.misses = 0;
        replay.descend(0, 50, 1);
        assert_eq!(replay.misses, 2);
    }
}
