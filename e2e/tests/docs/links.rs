//! Links between pages, and the pages that code names.

use std::{fs, path::Path};

use millrace_e2e::{manual::pages, shell::repository};
use walkdir::{DirEntry, WalkDir};

/// Whether a page has the heading that an anchor names.
pub fn has_section(page: &str, anchor: &str) -> bool {
    let slug = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    page.lines().any(|line| line.starts_with('#') && slug(line) == anchor)
}

/// Whether a link's file exists, relative to `folder`, and has the section that follows any `#`.
fn leads_somewhere(folder: &Path, link: &str) -> bool {
    match link.split_once('#') {
        Some((file, anchor)) => {
            fs::read_to_string(folder.join(file)).is_ok_and(|page| has_section(&page, anchor))
        }
        None => folder.join(link).exists(),
    }
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages() {
        for rest in page.text.split("](").skip(1) {
            let link = rest.split_once(')').unwrap().0;
            let is_sound = match link.strip_prefix('#') {
                Some(anchor) => has_section(&page.text, anchor),
                None => link.starts_with("http") || leads_somewhere(page.path.parent().unwrap(), link),
            };
            if !is_sound {
                broken.push(format!("{link} in {}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_that_code_names_exists() {
    let root = repository();
    // Hidden folders, builds and whatever else lies beside the source are not the project's.
    let folders = "charts cli crds csi-driver dataplane e2e examples image operator scripts";
    let sources = folders.split(' ').flat_map(|folder| WalkDir::new(root.join(folder)));
    let top = WalkDir::new(&root).max_depth(1);
    let files = top.into_iter().chain(sources).flatten().map(DirEntry::into_path);
    let mut missing = Vec::new();
    for file in files.filter(|file| file.extension().is_none_or(|extension| extension != "md")) {
        // Folders and binary files name nothing.
        let Ok(text) = fs::read_to_string(&file) else { continue };
        for word in text.split(|c: char| !c.is_alphanumeric() && !"/.#_-".contains(c)) {
            let path = word.trim_end_matches('.');
            if path.starts_with("docs/") && path.contains(".md") && !leads_somewhere(&root, path) {
                missing.push(format!("{path} in {}", file.display()));
            }
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}
