//! The calls that a connection is waiting on.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{Error, Message};

/// `T` is what must stay alive until the reply comes, even if the caller gives up.
pub struct Calls<T> {
    state: Mutex<State<T>>,
    pub closed: CancellationToken,
}

struct State<T> {
    next_id: u64,
    waiting: HashMap<u64, (oneshot::Sender<Message>, T)>,
}

impl<T> Calls<T> {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(State { next_id: 0, waiting: HashMap::new() }),
            closed: CancellationToken::new(),
        }
    }

    pub fn begin(&self, held: T) -> (u64, impl Future<Output = Result<Message, Error>>) {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        state.next_id += 1;
        let id = state.next_id;
        state.waiting.insert(id, (sender, held));
        let reply = self.closed.run_until_cancelled(receiver);
        (id, async { reply.await.and_then(Result::ok).ok_or_else(Error::closed) })
    }

    pub fn finish(&self, id: u64) -> Result<(oneshot::Sender<Message>, T), Error> {
        self.state.lock().waiting.remove(&id).ok_or_else(|| Error::Protocol("a reply to no request".into()))
    }
}
