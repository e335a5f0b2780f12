//! Serving one channel.
//!
//! Requests are admitted one at a time, so channels take turns at the volume's limits and the node's memory. Each read is
//! then a task. A write's bytes are copied out of the window by a task too, and the writes are then accepted in the order
//! in which they came, so that a stream lies in order in its blob.

use std::{io, os::fd::AsFd, sync::Arc, time::Instant};

use millrace_client::{
    error::{Error, Result},
    fs::{Context, FileSystem, NativeAccess},
};
use millrace_core::{budget::Share, buffer::Buffer, shared::Span};
use millrace_native::{
    rings::Rings,
    sizes::CELL_BYTES,
    wire::{MAX_IN_FLIGHT, MAX_PIECE_BYTES, NO_TICKET, Reply, Request, operation},
};
use millrace_telemetry::metrics::Counter;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    attach::Caller,
    tickets::{Grant, Tickets},
};
use crate::{
    meter::{Class, IO_ERRORS, Timer},
    pods::Pod,
    recorder::{Direction, Transfer},
};

static BYTES: Counter<1> =
    Counter::new("native_bytes", "Bytes that programs read or wrote past FUSE", ["operation"]);

pub struct Channel {
    fs: Arc<FileSystem>,
    tickets: Arc<Tickets>,
    pod: Arc<Pod>,
    window: Span,
}

/// A request that has been read and not answered.
struct Pending {
    request: Request,
    began: Instant,
    /// Its place among the channel's unanswered requests, which it keeps until its reply is in the ring.
    permit: OwnedSemaphorePermit,
    replies: mpsc::UnboundedSender<(Reply, OwnedSemaphorePermit)>,
}

impl Pending {
    fn answer(self, result: i32) {
        let _ = self.replies.send((Reply { tag: self.request.tag, result }, self.permit));
    }
}

/// A request that is valid, and within the limits.
struct Admitted {
    pending: Pending,
    grant: Arc<Grant>,
    place: Span,
    /// Its parts of its pod's memory and of the node's.
    _memory: [Share; 2],
    _timer: Timer,
}

/// A write whose bytes are being copied out of the window.
type Copying = AbortOnDropHandle<(Admitted, Vec<Buffer>)>;

impl Channel {
    pub fn new(fs: Arc<FileSystem>, tickets: Arc<Tickets>, pod: Arc<Pod>, window: Span) -> Arc<Self> {
        Arc::new(Self { fs, tickets, pod, window })
    }

    /// Serves until the caller closes the channel or exits. Dropping the future gives up all of its requests.
    pub async fn serve(self: Arc<Self>, caller: &Caller) -> io::Result<()> {
        // SAFETY: the descriptor is borrowed for as long as it is registered.
        #[allow(unsafe_code)]
        let process = unsafe { AsyncFd::register_with_interest(caller.process.as_fd(), Interest::READABLE) }?;
        let (answer, answered) = mpsc::unbounded_channel();
        let (write, writes) = mpsc::unbounded_channel();
        tokio::select! {
            outcome = self.receive(caller, answer, write) => outcome,
            () = send_replies(caller.rings(), answered) => Ok(()),
            outcome = self.accept_writes(writes) => outcome,
            exited = process.readable() => exited.map(drop),
        }
    }

    async fn receive(
        self: &Arc<Self>,
        caller: &Caller,
        replies: mpsc::UnboundedSender<(Reply, OwnedSemaphorePermit)>,
        writes: mpsc::UnboundedSender<Copying>,
    ) -> io::Result<()> {
        let rings = caller.rings();
        let unanswered = Arc::new(Semaphore::new(MAX_IN_FLIGHT));
        let mut reads = JoinSet::new();
        let mut taken = 0;
        loop {
            let waiting = rings.submitted.get().wrapping_sub(taken) as usize;
            if rings.is_closed() || waiting > MAX_IN_FLIGHT {
                return Ok(());
            }
            if waiting == 0 {
                caller.doorbell().await;
                continue;
            }
            let permit = unanswered.clone().acquire_owned().await.expect("never closed");
            let request = rings.request(taken);
            taken = taken.wrapping_add(1);
            let pending = Pending { request, began: Instant::now(), permit, replies: replies.clone() };
            match request.operation {
                operation::READ => {
                    if let Some(admitted) = self.admit(pending, NativeAccess::Read, Class::Read).await {
                        reads.spawn(self.clone().read(admitted));
                    }
                }
                operation::WRITE => {
                    if let Some(admitted) = self.admit(pending, NativeAccess::Write, Class::Write).await {
                        let fs = self.fs.clone();
                        let copy = async move {
                            let bytes = fs.take_native_bytes(&admitted.place);
                            (admitted, bytes)
                        };
                        let _ = writes.send(AbortOnDropHandle::new(tokio::spawn(copy)));
                    }
                }
                _ => pending.answer(-libc::EINVAL),
            }
            while reads.try_join_next().is_some() {}
        }
    }

    /// Checks a request, and waits for its turn. One that is refused is answered here.
    async fn admit(&self, pending: Pending, access: NativeAccess, class: Class) -> Option<Admitted> {
        let Request { start, len, offset, handle, secret, .. } = pending.request;
        let is_valid = len as usize <= MAX_PIECE_BYTES && offset <= i64::MAX as u64 - u64::from(len);
        let place = self.window.part(start as usize..start as usize + len as usize).filter(|_| is_valid);
        let Some(place) = place else {
            pending.answer(-libc::EINVAL);
            return None;
        };
        let Some(grant) = self.tickets.find(handle, secret, access) else {
            pending.answer(NO_TICKET);
            return None;
        };

        let timer = self.pod.meter.begin(class);
        // As through FUSE, each MiB counts as a request.
        for start in (0..len.max(1)).step_by(CELL_BYTES) {
            self.pod.await_limits(&self.fs, (len - start).min(CELL_BYTES as u32)).await;
        }
        let bytes = self.fs.native_cost(place.len());
        let of_pod = self.pod.native.memory.take(bytes).await;
        let of_node = tokio::select! {
            biased;
            share = self.fs.pool().native_budget.take(bytes) => share,
            share = self.pod.native.reserve.take(bytes) => share,
        };
        Some(Admitted { pending, grant, place, _memory: [of_pod, of_node], _timer: timer })
    }

    async fn read(self: Arc<Self>, admitted: Admitted) {
        let Request { len, offset, handle, .. } = admitted.pending.request;
        let outcome = self.fs.read_native(handle, offset, &admitted.place).await;
        if let Some(throttle) = self.fs.throttle()
            && let Ok(moved) = outcome
        {
            throttle.refund(len - moved as u32);
        }
        self.finish(admitted.pending, Direction::Read, outcome);
    }

    async fn accept_writes(&self, mut writes: mpsc::UnboundedReceiver<Copying>) -> io::Result<()> {
        while let Some(copying) = writes.recv().await {
            let (admitted, bytes) = copying.await?;
            let Request { len, offset, handle, .. } = admitted.pending.request;
            let mut context = Context::default();
            context.writer = Some(self.pod.mount_name.clone());
            let accept = async {
                if self.fs.native_access(handle)? != NativeAccess::Write {
                    return Ok(None);
                }
                self.fs.write_native(&mut context, handle, offset, bytes).await.map(Some)
            };
            let outcome = match admitted.grant.unless_revoked(accept).await {
                Some(Ok(Some(finishing))) => finishing.await,
                Some(Err(error)) => Err(error),
                Some(Ok(None)) | None => {
                    admitted.pending.answer(NO_TICKET);
                    continue;
                }
            };
            self.finish(admitted.pending, Direction::Write, outcome.map(|()| len as usize));
        }
        Ok(())
    }

    /// Counts a request as its pod's, and answers it.
    fn finish(&self, pending: Pending, direction: Direction, outcome: Result<usize>) {
        let moved = match outcome {
            Ok(moved) => moved,
            Err(error) => return pending.answer(-note_failure(&error)),
        };
        let meter = &self.pod.meter;
        match direction {
            Direction::Read => meter.count_read(moved),
            Direction::Write => meter.count_written(moved),
        }
        BYTES.with([if direction == Direction::Read { "read" } else { "write" }]).inc_by(moved as u64);
        let Request { handle, offset, .. } = pending.request;
        meter.recorder.note_transfer(Transfer {
            direction,
            handle,
            offset,
            moved,
            took: pending.began.elapsed(),
        });
        pending.answer(moved as i32);
    }
}

/// Logs an I/O error, and returns what to tell the caller.
fn note_failure(error: &Error) -> i32 {
    if error.errno() == libc::EIO {
        tracing::warn!(%error, "answered a native call with an I/O error");
        IO_ERRORS.with([]).inc();
    }
    error.errno()
}

/// Publishes replies as they come. Those that come together wake the caller once.
async fn send_replies(rings: &Rings, mut answered: mpsc::UnboundedReceiver<(Reply, OwnedSemaphorePermit)>) {
    let mut count = 0_u32;
    while let Some(first) = answered.recv().await {
        tokio::task::yield_now().await;
        for (reply, _permit) in std::iter::once(first).chain(std::iter::from_fn(|| answered.try_recv().ok()))
        {
            rings.put_reply(count, reply);
            count = count.wrapping_add(1);
        }
        rings.answered.publish(count);
    }
}
