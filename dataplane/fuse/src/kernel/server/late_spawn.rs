//! Beginning work on the caller's thread, and making a task of it only when it can go on.
//!
//! A task that was spawned as soon as its work had to wait would wake one of the runtime's threads, only to find that it
//! must still wait. Here the work is spawned by whatever ends the wait. That is usually a task which has just read a
//! reply, so the work goes on in a thread that is awake already.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

/// The waker of work that is not a task yet.
struct Spawner<F: Future<Output = ()> + Send + 'static> {
    runtime: Handle,
    state: Mutex<State<F>>,
}

enum State<F> {
    /// The first poll is under way.
    Beginning,
    Waiting(F),
    Woken,
}

impl<F: Future<Output = ()> + Send + 'static> Spawner<F> {
    fn spawn(&self) {
        let before = std::mem::replace(&mut *self.state.lock(), State::Woken);
        if let State::Waiting(work) = before {
            self.runtime.spawn(work);
        }
    }
}

impl<F: Future<Output = ()> + Send + 'static> Wake for Spawner<F> {
    fn wake(self: Arc<Self>) {
        self.spawn();
    }
}

impl<F: Future<Output = ()> + Send + 'static> Drop for Spawner<F> {
    /// Work that nothing can wake is kept, as a task would be.
    fn drop(&mut self) {
        self.spawn();
    }
}

/// Polls `work` here. Unless that finishes it, it becomes a task of `runtime` when it is first woken.
pub fn begin<F: Future<Output = ()> + Send + Unpin + 'static>(runtime: &Handle, mut work: F) {
    let spawner = Arc::new(Spawner { runtime: runtime.clone(), state: State::Beginning.into() });
    let waker = Waker::from(spawner.clone());
    if Pin::new(&mut work).poll(&mut Context::from_waker(&waker)).is_ready() {
        return;
    }

    let mut state = spawner.state.lock();
    if let State::Beginning = *state {
        *state = State::Waiting(work);
    } else {
        drop(state);
        runtime.spawn(work);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn work_is_no_task_while_it_first_waits_and_is_never_lost() {
        let runtime = Handle::current();
        let (start, started) = oneshot::channel();
        let (finish, finished) = oneshot::channel();
        begin(&runtime, async { finish.send(started.await).unwrap() }.boxed());
        assert_eq!(runtime.metrics().num_alive_tasks(), 0);
        start.send(7).unwrap();
        assert_eq!(finished.await, Ok(Ok(7)));

        // This one is woken during its first poll.
        let (finish, finished) = oneshot::channel();
        let mut has_yielded = false;
        let yielding = std::future::poll_fn(move |context| {
            context.waker().wake_by_ref();
            if std::mem::replace(&mut has_yielded, true) { ().into() } else { std::task::Poll::Pending }
        });
        begin(&runtime, yielding.map(|()| finish.send(()).unwrap()).boxed());
        finished.await.unwrap();

        let (kept, mut dropped) = oneshot::channel::<()>();
        begin(&runtime, std::future::pending().map(|()| drop(kept)).boxed());
        tokio::task::yield_now().await;
        assert_eq!(dropped.try_recv(), Err(oneshot::error::TryRecvError::Empty));
    }
}
