//! Where a Dataset's files come from.

pub mod directory;
pub mod http;
pub mod hub;
pub mod s3;

mod aws;
mod error_page;
mod filter;
mod validators;
mod web;

use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;

pub use self::filter::Filter;
pub use crate::manifest::{Kind, Object};

#[derive(Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    /// Paths of what cannot be a file, each with the reason.
    pub unusable: Vec<(Box<[u8]>, &'static str)>,
    /// The source's own name for the state that was listed, such as a commit.
    pub snapshot: Option<String>,
}

/// Never empty, and never beyond the object's end.
pub struct Range<'a> {
    pub object: &'a Object,
    pub snapshot: Option<&'a str>,
    pub offset: u64,
    pub len: u64,
}

/// The listing no longer holds, and a new one may.
#[derive(Debug, thiserror::Error)]
#[error("{0} changed during the import; keep spec.source still, or leave out what changes with spec.exclude")]
pub struct Changed(pub String);

impl Range<'_> {
    fn changed(&self) -> Changed {
        Changed(format!("{:?}", self.object.name()))
    }
}

#[async_trait]
pub trait Source: Send + Sync {
    /// For messages, and to tell one source's versions from another's.
    fn location(&self) -> String;

    /// `filter` may be used to save work; the caller applies it in any case.
    async fn list(&self, filter: &Filter) -> Result<Listing>;

    /// For each range, exactly those bytes of the version that was listed.
    async fn read_all(&self, ranges: &[Range<'_>]) -> Result<Vec<Bytes>>;

    /// If it is a folder: one that may be on a Millrace volume, and costs little to read again.
    fn as_directory(&self) -> Option<&directory::Directory> {
        None
    }

    /// How many small ranges are best asked for in one call.
    fn batch(&self) -> usize {
        1
    }
}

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
    fn is_named(&self) -> bool {
        matches!(self, Self::Folder(_))
    }
}
