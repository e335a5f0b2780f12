//! Granting and renewing leases, and ending those that nobody renews.
//!
//! A lease ends when its row is deleted, and its keys with it. Each grant and renewal gives the row the next *stamp* of
//! one counter. A process that saw the counter at some value a whole lease's length ago may end every such lease whose
//! stamp is no later. The server's clock, which can jump, therefore plays no part, and no process reads the leases.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use millrace_protocol::{error::Result, lease::Lease};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::{Outcome, connection::Connection, connections::Connections};

/// The rest after a turn at reaping, and after finding that another process has had the turn.
const TURN_INTERVAL: Duration = Duration::from_millis(500);
const WAITING_INTERVAL: Duration = Duration::from_secs(2);
/// A process that has seen the counter for less than this cannot yet judge even a storage node's lease.
const NEW_FOR: Duration = Duration::from_secs(8);
/// Sightings are kept for this long, or for the length of the longest lease if that is more.
const SHORTEST_MEMORY: Duration = Duration::from_secs(60);

/// A value that the counter had reached by an instant.
struct Sighting {
    stamp: i64,
    at: Instant,
}

/// What this process has seen of one server's counter, oldest first.
#[derive(Default)]
struct Sightings {
    server: Option<SystemTime>,
    seen: VecDeque<Sighting>,
    longest_ttl: Duration,
}

impl Sightings {
    fn note(&mut self, on: &Connection, stamp: i64) {
        if self.server.replace(on.started) != Some(on.started) {
            self.seen.clear();
        }
        self.seen.push_back(Sighting { stamp, at: Instant::now() });
        let memory = self.longest_ttl.max(SHORTEST_MEMORY);
        while self.seen.get(1).is_some_and(|second| second.at.elapsed() > memory) {
            self.seen.pop_front();
        }
    }

    /// The last stamp that is known to have been given out at least this long ago.
    fn before(&self, age: Duration) -> Option<i64> {
        self.seen.iter().rev().find(|sighting| sighting.at.elapsed() > age).map(|sighting| sighting.stamp)
    }
}

pub(super) struct Leases {
    connections: Arc<Connections>,
    sightings: Mutex<Sightings>,
}

impl Leases {
    pub fn new(connections: Arc<Connections>) -> Self {
        Self { connections, sightings: Mutex::default() }
    }

    /// The id is random, so that a lease from before a database was put back is not taken for a new one.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let id = fastrand::i64(1..);
        let ttl_ms = ttl.as_millis() as i64;
        let grant =
            async |on: &Connection| on.call("stamp", &[(&id, Type::INT8), (&ttl_ms, Type::INT8)]).await;
        self.connections.call(grant).await.map(|_| Lease(id))
    }

    pub async fn renew(&self, lease: Lease) -> Result<bool> {
        let renew = async |on: &Connection| {
            let stamp: Option<i64> =
                on.value("stamp", &[(&lease.0, Type::INT8), (&None::<i64>, Type::INT8)]).await?;
            if let Some(stamp) = stamp {
                self.sightings.lock().note(on, stamp);
            }
            Ok(stamp.is_some())
        };
        self.connections.call_to_renew(renew).await
    }

    /// Ends the leases that have run out, for ever. However many processes do this, about one at a time has the turn.
    pub async fn reap(self: Arc<Self>) {
        let mut rest = TURN_INTERVAL;
        loop {
            tokio::time::sleep(rest).await;
            let round = self.connections.call(async |on| self.reap_if_due(on).await).await;
            rest = round.unwrap_or(TURN_INTERVAL);
        }
    }

    /// Reaps if it is this process's turn, and returns how long to rest.
    async fn reap_if_due(&self, on: &Connection) -> Outcome<Duration> {
        let is_new = self.sightings.lock().before(NEW_FOR).is_none();
        let turn = &on.call("turn", &[(&is_new, Type::BOOL)]).await?[0];
        self.sightings.lock().note(on, turn.try_get(0)?);
        let Some(ttls_ms) = turn.try_get::<_, Option<Vec<i64>>>(1)? else { return Ok(WAITING_INTERVAL) };

        let mut old_stamps = Vec::new();
        for &ttl_ms in &ttls_ms {
            let ttl = Duration::from_millis(ttl_ms as u64);
            let mut sightings = self.sightings.lock();
            sightings.longest_ttl = sightings.longest_ttl.max(ttl);
            old_stamps.push(sightings.before(ttl));
        }
        if old_stamps.iter().any(Option::is_some) {
            on.call("reap", &[(&ttls_ms, Type::INT8_ARRAY), (&old_stamps, Type::INT8_ARRAY)]).await?;
        }
        Ok(TURN_INTERVAL)
    }
}
