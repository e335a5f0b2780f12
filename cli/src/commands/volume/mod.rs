//! `millrace volume`: the commands that act on a whole volume.

mod copy;
mod create;
mod entry;
mod lock;
mod purge;
mod recall;
mod remove;
mod split;
mod undelete;

use anyhow::Result;
use clap::Subcommand;
use millrace_admin::volumes::CopyKind;

#[derive(Subcommand)]
pub enum Command {
    /// Make an empty volume in a local pool
    Create(create::Create),
    /// Bring archived files back into the pool, ahead of their use
    Recall(recall::Recall),
    /// Keep a volume as it is now, read-only, without copying its data
    Snapshot(copy::Copy),
    /// Make a new volume from a volume or a snapshot, without copying its data
    Clone(copy::Copy),
    /// Keep a snapshot from being removed before a time, which can then only move later
    Lock(lock::Lock),
    /// Share a volume among several metadata servers, as a busy one is by itself
    Split(split::Split),
    /// Move a volume or a snapshot to the trash, unless it is mounted; its copies are not harmed
    ///
    /// In Kubernetes, only one that no claim or PersistentVolume names.
    Remove(remove::Remove),
    /// Bring a volume, a snapshot or a Dataset back from the trash; in Kubernetes, a volume comes back as a claim
    Undelete(undelete::Undelete),
    /// Delete what is in the trash at once, and for good
    Purge(purge::Purge),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Create(create) => create.run().await,
            Self::Recall(recall) => recall.run().await,
            Self::Snapshot(copy) => copy.run(CopyKind::Snapshot).await,
            Self::Clone(copy) => copy.run(CopyKind::Clone).await,
            Self::Lock(lock) => lock.run().await,
            Self::Split(split) => split.run().await,
            Self::Remove(remove) => remove.run().await,
            Self::Undelete(undelete) => undelete.run().await,
            Self::Purge(purge) => purge.run().await,
        }
    }
}
