//! A drive's own files, beside its shards: the trait for them, and its implementation on a real folder.

use std::{
    fs,
    fs::File,
    io,
    io::{Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use async_trait::async_trait;

/// Named files on one drive. A simulation puts a faulty disk behind this.
#[async_trait]
pub trait Files: Send + Sync {
    /// Reads `len` bytes, or fewer where the file ends.
    async fn read(&self, name: &str, offset: u64, len: usize) -> io::Result<Vec<u8>>;
    /// Writes bytes, and cuts the file off after them. It makes the file if there is none.
    async fn write(&self, name: &str, offset: u64, bytes: Vec<u8>) -> io::Result<()>;
    /// Makes the file's bytes durable.
    async fn flush(&self, name: &str) -> io::Result<()>;
    /// Renames a file, durably.
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file. One that is not there is no error.
    async fn remove(&self, name: &str) -> io::Result<()>;
}

/// The files at the root of a drive's folder.
pub struct Root(pub PathBuf);

impl Root {
    /// Runs `work` on a thread, with the path of the named file.
    #[cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]
    async fn with<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = self.0.join(name);
        tokio::task::spawn_blocking(move || work(&path)).await?
    }
}

#[async_trait]
impl Files for Root {
    async fn read(&self, name: &str, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.with(name, move |path| {
            let mut file = File::open(path)?;
            file.seek(SeekFrom::Start(offset))?;
            let mut bytes = Vec::new();
            file.take(len as u64).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
        .await
    }

    async fn write(&self, name: &str, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        self.with(name, move |path| {
            let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            if file.metadata()?.len() < offset {
                return Err(io::Error::other("the file has been removed or cut short"));
            }
            file.set_len(offset)?;
            file.write_all_at(&bytes, offset)
        })
        .await
    }

    async fn flush(&self, name: &str) -> io::Result<()> {
        self.with(name, |path| File::open(path)?.sync_data()).await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let root = self.0.clone();
        let to = root.join(to);
        self.with(from, move |from| {
            fs::rename(from, to)?;
            File::open(root)?.sync_all()
        })
        .await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.with(name, |path| match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        })
        .await
    }
}
