//! Taking a connection over from the last server, and leaving it to the next.

use std::{io, sync::atomic::Ordering, time::Duration};

use rustix::io::Errno;
use serde_bytes::ByteBuf;

use super::{MAX_BACKGROUND, MAX_WRITE_BYTES, Server, readers::Reader, unanswered::Unanswered};
use crate::kernel::{
    abi::{self, capability},
    handler::Handler,
    reply::{self, Reply},
};

/// What every server agrees to, besides its handler's capabilities.
const SERVER_CAPABILITIES: u64 =
    capability::ASYNC_READ | capability::BIG_WRITES | capability::MAX_PAGES | capability::INIT_EXT;
/// A wake that comes just before a reader enters its read is lost, so wakes are repeated.
const WAKE_INTERVAL: Duration = Duration::from_millis(1);

/// What became of the requests that the last server had read and not answered.
pub enum Succession {
    /// There was no such server, or it crashed and the kernel is sending the requests again.
    NothingLeft,
    /// It stopped on purpose, and left them for this server to answer.
    RequestsLeft(Vec<ByteBuf>),
    /// It crashed, and this kernel cannot send them again, so they have been failed with EIO.
    RequestsFailed,
}

impl Server {
    /// Answers INIT or, if an earlier server has, sees to the requests that it left.
    pub fn take_over<H: Handler>(&self) -> io::Result<Succession> {
        let terms = Reply::of(&self.terms(H::CAPABILITIES));
        match (reply::send(&self.device, self.offer.unique, &Ok(terms)), &self.unanswered) {
            (Ok(()), _) => Ok(Succession::NothingLeft),
            // The kernel is no longer waiting for that answer.
            (Err(Errno::NOENT), Some(unanswered)) => self.succeed(unanswered),
            (Err(error), _) => Err(error.into()),
        }
    }

    /// The answer to INIT.
    fn terms(&self, handler_capabilities: u64) -> abi::InitOut {
        let agreed = (handler_capabilities | SERVER_CAPABILITIES) & self.offer.capabilities;
        abi::InitOut {
            major: abi::MAJOR_VERSION,
            minor: abi::MINOR_VERSION,
            max_readahead: self.offer.max_readahead,
            flags: agreed as u32,
            flags2: (agreed >> 32) as u32,
            max_background: MAX_BACKGROUND,
            congestion_threshold: MAX_BACKGROUND / 4 * 3,
            max_write: MAX_WRITE_BYTES,
            time_granularity: 1,
            max_pages: (MAX_WRITE_BYTES as usize / rustix::param::page_size()) as u16,
            ..Default::default()
        }
    }

    fn succeed(&self, unanswered: &Unanswered) -> io::Result<Succession> {
        if let Some(requests) = unanswered.take() {
            return Ok(Succession::RequestsLeft(requests));
        }
        if self.offer.has(capability::HAS_RESEND) {
            Reply::empty().notify(&self.device, abi::NOTIFY_RESEND)?;
            return Ok(Succession::NothingLeft);
        }

        // The kernel ignores the numbers that it is not waiting on.
        for unique in unanswered.possibly_lost() {
            let _ = reply::send(&self.device, unique, &Err(Errno::IO));
        }
        Ok(Succession::RequestsFailed)
    }

    /// Ends the readers, which leaves all further requests in the kernel's queue.
    pub async fn stop_reading(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        while !self.readers.iter().all(Reader::has_ended) {
            for reader in &self.readers {
                reader.wake();
            }
            tokio::time::sleep(WAKE_INTERVAL).await;
        }
    }

    /// Answers nothing more, and leaves the requests in progress to a successor. Reading must have stopped.
    pub fn freeze(&self) -> io::Result<()> {
        debug_assert!(self.readers.iter().all(Reader::has_ended), "a request that is read now would be lost");
        *self.is_frozen.write() = true;

        let requests: Vec<ByteBuf> =
            self.in_progress.lock().values().map(|request| ByteBuf::from(request.message.to_vec())).collect();
        match &self.unanswered {
            Some(unanswered) => unanswered.leave(&requests),
            None => Ok(()),
        }
    }
}
