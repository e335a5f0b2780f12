//! A linearizable store across the faulty network, so that any request can end in doubt.

mod watch;

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{blob::Blob, record};
use millrace_engine::{Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Watch, Writes};
use millrace_metadata::catalog::trust::Witness;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use tokio::{sync::mpsc, time::Instant};

use self::watch::RemoteWatch;
use super::{
    store::{Store, kind},
    world::{Bug, Checker, ENGINE_HOST, Process, World},
};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Counts the new blobs that a batch gives to several files. In a move, each of those files leaves another blob.
fn count_bundles(world: &World, writes: &Writes) {
    let references = Vec::from_iter(writes.iter().filter(|(key, _)| kind(key) == Some(b'r')));
    let leaves_a_blob =
        |inode: &[u8]| references.iter().any(|(key, count)| count.is_none() && key.ends_with(inode));
    for (key, record) in writes.iter().filter(|(key, _)| kind(key) == Some(b'b')) {
        let blob = &key[10..];
        let is_own = blob.starts_with(&key[1..9]);
        let files = Vec::from_iter(references.iter().filter_map(|(key, _)| key[10..].strip_prefix(blob)));
        if record.is_some() && is_own && files.len() > 1 {
            let mut bundles = world.bundles.lock();
            if files.into_iter().all(leaves_a_blob) { bundles.settled += 1 } else { bundles.synced += 1 }
        }
    }
}

/// Applies a batch if its guards pass, with any planted bug, and checks that it commits no blob that was freed.
fn commit(store: &mut Store, world: &World, batch: Batch) -> Result<bool> {
    if batch.lease.is_some_and(|lease| !store.terms.contains_key(&lease.0)) {
        return Err(Error::Unavailable("the lease has ended".into()));
    }
    if batch.guards.iter().any(|(key, expected)| store.keys.get(key) != expected.as_ref()) {
        return Ok(false);
    }
    if world.bug == Some(Bug::HaltsAreDropped) && batch.writes.contains_key(&b"halt"[..]) {
        return Ok(true);
    }
    let written: Vec<Key> = batch.writes.keys().cloned().collect();
    let is_restoring = store.keys.contains_key(&b"restore"[..]);
    if !is_restoring {
        count_bundles(world, &batch.writes);
    }
    for (key, value) in batch.writes {
        store.leased.remove(&key);
        store.announce(&key);
        let Some(mut value) = value else {
            store.keys.remove(&key);
            continue;
        };
        match (kind(&key), world.bug) {
            (Some(b'q'), Some(Bug::ResultsAreNotStored)) => continue,
            (None, Some(Bug::GroupsListNoBlobs)) if b"BI".contains(&key[0]) => continue,
            (None, Some(Bug::BorrowersAreNotListed)) if key[0] == b'H' => continue,
            (Some(b'u'), Some(Bug::HistoryLacksNames))
                if key[10] == b'i' && key.windows(2).any(|pair| pair[1] == b'd') =>
            {
                continue;
            }
            // It hides the record in a copy's base.
            (Some(b'b'), _) if record::decode::<()>(&value).is_ok() => {}
            (None, Some(Bug::LogsAreAcknowledgedUnwritten)) if key[0] == b'K' => {
                value = record::stored(&Witness { barrier: u64::MAX, ..record::decode(&value).unwrap() });
            }
            (Some(b'b'), _)
                if !is_restoring
                    && world.freed.lock().contains_key(&record::decode::<Blob>(&value).unwrap().id) =>
            {
                world.violate(
                    Checker::NothingLiveIsFreed,
                    "a blob was committed after a drive had deleted it".into(),
                )
            }
            (Some(b'b'), _) if !is_restoring && store.is_set_aside(&key[10..]) => world.violate(
                Checker::NothingLiveIsFreed,
                "a blob was committed after a drive had taken it for an orphan".into(),
            ),
            _ => {}
        }
        if kind(&key) == Some(b'b')
            && let Some(blob) = record::decode::<Option<Blob>>(&value).unwrap()
        {
            world.recorded.lock().insert(blob.id, blob);
        }
        store.leased.extend(batch.lease.map(|lease| (key.clone(), lease.0)));
        store.keys.insert(key, value);
    }
    if batch.lease.is_none() {
        store.history.push((Instant::now(), store.values_of(&written)));
    }
    Ok(true)
}

pub struct RemoteEngine(pub Arc<Process>);

impl RemoteEngine {
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store, &World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.step().await;
        let world = self.0.world.clone();
        let host = self.0.host;
        let deadline = Instant::now() + TIMEOUT;
        let exchange = tokio::spawn(async move {
            world.carry(host, ENGINE_HOST).await.then_some(())?;
            let outcome = {
                let mut store = world.store.lock();
                store.expire();
                work(&mut store, &world)
            };
            world.carry(ENGINE_HOST, host).await.then_some(outcome)
        });
        let answer =
            tokio::time::timeout_at(deadline, exchange).await.ok().and_then(|joined| joined.unwrap());
        if answer.is_none() && fastrand::bool() {
            tokio::time::sleep_until(deadline).await;
        }
        self.0.step().await;
        answer.unwrap_or_else(|| Err(Error::Unavailable("the engine did not answer".into())))
    }
}

#[async_trait]
impl Engine for RemoteEngine {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        let key = key.to_vec();
        self.call(move |store, _| Ok(store.keys.get(&key).cloned())).await
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let keys = keys.to_vec();
        self.call(move |store, _| Ok(keys.iter().map(|key| store.keys.get(key).cloned()).collect())).await
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        if range.is_empty()
            || (self.0.world.bug == Some(Bug::LeasesLookEnded) && kind(&range.start) == Some(b's'))
        {
            return Ok(Vec::new());
        }
        self.call(move |store, _| {
            Ok(store.keys.range(range).take(limit).map(|(key, value)| (key.clone(), value.clone())).collect())
        })
        .await
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        self.call(move |store, world| commit(store, world, batch)).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        self.call(move |store, _| {
            store.last_lease += 1;
            store.note_leases_changed();
            store.terms.insert(store.last_lease, (ttl, Instant::now() + ttl));
            Ok(Lease(store.last_lease))
        })
        .await
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        self.call(move |store, _| {
            Ok(store.terms.get_mut(&lease.0).map(|(ttl, end)| *end = Instant::now() + *ttl).is_some())
        })
        .await
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.call(move |store, _| {
            store.terms.remove(&lease.0);
            store.note_leases_changed();
            store.expire();
            Ok(())
        })
        .await
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        let all: Vec<_> = self
            .call(|store, _| {
                Ok(store
                    .keys
                    .clone()
                    .into_iter()
                    .filter(|(key, _)| !store.leased.contains_key(key))
                    .collect())
            })
            .await?;
        for page in all.chunks(EXPORT_PAGE) {
            pages.send(page.to_vec()).await.map_err(|error| Error::Unavailable(error.to_string()))?;
        }
        Ok(())
    }

    async fn position(&self) -> Result<Position> {
        self.call(|store, _| Ok(Position::numbered(0, store.history.len() as u64))).await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let after = after.revision_in(0).unwrap() as usize;
        let changes = self
            .call(move |store, world| {
                let Some(batches) = store.history.get(after..).filter(|_| after >= store.floor) else {
                    return Ok(None);
                };
                let mut writes: Writes = batches.iter().flat_map(|(_, writes)| writes.clone()).collect();
                writes.retain(|_, value| value.is_some() || world.bug != Some(Bug::ChangesLackDeletions));
                Ok(Some(Changes { writes, until: Position::numbered(0, (after + batches.len()) as u64) }))
            })
            .await;
        // Earlier, it would hold up all freeing, which another checker sees first.
        if self.0.world.bug == Some(Bug::ChangesAreLate) && *self.0.world.is_calm.lock() {
            tokio::time::sleep(Duration::from_secs(6)).await;
        }
        changes
    }

    fn watch(&self) -> Box<dyn Watch> {
        Box::new(RemoteWatch::new(self.0.clone()))
    }

    async fn maintain(&self) -> Result<()> {
        self.call(|store, _| {
            store.floor = std::mem::replace(&mut store.next_floor, store.history.len());
            Ok(())
        })
        .await
    }

    fn nearly_full(&self) -> bool {
        false
    }
}
