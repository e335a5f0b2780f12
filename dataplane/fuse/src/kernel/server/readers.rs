//! The threads that read requests: waking them, and knowing that they have passed on all that they were handed.
//!
//! Several threads read one device, so a request can reach the server after a later one. A lock around the read would
//! cost every request a switch of threads. Instead the rare work that depends on order waits for each reader to
//! have come round again, or to be asleep in the kernel with nothing in hand.
#![allow(unsafe_code)]

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::{
        Once, OnceLock,
        atomic::{AtomicI32, AtomicU64, Ordering},
    },
    time::Duration,
};

use crate::kernel::caller::stat_field;

/// The turn of a reader that has ended.
const ENDED: u64 = u64::MAX;
/// How many times a wait for a reader only yields, before it begins to sleep between its checks.
const QUICK_CHECKS: u32 = 32;
const SLOW_CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// The signal that ends a reader's wait in the kernel. By default it is ignored.
const WAKE_SIGNAL: i32 = libc::SIGURG;
/// The field of `/proc/PID/stat` that has a thread's state.
const STATE_FIELD: usize = 3;

/// What other threads can see of one reader. Only its own thread may call `begin`, `with_request` and `end`.
#[derive(Default)]
pub struct Reader {
    /// A count that is even while it reads, and odd while it has a request in hand.
    turn: AtomicU64,
    /// The thread's `stat` file in `/proc`.
    stat: OnceLock<File>,
    thread_id: AtomicI32,
}

impl Reader {
    pub fn begin(&self) {
        self.thread_id.store(rustix::thread::gettid().as_raw_nonzero().get(), Ordering::SeqCst);
        if let Ok(stat) = File::open("/proc/thread-self/stat") {
            let _ = self.stat.set(stat);
        }
    }

    /// Shows the reader as having a request in hand while `pass_on` runs.
    pub fn with_request(&self, pass_on: impl FnOnce()) {
        let turn = self.turn.fetch_add(1, Ordering::SeqCst);
        debug_assert!(is_reading(turn), "a reader has one request at a time");
        pass_on();
        self.turn.fetch_add(1, Ordering::SeqCst);
    }

    pub fn end(&self) {
        self.turn.store(ENDED, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.turn.load(Ordering::SeqCst) == ENDED
    }

    /// Makes the reader's read fail with EINTR, if it is in one.
    pub fn wake(&self) {
        handle_wake_signal();
        if is_reading(self.turn.load(Ordering::SeqCst)) {
            let thread_id = self.thread_id.load(Ordering::SeqCst);
            // SAFETY: it takes only numbers, and can reach only a thread of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread_id, WAKE_SIGNAL) };
        }
    }

    /// Returns once the reader has passed on whatever it had taken from the kernel when this was called.
    pub async fn catch_up(&self) {
        let first_turn = self.turn.load(Ordering::SeqCst);
        // A reader may have taken a request without having shown it yet, so even one that is reading must finish a turn.
        let turn_with_request = first_turn | 1;
        for check in 0.. {
            let was_asleep = is_reading(first_turn) && self.is_asleep();
            let turn = self.turn.load(Ordering::SeqCst);
            let has_nothing = was_asleep && turn == first_turn;
            if turn == ENDED || turn > turn_with_request || has_nothing {
                return;
            }

            if check < QUICK_CHECKS {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(SLOW_CHECK_INTERVAL).await;
            }
        }
    }

    /// Whether the thread is waiting in the kernel. One with no `stat` file, as before it begins, counts as asleep.
    fn is_asleep(&self) -> bool {
        let Some(file) = self.stat.get() else { return true };
        let mut stat = [0; 64];
        file.read_at(&mut stat, 0).is_ok_and(|len| stat_field(&stat[..len], STATE_FIELD) == Some("S"))
    }
}

fn is_reading(turn: u64) -> bool {
    turn.is_multiple_of(2)
}

/// Gives the signal a handler that does nothing, so that it interrupts a read.
fn handle_wake_signal() {
    static HANDLED: Once = Once::new();
    extern "C" fn ignore(_: i32) {}
    // SAFETY: zeros are a valid `sigaction`, with no SA_RESTART, and the handler does nothing.
    HANDLED.call_once(|| unsafe {
        let action =
            libc::sigaction { sa_sigaction: ignore as extern "C" fn(i32) as usize, ..std::mem::zeroed() };
        libc::sigaction(WAKE_SIGNAL, &action, std::ptr::null_mut());
    });
}
