//! Counting a drive's requests in progress, so that a drive that hangs cannot take all of the node's memory.

use millrace_protocol::target::Error;
use millrace_transport::admission::OVERDUE;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A drive that has finished nothing for a while is given no more than this many requests.
const MAX_STALLED_REQUESTS: usize = 8;

/// A drive's requests in progress.
pub(crate) struct Queue(Mutex<State>);

struct State {
    len: usize,
    /// When a request last ended, or the first of them began.
    moved: Instant,
}

/// One request in a queue. It leaves the queue when this is dropped.
pub(crate) struct Queued<'a>(&'a Queue);

impl Queue {
    pub fn new() -> Self {
        Self(Mutex::new(State { len: 0, moved: Instant::now() }))
    }

    /// Adds a request, unless the drive has hung.
    pub fn join(&self) -> Result<Queued<'_>, Error> {
        let mut state = self.0.lock();
        if state.len == 0 {
            state.moved = Instant::now();
        } else if state.len >= MAX_STALLED_REQUESTS && state.moved.elapsed() >= OVERDUE {
            return Err(Error::Unavailable("it does not answer".into()));
        }
        state.len += 1;
        Ok(Queued(self))
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.len -= 1;
        state.moved = Instant::now();
    }
}
