//! Where a backup can be restored to.

mod folder;
mod volume;

use anyhow::Result;
use bytes::Bytes;

pub use self::{folder::Folder, volume::NewVolume};
use crate::rows::Inode;

pub trait Target {
    type Node;

    /// Readies the target, and returns its empty root.
    fn begin(&self) -> impl Future<Output = Result<Self::Node>>;

    /// Makes an inode of any kind.
    fn make(
        &self,
        parent: &Self::Node,
        name: &[u8],
        inode: &Inode,
    ) -> impl Future<Output = Result<Self::Node>>;

    fn link(
        &self,
        existing: &Self::Node,
        parent: &Self::Node,
        name: &[u8],
    ) -> impl Future<Output = Result<()>>;

    /// Writes bytes at offsets.
    fn write(&self, file: &Self::Node, pieces: Vec<(u64, Bytes)>) -> impl Future<Output = Result<()>>;

    /// Gives an inode its size, its owner, its mode, its extended attributes and its times.
    fn finish(&self, node: &Self::Node, inode: &Inode) -> impl Future<Output = Result<()>>;

    /// Makes all of it durable.
    fn commit(&self) -> impl Future<Output = Result<()>>;

    /// Removes all that has been made.
    fn undo(&self) -> impl Future<Output = Result<()>>;
}

/// Keeps nothing, for a backup that is only to be checked.
pub(crate) struct Nowhere;

impl Target for Nowhere {
    type Node = ();

    async fn begin(&self) -> Result<()> {
        Ok(())
    }

    async fn make(&self, (): &(), _: &[u8], _: &Inode) -> Result<()> {
        Ok(())
    }

    async fn link(&self, (): &(), (): &(), _: &[u8]) -> Result<()> {
        Ok(())
    }

    async fn write(&self, (): &(), _: Vec<(u64, Bytes)>) -> Result<()> {
        Ok(())
    }

    async fn finish(&self, (): &(), _: &Inode) -> Result<()> {
        Ok(())
    }

    async fn commit(&self) -> Result<()> {
        Ok(())
    }

    async fn undo(&self) -> Result<()> {
        Ok(())
    }
}
