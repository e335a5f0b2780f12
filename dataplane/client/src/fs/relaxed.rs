//! What a mount of a relaxed volume does besides: logging a small file's writes, and syncing the change log. The
//! session's `relaxed` module has the design.

use millrace_protocol::{inode::Attr, metadata::Piece, volume::Durability};

use super::{Context, FileSystem, state::SmallBatch};
use crate::{
    error::{Error, Result, Unwritable},
    session::Extension,
};

impl FileSystem {
    /// Puts a batch into the change log, if it is one run of bytes that carries its file on from the end. `None` means
    /// that the batch must be stored and committed.
    pub(super) async fn log_batch(&self, batch: &SmallBatch) -> Result<Option<Attr>> {
        let SmallBatch { file, writer, pieces, written } = batch;
        let (&[Piece { extent, append }], Some(bytes)) = (&pieces[..], writer.unsent()) else {
            return Ok(None);
        };
        let offset = (!append).then_some(extent.offset);
        let logged =
            file.session.log_write(Extension { inode: file.inode, offset, bytes, written: *written }).await?;
        if let Some(attr) = &logged {
            self.note_commit(file, &Context::default(), attr, pieces);
        }
        Ok(logged)
    }

    /// Whether changes can return before they are durable.
    pub fn is_relaxed(&self) -> bool {
        self.session.read().volume.spec.tiers.durability == Durability::Relaxed
    }

    /// Returns once every change of names or attributes that has returned is durable, as are the files that have been
    /// closed. It fails for good once a relaxed mount has lost such changes.
    pub async fn sync_names(&self) -> Result<()> {
        let session = self.session().await?;
        self.check_nothing_is_lost()?;
        session.flush_log().await
    }

    /// Fails for good once a relaxed mount has lost changes that had returned.
    pub(super) fn check_nothing_is_lost(&self) -> Result<()> {
        if self.is_relaxed() && self.session.read().is_outdated() {
            return Err(Error::Unwritable(Unwritable::LostChanges));
        }
        Ok(())
    }
}
