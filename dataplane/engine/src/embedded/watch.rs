//! Following the watched keys by reading them again after each change, which suits the few that one machine has.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use millrace_protocol::error::Result;
use tokio::{
    sync::watch::Receiver,
    time::{Instant, sleep_until},
};

use super::Shared;
use crate::{Key, Value, Watch, Writes, keys, unavailable};

pub(super) struct EmbeddedWatch {
    shared: Arc<Shared>,
    news: Receiver<()>,
    /// The watched keys as they were last given out.
    seen: BTreeMap<Key, Value>,
}

impl EmbeddedWatch {
    pub fn new(shared: Arc<Shared>) -> Self {
        let mut news = shared.news.subscribe();
        news.mark_changed();
        Self { shared, news, seen: BTreeMap::new() }
    }
}

impl Shared {
    fn watched_entries(&self) -> Result<BTreeMap<Key, Value>> {
        let _between_batches = self.writer.lock();
        let mut entries = BTreeMap::new();
        for range in keys::watched() {
            entries.extend(self.scan(range, usize::MAX)?);
        }
        Ok(entries)
    }
}

#[async_trait]
impl Watch for EmbeddedWatch {
    async fn changed(&mut self) {
        // Leases end only when they are looked at.
        let next_end = self.shared.leases().terms.values().map(|term| term.end).min();
        let mut news = self.news.clone();
        tokio::select! {
            _ = news.changed() => {}
            () = sleep_until(next_end.map_or_else(Instant::now, Instant::from)), if next_end.is_some() => {}
        }
    }

    async fn catch_up(&mut self) -> Result<Writes> {
        drop(self.shared.leases());
        if !self.news.borrow_and_update().has_changed() {
            return Ok(Writes::new());
        }
        let shared = self.shared.clone();
        let now =
            tokio::task::spawn_blocking(move || shared.watched_entries()).await.map_err(unavailable)??;

        let gone = self.seen.keys().filter(|key| !now.contains_key(*key)).map(|key| (key.clone(), None));
        let written = now.iter().filter(|(key, value)| self.seen.get(*key) != Some(value));
        let writes = gone.chain(written.map(|(key, value)| (key.clone(), Some(value.clone())))).collect();
        self.seen = now;
        Ok(writes)
    }
}
