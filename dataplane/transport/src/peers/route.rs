//! The connections to one address, which are made, used and closed together.
//!
//! The first connection is for small calls. Large ones have *bulk* connections, so that no small call waits behind a
//! payload. Over TCP there are several, because one core receives each and clouds limit each flow. One more is made
//! whenever a large call finds them all busy.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use millrace_core::endpoint::{Endpoint, TransportKind};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::dialer::Dialer;
use crate::{Connection, Error, Message, Request, admission::RouteId};

pub struct Route {
    id: RouteId,
    endpoint: Endpoint,
    dialer: Arc<Dialer>,
    pub first: Arc<dyn Connection>,
    /// Never empty. Only the last may still be connecting.
    bulk: Mutex<Vec<Arc<Bulk>>>,
}

#[derive(Default)]
struct Bulk {
    /// `None` if it could not be made. No more are then tried, and with no other, large calls take the first connection.
    connection: OnceCell<Option<Arc<dyn Connection>>>,
    calls: AtomicUsize,
}

/// Counts a call on a bulk connection, until it is dropped.
struct InUse(Arc<Bulk>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Bulk {
    fn made(&self) -> Option<&Arc<dyn Connection>> {
        self.connection.get()?.as_ref()
    }
}

impl Route {
    pub fn new(
        id: RouteId,
        endpoint: Endpoint,
        dialer: Arc<Dialer>,
        first: Arc<dyn Connection>,
    ) -> Arc<Self> {
        Arc::new(Self { id, endpoint, dialer, first, bulk: vec![Arc::default()].into() })
    }

    pub fn kind(&self) -> TransportKind {
        self.first.kind()
    }

    /// Whether any of its connections has ended. The others are then not to be trusted either.
    pub fn is_closed(&self) -> bool {
        self.first.is_closed()
            || self.bulk.lock().iter().filter_map(|bulk| bulk.made()).any(|it| it.is_closed())
    }

    /// Fails the calls in flight, and all later ones.
    pub fn close(&self) {
        self.first.close();
        for connection in self.bulk.lock().iter().filter_map(|bulk| bulk.made()) {
            connection.close();
        }
    }

    pub async fn call(self: &Arc<Self>, request: Request) -> Result<Message, Error> {
        if request.is_small() {
            return self.first.call(request).await;
        }
        let in_use = self.least_busy();
        self.connect(&in_use.0).await.unwrap_or(&self.first).call(request).await
    }

    /// The bulk connection with the fewest calls. If even that one is busy, another is made in the background.
    fn least_busy(self: &Arc<Self>) -> InUse {
        let mut all = self.bulk.lock();
        let made = all.iter().filter(|bulk| bulk.made().is_some());
        let chosen = made.min_by_key(|bulk| bulk.calls.load(Ordering::Relaxed)).unwrap_or(&all[0]).clone();
        let was_busy = chosen.calls.fetch_add(1, Ordering::Relaxed) > 0;

        let most = if self.kind() == TransportKind::Tcp { self.dialer.tcp_connections } else { 1 };
        if was_busy && all.len() < most && all.iter().all(|bulk| bulk.made().is_some()) {
            let another = Arc::<Bulk>::default();
            all.push(another.clone());
            let route = self.clone();
            tokio::spawn(async move { route.connect(&another).await.is_some() });
        }
        InUse(chosen)
    }

    async fn connect<'a>(&self, bulk: &'a Bulk) -> Option<&'a Arc<dyn Connection>> {
        let dial = async || {
            let outcome = self.dialer.connect_over(self.kind(), self.endpoint, self.id).await;
            if let Err(error) = &outcome {
                tracing::info!(peer = %self.endpoint.address, %error, "cannot make a further connection");
            }
            outcome.ok()
        };
        bulk.connection.get_or_init(dial).await.as_ref()
    }
}
