//! The simulated engine's watch. A wake-up crosses the faulty network, and can be lost.

use std::time::Duration;

use async_trait::async_trait;
use millrace_engine::{Watch, Writes, keys};
use millrace_protocol::error::{Error, Result};
use tokio::time::{Instant, timeout_at};

use super::{RemoteEngine, note_read};
use crate::simulation::world::{ENGINE_HOST, Process};

/// How much of which store's news has been given out.
#[derive(Clone, Copy, PartialEq)]
struct Seen {
    life: u64,
    news: usize,
}

pub struct RemoteWatch {
    engine: RemoteEngine,
    seen: Option<Seen>,
}

impl RemoteWatch {
    pub(super) fn new(engine: RemoteEngine) -> Self {
        Self { engine, seen: None }
    }
}

#[async_trait]
impl Watch for RemoteWatch {
    async fn changed(&mut self) {
        let Process { world, host, .. } = &*self.engine.0;
        loop {
            let (announcer, next_expiry) = {
                let mut store = world.store_of(self.engine.1);
                store.expire();
                if self.seen != Some(Seen { life: store.life, news: store.news.len() }) {
                    break;
                }
                (store.announcer.clone(), store.next_expiry())
            };
            let _ = timeout_at(
                next_expiry.unwrap_or(Instant::now() + Duration::from_secs(60)),
                announcer.notified(),
            )
            .await;
        }
        if !world.carry(ENGINE_HOST, *host).await {
            std::future::pending().await
        }
    }

    async fn catch_up(&mut self) -> Result<Writes> {
        let seen = self.seen;
        let (writes, reached) = self
            .engine
            .call(move |store, world| {
                let writes = match seen {
                    Some(seen) if seen.life != store.life => {
                        return Err(Error::Unavailable("the watch ended".into()));
                    }
                    Some(seen) => store.values_of(&store.news[seen.news..]),
                    None => store.values_of(
                        keys::watched()
                            .into_iter()
                            .flat_map(|range| store.keys.range(range))
                            .map(|(key, _)| key),
                    ),
                };
                note_read(world, &writes);
                world.traffic.lock().engine_pictures += u64::from(seen.is_none());
                Ok((writes, Seen { life: store.life, news: store.news.len() }))
            })
            .await?;
        self.seen = Some(reached);
        Ok(writes)
    }
}
