//! One attempt to move the metadata. It may be dropped at any point, and several at once do no harm.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use millrace_core::record;
use millrace_protocol::{
    error::{Error, Result},
    lease::Lease,
};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{Gate, LONGEST_PAUSE, Marker, Movable, end_pause};
use crate::{
    Batch, Engine, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Position, Value, Writes, decode, in_pages, keys,
    successor, unavailable,
};

/// The pool is paused only once a round of catching up has taken less than this.
const QUICK_ROUND: Duration = Duration::from_secs(1);
const MOST_ROUNDS: usize = 30;
const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
const PAGE: usize = 1024;

/// How far an attempt has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Copied(u64),
    Compared(u64),
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Copy,
    Compare,
}

/// The origin's changes that the destination has yet to be given.
struct Backlog {
    writes: Writes,
    until: Position,
}

struct Attempt<'a> {
    origin: &'a dyn Engine,
    destination: &'a dyn Engine,
    marker: Marker,
    backlog: Mutex<Backlog>,
}

fn is_copied(key: &[u8]) -> bool {
    !keys::is_of_move(key) && !keys::LEASED.iter().any(|(prefix, _)| key.starts_with(prefix))
}

async fn entries(engine: &dyn Engine, range: Range<Key>) -> Result<Writes> {
    let found = in_pages(range, |range, limit| engine.scan(range, limit)).await?;
    Ok(found.into_iter().map(|(key, value)| (key, Some(value))).collect())
}

async fn vacant_marker(destination: &dyn Engine) -> Result<Option<Value>> {
    let is_empty = destination.scan(keys::all_but_move(), 1).await?.is_empty();
    let marker = destination.get(keys::MOVE_MARKER).await?;
    if decode::<Marker>(marker.as_deref())?.map_or(is_empty, |marker| !marker.is_live) {
        return Ok(marker);
    }
    Err(Error::Conflict(
        "PostgreSQL already has a pool's metadata in this schema: use another database, or drop the schema \
         if that pool is gone for good"
            .into(),
    ))
}

impl Movable {
    /// Fails unless the destination answers, and has nothing but what a move has put there. Returns its marker.
    pub async fn check_destination(&self) -> Result<Option<Value>> {
        let destination = self.engines.destination()?;
        let checked = vacant_marker(&**destination).await;
        if checked.is_err() && !self.has_moved() {
            destination.start_afresh();
        }
        checked
    }

    /// Moves the metadata, and returns for how long writes were paused.
    pub async fn move_over(&self, report: impl Fn(Progress)) -> Result<Duration> {
        let Some(origin) = self.engines.origin() else { return Ok(Duration::ZERO) };
        let Some(gate) = self.engines.pass_gate(&*origin).await? else { return Ok(Duration::ZERO) };
        let destination = self.engines.destination()?;

        let stored = self.check_destination().await?;
        // That attempt may be about to decide, and this one then changes nothing.
        let complete = decode::<Marker>(stored.as_deref())?.and_then(|marker| marker.complete);
        let marker = Marker { attempt: fastrand::u64(..), complete, is_live: false };
        let mut claim = Batch::default();
        claim.guard(keys::MOVE_MARKER.to_vec(), stored).put(keys::MOVE_MARKER.to_vec(), &marker);
        if !destination.commit(claim).await? {
            return Err(superseded());
        }

        let backlog = Mutex::new(Backlog { writes: Writes::new(), until: origin.position().await? });
        let attempt = Attempt { origin: &*origin, destination: &**destination, marker, backlog };
        attempt.pass(Pass::Copy, |count| report(Progress::Copied(count))).await?;
        attempt.catch_up().await?;
        attempt.pass(Pass::Compare, |count| report(Progress::Compared(count))).await?;
        attempt.come_close().await?;

        let paused = Instant::now();
        if let Err(error) = attempt.pause_and_decide(gate).await {
            end_pause(&*origin, marker.attempt, Gate::Reopened(marker.attempt)).await?;
            return Err(error);
        }
        self.engines.is_still_at(&*origin).await?;
        Ok(paused.elapsed())
    }
}

fn superseded() -> Error {
    unavailable("another server is moving the metadata")
}

impl Attempt<'_> {
    async fn commit(&self, mut batch: Batch) -> Result<()> {
        batch.guard(keys::MOVE_MARKER.to_vec(), Some(record::stored(&self.marker)));
        if self.destination.commit(batch).await? { Ok(()) } else { Err(superseded()) }
    }

    async fn write(&self, writes: &Writes, lease: Option<Lease>) -> Result<()> {
        let mut batch = Batch { lease, ..Batch::default() };
        let mut bytes = 0;
        for (key, value) in writes {
            let size = key.len() + value.as_ref().map_or(0, Vec::len);
            if batch.writes.len() == MAX_BATCH_WRITES / 2 || bytes + size > MAX_BATCH_BYTES / 2 {
                self.commit(std::mem::replace(&mut batch, Batch { lease, ..Batch::default() })).await?;
                bytes = 0;
            }
            bytes += size;
            batch.writes.insert(key.clone(), value.clone());
        }
        if batch.writes.is_empty() { Ok(()) } else { self.commit(batch).await }
    }

    /// Adds the origin's latest changes to the backlog.
    async fn follow(&self) -> Result<()> {
        let after = self.backlog.lock().until.clone();
        let changes = self.origin.changes(&after).await?;
        let changes = changes.ok_or_else(|| unavailable("the copy fell too far behind"))?;
        let mut backlog = self.backlog.lock();
        backlog.writes.extend(changes.writes.into_iter().filter(|(key, _)| is_copied(key)));
        backlog.until = changes.until;
        Ok(())
    }

    /// Writes the backlog, and reads it back.
    async fn catch_up(&self) -> Result<()> {
        self.follow().await?;
        let writes = std::mem::take(&mut self.backlog.lock().writes);
        self.write(&writes, None).await?;
        for some in Vec::from_iter(writes).chunks(PAGE) {
            let (keys, written): (Vec<_>, Vec<_>) = some.iter().cloned().unzip();
            if self.destination.get_many(&keys).await? != written {
                return Err(Error::Damaged("PostgreSQL does not give back what was written to it".into()));
            }
        }
        Ok(())
    }

    async fn come_close(&self) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            let began = Instant::now();
            self.catch_up().await?;
            if began.elapsed() < QUICK_ROUND {
                return Ok(());
            }
        }
        Err(unavailable("PostgreSQL does not keep up with the pool's changes"))
    }

    /// Goes through every key of both engines. A copy writes those that differ. A comparison fails if any differs that
    /// has not changed meanwhile.
    async fn pass(&self, pass: Pass, report: impl Fn(u64)) -> Result<()> {
        let mut differing = BTreeSet::new();
        let (sender, mut pages) = mpsc::channel::<Vec<(Key, Value)>>(2);
        let walk = async {
            let mut rest = keys::all_but_move();
            let mut count = 0;
            while let Some(mut page) = pages.recv().await {
                page.retain(|(key, _)| is_copied(key));
                let Some(end) = page.last().map(|(last, _)| successor(last)) else { continue };
                count += page.len() as u64;
                let writes =
                    self.differences(std::mem::replace(&mut rest.start, end.clone())..end, page).await?;
                match pass {
                    Pass::Copy => self.write(&writes, None).await?,
                    Pass::Compare => differing.extend(writes.into_keys()),
                }
                report(count);
            }
            Ok(rest)
        };
        let keep_following = async {
            loop {
                sleep(FOLLOW_INTERVAL).await;
                if let Err(error) = self.follow().await {
                    return error;
                }
            }
        };
        let ((), rest) = tokio::select! {
            biased;
            walked = async { tokio::try_join!(biased; self.origin.export(sender), walk) } => walked?,
            error = keep_following => return Err(error),
        };

        let strays = self.differences(rest, Vec::new()).await?;
        if pass == Pass::Copy {
            return self.write(&strays, None).await;
        }
        differing.extend(strays.into_keys());
        self.follow().await?;
        let backlog = self.backlog.lock();
        match differing.iter().find(|key| !backlog.writes.contains_key(*key)) {
            Some(key) => Err(Error::Damaged(format!("the copy differs at the key {}", key.escape_ascii()))),
            None => Ok(()),
        }
    }

    /// The writes after which a range of the destination would have just these entries.
    async fn differences(&self, range: Range<Key>, wanted: Vec<(Key, Value)>) -> Result<Writes> {
        let mut found = entries(self.destination, range).await?;
        let mut writes = Writes::new();
        for (key, value) in wanted {
            if found.remove(&key).flatten().as_ref() != Some(&value) {
                writes.insert(key, Some(value));
            }
        }
        writes.extend(found.into_keys().filter(|key| is_copied(key)).map(|key| (key, None)));
        Ok(writes)
    }

    async fn pause_and_decide(&self, open_gate: Option<Value>) -> Result<()> {
        let attempt = self.marker.attempt;
        let mut pause = Batch::default();
        pause
            .guard(keys::MOVE_GATE.to_vec(), open_gate)
            .put(keys::MOVE_GATE.to_vec(), &Gate::Paused(attempt));
        if !self.origin.commit(pause).await? {
            return Err(superseded());
        }

        let finish = async {
            let leased = keys::LEASED.map(|(prefix, ttl)| self.copy_leased(keys::under(prefix), ttl));
            tokio::try_join!(biased; self.catch_up(), futures::future::try_join_all(leased))?;
            let mut batch = Batch::default();
            batch.put(keys::MOVE_MARKER.to_vec(), &Marker { complete: Some(attempt), ..self.marker });
            self.commit(batch).await
        };
        let too_slow = || unavailable("the last changes took too long to copy");
        tokio::time::timeout(LONGEST_PAUSE, finish).await.map_err(|_| too_slow())??;
        if end_pause(self.origin, attempt, Gate::Moved(attempt)).await? { Ok(()) } else { Err(too_slow()) }
    }

    async fn copy_leased(&self, range: Range<Key>, ttl: Duration) -> Result<()> {
        let earlier = entries(self.destination, range.clone()).await?;
        let mut writes: Writes = earlier.into_keys().map(|key| (key, None)).collect();
        writes.extend(entries(self.origin, range).await?);
        if writes.is_empty() {
            return Ok(());
        }
        self.write(&writes, Some(self.destination.grant(ttl).await?)).await
    }
}
