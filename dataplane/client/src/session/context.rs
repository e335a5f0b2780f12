//! What travels with one request, from the kernel to the volume's owner and back.

use std::{any::Any, sync::Arc, time::Duration};

use millrace_protocol::{inode::Time, metadata::Advice};
use tokio::time::Instant;

/// One request from a kernel. Keep it until the kernel has the answer. The default is for a request of the caller's
/// own.
#[derive(Default)]
pub struct Context {
    /// The kernel's number for the request.
    pub(super) origin: Option<u64>,
    /// Whether an earlier process may have acted on it.
    pub(super) is_resent: bool,
    /// The name, in letters and digits, of the pod that the request is from. It goes into the names of spools.
    pub writer: Option<Arc<str>>,
    /// Whether a write is to be taken even if the buffers are full.
    pub is_urgent: bool,
    /// Whether the write that the request carries has been taken.
    pub is_accepted: bool,
    /// When the change was made, if not now.
    pub(crate) time: Option<Time>,
    /// Until when nothing can change what the last answer said.
    pub(crate) cache_until: Option<Instant>,
    /// What the owner advised with the last answer.
    pub(crate) advice: Advice,
    /// How many calls have been sent to the owner with this context.
    pub(super) round_trips: u32,
    /// What must not be reused or forgotten while a crash could still lose the answer, such as a request slot.
    retained: Option<Box<dyn Any + Send + Sync>>,
}

impl Context {
    /// For the kernel's request number `origin`. `is_resent` is whether the kernel sent it to an earlier process too.
    pub fn new(origin: u64, is_resent: bool) -> Self {
        Self { origin: Some(origin), is_resent, ..Self::default() }
    }

    /// How much longer the answer may be cached with no cache grant.
    pub fn cache_time(&self) -> Duration {
        self.cache_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    /// How many trips to the volume's owner the request has made. Those of other contexts, such as the commit that a
    /// close waits for, are not among them.
    pub fn round_trips(&self) -> u32 {
        self.round_trips
    }

    /// Runs a part of the request that takes no context, and counts its round trips as the request's.
    pub async fn including<T>(&mut self, work: impl Future<Output = T>) -> T {
        super::round_trips::count_during(&mut self.round_trips, work).await
    }

    /// Keeps a value alive until the kernel has the answer, in place of any earlier one.
    pub(crate) fn retain(&mut self, value: impl Any + Send + Sync) {
        self.retained = Some(Box::new(value));
    }

    /// Drops what was retained for an answer that the kernel will not be given.
    pub(crate) fn release_retained(&mut self) {
        self.retained = None;
    }
}
