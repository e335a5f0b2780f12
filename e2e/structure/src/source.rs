//! Finding and parsing the workspace's Rust files.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

pub struct SourceFile {
    /// From the repository's root.
    pub path: PathBuf,
    pub syntax: syn::File,
}

pub fn repository() -> PathBuf {
    Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).ancestors().nth(2).unwrap().into()
}

pub fn all_files() -> Vec<SourceFile> {
    let root = repository();
    let is_source = |entry: &walkdir::DirEntry| {
        entry.depth() != 1 || ![".git", "target", "dist"].iter().any(|name| entry.file_name() == *name)
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(&root).sort_by_file_name().into_iter().filter_entry(is_source) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            files.push(SourceFile { path: path.strip_prefix(&root).unwrap().into(), syntax });
        }
    }
    assert!(files.len() > 100, "{} is not the repository", root.display());
    files
}

#[track_caller]
pub fn assert_none(findings: &[String]) {
    assert!(findings.is_empty(), "\n{}\n", findings.join("\n"));
}
