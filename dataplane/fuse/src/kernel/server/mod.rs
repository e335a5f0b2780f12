//! A FUSE server that can stop and be succeeded.
//!
//! A few threads read the device. Each request begins on the thread that read it, and becomes a task when its first
//! wait ends, so a quick one costs no switch of threads and a slow one delays no other.
//!
//! | File | Job |
//! |---|---|
//! | `dispatch` | a request's life, from its read to its answer |
//! | `late_spawn` | making a task of a request, with no thread woken for that |
//! | `ordering` | waiting for requests that the kernel made earlier |
//! | `succession` | taking a connection over, and leaving it |
//! | `readers`, `unanswered` | the state of the threads, and what is kept for a successor |
//!
//! # Invariants
//!
//! - A request that could not be answered at once is in [`Server::in_progress`] until after its answer is sent.
//! - A server is frozen only once its readers have ended. From then on it neither advances nor drops any request.

mod dispatch;
mod late_spawn;
mod ordering;
mod readers;
mod succession;
mod unanswered;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize},
    },
};

use bytes::Bytes;
use millrace_core::sizes::Sizes;
use millrace_handover::connection::Connection;
use parking_lot::{Mutex, RwLock};
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
};
use tokio_util::sync::CancellationToken;

pub use self::succession::Succession;
use self::{readers::Reader, unanswered::Unanswered};
use super::request::Offer;

/// The most that one write carries. It bounds reads too.
const MAX_WRITE_BYTES: u32 = 1 << 20;
/// How many requests the kernel may have out in the background: read-ahead, write-back, asynchronous I/O and releases.
const MAX_BACKGROUND: u16 = 128;

pub struct Server {
    device: OwnedFd,
    offer: Offer,
    runtime: Handle,
    readers: Vec<Reader>,
    /// The memory of the writes that have been read and not answered, and how much of it makes the readers pause.
    waiting_bytes: Arc<AtomicUsize>,
    max_waiting_bytes: usize,
    /// `None` if the server can have no successor.
    unanswered: Option<Unanswered>,
    /// The requests that could not be answered at once, by their origins.
    in_progress: Mutex<BTreeMap<u64, InProgress>>,
    /// Notified whenever a request leaves `in_progress`.
    answered: Notify,
    background: BackgroundCounts,
    /// The echoes that are awaited, by their numbers. Dropping the sender tells that one has come.
    echoes: Mutex<HashMap<u64, oneshot::Sender<()>>>,
    /// Tells the readers to end.
    is_stopping: AtomicBool,
    /// Read-locked while a request is at work, so that freezing waits for each to reach a wait.
    is_frozen: RwLock<bool>,
    /// Cancelled once the kernel has ended the connection.
    ended: CancellationToken,
}

struct InProgress {
    /// The request, as the kernel sent it.
    message: Bytes,
    /// Set for a wait for a lock, which a signal ends.
    interrupted: Option<CancellationToken>,
}

/// Counts of the requests that the kernel may have sent in the background.
#[derive(Default)]
struct BackgroundCounts {
    /// How many have been read.
    read: AtomicU64,
    /// How many had been read before the last write-back.
    before_last_write_back: AtomicU64,
}

impl Server {
    /// Makes a server, which must then [take over](Self::take_over) and [start](Self::start). `journal` is a folder
    /// that lasts as long as the connection does. Without one, the server can have no successor.
    pub fn new(connection: &Connection, journal: Option<&Path>) -> io::Result<Arc<Self>> {
        if let Some(journal) = journal {
            std::fs::create_dir_all(journal)?;
        }
        let device = connection.device.try_clone()?;
        let offer = Offer::parse(&connection.init)
            .ok_or_else(|| io::Error::other("the kernel's INIT request is too short"))?;

        let sizes = Sizes::current();
        Ok(Arc::new(Self {
            device,
            offer,
            runtime: Handle::current(),
            readers: (0..sizes.fuse_threads).map(|_| Reader::default()).collect(),
            waiting_bytes: Arc::default(),
            max_waiting_bytes: sizes.client_bytes,
            unanswered: journal.map(Unanswered::new),
            in_progress: Mutex::default(),
            answered: Notify::new(),
            background: BackgroundCounts::default(),
            echoes: Mutex::default(),
            is_stopping: false.into(),
            is_frozen: false.into(),
            ended: CancellationToken::new(),
        }))
    }

    pub fn device(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    /// Whether the kernel offered this capability when the connection began.
    pub fn kernel_offers(&self, capability: u64) -> bool {
        self.offer.has(capability)
    }

    /// Returns once the kernel has ended the connection.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}
