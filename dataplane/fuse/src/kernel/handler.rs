//! What a server asks of the file system that it serves.

use std::time::Duration;

use millrace_client::fs::Context;
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::{reply::Outcome, request::Request};

/// A request, and how it was answered.
#[derive(Clone, Copy)]
pub struct Answered<'a> {
    pub request: Request<'a>,
    pub outcome: &'a Outcome,
    pub took: Duration,
    /// How many trips it made to the volume's owner.
    pub round_trips: u32,
}

/// A file system, as its server sees it.
pub trait Handler: Send + Sync + 'static {
    /// The capabilities to agree to, if the kernel offers them. A connection keeps what its first server agreed to, so
    /// every later release must handle all of it.
    const CAPABILITIES: u64;

    /// Answers on the reader's thread, from the reader's own buffer, or returns `None` if that would need a wait.
    fn answer_at_once(&self, request: Request) -> Option<Outcome>;

    /// Answers a request that may have to wait. The future can be dropped at any wait. `interrupted` is given for a
    /// wait for a lock, and is cancelled when the caller gets a signal.
    fn answer(
        &self,
        request: Request,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
    ) -> impl Future<Output = Outcome> + Send;

    /// Takes note of an answer of its own, before the kernel gets it and can ask about the inodes in it.
    fn note_answer(&self, answered: Answered);

    /// Answers a request whose caller has been killed, and whose `answer` has been dropped.
    fn abandon(&self, _: Request, _: &mut Context) -> Outcome {
        Err(Errno::INTR)
    }
}
