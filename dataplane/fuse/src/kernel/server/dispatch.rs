//! A request's life, from the thread that reads it to its answer.

use std::{
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{self, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use millrace_client::fs::Context;
use millrace_core::buffer::Buffer;
use millrace_telemetry::metrics::Counter;
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::{InProgress, MAX_WRITE_BYTES, Server, late_spawn, succession::Succession};
use crate::kernel::{
    abi::{self, capability},
    caller,
    handler::{Answered, Handler},
    reply::{self, Outcome},
    request::{Operation, Request},
};

/// A request is counted when it arrives, so that one that is still waiting shows.
static REQUESTS: Counter<1> =
    Counter::new("fuse_requests", "Requests from the kernel that need an answer", ["operation"]);

/// The room that a reader leaves for what comes before a write's bytes.
const HEADERS_BYTES: usize = 4096;
/// The longest that a reader pauses after a write. The writes in progress could be waiting for a later request.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_STEP: Duration = Duration::from_millis(1);

/// The copy of a large request, which counts towards [`Server::waiting_bytes`].
struct Waiting {
    message: Buffer,
    total: Arc<AtomicUsize>,
}

impl Waiting {
    fn new(message: &[u8], total: &Arc<AtomicUsize>) -> Self {
        let message = Buffer::copy_of(message);
        total.fetch_add(message.capacity(), Ordering::Relaxed);
        Self { message, total: total.clone() }
    }
}

impl AsRef<[u8]> for Waiting {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.total.fetch_sub(self.message.capacity(), Ordering::Relaxed);
    }
}

impl Server {
    /// Takes up the requests that the last server left, and then starts reading new ones.
    pub fn start<H: Handler>(self: &Arc<Self>, handler: Arc<H>, succession: Succession) -> io::Result<()> {
        if let Succession::RequestsLeft(messages) = succession {
            for message in messages {
                if let Some(request) = Request::parse(&message) {
                    REQUESTS.with([request.operation.kind().name()]).inc();
                    self.begin(&handler, Request { is_resent: true, ..request }, &message);
                }
            }
        }

        for index in 0..self.readers.len() {
            let server = self.clone();
            let handler = handler.clone();
            std::thread::Builder::new()
                .name("fuse".into())
                .spawn(move || server.read_requests(&handler, index))?;
        }
        Ok(())
    }

    /// The body of a reader's thread.
    fn read_requests<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, index: usize) {
        let _runtime = self.runtime.enter();
        let reader = &self.readers[index];
        let mut buffer = vec![0; MAX_WRITE_BYTES as usize + HEADERS_BYTES];

        reader.begin();
        while !self.is_stopping.load(Ordering::SeqCst) {
            match rustix::io::read(&self.device, &mut buffer[..]) {
                Ok(len) => {
                    reader.with_request(|| self.dispatch(handler, &buffer[..len]));
                    if len > HEADERS_BYTES {
                        self.pause_while_writes_wait();
                    }
                }
                Err(Errno::NOENT | Errno::INTR | Errno::AGAIN) => {}
                Err(error) => {
                    if !matches!(error, Errno::NODEV | Errno::CONNABORTED) {
                        tracing::warn!(%error, "a FUSE connection failed");
                    }
                    self.ended.cancel();
                    break;
                }
            }
        }
        reader.end();
    }

    /// Leaves further writes in the kernel's queue, where they are only their callers' own pages, while too many wait
    /// here. Memory then does not grow with the number of writers.
    fn pause_while_writes_wait(&self) {
        let began = Instant::now();
        while self.waiting_bytes.load(Ordering::Relaxed) > self.max_waiting_bytes
            && began.elapsed() < LONGEST_PAUSE
        {
            std::thread::sleep(PAUSE_STEP);
        }
    }

    fn dispatch<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, message: &[u8]) {
        let Some(request) = Request::parse(message) else {
            tracing::error!("the kernel sent a request that is too short");
            return;
        };
        let unique = request.header.unique;
        match request.operation {
            Operation::Forget => {}
            Operation::Echo => self.note_echo(unique),
            Operation::Interrupt { target } => self.interrupt(unique, target),
            _ => {
                REQUESTS.with([request.operation.kind().name()]).inc();
                self.note_for_successor(unique);
                self.count_background(request);
                let began = Instant::now();
                match handler.answer_at_once(request) {
                    Some(outcome) => {
                        let took = began.elapsed();
                        handler.note_answer(Answered { request, outcome: &outcome, took, round_trips: 0 });
                        self.send(unique, &outcome);
                    }
                    None => self.begin(handler, request, message),
                }
            }
        }
    }

    /// Handles the interrupt `unique`, which says that the caller of the request `target` has got a signal.
    fn interrupt(&self, unique: u64, target: u64) {
        let in_progress = self.in_progress.lock();
        match in_progress.get(&(target & !abi::RESENT)) {
            Some(InProgress { interrupted: Some(token), .. }) => token.cancel(),
            // Programs expect no EINTR from a file, so other waits end only if their caller is killed.
            Some(_) => {}
            // Another thread may have just read it. The kernel asks again if it is still unanswered.
            None => self.send(unique, &Err(Errno::AGAIN)),
        }
    }

    /// Keeps track of request numbers, if this kernel could not send the requests again after a crash.
    fn note_for_successor(&self, unique: u64) {
        if let Some(unanswered) = &self.unanswered
            && !self.offer.has(capability::HAS_RESEND)
        {
            unanswered.note(unique, || self.in_progress.lock().keys().copied().collect());
        }
    }

    fn send(&self, unique: u64, outcome: &Outcome) {
        match reply::send(&self.device, unique, outcome) {
            Ok(()) => {}
            // The kernel no longer waits for the answer, or the mount is gone.
            Err(Errno::NOENT | Errno::NODEV) => {}
            Err(error) => tracing::warn!(%error, "the kernel refused an answer"),
        }
    }

    /// Copies a request out of the reader's buffer, and works on it here until it first waits. A task does the rest.
    fn begin<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, request: Request, message: &[u8]) {
        let message: Bytes = if message.len() > HEADERS_BYTES {
            Bytes::from_owner(Waiting::new(message, &self.waiting_bytes))
        } else {
            Bytes::copy_from_slice(message)
        };
        let interrupted = request.is_lock_wait().then(CancellationToken::new);
        let in_progress = InProgress { message: message.clone(), interrupted: interrupted.clone() };
        self.in_progress.lock().insert(request.origin(), in_progress);

        let work = self.clone().serve(handler.clone(), message, request.is_resent, interrupted);
        late_spawn::begin(&self.runtime, Freezable { server: self.clone(), work: Some(Box::pin(work)) });
    }

    /// Answers a request when its handler has, or as soon as its caller has been killed.
    async fn serve<H: Handler>(
        self: Arc<Self>,
        handler: Arc<H>,
        message: Bytes,
        is_resent: bool,
        interrupted: Option<CancellationToken>,
    ) {
        let Some(request) = Request::parse(&message) else { return };
        let request = Request { is_resent, ..request };
        let mut context = Context::new(request.origin(), is_resent);
        {
            let mut work = pin!(async {
                let began = Instant::now();
                let outcome = handler.answer(request, &mut context, interrupted.as_ref()).await;
                let took = began.elapsed();
                let round_trips = context.round_trips();
                handler.note_answer(Answered { request, outcome: &outcome, took, round_trips });
                outcome
            });
            tokio::select! {
                biased;
                outcome = &mut work => return self.finish(request, outcome),
                () = caller::death(request.header.pid) => {}
            }

            // A killed process's files are still closed: its locks must go, after what it wrote under them.
            if matches!(request.operation, Operation::Flush(_) | Operation::Release { .. }) {
                self.finish(request, Err(Errno::INTR));
                let _ = work.await;
                return;
            }
        }
        self.finish(request, handler.abandon(request, &mut context));
    }

    fn finish(&self, request: Request, outcome: Outcome) {
        self.send(request.header.unique, &outcome);
        self.in_progress.lock().remove(&request.origin());
        self.answered.notify_waiters();
    }
}

/// A request's work, which neither goes on nor is dropped once its server is frozen. The successor must find the
/// request's slot and its facts in the journal as a crash would have left them.
struct Freezable<F> {
    server: Arc<Server>,
    /// `None` only while this is being dropped.
    work: Option<Pin<Box<F>>>,
}

impl<F: Future<Output = ()>> Future for Freezable<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut task::Context) -> Poll<()> {
        let Self { server, work } = self.get_mut();
        let is_frozen = server.is_frozen.read();
        match work {
            Some(work) if !*is_frozen => work.as_mut().poll(context),
            _ => Poll::Pending,
        }
    }
}

impl<F> Drop for Freezable<F> {
    fn drop(&mut self) {
        if *self.server.is_frozen.read() {
            std::mem::forget(self.work.take());
        }
    }
}
