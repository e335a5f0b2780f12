//! The daemon's side of the native path, whose protocol is in [`millrace_native::wire`].
//!
//! | File | Job |
//! |---|---|
//! | `tickets` | which open files may be used natively, and by whom |
//! | `attach` | taking up a caller's window, and watching it |
//! | `channel` | serving one channel's requests |
//!
//! # Invariants
//!
//! - A request is served only with the secret of an open file, and only in the way that the file was opened.
//! - Nothing that a caller sends or shares is trusted. Requests are copied out of their ring, and a write's bytes are copied
//!   out of the window before they are summed.
//! - A caller that is slow, stopped or hostile holds only its own channel's resources, and those are limited.
//! - No native write is accepted after its file's `close` has begun, or after a hand-over's flush has.

mod attach;
mod channel;
mod tickets;

use std::sync::Arc;

use millrace_client::{
    error::{Error, Result},
    fs::FileSystem,
};
use millrace_native::wire::{self, MAX_WINDOW_BYTES, Ticket};
use millrace_telemetry::metrics::Gauge;
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use zerocopy::FromBytes;

pub use self::tickets::Tickets;
use self::{attach::Caller, channel::Channel};
use crate::{
    kernel::{abi, reply::Reply},
    pods::Pod,
};

static CHANNELS: Gauge<0> = Gauge::new("native_channels", "Channels on which programs pass FUSE by", []);

/// A permit for each channel that the process may have. Each takes a thread, which counts towards the pod's limit.
static ROOM: Semaphore = Semaphore::const_new(2048);

/// The native path of one connection.
pub struct Native {
    fs: Arc<FileSystem>,
    /// See [`Ticket::server`].
    server: u64,
    pub tickets: Arc<Tickets>,
    channels: TaskTracker,
    stopping: CancellationToken,
}

impl Native {
    pub fn new(fs: Arc<FileSystem>) -> Arc<Self> {
        Arc::new(Self {
            fs,
            server: fastrand::u64(..),
            tickets: Arc::default(),
            channels: TaskTracker::new(),
            stopping: CancellationToken::new(),
        })
    }

    pub async fn ioctl(
        &self,
        header: abi::InHeader,
        asked: abi::IoctlIn,
        argument: &[u8],
        pod: Arc<Pod>,
    ) -> Result<Reply> {
        let reply = Reply::of(&abi::IoctlOut::default());
        match (asked.number, i32::read_from_bytes(argument)) {
            _ if asked.flags & abi::IOCTL_DIRECTORY != 0 => Err(Error::from_errno(libc::ENOTTY)),
            (wire::GET_TICKET, _) => Ok(reply.and(&self.ticket(asked.handle)?)),
            (wire::ATTACH, Ok(window)) => self.attach(header, window, pod).await.map(|()| reply),
            _ => Err(Error::from_errno(libc::ENOTTY)),
        }
    }

    fn ticket(&self, handle: u64) -> Result<Ticket> {
        let secret = self.tickets.issue(&self.fs, handle)?;
        let sizes = &self.fs.pool().sizes;
        Ok(Ticket {
            magic: wire::MAGIC,
            server: self.server,
            handle,
            secret,
            window_bytes: sizes.stream_bytes.min(MAX_WINDOW_BYTES) as u32,
            copy_threads: sizes.copy_threads as u32,
        })
    }

    async fn attach(&self, header: abi::InHeader, window: i32, pod: Arc<Pod>) -> Result<()> {
        let too_many = |_| Error::from_errno(libc::EMFILE);
        let permits = (
            pod.native.channels.clone().try_acquire_owned().map_err(too_many)?,
            ROOM.try_acquire().map_err(too_many)?,
        );
        let caller = Caller::attach(header, window, permits).await.map_err(|error| {
            tracing::debug!(%error, "refused a channel");
            Error::from_errno(error.raw_os_error().unwrap_or(libc::EINVAL))
        })?;

        let channel = Channel::new(self.fs.clone(), self.tickets.clone(), pod, caller.data());
        let stopping = self.stopping.clone();
        self.channels.spawn(async move {
            CHANNELS.with([]).inc();
            let outcome = stopping.run_until_cancelled(channel.serve(&caller)).await;
            tracing::debug!(?outcome, "a channel ended");
            CHANNELS.with([]).dec();
        });
        Ok(())
    }

    /// Ends every channel. Their callers send what is unanswered again, to the next server.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.channels.close();
        self.channels.wait().await;
    }
}
