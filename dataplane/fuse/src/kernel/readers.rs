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

use super::caller::field;

const ENDED: u64 = u64::MAX;
const QUICK_LOOKS: u32 = 32;

#[derive(Default)]
pub struct Reader {
    /// Even while it reads, and odd while it has a request.
    turn: AtomicU64,
    stat: OnceLock<File>,
    thread: AtomicI32,
}

impl Reader {
    /// To be called on the reader's own thread, like the next two.
    pub fn begin(&self) {
        self.thread.store(rustix::thread::gettid().as_raw_nonzero().get(), Ordering::SeqCst);
        if let Ok(stat) = File::open("/proc/thread-self/stat") {
            let _ = self.stat.set(stat);
        }
    }

    pub fn with_request(&self, work: impl FnOnce()) {
        self.turn.fetch_add(1, Ordering::SeqCst);
        work();
        self.turn.fetch_add(1, Ordering::SeqCst);
    }

    pub fn end(&self) {
        self.turn.store(ENDED, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.turn.load(Ordering::SeqCst) == ENDED
    }

    /// Makes its read fail with EINTR, if it is in one.
    pub fn wake(&self) {
        static HANDLED: Once = Once::new();
        extern "C" fn ignore(_: i32) {}
        // SAFETY: zeros are a valid `sigaction`, with no SA_RESTART, and the handler does nothing.
        HANDLED.call_once(|| unsafe {
            let action =
                libc::sigaction { sa_sigaction: ignore as extern "C" fn(i32) as usize, ..std::mem::zeroed() };
            libc::sigaction(libc::SIGURG, &action, std::ptr::null_mut());
        });
        if self.turn.load(Ordering::SeqCst).is_multiple_of(2) {
            // SAFETY: it takes only numbers, and can reach only a thread of this process.
            unsafe {
                libc::syscall(
                    libc::SYS_tgkill,
                    std::process::id(),
                    self.thread.load(Ordering::SeqCst),
                    libc::SIGURG,
                )
            };
        }
    }

    fn is_asleep(&self) -> bool {
        let Some(file) = self.stat.get() else { return true };
        let mut stat = [0; 64];
        file.read_at(&mut stat, 0).is_ok_and(|len| field(&stat[..len], 3) == Some("S"))
    }

    /// Returns once it has passed on whatever it had taken from the kernel when this was called.
    pub async fn catch_up(&self) {
        let began = self.turn.load(Ordering::SeqCst);
        for look in 0.. {
            let is_idle = began.is_multiple_of(2) && self.is_asleep();
            let now = self.turn.load(Ordering::SeqCst);
            if now == ENDED || now > (began | 1) || (is_idle && now == began) {
                return;
            }
            if look < QUICK_LOOKS {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }
}
