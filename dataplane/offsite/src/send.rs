//! Making a backup.
//!
//! A *run* builds on a *parent*: the newest backup, or a later run that was cut short. It visits the nodes that may
//! differ from the parent's, and through each new name the nodes that are new. It saves its head in `running/` every
//! so often, so that the next run can take it as its parent.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_core::clock::unix_seconds;

use crate::{
    crypto::random,
    difference::{Missing, Wanted},
    head::{Head, Provenance, Summary, Totals},
    naming::name_for,
    packs::PackWriter,
    repository::{BACKUPS, Damaged, Opened, RUNNING, Repository},
    rows::{Key, NodeId, Part, ROOT, Row},
    source::{RolledBack, Source},
    table::{self, Changes, Table},
};

const NODES_PER_ROUND: usize = 512;
const NODES_IN_FLIGHT: usize = 32;
const READS_IN_FLIGHT: usize = 16;
/// A run saves its head before it has more rows than this in memory.
const MAX_UNSAVED_ROWS: usize = 200_000;
/// After a slow save, the next waits this many times as long as it took.
const SAVE_BACKOFF: u32 = 10;

#[derive(Clone, Copy)]
pub struct Sending {
    /// How long Object Lock is to keep the backup.
    pub lock_for: Option<Duration>,
    /// How often to save what has been sent, so that a run which is cut short loses only so much.
    pub save_interval: Duration,
}

/// What a run builds on.
struct Parent {
    key: String,
    backup: Opened,
}

impl Parent {
    fn is_whole(&self) -> bool {
        self.key.starts_with(BACKUPS)
    }
}

fn is_parents_fault(error: &anyhow::Error) -> bool {
    error.is::<Damaged>() || error.is::<RolledBack>()
}

/// Backs a source up. If the parent cannot be built on, everything is sent again.
pub async fn send(repository: &Repository, source: &impl Source, sending: Sending) -> Result<Summary> {
    let parent = find_parent(repository, &source.provenance()).await?;
    let has_parent = parent.is_some();
    match Run::carry_out(repository, source, sending, parent).await {
        Err(error) if has_parent && is_parents_fault(&error) => {
            tracing::warn!("sending everything again: {error:#}");
            Run::carry_out(repository, source, sending, None).await
        }
        outcome => outcome,
    }
}

/// The newest head that is of the same pool. It fails if the key is not that of the bucket's backups.
async fn find_parent(repository: &Repository, own: &Provenance) -> Result<Option<Parent>> {
    let mut keys =
        Vec::from_iter(repository.names(RUNNING).await?.iter().map(|run| format!("{RUNNING}{run}")));
    keys.extend(repository.names(BACKUPS).await?.iter().rev().map(|name| format!("{BACKUPS}{name}")));

    let mut found = Vec::new();
    for key in keys {
        match repository.read_head(&key).await {
            Err(error) if error.is::<Damaged>() => tracing::warn!("{error:#}"),
            read => found.push(Parent { backup: read?, key }),
        }
        if found.last().is_some_and(Parent::is_whole) {
            break;
        }
    }
    // A run that has sent nothing is only a copy of its own parent.
    found.retain(|parent| {
        let head = &parent.backup.head;
        head.provenance.pool.uuid == own.pool.uuid && (parent.is_whole() || head.totals.sent_bytes > 0)
    });
    Ok(found.into_iter().max_by_key(|parent| parent.backup.head.written_s))
}

struct Run<'a, S> {
    source: &'a S,
    sending: Sending,
    /// That of its head in `running/`.
    key: String,
    /// As it would be if the run ended now, but for the packs and the unsaved rows.
    head: Head,
    packs: PackWriter,
    unsaved: Changes,
    save_at: Instant,
}

impl<'a, S: Source> Run<'a, S> {
    async fn carry_out(
        repository: &Repository,
        source: &'a S,
        sending: Sending,
        parent: Option<Parent>,
    ) -> Result<Summary> {
        let base =
            parent.as_ref().map_or_else(|| Self::nothing(repository, source), |parent| parent.backup.clone());
        let id = u64::from_be_bytes(random());
        let totals = Totals { sent_bytes: 0, ..base.head.totals };
        let lock_s = sending.lock_for.map(|time| time.as_secs());
        let mut run = Self {
            source,
            sending,
            key: format!("{RUNNING}{id:016x}"),
            head: Head {
                provenance: source.provenance(),
                locked_until_s: 0,
                totals,
                ..Head::clone(&base.head)
            },
            packs: PackWriter::new(
                repository.clone(),
                base.master.clone(),
                id,
                base.head.packs.clone(),
                lock_s,
            ),
            unsaved: Changes::new(),
            save_at: Instant::now() + sending.save_interval,
        };

        run.write_own_head().await?;
        let outcome = run.build_on(parent.as_ref(), Table::new(base)).await;
        // What has been built on a bad parent is of no use to the next run.
        if outcome.as_ref().err().is_none_or(is_parents_fault) {
            repository.vault.delete(&run.key).await?;
        }
        outcome
    }

    /// The parent of a first backup.
    fn nothing(repository: &Repository, source: &S) -> Opened {
        let head = Head {
            provenance: source.provenance(),
            written_s: 0,
            locked_until_s: 0,
            totals: Totals::default(),
            segments: Vec::new(),
            packs: Default::default(),
        };
        Opened { repository: repository.clone(), master: repository.master(random()), head: Arc::new(head) }
    }

    async fn build_on(&mut self, parent: Option<&Parent>, earlier: Table) -> Result<Summary> {
        let mut changed = None;
        if let Some(parent) = parent {
            // A prune that has not seen this run's head has seen the parent's, if that is still there.
            self.packs.repository.read_head(&parent.key).await?;
            self.packs.check().await?;
            if parent.is_whole() {
                changed = self.source.changed_since(&parent.backup.head.provenance).await?;
            }
        }

        let follows_every_name = changed.is_none();
        let mut waiting = BTreeSet::from_iter(changed.into_iter().flatten());
        if follows_every_name {
            waiting.insert(ROOT);
            earlier.scan(|key, _| _ = waiting.insert(key.node)).await?;
        }
        let mut seen: HashSet<NodeId> = waiting.iter().copied().collect();
        while !waiting.is_empty() {
            let round = Vec::from_iter(std::iter::from_fn(|| waiting.pop_first()).take(NODES_PER_ROUND));
            let named = self.visit(&earlier, round, follows_every_name).await?;
            waiting.extend(named.into_iter().filter(|node| seen.insert(*node)));
        }
        self.publish().await
    }

    /// Brings the rows of some nodes up to date, and returns the nodes that their new names, or all of them, lead to.
    async fn visit(
        &mut self,
        earlier: &Table,
        nodes: Vec<NodeId>,
        follows_every_name: bool,
    ) -> Result<Vec<NodeId>> {
        let source = self.source;
        let look = async |node| {
            let (now, before) = tokio::try_join!(source.describe(node), earlier.rows_of(node))?;
            anyhow::Ok((node, Wanted::of(now, &before), before))
        };
        let mut named = Vec::new();
        let mut missing = Vec::new();
        let mut looked = stream::iter(nodes).map(look).buffered(NODES_IN_FLIGHT);
        while let Some((node, wanted, mut before)) = looked.try_next().await? {
            for (part, row) in wanted.rows {
                let old = before.remove(&part);
                let is_new = old.as_ref() != Some(&row);
                if let Row::Name(child) = row
                    && (is_new || follows_every_name)
                {
                    named.push(child);
                }
                if is_new {
                    self.replace(Key { node, part }, old, Some(row));
                }
            }
            for (part, old) in before {
                self.replace(Key { node, part }, Some(old), None);
            }
            missing.extend(wanted.missing.into_iter().map(|range| (node, range)));
        }

        let read = async |(node, Missing { offset, len, origin, place, skipped })| {
            anyhow::Ok((
                Key { node, part: Part::Range(offset) },
                origin,
                source.read(place, skipped, len).await?,
            ))
        };
        let mut reads = stream::iter(missing).map(read).buffered(READS_IN_FLIGHT);
        while let Some((key, origin, parts)) = reads.try_next().await? {
            let span = self.packs.append(&parts).await?;
            self.replace(key, None, Some(Row::Range(origin, span)));
            self.save_if_due().await?;
        }
        self.save_if_due().await?;
        Ok(named)
    }

    fn replace(&mut self, key: Key, old: Option<Row>, new: Option<Row>) {
        let totals = &mut self.head.totals;
        if key.part == Part::Inode {
            totals.inodes = totals.inodes + u64::from(new.is_some()) - u64::from(old.is_some());
        }
        if let Some(span) = old.and_then(|row| row.span()) {
            self.packs.release(span);
            totals.bytes -= u64::from(span.len);
        }
        if let Some(span) = new.as_ref().and_then(Row::span) {
            self.packs.retain(span);
            totals.bytes += u64::from(span.len);
        }
        self.unsaved.insert(key, new);
    }

    async fn store_rows(&mut self) -> Result<()> {
        table::extend(&mut self.head.segments, &mut self.packs, std::mem::take(&mut self.unsaved)).await?;
        self.head.packs = self.packs.packs.clone();
        self.head.totals.sent_bytes = self.packs.sent_bytes;
        let is_known = self.packs.repository.names(RUNNING).await?.iter().any(|run| self.key.ends_with(run));
        ensure!(
            is_known,
            "a prune has given this backup up, since it had made no progress for a day: run it again"
        );
        Ok(())
    }

    /// The head keeps the parent's packs that it no longer uses, since the run still reads the parent's table.
    async fn write_own_head(&mut self) -> Result<()> {
        // The next run builds on the head that was written last.
        self.head.written_s = unix_seconds().max(self.head.written_s + 1);
        self.packs.repository.write_head(&self.key, &self.packs.master, &self.head).await
    }

    async fn save_if_due(&mut self) -> Result<()> {
        let began = Instant::now();
        if began >= self.save_at || self.unsaved.len() >= MAX_UNSAVED_ROWS {
            self.store_rows().await?;
            self.write_own_head().await?;
            self.save_at = Instant::now() + self.sending.save_interval.max(SAVE_BACKOFF * began.elapsed());
        }
        Ok(())
    }

    async fn publish(&mut self) -> Result<Summary> {
        self.store_rows().await?;
        self.packs.check().await?;
        self.head.packs = self.packs.packs.clone();
        self.head.packs.retain(|_, pack| pack.used_bytes > 0);
        if let Some(lock_for) = self.sending.lock_for {
            self.head.locked_until_s = unix_seconds() + lock_for.as_secs();
            self.extend_locks().await?;
        }

        let repository = &self.packs.repository;
        let others = repository.names(BACKUPS).await?;
        let name = name_for(self.head.provenance.time_s, &self.key[RUNNING.len()..], &others)?;
        self.head.written_s = unix_seconds().max(self.head.written_s + 1);
        repository.write_head(&format!("{BACKUPS}{name}"), &self.packs.master, &self.head).await?;
        Ok(self.head.summary(&name))
    }

    /// Locks, for longer, the packs whose lock would end before the backup's.
    async fn extend_locks(&mut self) -> Result<()> {
        let until_s = self.packs.lock_end_s().unwrap_or_default();
        let vault = &self.packs.repository.vault;
        let due =
            self.head.packs.iter_mut().filter(|(_, pack)| pack.locked_until_s < self.head.locked_until_s);
        stream::iter(due.map(Ok))
            .try_for_each_concurrent(NODES_IN_FLIGHT, async |(id, pack)| {
                let locked = vault.lock(&id.key(), until_s).await;
                pack.locked_until_s = until_s;
                locked.with_context(|| format!("cannot lock {}", vault.url_of(&id.key())))
            })
            .await
    }
}
