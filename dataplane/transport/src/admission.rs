//! Sharing a server's memory among its connections, so that requests which are stuck do not stall the rest.
//!
//! A request takes its bytes from its connection's budget and from the server's. One that is *overdue* moves its part
//! of the server's to a reserve, if that has room. So dead clients, each kept to its connection's budget, and hung
//! drives, which the handler stops giving requests to, use up the reserve before they slow anyone else.

use std::{pin::pin, sync::Arc, time::Duration};

use millrace_core::buffer::{Budget, Share};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

const SERVER_BYTES: u32 = 128 << 20;
const RESERVE_BYTES: u32 = 512 << 20;
const CONNECTION_BYTES: u32 = 64 << 20;
const CONNECTION_CALLS: usize = 256;
/// How long a request may spend on one step before it counts as stuck.
pub const OVERDUE: Duration = Duration::from_secs(2);

/// A server's memory for the payloads of requests in progress. Clones share it.
#[derive(Clone)]
pub(crate) struct Memory {
    current: Budget,
    reserve: Budget,
}

impl Memory {
    pub fn new() -> Self {
        Self { current: Budget::new(SERVER_BYTES), reserve: Budget::new(RESERVE_BYTES) }
    }

    pub fn gate(&self) -> Gate {
        let calls = Arc::new(Semaphore::new(CONNECTION_CALLS));
        Gate { memory: self.clone(), bytes: Budget::new(CONNECTION_BYTES), calls }
    }
}

/// Admits one connection's requests. Clones share its limits.
#[derive(Clone)]
pub struct Gate {
    memory: Memory,
    bytes: Budget,
    calls: Arc<Semaphore>,
}

/// One request's part of its connection's limits.
struct ConnectionShare {
    _call: OwnedSemaphorePermit,
    _bytes: Share,
}

/// One request's right to its memory, which lasts until this is dropped.
pub struct Pass {
    bytes: usize,
    /// `None` once a stuck handler has given it back.
    of_connection: Option<ConnectionShare>,
    of_server: Share,
    /// `None` once `of_server` is from the reserve.
    reserve: Option<Budget>,
}

impl Gate {
    /// Waits until the connection and the server both have room for a request of this size.
    pub async fn admit(&self, bytes: usize) -> Pass {
        let call = self.calls.clone().acquire_owned().await.expect("never closed");
        let of_connection = Some(ConnectionShare { _call: call, _bytes: self.bytes.take(bytes).await });
        let of_server = self.memory.current.take(bytes).await;
        Pass { bytes, of_connection, of_server, reserve: Some(self.memory.reserve.clone()) }
    }
}

impl Pass {
    /// Moves the request's memory to the reserve if that has room. Returns whether it is there now.
    fn move_to_reserve(&mut self) -> bool {
        if let Some(share) = self.reserve.as_ref().and_then(|reserve| reserve.try_take(self.bytes)) {
            self.of_server = share;
            self.reserve = None;
        }
        self.reserve.is_none()
    }

    /// Runs a step that waits for the client.
    pub async fn transfer<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        if let Ok(done) = timeout(OVERDUE, &mut step).await {
            return done;
        }
        self.move_to_reserve();
        step.await
    }

    /// Runs the handler. If that is stuck, the client is not to blame, and its other requests go on.
    pub async fn handle<T>(&mut self, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        if let Ok(done) = timeout(OVERDUE, &mut step).await {
            return done;
        }
        if self.move_to_reserve() {
            self.of_connection = None;
        }
        step.await
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const LARGEST: usize = 4 << 20;

    #[tokio::test(start_paused = true)]
    async fn dead_clients_and_a_hung_drive_delay_others_briefly_and_hold_bounded_memory() {
        let memory = Memory::new();
        let busy = memory.gate();
        for gate in (0..6).map(|_| memory.gate()) {
            for gate in vec![gate; 200] {
                tokio::spawn(async move { gate.admit(LARGEST).await.transfer(pending::<()>()).await });
            }
        }
        for gate in vec![busy.clone(); 32] {
            tokio::spawn(async move { gate.admit(LARGEST).await.handle(pending::<()>()).await });
        }
        tokio::time::sleep(8 * OVERDUE).await;
        assert!(memory.reserve.try_take(1).is_none());
        let admit_all = futures::future::join_all((0..16).map(|_| busy.admit(LARGEST)));
        assert!(timeout(Duration::from_millis(1), admit_all).await.is_ok());
    }
}
