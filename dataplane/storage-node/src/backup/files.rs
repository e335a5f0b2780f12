//! A drive's own files, beside its shards. Each is a run of records, each after its length in four little-endian bytes.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs,
    fs::File,
    io,
    io::{Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use millrace_core::record;
use serde::{Serialize, de::DeserializeOwned};

const MAX_RECORD_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 1 << 20;

/// Named files on one drive. A simulation puts a faulty disk behind this.
#[async_trait]
pub trait Files: Send + Sync {
    /// Short where the file ends.
    async fn read(&self, name: &str, offset: u64, len: usize) -> io::Result<Vec<u8>>;
    /// Makes the file if there is none. It then ends with these bytes.
    async fn write(&self, name: &str, offset: u64, bytes: Vec<u8>) -> io::Result<()>;
    async fn flush(&self, name: &str) -> io::Result<()>;
    /// Durable when it returns.
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// A file that is not there is no error.
    async fn remove(&self, name: &str) -> io::Result<()>;
}

/// The files at the root of a drive's folder.
pub struct Root(pub PathBuf);

impl Root {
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
            file.take(len as u64).read_to_end(&mut bytes).map(|_| bytes)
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
        self.with(from, move |from| fs::rename(from, to).and_then(|()| File::open(root)?.sync_all())).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.with(name, |path| match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        })
        .await
    }
}

/// What a file is called until it is whole.
pub fn draft_of(name: &str) -> String {
    format!("{name}.new")
}

pub fn framed(value: &impl Serialize) -> Vec<u8> {
    let bytes = record::stored(value);
    [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
}

/// Replaces a file that holds one record. It is there whole, or as it was before.
pub async fn write_single(files: &dyn Files, name: &str, value: &impl Serialize) -> io::Result<()> {
    let draft = draft_of(name);
    files.write(&draft, 0, framed(value)).await?;
    files.flush(&draft).await?;
    files.rename(&draft, name).await
}

pub async fn read_single<T: DeserializeOwned>(files: &dyn Files, name: &str) -> io::Result<T> {
    Reader::new(files, name).record().await
}

/// Reads a file from its start. Bytes that are damaged or cut short give `InvalidData`.
pub struct Reader<'a> {
    files: &'a dyn Files,
    name: &'a str,
    /// How much has been returned.
    pub offset: u64,
    buffer: Vec<u8>,
    /// How much of the buffer has been returned.
    used: usize,
}

pub fn damaged(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}

impl<'a> Reader<'a> {
    pub fn new(files: &'a dyn Files, name: &'a str) -> Self {
        Self { files, name, offset: 0, buffer: Vec::new(), used: 0 }
    }

    pub async fn bytes(&mut self, len: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.used < len {
            self.buffer = self.files.read(self.name, self.offset, len.max(READ_BYTES)).await?;
            self.used = 0;
        }
        let bytes = self.buffer.get(self.used..self.used + len).ok_or_else(|| damaged("it is cut short"))?;
        self.used += len;
        self.offset += len as u64;
        Ok(bytes)
    }

    pub async fn record<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let len = u32::from_le_bytes(self.bytes(4).await?.try_into().map_err(damaged)?) as usize;
        if len > MAX_RECORD_BYTES {
            return Err(damaged("a record's length is impossible"));
        }
        record::decode(self.bytes(len).await?).map_err(damaged)
    }
}
