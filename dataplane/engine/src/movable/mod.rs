//! An engine whose contents can move to another while it is in use, as from etcd to PostgreSQL.
//!
//! Every process of a cluster reaches the *origin* through a [`Movable`], which reads the origin's *gate* with each read
//! and guards each batch on it. One process runs the [`mover`]:
//!
//! | Step | The gate | If it is cut short here |
//! |---|---|---|
//! | Copy, compare, and catch up | open | The next attempt writes only what differs. |
//! | Copy the last changes | paused | Whoever has waited for three seconds opens the gate. |
//! | Decide | moved | Each process turns to the *destination* at its next request. |
//!
//! # Invariants
//!
//! - Only the origin decides, by one guarded batch, so a destination that fails holds the pool up for seconds at most.
//! - Nothing that is read from the origin after it has moved is returned, and nothing is written to it.
//! - The destination is used only once its *marker* says that it has all of the attempt which the gate names.
//! - A leased key outlasts the move, so no node loses its membership or its volumes (`leases`).

mod leases;
pub mod mover;

use std::{any::Any, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::record;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use self::leases::Leases;
use crate::{
    Batch, Changes, Engine, Key, MAX_BATCH_WRITES, Position, Value, Watch, Writes, decode, keys, successor,
    unavailable,
};

/// It is well within a storage node's lease, which cannot be renewed meanwhile.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const PAUSE_POLL: Duration = Duration::from_millis(50);

/// Each has the number of an attempt, so the gate never has the same value twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Gate {
    Reopened(u64),
    Paused(u64),
    Moved(u64),
}

/// What a destination has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Marker {
    /// The attempt that may write.
    attempt: u64,
    /// The last attempt that wrote everything.
    complete: Option<u64>,
    is_live: bool,
}

/// Whether this value of the gate says that the metadata has moved.
pub fn says_moved(gate: &[u8]) -> bool {
    matches!(record::decode(gate), Ok(Gate::Moved(_)))
}

/// Fails if the engine has only a part of a pool that was moving to it.
pub async fn check_arrived(engine: &dyn Engine) -> Result<()> {
    match engine.record::<Marker>(keys::MOVE_MARKER).await? {
        Some(Marker { is_live: false, .. }) => Err(Error::Conflict(
            "the metadata has not finished moving here from etcd: run the pool with both until it has".into(),
        )),
        _ => Ok(()),
    }
}

/// Reads from the origin, and the gate as it was no earlier.
async fn scan_with_gate(
    origin: &dyn Engine,
    scans: &[(Range<Key>, usize)],
) -> Result<(Vec<Vec<(Key, Value)>>, Option<Value>)> {
    let gate = (keys::MOVE_GATE.to_vec()..successor(keys::MOVE_GATE), 1);
    if scans.len() >= MAX_BATCH_WRITES {
        return Ok((origin.scan_many(scans).await?, origin.get(keys::MOVE_GATE).await?));
    }
    let mut found = origin.scan_many(&[scans, &[gate]].concat()).await?;
    let gate = found.pop().and_then(|mut entries| entries.pop());
    Ok((found, gate.map(|(_, value)| value)))
}

/// What the engine's watches share with it.
struct Engines {
    /// It is let go of once the metadata has moved.
    origin: Mutex<Option<Arc<dyn Engine>>>,
    destination: Option<Arc<dyn Engine>>,
    /// The gate when it was last seen open.
    open_gate: Mutex<Option<Value>>,
    moved: CancellationToken,
}

impl Engines {
    fn origin(&self) -> Option<Arc<dyn Engine>> {
        self.origin.lock().clone()
    }

    fn destination(&self) -> Result<&Arc<dyn Engine>> {
        self.destination.as_ref().ok_or_else(|| {
            unavailable("the metadata has moved to PostgreSQL, which this process has not been given")
        })
    }

    fn current(&self) -> Result<Arc<dyn Engine>> {
        self.origin().map_or_else(|| self.destination().cloned(), Ok)
    }

    /// Whether the origin had the metadata when its gate had this value. If not, the destination is used from now on.
    async fn was_at_origin(&self, gate: Option<&[u8]>) -> Result<bool> {
        let Some(Gate::Moved(attempt)) = decode(gate)? else { return Ok(true) };
        let destination = self.destination()?;
        loop {
            let stored = destination.get(keys::MOVE_MARKER).await?;
            // One with no marker has been emptied since, which a restore puts right.
            let Some(marker) = decode::<Marker>(stored.as_deref())?.filter(|marker| !marker.is_live) else {
                break;
            };
            if marker.complete != Some(attempt) {
                return Err(unavailable("this is not the PostgreSQL that the metadata has moved to"));
            }
            let mut batch = Batch::default();
            batch.guard(keys::MOVE_MARKER.to_vec(), stored);
            batch.put(keys::MOVE_MARKER.to_vec(), &Marker { is_live: true, ..marker });
            destination.commit(batch).await?;
        }
        if self.origin.lock().take().is_some() {
            tracing::info!("the metadata has moved to its new engine");
        }
        self.moved.cancel();
        Ok(false)
    }

    async fn is_still_at(&self, origin: &dyn Engine) -> Result<bool> {
        self.was_at_origin(origin.get(keys::MOVE_GATE).await?.as_deref()).await
    }

    /// Waits out a pause, and returns the open gate, or `None` if the metadata has moved.
    async fn pass_gate(&self, origin: &dyn Engine) -> Result<Option<Option<Value>>> {
        let mut first_seen = (None, Instant::now());
        loop {
            let gate = origin.get(keys::MOVE_GATE).await?;
            let Some(Gate::Paused(attempt)) = decode(gate.as_deref())? else {
                if !self.was_at_origin(gate.as_deref()).await? {
                    return Ok(None);
                }
                self.open_gate.lock().clone_from(&gate);
                return Ok(Some(gate));
            };
            if first_seen.0 != Some(attempt) {
                first_seen = (Some(attempt), Instant::now());
            }
            if first_seen.1.elapsed() > LONGEST_PAUSE {
                end_pause(origin, attempt, Gate::Reopened(attempt)).await?;
            }
            sleep(PAUSE_POLL).await;
        }
    }
}

/// Returns false if the pause has already ended.
async fn end_pause(origin: &dyn Engine, attempt: u64, next: Gate) -> Result<bool> {
    let mut batch = Batch::default();
    batch.guard(keys::MOVE_GATE.to_vec(), Some(record::stored(&Gate::Paused(attempt))));
    batch.put(keys::MOVE_GATE.to_vec(), &next);
    origin.commit(batch).await
}

pub struct Movable {
    engines: Arc<Engines>,
    leases: Leases,
}

impl Movable {
    /// With no destination, every request fails once the metadata has moved.
    pub fn new(origin: Arc<dyn Engine>, destination: Option<Arc<dyn Engine>>) -> Self {
        let engines = Engines {
            origin: Mutex::new(Some(origin)),
            destination,
            open_gate: Mutex::default(),
            moved: CancellationToken::new(),
        };
        Self { engines: Arc::new(engines), leases: Leases::default() }
    }

    /// The engine, if it is one of these and has been given a destination.
    pub fn with_destination(engine: &dyn Engine) -> Option<&Self> {
        (engine as &dyn Any).downcast_ref::<Self>().filter(|movable| movable.engines.destination.is_some())
    }

    pub fn has_moved(&self) -> bool {
        self.engines.moved.is_cancelled()
    }

    /// Returns `None` if the metadata has moved, and the batch has not been applied.
    async fn commit_at(&self, origin: &dyn Engine, batch: &Batch) -> Result<Option<bool>> {
        let mut gate = self.engines.open_gate.lock().clone();
        loop {
            let mut guarded = batch.clone();
            guarded.guard(keys::MOVE_GATE.to_vec(), gate.clone());
            if origin.commit(guarded).await? {
                self.leases.note_writes(batch);
                return Ok(Some(true));
            }
            match self.engines.pass_gate(origin).await? {
                None => return Ok(None),
                Some(now) if now == gate => return Ok(Some(false)),
                Some(now) => gate = now,
            }
        }
    }
}

#[async_trait]
impl Engine for Movable {
    async fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        Ok(self.get_many(&[key.to_vec()]).await?.pop().flatten())
    }

    async fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Value>>> {
        if self.engines.origin().is_none() {
            return self.engines.destination()?.get_many(keys).await;
        }
        let scans = Vec::from_iter(keys.iter().map(|key| (key.clone()..successor(key), 1)));
        let found = self.scan_many(&scans).await?;
        Ok(found.into_iter().map(|mut entries| entries.pop().map(|(_, value)| value)).collect())
    }

    async fn scan(&self, range: Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        Ok(self.scan_many(&[(range, limit)]).await?.pop().unwrap_or_default())
    }

    async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        if let Some(origin) = self.engines.origin() {
            let (found, gate) = scan_with_gate(&*origin, scans).await?;
            if self.engines.was_at_origin(gate.as_deref()).await? {
                return Ok(found);
            }
        }
        self.engines.destination()?.scan_many(scans).await
    }

    async fn commit(&self, mut batch: Batch) -> Result<bool> {
        if let Some(origin) = self.engines.origin()
            && let Some(applied) = self.commit_at(&*origin, &batch).await?
        {
            return Ok(applied);
        }
        let destination = self.engines.destination()?;
        if let Some(lease) = &mut batch.lease {
            let carried = self.leases.carry(&**destination, *lease).await?;
            *lease = carried.ok_or_else(|| unavailable("the lease has ended"))?;
        }
        destination.commit(batch).await
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let Some(origin) = self.engines.origin() else { return self.engines.destination()?.grant(ttl).await };
        let lease = origin.grant(ttl).await?;
        self.leases.note_grant(lease, ttl);
        Ok(lease)
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        if let Some(origin) = self.engines.origin() {
            let is_alive = origin.renew(lease).await?;
            if self.engines.pass_gate(&*origin).await?.is_some() {
                self.leases.note_renewal(lease, is_alive);
                return Ok(is_alive);
            }
        }
        let destination = self.engines.destination()?;
        match self.leases.carry(&**destination, lease).await? {
            Some(carried) => destination.renew(carried).await,
            None => Ok(false),
        }
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        if let Some(origin) = self.engines.origin() {
            origin.revoke(lease).await?;
            if self.engines.pass_gate(&*origin).await?.is_some() {
                self.leases.note_renewal(lease, false);
                return Ok(());
            }
        }
        let destination = self.engines.destination()?;
        match self.leases.carry(&**destination, lease).await? {
            Some(carried) => destination.revoke(carried).await,
            None => Ok(()),
        }
    }

    async fn export(&self, pages: mpsc::Sender<Vec<(Key, Value)>>) -> Result<()> {
        let origin = self.engines.origin();
        let engine = self.engines.current()?;
        let (sender, mut receiver) = mpsc::channel::<Vec<(Key, Value)>>(1);
        let relay = async move {
            while let Some(mut page) = receiver.recv().await {
                page.retain(|(key, _)| !keys::is_of_move(key));
                if !page.is_empty() {
                    pages.send(page).await.map_err(unavailable)?;
                }
            }
            Ok(())
        };
        tokio::try_join!(biased; engine.export(sender), relay)?;
        match origin {
            Some(origin) if !self.engines.is_still_at(&*origin).await? => {
                Err(unavailable("the metadata has moved meanwhile"))
            }
            _ => Ok(()),
        }
    }

    async fn position(&self) -> Result<Position> {
        if let Some(origin) = self.engines.origin() {
            let position = origin.position().await?;
            if self.engines.is_still_at(&*origin).await? {
                return Ok(position);
            }
        }
        self.engines.destination()?.position().await
    }

    async fn changes(&self, after: &Position) -> Result<Option<Changes>> {
        let origin = self.engines.origin();
        let mut changes = self.engines.current()?.changes(after).await?;
        if let Some(origin) = origin
            && !self.engines.is_still_at(&*origin).await?
        {
            return self.changes(after).await;
        }
        if let Some(changes) = &mut changes {
            changes.writes.retain(|key, _| !keys::is_of_move(key));
        }
        Ok(changes)
    }

    fn watch(&self) -> Box<dyn Watch> {
        let watch: Box<dyn Watch> = match (self.engines.origin(), &self.engines.destination) {
            (Some(origin), _) => origin.watch(),
            (None, Some(destination)) => return destination.watch(),
            (None, None) => unreachable!("the origin is let go of only for a destination"),
        };
        Box::new(OriginWatch { watch, engines: self.engines.clone() })
    }

    async fn maintain(&self) -> Result<()> {
        self.engines.current()?.maintain().await
    }

    fn nearly_full(&self) -> bool {
        self.engines.current().is_ok_and(|engine| engine.nearly_full())
    }
}

/// A watch that ends when the metadata moves.
struct OriginWatch {
    watch: Box<dyn Watch>,
    engines: Arc<Engines>,
}

#[async_trait]
impl Watch for OriginWatch {
    async fn changed(&mut self) {
        self.engines.moved.run_until_cancelled(self.watch.changed()).await;
    }

    async fn catch_up(&mut self) -> Result<Writes> {
        if let Some(origin) = self.engines.origin() {
            let writes = self.watch.catch_up().await?;
            if self.engines.is_still_at(&*origin).await? {
                return Ok(writes);
            }
        }
        Err(unavailable("the metadata has moved"))
    }
}
