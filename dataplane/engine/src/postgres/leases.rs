//! Ending the leases that nobody renews.
//!
//! A lease ends when its row is deleted, and its keys with it. Any client deletes one that it has watched go
//! unrenewed for its whole length, so the server's clock, which can jump, plays no part.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{connection::Connection, connections::Connections};

const REAP_INTERVAL: Duration = Duration::from_millis(500);

/// A lease as one look at its row found it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Sighting {
    id: i64,
    renewals: i64,
}

/// Deletes the leases that have run out, for ever.
pub(super) async fn reap(connections: Arc<Connections>) {
    // Since when each lease has had its number of renewals.
    let mut seen: HashMap<Sighting, Instant> = HashMap::new();
    loop {
        tokio::time::sleep(REAP_INTERVAL).await;
        let round = async |on: &Connection| {
            let earlier = std::mem::take(&mut seen);
            for row in on.client.query("SELECT id, renewals, ttl_ms FROM leases", &[]).await? {
                let sighting = Sighting { id: row.try_get(0)?, renewals: row.try_get(1)? };
                let ttl_ms: i64 = row.try_get(2)?;
                let since = *seen
                    .entry(sighting)
                    .or_insert(earlier.get(&sighting).copied().unwrap_or_else(Instant::now));
                if since.elapsed() > Duration::from_millis(ttl_ms as u64) {
                    on.client
                        .execute(
                            "DELETE FROM leases WHERE id = $1 AND renewals = $2",
                            &[&sighting.id, &sighting.renewals],
                        )
                        .await?;
                }
            }
            Ok(())
        };
        let _ = connections.call(round).await;
    }
}
