//! Where credentials come from.

use std::path::PathBuf;

/// Where credentials are looked up, each time that they are needed.
#[derive(Clone)]
pub enum Secrets {
    None,
    Environment,
    /// A mounted Secret, which the kubelet keeps up to date.
    Folder(PathBuf),
}

impl Secrets {
    pub fn get(&self, name: &str) -> Option<String> {
        let value = match self {
            Self::None => None,
            Self::Environment => std::env::var(name).ok(),
            Self::Folder(folder) => std::fs::read_to_string(folder.join(name)).ok(),
        };
        // A Secret made with `echo` ends in a newline.
        value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// Whether a Secret was named, so that going on without its keys would hide a mistake.
    pub fn is_named(&self) -> bool {
        matches!(self, Self::Folder(_))
    }
}
