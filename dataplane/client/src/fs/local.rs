//! Sending a file's writes and reads to the node's local tier.
//!
//! Only a file that is empty when it is first written goes there, so a spool is always the whole file. Whatever a
//! spool cannot take seals it and goes to the pool, where the owner makes it wait for the drain.

use std::sync::{Arc, atomic::Ordering};

use bytes::Bytes;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{LocalOwnership, MAX_FILE_BYTES},
    metadata::{Mutation, OwnershipStep},
};

use super::{
    Context, FileSystem, Placement,
    state::{DirtySpool, Handle, OpenFile, Unsynced},
};
use crate::{
    error::{Error, Result},
    local_tier::{Appended, LocalTier, Spool},
};

impl FileSystem {
    /// Has new files go to the node's local tier, or with a limit of zero no longer. A mount that may have spools from
    /// an earlier process must call this before its first request.
    pub fn use_tier(&self, local: LocalTier) {
        self.local_limit_bytes.store(local.limit_bytes, Ordering::Relaxed);
        let _ = self.local.set(local.tier);
    }

    fn local_tier(&self) -> Option<LocalTier> {
        let limit_bytes = self.local_limit_bytes.load(Ordering::Relaxed);
        Some(LocalTier { tier: self.local.get()?.clone(), limit_bytes })
    }

    /// The spool that has a file with this ownership record and data version.
    pub(super) fn spool_of(
        &self,
        inode: InodeId,
        ownership: LocalOwnership,
        data_version: u64,
    ) -> Option<Arc<Spool>> {
        let tier = self.local.get()?;
        let session = self.session.read().clone();
        tier.find(&session, inode, ownership, data_version)
    }

    /// The spool that has the file as this client last saw it.
    pub(super) fn local_copy(&self, file: &OpenFile) -> Option<Arc<Spool>> {
        self.local.get()?;
        let reads = file.reads.lock();
        let ownership = reads.ownership;
        let data_version = reads.data_version;
        drop(reads);
        self.spool_of(file.inode, ownership, data_version)
    }

    /// Seals the file's spool, if it has one, which sends it on its way to the pool.
    pub(super) fn spill(&self, inode: InodeId) {
        if let Some(local) = self.local_tier()
            && let Some(file) = self.file(inode)
            && let Some(spool) = self.local_copy(&file)
        {
            local.tier.seal(&spool);
        }
    }

    /// Offers a write to the local tier, and returns false if it is for the pool. Steps that have an effect run as
    /// tasks, so that the caller may drop it.
    pub(super) async fn write_locally(
        self: &Arc<Self>,
        context: &Context,
        handle: &Handle,
        placement: Placement,
        bytes: &[u8],
    ) -> Result<bool> {
        let Some(local) = self.local_tier() else { return Ok(false) };
        let file = &handle.file;
        if context.is_urgent {
            self.spill(file.inode);
            return Ok(false);
        }
        loop {
            let mut state = file.spooling.clone().lock_owned().await;
            handle.check()?;
            // It must not overtake what is already on its way to the pool.
            let is_next = file.writes.lock().pending.is_none() && !bytes.is_empty();
            let offset = match placement {
                Placement::At(offset) if is_next && offset <= MAX_FILE_BYTES - bytes.len() as u64 => {
                    Some(offset)
                }
                _ => None,
            };
            let spool = self.local_copy(file);

            if let Some(spool) = &spool
                && state.dirty.as_ref().is_none_or(|dirty| Arc::ptr_eq(&dirty.spool, spool))
                && let Some(offset) = offset
                && let Some(turn) = local.admit(spool, bytes.len() as u64).await?
            {
                if state.dirty.is_none() {
                    let unsynced = Unsynced::new(file, &self.journal)?;
                    state.dirty = Some(DirtySpool { spool: spool.clone(), unsynced });
                }
                if spool.append(offset, bytes, turn) == Appended::Taken {
                    return Ok(true);
                }
                local.tier.seal(spool);
            }

            // What a spool has taken must be durable before a later write goes elsewhere.
            if state.dirty.is_some() {
                drop(state);
                self.sync_spool(file).await?;
                continue;
            }

            let size;
            let version;
            {
                let reads = file.reads.lock();
                size = reads.size;
                version = reads.data_version;
            }
            if spool.is_some()
                || offset.is_none()
                || size > 0
                || local.limit_bytes == 0
                || state.tried == Some(version)
            {
                if let Some(spool) = &spool {
                    local.tier.seal(spool);
                }
                return Ok(false);
            }

            let fs = self.clone();
            let file = file.clone();
            let writer = context.writer.clone();
            let begin = async move {
                state.tried = Some(version);
                let outcome = fs.acquire_ownership(&file, version, writer.as_deref()).await;
                drop(state);
                outcome
            };
            tokio::spawn(begin).await.map_err(Error::writer_crashed)??;
        }
    }

    /// Tries to make an empty file locally owned. The spool comes first: without one, the ownership would never end.
    async fn acquire_ownership(
        &self,
        file: &OpenFile,
        data_version: u64,
        writer: Option<&str>,
    ) -> Result<()> {
        let Some(local) = self.local_tier() else { return Ok(()) };
        let Some(spool) = local.begin(writer, file.session.volume.id, file.inode, data_version).await? else {
            return Ok(());
        };
        let step =
            OwnershipStep::Acquire { token: spool.name.token, data_version, node: local.tier.node.clone() };
        match file.session.mutate(&mut Context::default(), Mutation::Own(file.inode, step)).await {
            Ok(attr) => self.changed_by_kernel(file, attr),
            Err(error) => {
                local.tier.seal(&spool);
                return if error.errno() == libc::EAGAIN { Ok(()) } else { Err(error) };
            }
        }
        Ok(())
    }

    /// Makes this client's writes to the file's spool durable. A failure is pinned on the handles that could have made
    /// them.
    pub(super) async fn sync_spool(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        if self.local.get().is_none() {
            return Ok(());
        }
        let fs = self.clone();
        let file = file.clone();
        let sync = async move {
            let mut state = file.spooling.lock().await;
            let Some(DirtySpool { spool, unsynced }) = state.dirty.take() else { return Ok(()) };
            match spool.sync(&file.session).await {
                Ok(attr) => {
                    if let Some(attr) = attr {
                        fs.changed_by_kernel(&file, attr);
                    }
                    unsynced.clear();
                    Ok(())
                }
                Err(error) => {
                    tracing::warn!(inode = %file.inode, %error, "unsynced writes were lost; their handles will report it");
                    fs.spill(file.inode);
                    if fs.fail_writers(&file, &error) {
                        unsynced.clear();
                    }
                    Err(error)
                }
            }
        };
        tokio::spawn(sync).await.map_err(Error::writer_crashed)?
    }

    /// Reads from the file's spool, or returns `None` if the pool is to be asked. A spool that cannot be read is
    /// removed only if it has drained.
    pub(super) async fn read_locally(
        &self,
        file: &OpenFile,
        offset: u64,
        len: u32,
    ) -> Result<Option<Vec<Bytes>>> {
        let Some(local) = self.local_tier() else { return Ok(None) };
        let Some(spool) = self.local_copy(file) else { return Ok(None) };
        let synced = file.reads.lock().ownership.synced;
        match spool.read(synced, offset, len).await {
            // Once it has drained, another client may append.
            Ok(parts) if parts.is_empty() && !spool.is_backlog() => Ok(None),
            Ok(parts) => Ok(Some(parts)),
            Err(error) if spool.is_backlog() => Err(error),
            Err(error) => {
                tracing::warn!(inode = %file.inode, %error, "reading from the pool in place of the local copy");
                local.tier.discard(&spool).await;
                Ok(None)
            }
        }
    }
}
