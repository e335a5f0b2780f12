//! Appending to a spool, and making it durable. A segment is written in the background as soon as it is full.

use std::{io, sync::Arc};

use futures::{FutureExt, future::try_join_all};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, LocalOwnership, Time},
    metadata::{Mutation, OwnershipStep},
};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{DiskWrite, Spool, Stage, State};
use crate::{
    error::{Error, Result, Unwritable},
    local_tier::log::Segment,
    session::{Context, Session},
};

/// Bounds a spool's index, which is in memory.
const MAX_PIECES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Appended {
    Taken,
    /// The spool takes no more, and has none of these bytes.
    Refused,
}

fn unwritable(inode: InodeId, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => Error::from_errno(libc::ENOSPC),
        _ => Error::Unwritable(Unwritable::Spool { inode, cause: error.to_string() }),
    }
}

impl Spool {
    /// Adds a write at `offset` in the file. `turn` is kept until any segments that it fills are on the disk.
    pub fn append(&self, offset: u64, bytes: &[u8], turn: OwnedSemaphorePermit) -> Appended {
        let mut state = self.state.lock();
        if state.stage != Stage::Writing || !state.is_live || state.log.pieces.len() >= MAX_PIECES {
            return Appended::Refused;
        }

        let segments = state.log.append(self.name.token, offset, bytes);
        self.dispatch(&mut state, segments, Some(turn));
        state.last_used = Instant::now();
        state.written = Time::now();
        Appended::Taken
    }

    /// Makes all that was appended durable, and then has the volume's owner record that. It returns the file's
    /// attributes from the last sync, if this process has made one.
    ///
    /// A failure of any kind is final: what was not synced before is lost, and every later sync fails alike.
    pub async fn sync(&self, session: &Arc<Session>) -> Result<Option<Attr>> {
        let _turn = self.turn.lock().await;
        let mut context = Context::default();
        let writes;
        let ownership;
        let step;
        {
            let mut state = self.state.lock();
            if !state.is_live || state.log.bytes() == state.synced {
                return state.last_sync.clone();
            }
            writes = self.close_segment(&mut state);
            context.time = Some(state.written);
            ownership = LocalOwnership { token: self.name.token, synced: state.log.end };
            step =
                OwnershipStep::Sync { ownership, size: state.log.size, stored_bytes: state.log.stored_bytes };
        }

        let outcome = match self.flush(writes).await {
            Ok(()) => session.mutate(&mut context, Mutation::Own(self.name.inode, step)).await.map(Some),
            Err(error) => Err(error),
        };

        let mut state = self.state.lock();
        if !state.is_live {
            return state.last_sync.clone();
        }
        match outcome {
            Ok(_) => state.synced = ownership.synced,
            Err(_) => state.unload(),
        }
        state.last_sync = outcome.clone();
        outcome
    }

    async fn flush(&self, writes: Vec<DiskWrite>) -> Result<()> {
        try_join_all(writes).await?;
        self.folder.sync(&self.file).await.map_err(|error| unwritable(self.name.inode, error))
    }

    /// Ends the segment that is being filled. Returns the writes that must finish for all of the log to be on the disk.
    pub(super) fn close_segment(&self, state: &mut State) -> Vec<DiskWrite> {
        if let Some(segment) = state.log.close(self.name.token) {
            self.dispatch(state, vec![segment], None);
        }
        debug_assert_eq!(state.log.bytes(), state.log.end);
        if state.is_live { state.writes.clone() } else { Vec::new() }
    }

    /// Starts to write segments to the disk.
    fn dispatch(&self, state: &mut State, segments: Vec<Segment>, turn: Option<OwnedSemaphorePermit>) {
        if segments.is_empty() {
            return;
        }
        let folder = self.folder.clone();
        let file = self.file.clone();
        let inode = self.name.inode;
        let task = tokio::spawn(async move {
            for Segment { position, bytes } in segments {
                folder.write(&file, position, bytes).await?;
            }
            drop(turn);
            Ok(())
        });
        let write = task.map(move |joined| {
            joined.unwrap_or_else(|error| Err(error.into())).map_err(|error| unwritable(inode, error))
        });

        state.writes.retain(|write| write.clone().now_or_never() != Some(Ok(())));
        state.writes.push(write.boxed().shared());
    }
}
