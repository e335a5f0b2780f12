//! Asking for room before anything is copied. In Kubernetes, the operator answers by raising the volume's quota, if the
//! namespace's ResourceQuota allows that.

use anyhow::Result;
use millrace_client::error::Error;
use millrace_protocol::dataset::{DatasetUpdate, WantedRoom};

use super::{Import, POLL_INTERVAL, workspace::Workspace};
use crate::manifest::Piece;

/// A piece is described in the plan, in its finished part and in the manifest.
const DESCRIPTIONS: u64 = 3;
/// The most that one description takes, besides the path and the version.
const DESCRIPTION_BYTES: u64 = 160;
const OUTLINE_BYTES: u64 = 64 << 10;

/// The most that an import of these pieces adds to its volume.
pub fn room_for(pieces: impl Iterator<Item = Piece>) -> u64 {
    let room = |piece: Piece| {
        let text = (piece.object.path.len() + piece.object.version.len()) as u64;
        DESCRIPTIONS * (DESCRIPTION_BYTES + text) + if piece.is_to_do() { piece.len() } else { 0 }
    };
    pieces.map(room).fold(OUTLINE_BYTES, u64::saturating_add)
}

pub fn is_lacking(error: &anyhow::Error) -> bool {
    error
        .chain()
        .any(|cause| cause.downcast_ref::<Error>().is_some_and(|error| error.errno() == libc::ENOSPC))
}

impl Import<'_> {
    /// Returns once the volume may take this many more bytes.
    pub(super) async fn await_room(&self, more_bytes: u64) -> Result<()> {
        let stored_bytes = self.pool.metadata.volume(self.volume).await?.usage.stored_bytes;
        let room = WantedRoom { stored_bytes, more_bytes };
        self.update(DatasetUpdate::AskRoom { run: self.run.into(), room }).await?;
        loop {
            let now = self.pool.metadata.volume(self.volume).await?;
            self.check_wanted(&now.volume.dataset)?;
            if now.usage.quota_bytes.is_none_or(|quota| quota >= room.quota_bytes(now.usage.stored_bytes)) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL / 4).await;
        }
    }

    /// After a write has found no room: gives a full pool back all that has been copied. If only the quota is at fault,
    /// the next attempt keeps that, and asks again.
    pub(super) async fn give_up_room(&self, workspace: &Workspace) -> Result<()> {
        if self.pool.refresh().await?.is_short() {
            self.update(DatasetUpdate::Abandon { run: self.run.into() }).await
        } else {
            workspace.void_plan().await
        }
    }
}
