//! Finding the busiest of any number of folders, with a table of fixed size.
//!
//! This is the Space-Saving algorithm. A folder that is not in a full table takes the place of the lightest one, and
//! inherits its weight. A folder with more than one in [`CAPACITY`] of the requests is therefore always in the table.
//! Inherited weight is not counted as the folder's own, so a count may be too low, but is never too high.

use millrace_telemetry::activity::FolderCalls;

pub const CAPACITY: usize = 32;

#[derive(Default)]
pub struct Busiest {
    entries: Vec<Entry>,
}

struct Entry {
    /// Since the folder last entered the table.
    calls: FolderCalls,
    inherited: u64,
}

impl Entry {
    fn weight(&self) -> u64 {
        self.calls.count + self.inherited
    }
}

impl Busiest {
    pub fn add(&mut self, calls: FolderCalls) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.calls.inode == calls.inode) {
            entry.calls.add(&calls);
        } else if self.entries.len() < CAPACITY {
            self.entries.push(Entry { calls, inherited: 0 });
        } else if let Some(lightest) = self.entries.iter_mut().min_by_key(|entry| entry.weight()) {
            *lightest = Entry { calls, inherited: lightest.weight() };
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = FolderCalls> {
        self.entries.iter().map(|entry| entry.calls)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_busy_folder_is_found_among_thousands_and_no_count_is_too_high() {
        const REQUESTS: u64 = 20_000;
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut busiest = Busiest::default();
            let mut exact = HashMap::<u64, u64>::new();
            for request in 0..REQUESTS {
                // The busy folders begin late, when the table is long full.
                let is_busy = request > REQUESTS / 2 && random.bool();
                let inode = if is_busy { random.u64(0..3) } else { random.u64(3..5000) };
                busiest.add(FolderCalls { inode, count: 1, ..FolderCalls::default() });
                *exact.entry(inode).or_default() += 1;
            }

            let found: HashMap<u64, u64> = busiest.iter().map(|calls| (calls.inode, calls.count)).collect();
            assert_eq!(found.len(), CAPACITY);
            assert!(found.iter().all(|(inode, count)| *count <= exact[inode]), "seed {seed}");
            for inode in 0..3 {
                assert!(found[&inode] + REQUESTS / CAPACITY as u64 >= exact[&inode], "seed {seed}");
            }
        }
    }
}
