//! The order in which an export sends its files.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use super::markers::{self, Turn};
use crate::source::Object;

/// The folders that have a file, in or beneath them, which will not be in the bucket.
#[derive(Default)]
pub struct Incomplete(HashSet<Vec<u8>>);

impl Incomplete {
    /// Notes that the file at `path` will not be in the bucket.
    pub fn add(&mut self, path: &[u8]) {
        self.0.extend((0..=path.len()).map(|end| markers::folder(&path[..end]).to_vec()));
    }

    /// Whether a marker must not be sent, because its folder is incomplete.
    pub fn blocks(&self, marker: &Object) -> bool {
        self.0.contains(markers::folder(&marker.path))
    }
}

#[derive(Default)]
pub struct Plan {
    /// Groups of files that are sent one after another: the data, and then each turn's markers by their rank.
    ///
    /// A group has one marker of a folder, the largest first, since a large file with such a name may well be data.
    pub rounds: BTreeMap<Option<(Turn, usize)>, Vec<Object>>,
    pub incomplete: Incomplete,
}

impl Plan {
    /// `files` are from a walk that began after the one that found `markers` had ended.
    pub fn new(mut markers: Vec<Object>, files: Vec<Object>) -> Self {
        let mut plan = Self::default();
        let known: HashSet<&[u8]> = markers.iter().map(|marker| &*marker.path).collect();
        for file in files {
            if markers::turn(&file.path).is_none() {
                plan.rounds.entry(None).or_default().push(file);
            } else if !known.contains(&*file.path) {
                // The walk may have missed its data, and an outer marker may already name its folder.
                plan.incomplete.add(&file.path);
            }
        }
        markers.sort_by_key(|marker| Reverse(marker.size));
        let mut ranks = HashMap::<Vec<u8>, usize>::new();
        for marker in markers {
            let rank = ranks.entry(markers::folder(&marker.path).to_vec()).or_default();
            *rank += 1;
            plan.rounds
                .entry(markers::turn(&marker.path).map(|turn| (turn, *rank)))
                .or_default()
                .push(marker);
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Kind;

    fn file(path: &str, size: u64) -> Object {
        Object::new(path.as_bytes(), Kind::File, size, "1")
    }

    #[test]
    fn a_small_marker_waits_for_data_that_is_named_like_one() {
        let markers = || vec![file("manifest.json", 9), file("index.faiss", 1 << 30), file("_SUCCESS", 0)];
        let mut files = markers();
        files.push(file("shard", 5));
        let plan = Plan::new(markers(), files);
        let names = |round: &Vec<Object>| round.iter().map(|file| file.name().to_string()).collect();
        let rounds: Vec<Vec<String>> = plan.rounds.values().map(names).collect();
        assert_eq!(rounds, [["shard"], ["index.faiss"], ["manifest.json"], ["_SUCCESS"]]);
    }

    #[test]
    fn a_marker_that_appears_during_the_walk_holds_back_those_above_it() {
        let markers = vec![file("latest", 1), file("1/.metadata", 1)];
        let plan =
            Plan::new(markers, vec![file("latest", 1), file("1/.metadata", 1), file("2/.metadata", 1)]);
        assert!(plan.incomplete.blocks(&file("latest", 1)));
        assert!(!plan.incomplete.blocks(&file("1/.metadata", 1)));
        assert_eq!(plan.rounds.values().flatten().count(), 2);
    }
}
