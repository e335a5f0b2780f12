//! The life of the kernel's requests. Each begins on the thread that read it, and becomes a task when it
//! first has to wait, so that a slow one holds up no other.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use millrace_client::fs::Context;
use millrace_core::buffer::Buffer;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use serde_bytes::ByteBuf;
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
};
use tokio_util::sync::CancellationToken;

use super::{
    abi,
    abi::capability,
    caller,
    readers::Reader,
    reply,
    reply::{Outcome, Reply},
    request::{Offer, Operation, Request},
    unanswered::Unanswered,
};

const THREADS: usize = 4;
/// It bounds reads too.
const MAX_WRITE_BYTES: u32 = 1 << 20;
const HEADERS_BYTES: usize = 4096;
const MAX_BACKGROUND: u16 = 128;

/// A file system, as its server sees it.
pub trait Handler: Send + Sync + 'static {
    /// A connection keeps what its first server agreed to, so every later version must handle all of it.
    const CAPABILITIES: u64;

    /// Answers from the reader's own buffer, if that needs no wait.
    fn answer_at_once(&self, request: Request) -> Option<Outcome>;

    /// It can be dropped at any wait. `interrupted` is given for a wait for a lock, and is cancelled by a signal.
    fn answer(
        &self,
        request: Request,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
    ) -> impl Future<Output = Outcome> + Send;

    /// Answers a request whose caller has been killed, and whose `answer` has been dropped.
    fn abandon(&self, _: Request, _: &mut Context) -> Outcome {
        Err(Errno::INTR)
    }
}

struct Waiting {
    message: Bytes,
    interrupted: Option<CancellationToken>,
}

/// What became of the requests that the last server had read.
pub enum Succession {
    /// It answered or left all of them, or the kernel sends them again.
    Lossless(Vec<ByteBuf>),
    Failed,
}

pub struct Server {
    device: OwnedFd,
    pub offer: Offer,
    runtime: Handle,
    readers: [Reader; THREADS],
    unanswered: Option<Unanswered>,
    /// By their origins.
    waiting: Mutex<BTreeMap<u64, Waiting>>,
    answered: Notify,
    /// How many requests that the kernel may have sent in the background have been read, and how many of them by the
    /// last write-back.
    background: AtomicU64,
    last_write_back: AtomicU64,
    echoes: Mutex<HashMap<u64, oneshot::Sender<()>>>,
    is_stopping: AtomicBool,
    /// Read-locked while a request is at work.
    is_frozen: RwLock<bool>,
    /// Cancelled once the kernel has ended the connection.
    pub ended: CancellationToken,
}

/// A request's work, which neither goes on nor is dropped once its server is frozen. The successor must find its
/// slot and its facts in the journal as a crash would have left them.
struct Freezable<F> {
    server: Arc<Server>,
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

fn may_be_background(request: Request) -> bool {
    matches!(request.operation, Operation::Read(_) | Operation::Write(..) | Operation::Release { .. })
}

fn is_write_back(request: Request) -> bool {
    matches!(request.operation, Operation::Write(io, _) if io.is_write_back())
}

impl Server {
    /// `init` is the connection's first request. With no `unanswered`, the server can have no successor.
    pub fn new(device: OwnedFd, init: &[u8], unanswered: Option<Unanswered>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            device,
            offer: Offer::parse(init)
                .ok_or_else(|| io::Error::other("the kernel's INIT request is too short"))?,
            runtime: Handle::current(),
            readers: Default::default(),
            unanswered,
            waiting: Mutex::default(),
            answered: Notify::new(),
            background: 0.into(),
            last_write_back: 0.into(),
            echoes: Mutex::default(),
            is_stopping: false.into(),
            is_frozen: false.into(),
            ended: CancellationToken::new(),
        }))
    }

    pub fn device(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    /// Answers INIT or, if an earlier server has, sees to the requests that it left.
    pub fn greet<H: Handler>(&self) -> io::Result<Succession> {
        let always =
            capability::ASYNC_READ | capability::BIG_WRITES | capability::MAX_PAGES | capability::INIT_EXT;
        let agreed = (H::CAPABILITIES | always) & self.offer.capabilities;
        let terms = abi::InitOut {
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
        };
        let unanswered =
            match (reply::send(&self.device, self.offer.unique, &Ok(Reply::of(&terms))), &self.unanswered) {
                (Err(Errno::NOENT), Some(unanswered)) => unanswered,
                (outcome, _) => return Ok(outcome.map(|()| Succession::Lossless(Vec::new()))?),
            };
        if let Some(requests) = unanswered.take() {
            return Ok(Succession::Lossless(requests));
        }
        if self.offer.has(capability::HAS_RESEND) {
            Reply::default().notify(&self.device, abi::NOTIFY_RESEND)?;
            return Ok(Succession::Lossless(Vec::new()));
        }
        // The kernel ignores the numbers that it is not waiting on.
        for unique in unanswered.possibly_lost() {
            let _ = reply::send(&self.device, unique, &Err(Errno::IO));
        }
        Ok(Succession::Failed)
    }

    pub fn start<H: Handler>(self: &Arc<Self>, handler: Arc<H>, succession: Succession) -> io::Result<()> {
        if let Succession::Lossless(requests) = succession {
            for message in requests {
                if let Some(request) = Request::parse(&message) {
                    self.begin(&handler, Request { is_resent: true, ..request }, &message);
                }
            }
        }
        for index in 0..THREADS {
            let server = self.clone();
            let handler = handler.clone();
            std::thread::Builder::new().name("fuse".into()).spawn(move || server.read(&handler, index))?;
        }
        Ok(())
    }

    fn read<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, index: usize) {
        let _runtime = self.runtime.enter();
        let reader = &self.readers[index];
        let mut buffer = vec![0; MAX_WRITE_BYTES as usize + HEADERS_BYTES];
        reader.begin();
        while !self.is_stopping.load(Ordering::SeqCst) {
            match rustix::io::read(&self.device, &mut buffer[..]) {
                Ok(len) => reader.with_request(|| self.dispatch(handler, &buffer[..len])),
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

    fn dispatch<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, message: &[u8]) {
        let Some(request) = Request::parse(message) else {
            tracing::error!("the kernel sent a request that is too short");
            return;
        };
        let unique = request.header.unique;
        match request.operation {
            Operation::Forget => {}
            Operation::Echo => drop(self.echoes.lock().remove(&unique)),
            Operation::Interrupt(target) => match self.waiting.lock().get(&(target & !abi::RESENT)) {
                Some(Waiting { interrupted: Some(token), .. }) => token.cancel(),
                // Programs expect no EINTR from a file, so other waits end only if their caller is killed.
                Some(_) => {}
                // Another thread may have just read it. The kernel asks again if it is still unanswered.
                None => self.send(unique, &Err(Errno::AGAIN)),
            },
            _ => {
                if let Some(unanswered) =
                    self.unanswered.as_ref().filter(|_| !self.offer.has(capability::HAS_RESEND))
                {
                    unanswered.note(unique, || self.waiting.lock().keys().copied().collect());
                }
                if may_be_background(request) {
                    let count = self.background.fetch_add(1, Ordering::SeqCst);
                    if is_write_back(request) {
                        self.last_write_back.fetch_max(count, Ordering::SeqCst);
                    }
                }
                match handler.answer_at_once(request) {
                    Some(outcome) => self.send(unique, &outcome),
                    None => self.begin(handler, request, message),
                }
            }
        }
    }

    fn send(&self, unique: u64, outcome: &Outcome) {
        match reply::send(&self.device, unique, outcome) {
            Ok(()) | Err(Errno::NOENT | Errno::NODEV) => {}
            Err(error) => tracing::warn!(%error, "the kernel refused an answer"),
        }
    }

    fn begin<H: Handler>(self: &Arc<Self>, handler: &Arc<H>, request: Request, message: &[u8]) {
        let message: Bytes = if message.len() > HEADERS_BYTES {
            Buffer::copy_of(message).into()
        } else {
            Bytes::copy_from_slice(message)
        };
        let interrupted = matches!(request.operation, Operation::SetLock { may_wait: true, .. })
            .then(CancellationToken::new);
        let waiting = Waiting { message: message.clone(), interrupted: interrupted.clone() };
        self.waiting.lock().insert(request.origin(), waiting);
        let work = self.clone().serve(handler.clone(), message, request.is_resent, interrupted);
        let mut task = Freezable { server: self.clone(), work: Some(Box::pin(work)) };
        if (&mut task).now_or_never().is_none() {
            self.runtime.spawn(task);
        }
    }

    async fn serve<H: Handler>(
        self: Arc<Self>,
        handler: Arc<H>,
        message: Bytes,
        is_resent: bool,
        interrupted: Option<CancellationToken>,
    ) {
        let Some(request) = Request::parse(&message) else { return };
        let request = Request { is_resent, ..request };
        let finish = |outcome: Outcome| {
            self.send(request.header.unique, &outcome);
            self.waiting.lock().remove(&request.origin());
            self.answered.notify_waiters();
        };
        let mut context = Context::new(request.origin(), is_resent);
        {
            let mut work = pin!(handler.answer(request, &mut context, interrupted.as_ref()));
            tokio::select! {
                biased;
                outcome = &mut work => return finish(outcome),
                () = caller::death(request.header.pid) => {}
            }
            // Its locks must still go, after what it wrote under them.
            if matches!(request.operation, Operation::Flush(_) | Operation::Release { .. }) {
                finish(Err(Errno::INTR));
                let _ = work.await;
                return;
            }
        }
        finish(handler.abandon(request, &mut context));
    }

    /// Returns once all that the kernel has queued so far has been read. The kernel is asked for no bytes of a regular
    /// file, and its answer, the *echo*, goes to the end of that queue.
    async fn catch_up(&self, node: u64) -> io::Result<()> {
        let unique = fastrand::u64(2..abi::RESENT) & !1;
        let (sender, echo) = oneshot::channel();
        self.echoes.lock().insert(unique, sender);
        let retrieve = Reply::of(&abi::RetrieveOut { unique, node, ..Default::default() });
        if let Err(error) = retrieve.notify(&self.device, abi::NOTIFY_RETRIEVE) {
            self.echoes.lock().remove(&unique);
            // The kernel has forgotten the file, or the whole mount.
            return if matches!(error, Errno::NOENT | Errno::NODEV) { Ok(()) } else { Err(error.into()) };
        }
        self.ended.run_until_cancelled(echo).await;
        for reader in &self.readers {
            reader.catch_up().await;
        }
        Ok(())
    }

    /// The origins of the unanswered requests that match.
    fn waiting_for(&self, matches: impl Fn(Request) -> bool) -> Vec<u64> {
        let waiting = self.waiting.lock();
        let requests = waiting.values().filter_map(|waiting| Request::parse(&waiting.message));
        requests.filter(|request| matches(*request)).map(|request| request.origin()).collect()
    }

    /// Returns once the write-backs of a file that the kernel has begun so far are answered.
    ///
    /// While [`MAX_BACKGROUND`] requests are out, the kernel holds further write-backs in a queue that an echo passes
    /// by. That queue is empty if fewer were out, or if it has had many chances to send one and has not.
    pub async fn await_write_backs(&self, node: u64) -> io::Result<()> {
        let limit = u64::from(MAX_BACKGROUND);
        let began = self.background.load(Ordering::SeqCst);
        loop {
            // Each reader may have one in hand that is in neither count.
            let before = self.background.load(Ordering::SeqCst);
            let out = (self.waiting_for(may_be_background).len() + THREADS) as u64;
            self.catch_up(node).await?;
            let after = self.background.load(Ordering::SeqCst);
            let chances = after.saturating_sub(self.last_write_back.load(Ordering::SeqCst).max(began));
            if out + (after - before) < limit || chances > 2 * limit {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.await_answers(|request| request.header.node == node && is_write_back(request)).await;
        Ok(())
    }

    /// Returns once the requests that match, of those that the kernel has handed out so far, are answered.
    pub async fn await_answers(&self, matches: impl Fn(Request) -> bool) {
        for reader in &self.readers {
            reader.catch_up().await;
        }
        for origin in self.waiting_for(matches) {
            loop {
                let answered = self.answered.notified();
                if !self.waiting.lock().contains_key(&origin) {
                    break;
                }
                answered.await;
            }
        }
    }

    /// Leaves all further requests in the kernel's queue.
    pub async fn stop_reading(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        while !self.readers.iter().all(Reader::has_ended) {
            for reader in &self.readers {
                reader.wake();
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Answers nothing more, and leaves the requests in progress to a successor.
    pub fn freeze(&self) -> io::Result<()> {
        *self.is_frozen.write() = true;
        let requests: Vec<ByteBuf> =
            self.waiting.lock().values().map(|waiting| ByteBuf::from(waiting.message.to_vec())).collect();
        self.unanswered.as_ref().map_or(Ok(()), |unanswered| unanswered.leave(&requests))
    }
}
