//! A folder of this machine. Symbolic links are followed.

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt},
    },
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;

use super::{Kind, Object, Source};

pub struct Directory(pub PathBuf);

/// The change time cannot be set back, so no rewrite goes unnoticed.
fn version(metadata: &Metadata) -> String {
    format!("{}-{}-{}.{}", metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())
}

#[async_trait]
impl Source for Directory {
    fn location(&self) -> String {
        self.0.display().to_string()
    }

    async fn list(&self) -> Result<Vec<Object>> {
        let root = self.0.clone();
        tokio::task::spawn_blocking(move || {
            ensure!(root.is_dir(), "{} is not a folder: check spec.source.directory.path", root.display());
            let mut objects = Vec::new();
            for entry in walkdir::WalkDir::new(&root).min_depth(1).follow_links(true) {
                let entry = entry?;
                let (metadata, path) =
                    (entry.metadata()?, entry.path().strip_prefix(&root)?.as_os_str().as_bytes().to_vec());
                if metadata.is_file() {
                    let kind = if metadata.mode() & 0o100 == 0 { Kind::File } else { Kind::Executable };
                    objects.push(Object { path, kind, size: metadata.len(), version: version(&metadata) });
                } else if !metadata.is_dir() {
                    tracing::warn!(path = %entry.path().display(), "left out: neither a file nor a folder");
                } else if std::fs::read_dir(entry.path())?.next().is_none() {
                    objects.push(Object { path, kind: Kind::Directory, size: 0, version: String::new() });
                }
            }
            Ok(objects)
        })
        .await?
    }

    async fn read(&self, object: &Object, offset: u64, len: u64) -> Result<Bytes> {
        let (path, listed) = (self.0.join(OsStr::from_bytes(&object.path)), object.version.clone());
        tokio::task::spawn_blocking(move || {
            let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
            let mut bytes = vec![0; len as usize];
            let read = file.read_exact_at(&mut bytes, offset);
            ensure!(
                version(&file.metadata()?) == listed,
                "{} changed during the import: try again",
                path.display()
            );
            read.with_context(|| format!("cannot read {}", path.display()))?;
            Ok(bytes.into())
        })
        .await?
    }
}
