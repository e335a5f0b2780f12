//! Reading a spool, for a program or for the drain. Bytes always come from the disk, never from a segment in memory.
//!
//! Each function takes `synced` from the file's ownership record. It says how much of a spool that is not live counts.

use bytes::Bytes;
use futures::future::try_join_all;
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::crc32c,
};
use tokio::time::Instant;

use super::Spool;
use crate::{
    error::{Error, Result, SpoolDamage, Unreadable},
    local_tier::{
        log::{Log, Piece, Span},
        metrics::READ,
    },
    parts::push_zeros,
};

impl Spool {
    /// Reads a range of the file. The result is short only where the file ends.
    pub async fn read(&self, synced: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let end = offset.saturating_add(len.into());
        let (spans, size) = self.with_log(synced, |log| (log.find(offset, end), log.size)).await?;
        let end = end.min(size);
        let pieces = try_join_all(spans.iter().map(|span| self.read_piece(span.piece))).await?;

        let mut parts = Vec::new();
        let mut at = offset;
        for (Span { start, end, piece }, bytes) in spans.into_iter().zip(pieces) {
            push_zeros(&mut parts, start - at);
            parts.push(bytes.slice((start - piece.offset) as usize..(end - piece.offset) as usize));
            at = end;
        }
        push_zeros(&mut parts, end.saturating_sub(at));
        READ.with([]).inc_by(end.saturating_sub(offset));
        Ok(parts)
    }

    /// The pieces that are synced, in the order in which they were written.
    pub async fn pieces(&self, synced: u64) -> Result<Vec<Piece>> {
        self.with_log(synced, |log| {
            log.pieces.iter().copied().take_while(|piece| piece.position < synced).collect()
        })
        .await
    }

    /// Reads a whole piece. This is the only way that bytes leave a spool, and they do so only if their checksum
    /// matches.
    pub async fn read_piece(&self, piece: Piece) -> Result<Bytes> {
        let skip = piece.position as usize % PAGE_BYTES;
        let len = piece.len as usize;
        let pages =
            self.read_pages(piece.position - skip as u64, (skip + len).next_multiple_of(PAGE_BYTES)).await?;
        let bytes = Bytes::from(pages).slice(skip..skip + len);
        if crc32c(&bytes) == piece.crc { Ok(bytes) } else { Err(self.unreadable(SpoolDamage::Checksum)) }
    }

    /// Looks at the log, once it covers what is synced and is on the disk.
    async fn with_log<T>(&self, synced: u64, look: impl Fn(&Log) -> T) -> Result<T> {
        loop {
            let seen = {
                let mut state = self.state.lock();
                if !state.is_live {
                    state.synced = state.synced.max(synced);
                    state.last_used = Instant::now();
                }
                if state.is_live || state.log.end >= state.synced {
                    let writes = self.close_segment(&mut state);
                    Some((writes, look(&state.log)))
                } else {
                    None
                }
            };
            if let Some((writes, seen)) = seen {
                try_join_all(writes).await?;
                return Ok(seen);
            }
            self.load_log().await?;
        }
    }

    /// Builds the index from the segments' headers, unless another reader does so first.
    async fn load_log(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        let synced = {
            let state = self.state.lock();
            if state.log.end >= state.synced {
                return Ok(());
            }
            state.synced
        };

        let mut log = Log::default();
        while log.end < synced {
            let page = self.read_pages(log.end, PAGE_BYTES).await?;
            log.replay(self.name.token, &page).ok_or_else(|| self.unreadable(SpoolDamage::Header))?;
        }
        self.state.lock().log = log;
        Ok(())
    }

    async fn read_pages(&self, position: u64, len: usize) -> Result<Buffer> {
        let pages = self.folder.read(&self.file, position, len).await;
        pages.map_err(|error| self.unreadable(SpoolDamage::Disk(error.to_string())))
    }

    fn unreadable(&self, cause: SpoolDamage) -> Error {
        Error::Unreadable(Unreadable::Spool { file: self.file.clone(), cause })
    }
}
