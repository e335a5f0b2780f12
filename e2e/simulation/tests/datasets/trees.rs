//! Trees of files, in memory and on disk.

use std::{collections::BTreeMap, fs, path::Path};

/// Contents by path. An empty directory's path ends in `/`.
pub type Files = BTreeMap<String, Vec<u8>>;

pub fn files(entries: &[(&str, &[u8])]) -> Files {
    entries.iter().map(|(path, bytes)| (path.to_string(), bytes.to_vec())).collect()
}

pub fn read_tree(root: &Path) -> Files {
    let entry = |entry: walkdir::DirEntry| {
        let path = entry.path().strip_prefix(root).unwrap().to_str().unwrap().to_owned();
        match fs::read_dir(entry.path()) {
            Ok(mut children) => children.next().is_none().then(|| (path + "/", Vec::new())),
            Err(_) => Some((path, fs::read(entry.path()).unwrap())),
        }
    };
    walkdir::WalkDir::new(root)
        .min_depth(1)
        .into_iter()
        .map(|found| found.unwrap())
        .filter_map(entry)
        .collect()
}

pub fn write_tree(root: &Path, files: &Files) {
    for (path, bytes) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), bytes).unwrap();
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
