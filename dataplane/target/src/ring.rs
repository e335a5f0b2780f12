//! An io_uring whose completions arrive through tokio.
//!
//! A caller may be cancelled while the kernel still uses its buffers. So the ring owns each request's buffers and file
//! until the completion has been reaped, and only then gives them back.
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
use millrace_core::buffer::Buffer;
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    task::AbortHandle,
};

/// How many requests may be in flight. Others wait for a permit, so the submission queue never overflows.
const DEPTH: u32 = 128;
const RESUBMIT_INTERVAL: Duration = Duration::from_millis(10);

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

struct State {
    ring: IoUring,
    in_flight: HashMap<u64, InFlight>,
    next_id: u64,
}

impl State {
    /// Submits what is queued, and hands out what has completed. A runtime whose workers are all busy polls for the
    /// reaper's event only now and then, so under load most completions are found here first.
    fn submit(&mut self) -> io::Result<()> {
        self.ring.submit()?;
        self.reap();
        Ok(())
    }

    fn reap(&mut self) {
        for done in self.ring.completion() {
            if let Some(request) = self.in_flight.remove(&done.user_data()) {
                let _ = request.waiter.send(Completion { result: done.result(), work: request.work });
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Closing the ring does not wait for the kernel, so what it may still use is never freed.
        std::mem::forget(std::mem::take(&mut self.in_flight));
    }
}

struct Shared {
    state: Mutex<State>,
    descriptor: RawFd,
}

impl AsRawFd for Shared {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor
    }
}

pub(crate) struct Ring {
    shared: Arc<Shared>,
    permits: Arc<Semaphore>,
    reaper: AbortHandle,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(DEPTH)?;
        let descriptor = ring.as_raw_fd();
        let shared = Arc::new(Shared {
            state: Mutex::new(State { ring, in_flight: HashMap::new(), next_id: 0 }),
            descriptor,
        });
        // SAFETY: `Shared` owns the ring, and so its descriptor, and never replaces it.
        let watched = unsafe { AsyncFd::register_with_interest(shared.clone(), Interest::READABLE) }?;

        let reaper = tokio::spawn(async move {
            while let Ok(mut ready) = watched.readable().await {
                ready.clear_ready();
                watched.get_ref().state.lock().reap();
            }
        });
        Ok(Self { shared, permits: Arc::new(Semaphore::new(DEPTH as usize)), reaper: reaper.abort_handle() })
    }

    pub async fn run(&self, file: Arc<File>, work: Work) -> io::Result<Done> {
        let permit = self.permits.clone().acquire_owned().await.map_err(io::Error::other)?;
        let mut receiver = self.queue(file, work, permit)?;
        let Completion { result, work } = loop {
            // A submission fails only for want of kernel memory. Its entry stays queued, so try again.
            if self.shared.state.lock().submit().is_ok() {
                break (&mut receiver).await.map_err(io::Error::other)?;
            }
            tokio::time::sleep(RESUBMIT_INTERVAL).await;
        };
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
        // SAFETY: `in_flight` keeps the file, the buffers and the vectors until the completion is reaped.
        unsafe { state.ring.submission().push(&entry.user_data(id)) }.map_err(io::Error::other)?;
        state
            .in_flight
            .insert(id, InFlight { work, waiter, _vectors: vectors, _file: file, _permit: permit });
        Ok(receiver)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.reaper.abort();
    }
}
