//! Where a Dataset's files come from.

pub mod directory;
pub mod s3;

use std::{collections::HashSet, ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

pub use crate::manifest::Kind;
use crate::manifest::path_fault;

#[derive(Clone, Debug)]
pub struct Object {
    /// Relative to the source's root.
    pub path: Vec<u8>,
    pub kind: Kind,
    pub size: u64,
    /// Changes whenever the contents do. It is not a checksum.
    pub version: String,
}

impl Object {
    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.path)
    }
}

#[async_trait]
pub trait Source: Send + Sync {
    /// For messages, and to tell one source's versions from another's.
    fn location(&self) -> String;
    async fn list(&self) -> Result<Vec<Object>>;
    /// Exactly `len` bytes of the version that was listed, or an error.
    async fn read(&self, object: &Object, offset: u64, len: u64) -> Result<Bytes>;
}

/// `*` stays within one directory, and `**` crosses them.
pub struct Filter {
    include: GlobSet,
    exclude: GlobSet,
}

impl Filter {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self> {
        let compile = |field: &str, patterns: &[String]| -> Result<GlobSet> {
            let mut set = GlobSetBuilder::new();
            for pattern in patterns {
                set.add(
                    GlobBuilder::new(pattern)
                        .literal_separator(true)
                        .build()
                        .with_context(|| format!("spec.{field}"))?,
                );
            }
            Ok(set.build()?)
        };
        Ok(Self { include: compile("include", include)?, exclude: compile("exclude", exclude)? })
    }

    fn keeps(&self, object: &Object) -> bool {
        let path = Path::new(OsStr::from_bytes(&object.path));
        (self.include.is_empty() || self.include.is_match(path)) && !self.exclude.is_match(path)
    }

    /// The objects to import, in order, checked to form a directory tree.
    pub(crate) fn select(&self, location: &str, mut objects: Vec<Object>) -> Result<Vec<Object>> {
        let has_files = |objects: &[Object]| objects.iter().any(|object| object.kind != Kind::Directory);
        ensure!(has_files(&objects), "{location} holds no files: check spec.source");
        objects.retain(|object| self.keeps(object));
        ensure!(
            has_files(&objects),
            "spec.include and spec.exclude leave none of the files of {location} (* does not cross a /; ** does)"
        );
        objects.sort_unstable_by(|a, b| a.path.cmp(&b.path));

        let mut directories: HashSet<&[u8]> = HashSet::new();
        for Object { path, kind, .. } in &objects {
            directories.extend((0..path.len()).filter(|&at| path[at] == b'/').map(|at| &path[..at]));
            directories.extend((*kind == Kind::Directory).then_some(&path[..]));
        }
        let fault = |object: &Object| {
            let clashes = object.kind != Kind::Directory && directories.contains(&object.path[..]);
            let fault = path_fault(&object.path).or(clashes.then_some("is both a file and a directory"))?;
            Some(format!("{:?} {fault}", object.name()))
        };
        let faults: Vec<String> = objects.iter().filter_map(fault).collect();
        ensure!(
            faults.is_empty(),
            "{} names in {location} cannot be files: {}. Rename them, or leave them out with spec.exclude",
            faults.len(),
            faults[..faults.len().min(8)].join("; ")
        );
        Ok(objects)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(include: &[&str], exclude: &[&str], paths: &[&str]) -> Result<Vec<String>> {
        let owned =
            |patterns: &[&str]| patterns.iter().map(|pattern| pattern.to_string()).collect::<Vec<_>>();
        let object = |path: &&str| Object {
            path: path.as_bytes().into(),
            kind: Kind::File,
            size: 1,
            version: String::new(),
        };
        let selected = Filter::new(&owned(include), &owned(exclude))?
            .select("here", paths.iter().map(object).collect())?;
        Ok(selected.iter().map(|object| object.name().into()).collect())
    }

    #[test]
    fn globs_choose_and_an_empty_choice_is_an_error() {
        let paths = ["b/c.tar", "a.tar", "b/d.txt", "tmp/e.tar"];
        assert_eq!(select(&["**/*.tar"], &["tmp/**"], &paths).unwrap(), ["a.tar", "b/c.tar"]);
        assert!(select(&["*.txt"], &[], &paths).unwrap_err().to_string().contains("spec.include"));
        assert!(select(&[], &[], &[]).unwrap_err().to_string().contains("holds no files"));
    }

    #[test]
    fn keys_that_cannot_be_files_are_all_named() {
        let long = "n".repeat(300);
        let error =
            select(&[], &[], &["a//b", "/c", "x/../y", &long, "out", "out/f"]).unwrap_err().to_string();
        for key in ["a//b", "/c", "x/../y", &long, "out"] {
            assert!(error.contains(&format!("{key:?}")), "{error}");
        }
    }
}
