//! What a process keeps between calls: its idle channels and its threads.
//!
//! A forked child has none of its parent's threads or windows, and may find its locks locked. It therefore forgets all
//! of this without touching it, and starts afresh.
#![allow(unsafe_code)]

use std::{
    ptr::null_mut,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
    },
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::channel::Channel;

/// How many ordinary reads of one call are under way at once.
const READING_THREADS: usize = 16;
/// Idle channels are kept up to these limits. The latest is always kept.
const MAX_IDLE_CHANNELS: usize = 64;
const MAX_IDLE_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Process {
    /// The most recently used is last.
    idle: Mutex<Vec<Channel>>,
    copiers: OnceLock<Option<ThreadPool>>,
    readers: OnceLock<Option<ThreadPool>>,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(null_mut());

extern "C" fn forget_parent() {
    CURRENT.store(null_mut(), SeqCst);
}

/// `None` if one thread is enough, or if no more can be started.
fn thread_pool(threads: usize) -> Option<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "millrace".into());
    (threads > 1).then(|| builder.build().ok())?
}

impl Process {
    pub fn current() -> &'static Self {
        static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
        if !WATCHES_FORKS.load(SeqCst) {
            // SAFETY: the handler only stores to an atomic. Having it twice does no harm.
            unsafe { libc::pthread_atfork(None, None, Some(forget_parent)) };
            WATCHES_FORKS.store(true, SeqCst);
        }
        if CURRENT.load(SeqCst).is_null() {
            let _ = CURRENT.compare_exchange(null_mut(), Box::leak(Box::default()), SeqCst, SeqCst);
        }
        // SAFETY: it is never freed, and only a child that has just been forked makes it null again.
        unsafe { &*CURRENT.load(SeqCst) }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Channel>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An idle channel to a mount, with a window of at least this size. If there is none, a smaller one is closed, since
    /// the caller is about to make its replacement.
    pub fn take_channel(&self, device: u64, window_bytes: usize) -> Option<Channel> {
        let mut idle = self.idle();
        let fitting = idle.iter().rposition(|it| it.device == device && it.window.len >= window_bytes);
        let channel =
            fitting.or_else(|| idle.iter().position(|it| it.device == device)).map(|at| idle.remove(at));
        drop(idle);
        channel.filter(|channel| channel.window.len >= window_bytes && !channel.window.rings().is_closed())
    }

    pub fn keep_channel(&self, channel: Channel) {
        let mut idle = self.idle();
        idle.push(channel);
        let bytes = |idle: &[Channel]| idle.iter().map(|channel| channel.window.len).sum::<usize>();
        while idle.len() > 1 && (idle.len() > MAX_IDLE_CHANNELS || bytes(&idle) > MAX_IDLE_BYTES) {
            idle.remove(0);
        }
    }

    /// The threads that copy to and from windows. The first call decides how many there are.
    pub fn copiers(&self, wanted: usize) -> Option<&ThreadPool> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.copiers.get_or_init(|| thread_pool(wanted.min(cores()))).as_ref()
    }

    /// The threads that make ordinary reads.
    pub fn readers(&self) -> Option<&ThreadPool> {
        self.readers.get_or_init(|| thread_pool(READING_THREADS)).as_ref()
    }
}
