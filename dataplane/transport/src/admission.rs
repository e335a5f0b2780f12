//! Sharing a server's memory among its connections, so that requests which are stuck do not stall the rest.
//!
//! A request takes its bytes from its route's budget and from the server's. One that is *overdue* moves its part
//! of the server's to a reserve, if that has room. So dead clients, each kept to its own budget, and hung
//! drives, which the handler stops giving requests to, use up the reserve before they slow anyone else.
//!
//! Small requests have a budget of their own, so that they never wait in line behind large ones.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use millrace_core::{
    budget::{Budget, Share},
    sizes::Sizes,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::{crypto::random_bytes, message::SMALL_PAYLOAD_BYTES};

/// The most that a small request takes: its payload, and a head.
const SMALL_BYTES: usize = 2 * SMALL_PAYLOAD_BYTES;
const CONNECTION_CALLS: usize = 1024;
/// How long a request may spend on one step before it counts as stuck.
pub const OVERDUE: Duration = Duration::from_secs(2);

/// What tells a server that connections are of one *route*: one client's, to one address. It is random, so that no
/// other client can use it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RouteId([u8; 32]);

impl RouteId {
    pub fn generate() -> Self {
        Self(random_bytes())
    }
}

/// The budgets for large requests, and for small ones.
struct Budgets {
    large: Budget,
    small: Budget,
}

impl Budgets {
    fn new(large_bytes: usize) -> Arc<Self> {
        Arc::new(Self { large: Budget::new(large_bytes), small: Budget::new(large_bytes / 2) })
    }

    async fn take(&self, bytes: usize) -> Share {
        if bytes <= SMALL_BYTES { &self.small } else { &self.large }.take(bytes).await
    }
}

/// A server's memory for the payloads of requests in progress. Clones share it.
#[derive(Clone)]
pub(crate) struct Memory {
    current: Arc<Budgets>,
    reserve: Budget,
    /// All of a route's connections share its budgets, so that a client which stalls cannot take the server's.
    routes: Arc<Mutex<HashMap<RouteId, Weak<Budgets>>>>,
    route_bytes: usize,
}

impl Memory {
    pub fn new() -> Self {
        let Sizes { server_bytes, reserve_bytes, .. } = Sizes::current();
        Self {
            current: Budgets::new(server_bytes),
            reserve: Budget::new(reserve_bytes),
            routes: Arc::default(),
            route_bytes: server_bytes / 2,
        }
    }

    pub fn gate(&self, route: Option<RouteId>) -> Gate {
        let mut routes = self.routes.lock();
        let known = route.and_then(|route| routes.get(&route)?.upgrade());
        let bytes = known.unwrap_or_else(|| Budgets::new(self.route_bytes));
        if routes.len() == routes.capacity() {
            routes.retain(|_, budgets| budgets.strong_count() > 0);
        }
        routes.extend(route.map(|route| (route, Arc::downgrade(&bytes))));
        Gate { memory: self.clone(), bytes, calls: Arc::new(Semaphore::new(CONNECTION_CALLS)) }
    }
}

/// Admits one connection's requests. Clones share its limits.
#[derive(Clone)]
pub struct Gate {
    memory: Memory,
    bytes: Arc<Budgets>,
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
        let busy = memory.gate(None);
        for route in (0..6).map(|_| RouteId::generate()) {
            // Each of these is a connection of its own.
            for gate in (0..200).map(|_| memory.gate(Some(route))) {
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

    #[tokio::test(start_paused = true)]
    async fn a_small_request_does_not_wait_for_the_memory_that_large_ones_have() {
        let memory = Memory::new();
        let _all = memory.current.large.take(usize::MAX).await;
        assert!(timeout(OVERDUE, memory.gate(None).admit(LARGEST)).await.is_err());
        assert!(timeout(OVERDUE, memory.gate(None).admit(4096)).await.is_ok());
    }
}
