//! The manual's pages and their examples, for the tests that check them.

use std::{fs, path::PathBuf};

use walkdir::WalkDir;

use crate::shell::repository;

/// A Markdown file of the repository.
pub struct Page {
    pub path: PathBuf,
    pub text: String,
}

impl Page {
    /// The contents of the page's fenced code blocks in a language.
    pub fn examples(&self, language: &str) -> Vec<&str> {
        let opening = format!("```{language}\n");
        self.text.split(&opening).skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
    }
}

/// The pages at the top of the repository, such as the README, and all those under `docs`.
pub fn pages() -> Vec<Page> {
    let top = WalkDir::new(repository()).max_depth(1);
    let manual = WalkDir::new(repository().join("docs"));
    let mut pages = Vec::new();
    for entry in top.into_iter().chain(manual) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "md") {
            let text = fs::read_to_string(&path).unwrap();
            pages.push(Page { path, text });
        }
    }
    pages
}
