//! An io_uring whose completions arrive through tokio.
//!
//! A caller may be cancelled while the kernel still uses its buffers. So the ring owns each request's buffers and file
//! until the completion has been reaped, and only then gives them back.
//!
//! On a quiet ring a caller submits its own request, which saves waking a task. On a busy one it only queues the request,
//! and the ring's task submits all that are queued once the other tasks have had their turn. The requests then share a
//! system call, and the drive's doorbell.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use io_uring::{IoUring, opcode, types};
use millrace_core::{buffer::Buffer, sizes::Sizes};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot},
    task::AbortHandle,
};

/// A ring with more requests in flight than this is busy.
const QUIET_REQUESTS: usize = 4;
const RESUBMIT_INTERVAL: Duration = Duration::from_millis(10);

static SUBMISSIONS: Counter<0> = Counter::new(
    "target_submissions",
    "System calls that gave io_uring one or more requests for a drive",
    [],
);

/// One request, with its buffers.
pub(crate) enum Work {
    /// Fills the buffer, or as much of it as the file has.
    Read {
        offset: u64,
        buffer: Buffer,
    },
    /// Fills the two buffers from ranges that lie back to back.
    ReadBoth {
        offset: u64,
        buffers: [Buffer; 2],
    },
    /// Writes the two buffers back to back.
    Write {
        offset: u64,
        buffers: [Buffer; 2],
    },
    Sync,
}

/// A request that has succeeded, and how many bytes it moved.
pub(crate) struct Done {
    pub bytes: usize,
    pub work: Work,
}

/// A request that the kernel has finished with.
struct Completion {
    /// The bytes moved, or a negated `errno`.
    result: i32,
    work: Work,
}

/// The `iovec`s of a request with two buffers. They are boxed so that they stay where the kernel was told they are.
struct Vectors(Box<[libc::iovec; 2]>);

// SAFETY: the pointers are only ever read by the kernel.
unsafe impl Send for Vectors {}

/// All that the kernel may use until the completion, owned here so that no caller can free it early.
struct InFlight {
    work: Work,
    waiter: oneshot::Sender<Completion>,
    _vectors: Option<Vectors>,
    _file: Arc<File>,
    _permit: OwnedSemaphorePermit,
}

/// Its lock is also the right to use the ring's two queues.
#[derive(Default)]
struct State {
    in_flight: HashMap<u64, InFlight>,
    next_id: u64,
}

impl Drop for State {
    fn drop(&mut self) {
        // Closing the ring does not wait for the kernel, so what it may still use is never freed.
        std::mem::forget(std::mem::take(&mut self.in_flight));
    }
}

struct Shared {
    ring: IoUring,
    state: Mutex<State>,
    /// Tells the ring's task that there are requests to submit.
    queued: Notify,
}

impl Shared {
    /// Submits what is queued, and hands out what has completed. A runtime whose workers are all busy polls for the
    /// ring's event only now and then, so under load most completions are found here first.
    ///
    /// Returns whether all was submitted. That fails only for want of kernel memory, and the rest stays queued.
    fn submit(&self) -> bool {
        let queued = || {
            let _state = self.state.lock();
            // SAFETY: the lock is held.
            unsafe { self.ring.submission_shared() }.len()
        };
        let wanted = queued();
        let is_done = wanted == 0 || {
            SUBMISSIONS.with([]).inc();
            // Another thread may have submitted some of them.
            self.ring.submit().is_ok_and(|count| count >= wanted) || queued() == 0
        };
        self.reap();
        is_done
    }

    fn reap(&self) {
        let mut state = self.state.lock();
        // SAFETY: the lock is held.
        for done in unsafe { self.ring.completion_shared() } {
            if let Some(request) = state.in_flight.remove(&done.user_data()) {
                let _ = request.waiter.send(Completion { result: done.result(), work: request.work });
            }
        }
    }

    async fn submit_in_batches(&self) {
        loop {
            self.queued.notified().await;
            tokio::task::yield_now().await;
            // The first failure is usually only a request that was queued meanwhile.
            while !self.submit() && !self.submit() {
                tokio::time::sleep(RESUBMIT_INTERVAL).await;
            }
        }
    }
}

impl AsRawFd for Shared {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

pub(crate) struct Ring {
    shared: Arc<Shared>,
    /// One for each request that may be in flight, so that the submission queue never overflows.
    permits: Arc<Semaphore>,
    depth: usize,
    task: AbortHandle,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let depth = Sizes::current().drive_depth;
        let ring = IoUring::new(depth as u32)?;
        let shared = Arc::new(Shared { ring, state: Mutex::default(), queued: Notify::new() });
        // SAFETY: `Shared` owns the ring, and so its descriptor, and never replaces it.
        let watched = unsafe { AsyncFd::register_with_interest(shared.clone(), Interest::READABLE) }?;

        let task = tokio::spawn(async move {
            let reap_all = async {
                while let Ok(mut ready) = watched.readable().await {
                    ready.clear_ready();
                    watched.get_ref().reap();
                }
            };
            tokio::join!(reap_all, watched.get_ref().submit_in_batches());
        });
        Ok(Self { shared, permits: Arc::new(Semaphore::new(depth)), depth, task: task.abort_handle() })
    }

    pub async fn run(&self, file: Arc<File>, work: Work) -> io::Result<Done> {
        let permit = self.permits.clone().acquire_owned().await.map_err(io::Error::other)?;
        let receiver = self.queue(file, work, permit)?;
        let is_quiet = self.depth - self.permits.available_permits() <= QUIET_REQUESTS;
        if !(is_quiet && self.shared.submit()) {
            self.shared.queued.notify_one();
        }
        let Completion { result, work } = receiver.await.map_err(io::Error::other)?;
        let bytes = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        Ok(Done { bytes, work })
    }

    /// Puts a request in the submission queue, without submitting it.
    fn queue(
        &self,
        file: Arc<File>,
        work: Work,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<oneshot::Receiver<Completion>> {
        let fd = types::Fd(file.as_raw_fd());
        let mut vectors = None;
        let mut list = |buffers: &[Buffer; 2]| {
            let list = buffers
                .each_ref()
                .map(|buffer| libc::iovec { iov_base: buffer.as_raw().cast(), iov_len: buffer.len() });
            vectors.insert(Vectors(Box::new(list))).0.as_ptr()
        };
        let entry = match &work {
            Work::Read { offset, buffer } => {
                opcode::Read::new(fd, buffer.as_raw(), buffer.len() as u32).offset(*offset).build()
            }
            Work::ReadBoth { offset, buffers } => {
                opcode::Readv::new(fd, list(buffers), 2).offset(*offset).build()
            }
            Work::Write { offset, buffers } => {
                opcode::Writev::new(fd, list(buffers), 2).offset(*offset).build()
            }
            Work::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };

        let (waiter, receiver) = oneshot::channel();
        let mut state = self.shared.state.lock();
        state.next_id += 1;
        let id = state.next_id;
        // SAFETY: `in_flight` keeps the file, the buffers and the vectors until the completion is reaped, and the lock
        // is held.
        unsafe { self.shared.ring.submission_shared().push(&entry.user_data(id)) }
            .map_err(io::Error::other)?;
        state
            .in_flight
            .insert(id, InFlight { work, waiter, _vectors: vectors, _file: file, _permit: permit });
        Ok(receiver)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn requests_that_come_together_share_submissions_and_each_gets_its_own_bytes() {
        let ring = Ring::new().expect("these tests need io_uring");
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&Vec::from_iter(0..=u8::MAX)).unwrap();
        let file = Arc::new(file);
        // A file that is cached completes at once, so stand-ins keep the ring busy.
        let _busy = ring.permits.acquire_many(QUIET_REQUESTS as u32).await.unwrap();

        let before = SUBMISSIONS.with([]).get();
        let read = async |byte: u8| {
            let work = Work::Read { offset: byte.into(), buffer: Buffer::new(1) };
            let done = ring.run(file.clone(), work).await.unwrap();
            assert!(matches!(done.work, Work::Read { buffer, .. } if buffer[..] == [byte]));
        };
        futures::future::join_all((0..=u8::MAX).map(read)).await;
        let submissions = SUBMISSIONS.with([]).get() - before;
        assert!((1..=16).contains(&submissions), "{submissions}");
    }
}
