//! A directory of a Dataset's volume, and the drafts by which files are added to it.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures::future::try_join_all;
use millrace_client::{
    error::Error,
    fs::{Context, FileSystem},
    pool::PoolClient,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    inode::{Attr, cookie},
    metadata::{DirectoryName, NewInode, RenameMode},
};

use super::{
    file::File,
    session::{Session, none_if},
};

const DIRECTORY_MODE: u32 = 0o040_755;
const FILE_MODE: u32 = 0o100_444;
/// How many links or removals are asked for at once, so that they share commits.
const CONCURRENT_CHANGES: usize = 64;

#[derive(Clone)]
pub struct Directory {
    session: Arc<Session>,
    inode: InodeId,
}

impl Directory {
    /// The volume's root, in a session that ends any other of the same `client`.
    pub async fn root(pool: &Arc<PoolClient>, volume: VolumeId, client: String) -> Result<Self> {
        let session = Session::begin(pool, volume, client).await?;
        Ok(Self { session: Arc::new(session), inode: InodeId::ROOT })
    }

    fn fs(&self) -> &Arc<FileSystem> {
        &self.session.fs
    }

    /// Ends the session now, for all its directories and files. If that fails, the session is left to expire.
    pub async fn close(&self) {
        let _ = self.fs().unmount().await;
    }

    pub async fn stat(&self, name: &str) -> Result<Option<Attr>> {
        let found = self.fs().lookup(&mut Context::default(), self.inode, name.as_bytes()).await;
        Ok(none_if(libc::ENOENT, found)?)
    }

    pub async fn child(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.stat(name).await?.map(|attr| Self { inode: attr.id, ..self.clone() }))
    }

    async fn make(&self, name: &str, mode: u32) -> Result<Attr, Error> {
        self.fs()
            .create(
                &mut Context::default(),
                DirectoryName { parent: self.inode, name: name.as_bytes() },
                NewInode::with_mode(mode),
                0,
                None,
            )
            .await
    }

    pub async fn make_child(&self, name: &str) -> Result<Self> {
        Ok(Self { inode: self.make(name, DIRECTORY_MODE).await?.id, ..self.clone() })
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut after = 0;
        loop {
            let entries = self.fs().list(self.inode, after, 1024).await?.entries;
            let Some(last) = entries.last() else { return Ok(names) };
            after = cookie(&last.name);
            names.extend(entries.iter().map(|entry| String::from_utf8_lossy(&entry.name).into_owned()));
        }
    }

    /// Opens a file for reading and locking.
    pub async fn open(&self, name: &str) -> Result<Option<File>> {
        let Some(attr) = self.stat(name).await? else { return Ok(None) };
        let opened = self.fs().open(attr.id, false).await?;
        Ok(Some(File::new(self.session.clone(), opened.handle, opened.attr.size)))
    }

    async fn create(&self, name: &str) -> Result<File> {
        let attr = self.make(name, FILE_MODE).await?;
        let opened = self.fs().open_created(attr, true)?;
        Ok(File::new(self.session.clone(), opened.handle, 0))
    }

    /// Opens a file for reading and locking, after making it empty if it is absent.
    pub async fn open_or_create(&self, name: &str) -> Result<File> {
        none_if(libc::EEXIST, self.make(name, FILE_MODE).await)?;
        self.open(name).await?.with_context(|| format!("{name} has gone"))
    }

    pub async fn draft(&self) -> Result<Draft> {
        let name = format!("{}{:016x}", self.session.draft_prefix, fastrand::u64(..));
        Ok(Draft { file: self.create(&name).await?, directory: self.clone(), name })
    }

    /// Removes this client's drafts, which its earlier sessions may have left unfinished.
    pub async fn remove_drafts(&self) -> Result<()> {
        let mut names = self.names().await?;
        names.retain(|name| name.starts_with(&self.session.draft_prefix));
        self.remove_all(&names).await
    }

    async fn link(&self, file: InodeId, name: &str) -> Result<()> {
        self.fs().link(&mut Context::default(), file, self.inode, name.as_bytes()).await?;
        Ok(())
    }

    /// Makes a hard link to each of the files, under the name that is given with it.
    pub async fn link_all(&self, links: &[(InodeId, String)]) -> Result<()> {
        for batch in links.chunks(CONCURRENT_CHANGES) {
            try_join_all(batch.iter().map(|(file, name)| self.link(*file, name))).await?;
        }
        Ok(())
    }

    /// Removes a file, if it is there.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let removed = self.fs().remove(&mut Context::default(), self.inode, name.as_bytes(), false).await;
        none_if(libc::ENOENT, removed)?;
        Ok(())
    }

    /// Removes those of the files that are there, in no particular order.
    pub async fn remove_all(&self, names: &[String]) -> Result<()> {
        for batch in names.chunks(CONCURRENT_CHANGES) {
            try_join_all(batch.iter().map(|name| self.remove(name))).await?;
        }
        Ok(())
    }

    /// Removes a directory with its files, if it is there.
    pub async fn remove_child(&self, name: &str) -> Result<()> {
        if let Some(child) = self.child(name).await? {
            child.remove_all(&child.names().await?).await?;
            self.fs().remove(&mut Context::default(), self.inode, name.as_bytes(), true).await?;
        }
        Ok(())
    }
}

/// A file that gets its name only when it is whole. One that is dropped stays under its draft's name.
pub struct Draft {
    pub file: File,
    directory: Directory,
    name: String,
}

impl Draft {
    /// Makes the file durable, and then renames it over any file of that name.
    pub async fn finish(self, name: &str) -> Result<()> {
        self.file.sync().await?;
        let directory = &self.directory;
        let from = DirectoryName { parent: directory.inode, name: self.name.as_bytes() };
        let to = DirectoryName { parent: directory.inode, name: name.as_bytes() };
        Ok(directory.fs().rename(&mut Context::default(), from, to, RenameMode::Replace).await?)
    }
}
