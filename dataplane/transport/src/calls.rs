//! The calls that a connection is waiting on.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{Error, Message};

/// A connection's calls in flight, by their ids.
pub struct Calls<T> {
    state: Mutex<State<T>>,
    /// Cancelling it fails every call, and all later ones.
    pub closed: CancellationToken,
}

struct State<T> {
    next_id: u64,
    waiting: HashMap<u64, Pending<T>>,
}

/// A call that has had no reply yet.
pub struct Pending<T> {
    pub caller: oneshot::Sender<Message>,
    /// What must stay alive until the reply comes, even if the caller gives up.
    pub kept: T,
}

impl<T> Calls<T> {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(State { next_id: 0, waiting: HashMap::new() }),
            closed: CancellationToken::new(),
        }
    }

    /// Records a call, and returns its id and its future reply.
    pub fn begin(&self, kept: T) -> (u64, impl Future<Output = Result<Message, Error>>) {
        let (caller, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        state.next_id += 1;
        let id = state.next_id;
        state.waiting.insert(id, Pending { caller, kept });
        let reply = self.closed.run_until_cancelled(receiver);
        (id, async { reply.await.and_then(Result::ok).ok_or_else(Error::closed) })
    }

    /// How many calls have had no reply yet.
    pub fn in_flight(&self) -> usize {
        self.state.lock().waiting.len()
    }

    /// Takes the call that a reply has come for.
    pub fn finish(&self, id: u64) -> Result<Pending<T>, Error> {
        self.state.lock().waiting.remove(&id).ok_or_else(|| Error::Protocol("a reply to no request".into()))
    }
}
