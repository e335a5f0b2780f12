//! A linearizable store across the faulty network, so that any request can end in doubt.

mod watch;

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{blob::Blob, record};
use millrace_engine::{
    Batch, Changes, EXPORT_PAGE, Engine, Key, Position, Value, Watch, Writes, keys,
    movable::{self, Movable},
};
use millrace_metadata::catalog::trust::Witness;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use tokio::{sync::mpsc, time::Instant};

use self::watch::RemoteWatch;
use super::{
    store::{Side, Store, kind},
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
fn commit(store: &mut Store, world: &World, batch: Batch, has_metadata: bool) -> Result<bool> {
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
    // A restore or a move copies what was committed earlier.
    let is_restoring = !has_metadata || store.keys.contains_key(&b"restore"[..]);
    let is_of_later_part = |key: &Key| kind(key) == Some(b'n') && key.len() > 10;
    *world.split_commits.lock() += u32::from(has_metadata && written.iter().any(is_of_later_part));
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
            (Some(b'i'), Some(Bug::DestinationsDropNames)) if !has_metadata && key[18] == b'd' => continue,
            // It hides the record in a copy's base.
            (Some(b'b'), _) if record::decode::<()>(&value).is_ok() => {}
            (None, Some(Bug::LogsAreAcknowledgedUnwritten)) if key[0] == b'K' => {
                value = record::stored(&Witness { barrier: u64::MAX, ..record::decode(&value).unwrap() });
            }
            // An old copy of the metadata names freed blobs already, and can be flattened for a moment before it is halted.
            (Some(b'b'), _) if world.lost_store.lock().is_some() && key[1..9] != key[10..18] => {
                world.note("old metadata has flattened a copy".into());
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
        if has_metadata
            && kind(&key) == Some(b'b')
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

fn weight<'a>(entries: impl IntoIterator<Item = (&'a Key, Option<&'a Value>)>) -> u64 {
    entries.into_iter().map(|(key, value)| (key.len() + value.map_or(0, Vec::len)) as u64).sum()
}

fn note_read(world: &World, writes: &Writes) {
    world.traffic.lock().engine_bytes += weight(writes.iter().map(|(key, value)| (key, value.as_ref())));
}

/// A process's engine, as a cluster's daemon has it.
pub fn connect(process: &Arc<Process>) -> Arc<dyn Engine> {
    let side = |side| Arc::new(RemoteEngine(process.clone(), side)) as Arc<dyn Engine>;
    let destination = process.world.moves_from.lock().map(|_| side(Side::Destination));
    Arc::new(Movable::new(side(Side::Origin), destination))
}

#[derive(Clone)]
struct RemoteEngine(Arc<Process>, Side);

impl RemoteEngine {
    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store, &World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.exchange(|store, world, _| work(store, world)).await
    }

    /// `work` is told whether its store has the metadata.
    async fn exchange<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store, &World, bool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.step().await;
        let world = self.0.world.clone();
        let host = self.0.host;
        let side = self.1;
        if side == Side::Destination && *world.moves_from.lock() > Some(Instant::now()) {
            return Err(Error::Unavailable("the destination has not started".into()));
        }
        world.traffic.lock().engine_requests += 1;
        let deadline = Instant::now() + TIMEOUT;
        let exchange = tokio::spawn(async move {
            world.carry(host, ENGINE_HOST).await.then_some(())?;
            let outcome = {
                let has_metadata = world.store.lock().side == side;
                let mut store = world.store_of(side);
                store.expire();
                let outcome = work(&mut store, &world, has_metadata);
                if has_metadata
                    && store.keys.get(keys::MOVE_GATE).is_some_and(|gate| movable::says_moved(gate))
                {
                    world.note("the metadata has moved".into());
                    std::mem::swap(&mut *store, &mut world.other_store.lock());
                }
                outcome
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
        Ok(self.get_many(&[key.to_vec()]).await?.pop().flatten())
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        let keys = keys.to_vec();
        self.call(move |store, world| {
            note_read(world, &store.values_of(&keys));
            Ok(keys.iter().map(|key| store.keys.get(key).cloned()).collect())
        })
        .await
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        Ok(self.scan_many(&[(range, limit)]).await?.remove(0))
    }

    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        let scans = scans.to_vec();
        self.call(move |store, world| {
            let scan = |(range, limit): (Range<Key>, usize)| {
                let is_of_sessions = kind(&range.start) == Some(b's') && limit > 1;
                if range.is_empty() || (world.bug == Some(Bug::LeasesLookEnded) && is_of_sessions) {
                    return Vec::new();
                }
                let asked = (range.start.len() + range.end.len()) as u64;
                let found = store.keys.range(range).take(limit);
                world.traffic.lock().engine_bytes +=
                    asked + weight(found.clone().map(|(key, value)| (key, Some(value))));
                found.map(|(key, value)| (key.clone(), value.clone())).collect()
            };
            Ok(scans.into_iter().map(scan).collect())
        })
        .await
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        let entries = batch.writes.iter().chain(batch.guards.iter().map(|(key, value)| (key, value)));
        let bytes = weight(entries.map(|(key, value)| (key, value.as_ref())));
        self.0.world.traffic.lock().engine_bytes += bytes;
        self.0.world.traffic.lock().engine_written_bytes += bytes;
        self.exchange(move |store, world, has_metadata| commit(store, world, batch, has_metadata)).await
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
        self.0.world.traffic.lock().engine_bytes += weight(all.iter().map(|(key, value)| (key, Some(value))));
        for page in all.chunks(EXPORT_PAGE) {
            pages.send(page.to_vec()).await.map_err(|error| Error::Unavailable(error.to_string()))?;
        }
        Ok(())
    }

    async fn position(&self) -> Result<Position> {
        self.call(|store, _| Ok(Position::numbered(store.side as u64, store.history.len() as u64))).await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let Some(after) = after.revision_in(self.1 as u64).map(|revision| revision as usize) else {
            return Ok(None);
        };
        let changes = self
            .call(move |store, world| {
                let Some(batches) = store.history.get(after..).filter(|_| after >= store.floor) else {
                    return Ok(None);
                };
                let mut writes: Writes = batches.iter().flat_map(|(_, writes)| writes.clone()).collect();
                writes.retain(|_, value| value.is_some() || world.bug != Some(Bug::ChangesLackDeletions));
                note_read(world, &writes);
                Ok(Some(Changes {
                    writes,
                    until: Position::numbered(store.side as u64, (after + batches.len()) as u64),
                }))
            })
            .await;
        // Earlier, it would hold up all freeing, which another checker sees first.
        if self.0.world.bug == Some(Bug::ChangesAreLate) && *self.0.world.is_calm.lock() {
            tokio::time::sleep(Duration::from_secs(6)).await;
        }
        changes
    }

    fn watch(&self) -> Box<dyn Watch> {
        Box::new(RemoteWatch::new(self.clone()))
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
