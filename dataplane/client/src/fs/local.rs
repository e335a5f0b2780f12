//! Sending a file's writes and reads to the node's local tier.
//!
//! Only a file that is empty when it is first written goes there, so a spool is always the whole file. Whatever a
//! spool cannot take seals it and goes to the pool, where the owner makes it wait for the drain.

use std::sync::Arc;

use bytes::Bytes;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{LocalOwnership, MAX_FILE_BYTES},
    metadata::{Mutation, OwnershipStep},
};

use super::{
    Context, FileSystem, Placement,
    handles::{Handle, OpenFile},
    write::Unsynced,
};
use crate::{
    error::{Error, Result},
    local_tier::{Spool, Tier},
};

/// A mount's use of its node's tier.
pub struct LocalTier {
    pub tier: Arc<Tier>,
    /// What the volume may have there.
    pub limit_bytes: u64,
}

#[derive(Default)]
pub struct Spooling {
    /// The spool that has writes of this client that it has not synced.
    dirty: Option<(Arc<Spool>, Unsynced)>,
    /// The data version for which a hold was last asked.
    tried: Option<u64>,
}

fn crashed(error: tokio::task::JoinError) -> Error {
    Error::Unwritable(error.to_string())
}

impl FileSystem {
    /// To be called before the first request.
    pub fn use_tier(&self, local: LocalTier) {
        let _ = self.local.set(local);
    }

    /// What the volume's class allows it.
    pub fn local_tier_bytes(&self) -> Option<u64> {
        self.session.read().volume.spec.tiers.local_bytes
    }

    pub(super) fn spool_of(
        &self,
        inode: InodeId,
        ownership: LocalOwnership,
        data_version: u64,
    ) -> Option<Arc<Spool>> {
        let local = self.local.get()?;
        let session = self.session.read().clone();
        local.tier.find(&session, inode, ownership, data_version)
    }

    /// The spool that has the file as this client last saw it.
    pub(super) fn local_copy(&self, file: &OpenFile) -> Option<Arc<Spool>> {
        let (ownership, data_version) =
            self.local.get().map(|_| file.reads.lock()).map(|reads| (reads.ownership, reads.data_version))?;
        self.spool_of(file.inode, ownership, data_version)
    }

    /// Sends the file on its way to the pool.
    pub(super) fn spill(&self, inode: InodeId) {
        if let Some((local, spool)) =
            self.local.get().zip(self.file(inode).and_then(|file| self.local_copy(&file)))
        {
            local.tier.seal(&spool);
        }
    }

    /// Returns false if the write is for the pool. Steps that have an effect run as tasks, so that it can be dropped.
    pub(super) async fn write_locally(
        self: &Arc<Self>,
        context: &Context,
        handle: &Handle,
        placement: Placement,
        bytes: &[u8],
    ) -> Result<bool> {
        let (Some(local), file) = (self.local.get(), &handle.file) else { return Ok(false) };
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
            let is_dirty_one =
                |spool: &&Arc<Spool>| state.dirty.as_ref().is_none_or(|(dirty, _)| Arc::ptr_eq(dirty, spool));
            if let Some((spool, offset)) = spool.as_ref().filter(is_dirty_one).zip(offset)
                && let Some(turn) = local.tier.admit(spool, local.limit_bytes, bytes.len() as u64).await?
            {
                if state.dirty.is_none() {
                    state.dirty = Some((spool.clone(), Unsynced::new(file, &self.journal)?));
                }
                if spool.append(offset, bytes, turn) {
                    return Ok(true);
                }
                local.tier.seal(spool);
            }
            if state.dirty.is_some() {
                drop(state);
                self.sync_spool(file).await?;
                continue;
            }
            let (size, version) =
                Some(file.reads.lock()).map_or((0, 0), |reads| (reads.size, reads.data_version));
            if spool.is_some() || offset.is_none() || size > 0 || state.tried == Some(version) {
                spool.inspect(|spool| local.tier.seal(spool));
                return Ok(false);
            }
            let fs = self.clone();
            let file = file.clone();
            let writer = context.writer.clone();
            let begin = async move {
                state.tried = Some(version);
                let outcome = fs.take_hold(&file, version, writer.as_deref()).await;
                drop(state);
                outcome
            };
            tokio::spawn(begin).await.map_err(crashed)??;
        }
    }

    /// The spool comes first: a hold without one would never be released.
    async fn take_hold(&self, file: &OpenFile, data_version: u64, writer: Option<&str>) -> Result<()> {
        let Some(local) = self.local.get() else { return Ok(()) };
        let Some(spool) =
            local.tier.begin(local, writer, file.session.volume.id, file.inode, data_version).await?
        else {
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

    pub(super) async fn sync_spool(self: &Arc<Self>, file: &Arc<OpenFile>) -> Result<()> {
        if self.local.get().is_none() {
            return Ok(());
        }
        let fs = self.clone();
        let file = file.clone();
        let sync = async move {
            let mut state = file.spooling.lock().await;
            let Some((spool, unsynced)) = state.dirty.take() else { return Ok(()) };
            let outcome = spool.sync(&file.session).await.map(|attr| {
                if let Some(attr) = attr {
                    fs.changed_by_kernel(&file, attr);
                }
            });
            if let Err(error) = &outcome {
                tracing::warn!(inode = %file.inode, %error, "unsynced writes were lost; their handles will report it");
                fs.spill(file.inode);
            }
            if outcome.as_ref().err().is_none_or(|error| fs.fail_writers(&file, error)) {
                unsynced.clear();
            }
            outcome
        };
        tokio::spawn(sync).await.map_err(crashed)?
    }

    /// `None` if the pool is to be asked.
    pub(super) async fn read_locally(
        &self,
        file: &OpenFile,
        offset: u64,
        len: u32,
    ) -> Result<Option<Vec<Bytes>>> {
        let Some((local, spool)) = self.local.get().zip(self.local_copy(file)) else { return Ok(None) };
        let synced = file.reads.lock().ownership.synced;
        match spool.read(synced, offset, len).await {
            // Once it has drained, another client may append.
            Ok(parts) => Ok(Some(parts).filter(|parts| !parts.is_empty() || spool.is_backlog())),
            Err(error) if spool.is_backlog() => Err(error),
            Err(error) => {
                tracing::warn!(inode = %file.inode, %error, "reading from the pool in place of the local copy");
                local.tier.discard(&spool).await;
                Ok(None)
            }
        }
    }
}
