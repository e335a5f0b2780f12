//! A mounted volume, with short calls for the files of its root directory.

use std::sync::Arc;

use millrace_client::{
    error::Result,
    fs::{Context, FileSystem, Placement},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::Attr,
    metadata::{DirectoryName, NewInode},
};

/// Files of the root directory, by name.
pub struct Client(pub Arc<FileSystem>);

pub fn cx() -> Context {
    Context::default()
}

impl Client {
    pub async fn create(&self, name: &str) -> Result<Attr> {
        self.0
            .create(
                &mut cx(),
                DirectoryName { parent: InodeId::ROOT, name: name.as_bytes() },
                NewInode::with_mode(0o100_644),
                0,
                None,
            )
            .await
    }

    pub async fn stat(&self, name: &str) -> Result<Attr> {
        self.0.lookup(&mut cx(), InodeId::ROOT, name.as_bytes()).await
    }

    pub async fn open(&self, name: &str) -> Result<u64> {
        Ok(self.0.open(self.stat(name).await?.id, true).await?.handle)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        self.0.remove(&mut cx(), InodeId::ROOT, name.as_bytes(), false).await
    }

    pub async fn write(&self, handle: u64, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(&mut cx(), handle, Placement::At(offset as u64), bytes).await
    }

    pub async fn read(&self, handle: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            match self.0.read(handle, bytes.len() as u64, 300_000).await?.concat() {
                more if more.is_empty() => return Ok(bytes),
                more => bytes.extend(more),
            }
        }
    }

    pub async fn save(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.create(name).await?;
        let handle = self.open(name).await?;
        let written = self.write(handle, 0, bytes).await;
        self.0.release(handle).await.and(written)
    }

    pub async fn load(&self, name: &str) -> Result<Vec<u8>> {
        let handle = self.0.open(self.stat(name).await?.id, false).await?.handle;
        let bytes = self.read(handle).await;
        self.0.release(handle).await.and(bytes)
    }
}
