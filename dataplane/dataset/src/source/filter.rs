//! Choosing which of a listing to import.

use std::{collections::BTreeSet, ffi::OsStr, os::unix::ffi::OsStrExt};

use anyhow::{Context, Result, bail, ensure};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Fault, Kind, Listing, Object, Unusable};
use crate::manifest::{order, path_fault};

const NAMED_FAULTS: usize = 8;

/// `*` stays within one directory, and `**` crosses them.
#[derive(Clone)]
pub struct Filter {
    include: GlobSet,
    /// The globs of `include`, as they were written.
    include_patterns: Vec<String>,
    exclude: GlobSet,
    skip_invalid: bool,
}

impl Filter {
    pub fn new(include: &[String], exclude: &[String], skip_invalid: bool) -> Result<Self> {
        let compile = |field: &str, patterns: &[String]| -> Result<GlobSet> {
            let mut set = GlobSetBuilder::new();
            for pattern in patterns {
                let bare = pattern.trim_start_matches("./").trim_start_matches('/');
                let meant = if bare.ends_with('/') { format!("{bare}**") } else { bare.into() };
                ensure!(meant == *pattern, "{pattern:?} in spec.{field} can match no file: write {meant:?}");
                set.add(
                    GlobBuilder::new(pattern)
                        .literal_separator(true)
                        .build()
                        .with_context(|| format!("spec.{field}"))?,
                );
            }
            Ok(set.build()?)
        };
        Ok(Self {
            include: compile("include", include)?,
            include_patterns: include.into(),
            exclude: compile("exclude", exclude)?,
            skip_invalid,
        })
    }

    pub(super) fn keeps(&self, path: &[u8]) -> bool {
        (self.include.is_empty() || self.include.is_match(OsStr::from_bytes(path))) && !self.excludes(path)
    }

    pub(super) fn excludes(&self, path: &[u8]) -> bool {
        self.exclude.is_match(OsStr::from_bytes(path))
    }

    /// Fails unless each glob of `include` matches one of these files.
    fn check_includes<'a>(&self, location: &str, files: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let mut unmatched: BTreeSet<usize> = (0..self.include_patterns.len()).collect();
        for path in files {
            if unmatched.is_empty() {
                break;
            }
            for number in self.include.matches(OsStr::from_bytes(path)) {
                unmatched.remove(&number);
            }
        }
        if unmatched.is_empty() {
            return Ok(());
        }
        let named =
            unmatched.iter().take(NAMED_FAULTS).map(|number| format!("{:?}", self.include_patterns[*number]));
        bail!(
            "no file of {location} matches {} in spec.include: correct or remove that (* does not cross a \
             /, and a folder's files are FOLDER/**)",
            named.collect::<Vec<_>>().join(" or ")
        )
    }

    /// Leaves the objects to import, in order and forming a tree. Returns how many were skipped.
    pub(crate) fn select(
        &self,
        location: &str,
        Listing { objects, unusable, .. }: &mut Listing,
    ) -> Result<u64> {
        let has_files = |objects: &[Object]| objects.iter().any(|object| object.kind != Kind::Directory);
        ensure!(
            has_files(objects) || !unusable.is_empty(),
            "{location} holds no files: check spec.source, which must name a folder; spec.include picks \
             single files"
        );
        let files =
            objects.iter().filter(|object| object.kind != Kind::Directory).map(|object| &*object.path);
        self.check_includes(location, files.chain(unusable.iter().map(|unusable| &*unusable.path)))?;
        objects.retain(|object| self.keeps(&object.path));
        unusable.retain(|unusable| self.keeps(&unusable.path));
        objects.sort_unstable_by(|a, b| {
            order(&a.path, &b.path).then((a.kind == Kind::Directory).cmp(&(b.kind == Kind::Directory)))
        });

        let mut keep_unless = |object: &Object, fault: Option<Fault>| {
            let Some(fault) = fault else { return true };
            unusable.push(Unusable { path: object.path.clone(), fault });
            false
        };
        objects.retain(|object| keep_unless(object, path_fault(&object.path).map(Fault::BadName)));
        // In this order, whatever clashes with a file comes straight after it.
        let clashes = |file: &Object, next: &Object| {
            file.kind != Kind::Directory
                && next.path.strip_prefix(&*file.path).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        let clashing: Vec<bool> = objects.windows(2).map(|pair| clashes(&pair[0], &pair[1])).collect();
        let mut clashing = clashing.into_iter();
        objects.retain(|object| {
            keep_unless(object, (clashing.next() == Some(true)).then_some(Fault::FileAndDirectory))
        });

        let named = unusable.iter().take(NAMED_FAULTS).map(|Unusable { path, fault }| {
            format!("{:?} {fault}", format!("{:.400}", String::from_utf8_lossy(path)))
        });
        ensure!(
            unusable.is_empty() || self.skip_invalid,
            "{} of the names in {location} cannot be files. Rename them, leave them out with spec.exclude, \
             or set spec.import.skipInvalidNames: {}",
            unusable.len(),
            named.collect::<Vec<_>>().join("; ")
        );
        ensure!(
            has_files(objects),
            "spec.include and spec.exclude leave none of the files of {location} (* does not cross a /; ** \
             does)"
        );
        Ok(unusable.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(include: &[&str], exclude: &[&str], skip: bool, paths: &[&str]) -> Result<(Vec<String>, u64)> {
        let owned =
            |patterns: &[&str]| patterns.iter().map(|pattern| pattern.to_string()).collect::<Vec<_>>();
        let objects = paths.iter().map(|path| Object::new(path.as_bytes(), Kind::File, 1, "")).collect();
        let mut listing = Listing { objects, ..Listing::default() };
        let skipped = Filter::new(&owned(include), &owned(exclude), skip)?.select("here", &mut listing)?;
        Ok((listing.objects.iter().map(|object| object.name().into()).collect(), skipped))
    }

    #[test]
    fn globs_choose_and_an_empty_choice_is_an_error() {
        let paths = ["b/c.tar", "a.tar", "b/d.txt", "tmp/e.tar"];
        assert_eq!(select(&["**/*.tar"], &["tmp/**"], false, &paths).unwrap().0, ["a.tar", "b/c.tar"]);
        assert!(select(&["*.txt"], &[], false, &paths).unwrap_err().to_string().contains("spec.include"));
        assert!(
            select(&[], &["./tmp/"], false, &paths).unwrap_err().to_string().contains("write \"tmp/**\"")
        );
        assert!(select(&[], &[], false, &[]).unwrap_err().to_string().contains("holds no files"));
    }

    #[test]
    fn each_glob_that_includes_nothing_is_named() {
        let paths = ["train/a.tar", "validation/b.tar"];
        let error =
            select(&["train/**", "val/**", "validation"], &[], false, &paths).unwrap_err().to_string();
        assert!(error.contains(r#"matches "val/**" or "validation" in spec.include"#), "{error}");
        assert_eq!(select(&["train/**", "**/*.tar"], &["**/*.tmp"], false, &paths).unwrap().0, paths);
    }

    #[test]
    fn a_file_clashes_with_a_directory_however_its_neighbours_sort() {
        let paths = ["out/f", "out-2", "out", "out.d/x", "out//g"];
        assert_eq!(
            select(&[], &[], true, &paths).unwrap(),
            (["out/f", "out-2", "out.d/x"].map(String::from).into(), 2)
        );
    }
}
