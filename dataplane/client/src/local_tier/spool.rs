//! One file's bytes in the local tier. What counts of a spool after a crash is what the file's hold says.

use std::{fmt, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, try_join_all},
};
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::crc32c,
    ids::{InodeId, VolumeId},
};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Attr, LocalOwnership, Time},
    metadata::{Mutation, OwnershipStep},
};
use parking_lot::Mutex;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::{
    SpoolFolder,
    log::{Log, Piece},
};
use crate::{
    error::{Error, Result},
    fs::zeros,
    session::{Context, Session},
};

/// Bounds a spool's index, which is in memory.
const MAX_PIECES: usize = 4 << 20;
/// A file that is written more slowly than this, past its first seconds, gains nothing here and keeps others waiting.
const SLOW_BYTES_PER_SECOND: u64 = 4 << 20;
const GRACE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(60);

/// All that a successor needs besides the log, since a name is made atomically.
#[derive(Clone)]
pub struct Name {
    pub volume: VolumeId,
    pub inode: InodeId,
    /// The file's, before the hold.
    pub data_version: u64,
    pub token: u64,
    pub serial: u64,
    pub writer: String,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { volume, inode, data_version, token, serial, writer } = self;
        write!(f, "v1.{}.{}.{data_version}.{token}.{serial}.{writer}", volume.0, inode.0)
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let ["v1", volume, inode, data_version, token, serial, writer] =
            text.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let [volume, inode, data_version, token, serial] =
            [volume, inode, data_version, token, serial].map(|number| number.parse().ok());
        Some(Self {
            volume: VolumeId(volume?),
            inode: InodeId(inode?),
            data_version: data_version?,
            token: token?,
            serial: serial?,
            writer: writer.into(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Writing,
    /// With its place in the queue.
    Sealed(u64),
    /// It cannot be read, and is out of the queue's way.
    Damaged,
    /// Drained, and a copy of this data version.
    Kept(u64),
    Gone,
}

type Write = Shared<BoxFuture<'static, Result<()>>>;

pub struct State {
    pub stage: Stage,
    /// What it takes on the disk, or has been promised.
    pub room_bytes: u64,
    /// The most that the owner is known to have recorded.
    pub synced: u64,
    pub used: Instant,
    /// For a copy: an instant by which its hold had ended.
    pub drained: Instant,
    written: Time,
    /// Whether the log is as its writers made it. If not, it is read from the disk as far as is synced.
    is_live: bool,
    log: Log,
    writes: Vec<Write>,
    /// Of the last sync.
    outcome: Result<Option<Attr>>,
}

impl State {
    pub fn bytes(&self) -> u64 {
        self.log.bytes()
    }

    /// Frees the index, and hides whatever was not synced.
    pub fn unload(&mut self) {
        self.is_live = false;
        self.log = Log::default();
    }
}

pub struct Spool {
    pub name: Name,
    pub file: String,
    pub began: Instant,
    spool_folder: Arc<dyn SpoolFolder>,
    pub state: Mutex<State>,
    /// Held while syncing or loading.
    turn: tokio::sync::Mutex<()>,
}

fn unwritable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => Error::from_errno(libc::ENOSPC),
        _ => Error::Unwritable(format!("to the local tier: {error}")),
    }
}

impl Spool {
    pub fn new(
        spool_folder: Arc<dyn SpoolFolder>,
        name: Name,
        stage: Stage,
        room_bytes: u64,
        synced: u64,
    ) -> Arc<Self> {
        let began = Instant::now();
        let is_live = stage == Stage::Writing;
        let state = State {
            stage,
            room_bytes,
            synced,
            used: began,
            drained: began,
            written: Time::now(),
            is_live,
            log: Log::default(),
            writes: Vec::new(),
            outcome: Ok(None),
        };
        Arc::new(Self {
            file: name.to_string(),
            name,
            began,
            spool_folder,
            state: state.into(),
            turn: Default::default(),
        })
    }

    pub fn stage(&self) -> Stage {
        self.state.lock().stage
    }

    pub fn is_backlog(&self) -> bool {
        self.stage() <= Stage::Damaged
    }

    /// Forgets all that the owner has said of it, and fails its writers. Returns its stage and synced length before.
    pub fn requeue(&self) -> (Stage, u64) {
        let mut state = self.state.lock();
        let before = (state.stage, state.synced);
        if state.stage != Stage::Gone {
            state.unload();
            state.stage = Stage::Sealed(self.name.serial);
            state.synced = 0;
            state.outcome = Err(MetadataError::SessionEnded.into());
        }
        before
    }

    pub fn is_slow(&self) -> bool {
        let state = self.state.lock();
        state.used.elapsed() > IDLE
            || self.began.elapsed() > GRACE + Duration::from_secs(state.bytes() / SLOW_BYTES_PER_SECOND)
    }

    /// If it has writes that the owner has not heard of: its size, and when it was written.
    pub fn unsynced(&self) -> Option<(u64, Time)> {
        let state = self.state.lock();
        (state.is_live && state.bytes() > state.synced).then_some((state.log.size, state.written))
    }

    fn dispatch(&self, state: &mut State, segments: Vec<(u64, Buffer)>, turn: Option<OwnedSemaphorePermit>) {
        let spool_folder = self.spool_folder.clone();
        let file = self.file.clone();
        if segments.is_empty() {
            return;
        }
        let task = tokio::spawn(async move {
            for (position, segment) in segments {
                spool_folder.write(&file, position, segment).await?;
            }
            drop(turn);
            Ok(())
        });
        state.writes.retain(|write| write.clone().now_or_never() != Some(Ok(())));
        state.writes.push(
            task.map(|joined| joined.unwrap_or_else(|error| Err(error.into())).map_err(unwritable))
                .boxed()
                .shared(),
        );
    }

    /// Returns the writes that must finish for all of the log to be on the disk.
    fn close_segment(&self, state: &mut State) -> Vec<Write> {
        let segment = state.log.close(self.name.token);
        self.dispatch(state, Vec::from_iter(segment), None);
        if state.is_live { state.writes.clone() } else { Vec::new() }
    }

    /// Returns false if it takes no more.
    pub fn append(&self, offset: u64, bytes: &[u8], turn: OwnedSemaphorePermit) -> bool {
        let mut state = self.state.lock();
        let is_open = state.stage == Stage::Writing && state.is_live && state.log.pieces.len() < MAX_PIECES;
        if is_open {
            let segments = state.log.append(self.name.token, offset, bytes);
            self.dispatch(&mut state, segments, Some(turn));
            state.used = Instant::now();
            state.written = Time::now();
        }
        is_open
    }

    /// Makes all that was appended durable, and then has the owner record that. A failure is final.
    pub async fn sync(&self, session: &Session) -> Result<Option<Attr>> {
        let _turn = self.turn.lock().await;
        let mut context = Context::default();
        let (writes, ownership, size, stored_bytes) = {
            let mut state = self.state.lock();
            if !state.is_live || state.bytes() == state.synced {
                return state.outcome.clone();
            }
            let writes = self.close_segment(&mut state);
            context.time = Some(state.written);
            (
                writes,
                LocalOwnership { token: self.name.token, synced: state.log.end },
                state.log.size,
                state.log.stored_bytes,
            )
        };
        let sync = async {
            try_join_all(writes).await?;
            self.spool_folder.sync(&self.file).await.map_err(unwritable)?;
            let step = OwnershipStep::Sync { ownership, size, stored_bytes };
            session.mutate(&mut context, Mutation::Own(self.name.inode, step)).await.map(Some)
        };
        let outcome = sync.await;
        let mut state = self.state.lock();
        if !state.is_live {
            return state.outcome.clone();
        }
        match outcome {
            Ok(_) => state.synced = ownership.synced,
            Err(_) => state.unload(),
        }
        state.outcome = outcome.clone();
        outcome
    }

    fn unreadable(&self, reason: impl fmt::Display) -> Error {
        Error::Unreadable(format!("the spool {}: {reason}", self.file))
    }

    /// Looks at the log, once it covers what is `synced` and is on the disk.
    async fn with_log<T>(&self, synced: u64, look: impl Fn(&Log) -> T) -> Result<T> {
        loop {
            let seen = {
                let mut state = self.state.lock();
                if !state.is_live {
                    state.synced = state.synced.max(synced);
                    state.used = Instant::now();
                }
                (state.is_live || state.log.end >= state.synced)
                    .then(|| (self.close_segment(&mut state), look(&state.log)))
            };
            if let Some((writes, seen)) = seen {
                return try_join_all(writes).await.and(Ok(seen));
            }
            let (_turn, mut log) = (self.turn.lock().await, Log::default());
            let wanted = Some(self.state.lock())
                .filter(|state| state.log.end < state.synced)
                .map(|state| state.synced);
            let Some(wanted) = wanted else { continue };
            while log.end < wanted {
                let page = self
                    .spool_folder
                    .read(&self.file, log.end, PAGE_BYTES)
                    .await
                    .map_err(|error| self.unreadable(error))?;
                log.replay(self.name.token, &page).ok_or_else(|| self.unreadable("a header is damaged"))?;
            }
            self.state.lock().log = log;
        }
    }

    pub async fn pieces(&self, synced: u64) -> Result<Vec<Piece>> {
        self.with_log(synced, |log| {
            log.pieces.iter().copied().take_while(|piece| piece.position < synced).collect()
        })
        .await
    }

    /// The only way that bytes leave a spool, and they do so only if their checksum matches.
    pub async fn read_piece(&self, piece: Piece) -> Result<Bytes> {
        let skip = piece.position as usize % PAGE_BYTES;
        let len = piece.len as usize;
        let pages = self
            .spool_folder
            .read(&self.file, piece.position - skip as u64, (skip + len).next_multiple_of(PAGE_BYTES))
            .await;
        let bytes = Bytes::from(pages.map_err(|error| self.unreadable(error))?).slice(skip..skip + len);
        if crc32c(&bytes) == piece.crc { Ok(bytes) } else { Err(self.unreadable("it fails its checksum")) }
    }

    /// Short only where the file ends.
    pub async fn read(&self, synced: u64, offset: u64, len: u32) -> Result<Vec<Bytes>> {
        let end = offset.saturating_add(len.into());
        let (found, end) = self.with_log(synced, |log| (log.find(offset, end), end.min(log.size))).await?;
        let pieces = try_join_all(found.iter().map(|(_, _, piece)| self.read_piece(*piece))).await?;
        let mut parts = Vec::new();
        let mut at = offset;
        for ((start, stop, piece), bytes) in found.into_iter().zip(pieces) {
            zeros(start - at, &mut parts);
            parts.push(bytes.slice((start - piece.offset) as usize..(stop - piece.offset) as usize));
            at = stop;
        }
        zeros(end.saturating_sub(at), &mut parts);
        super::READ.with([]).inc_by(end.saturating_sub(offset));
        Ok(parts)
    }
}
