//! Writing a volume's keys, so that its pinned eras read as before and its base stays hidden where it should.
//!
//! A batch is guarded on the volume's lineage. If a copy has been made meanwhile, it is worked out again for the new
//! era, so making a copy needs no pause in the source's writing.

use millrace_core::{blob::Blob, record};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Value, Writes};
use millrace_protocol::error::Result;

use super::{Chain, Layers, history, is_inherited, is_whiteout, read::Top, whiteout};
use crate::keys::{self, kind};

fn bytes_of(writes: &Writes) -> usize {
    writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum()
}

impl Layers {
    /// Commits a batch, and returns the era that its values were stamped with, or `None` if a guard failed. `known` has
    /// the present values of any of the keys that it writes.
    pub async fn commit(&self, batch: Batch, known: &Writes) -> Result<Option<u32>> {
        let mut chain = self.chain();
        loop {
            if self.commit_in(&chain, batch.clone(), known).await? {
                return Ok(Some(chain.own.lineage.era));
            }
            let earlier = std::mem::replace(&mut chain, self.reload().await?);
            if chain.own.value == earlier.own.value {
                return Ok(None);
            }
        }
    }

    async fn commit_in(&self, chain: &Chain, mut batch: Batch, known: &Writes) -> Result<bool> {
        batch.guard(keys::lineage(self.keys.volume), chain.own.value.clone());
        if chain.own.value.is_none() {
            return self.engine.commit(batch).await;
        }

        let mut kept = self.history_of(chain, &batch.writes, known).await?;
        self.hide_base(chain, &mut batch.writes).await?;
        for (_, value) in batch.writes.iter_mut().filter(|(key, _)| is_inherited(key)) {
            if let Some(value) = value {
                *value = record::stamped(value, chain.own.lineage.era)?;
            }
        }

        // History that is written before its value is replaced only repeats that value.
        let count = batch.writes.len() + kept.iter().map(Writes::len).sum::<usize>();
        let bytes = bytes_of(&batch.writes) + kept.iter().map(bytes_of).sum::<usize>();
        if count > MAX_BATCH_WRITES || bytes > MAX_BATCH_BYTES / 4 * 3 {
            while !kept.is_empty() {
                let mut early = Batch { guards: batch.guards.clone(), ..Batch::default() };
                let mut bytes = 0;
                while early.writes.len() < MAX_BATCH_WRITES / 2
                    && bytes < MAX_BATCH_BYTES / 2
                    && let Some(writes) = kept.pop()
                {
                    bytes += bytes_of(&writes);
                    early.writes.extend(writes);
                }
                if !self.engine.commit(early).await? {
                    return Ok(false);
                }
            }
        }
        batch.writes.extend(kept.into_iter().flatten());
        self.engine.commit(batch).await
    }

    /// For each value that the writes replace and that a pinned era has, the writes that keep it.
    async fn history_of(&self, chain: &Chain, writes: &Writes, known: &Writes) -> Result<Vec<Writes>> {
        let lineage = chain.own.lineage;
        let Some(last_pinned) = lineage.last_pinned else { return Ok(Vec::new()) };

        let mut old: Vec<(&Key, Option<Value>)> = Vec::new();
        let mut unknown = Vec::new();
        for key in writes.keys().filter(|key| is_inherited(key)) {
            // What reads as absent may be a whiteout, which a copy's copies need while it has a base.
            match known.get(key).filter(|value| value.is_some() || lineage.base.is_none()) {
                Some(value) => old.push((key, value.clone())),
                None => unknown.push(key.clone()),
            }
        }
        old.extend(unknown.iter().zip(self.get_stored(&unknown, Top::Own).await?));

        let mut kept = Vec::new();
        for (key, value) in old {
            let Some(value) = value else { continue };
            // A damaged value is kept too, and so stays an error to the copies.
            if record::stamp_of(&value).is_ok_and(|stamp| stamp > last_pinned) {
                continue;
            }
            let mut writes = Writes::new();
            if keys::namespace_kind(key) == Some(kind::BLOB) && !is_whiteout(&value) {
                let blob: Blob = record::decode(&value)?;
                writes.insert(
                    self.keys.remembered(keys::BORROWED, blob.id, lineage.era),
                    Some(record::stored(&blob)),
                );
            }
            writes.insert(history::key(self.keys, key, lineage.era), Some(value));
            kept.push(writes);
        }
        Ok(kept)
    }

    /// Turns the deletions of keys that the base has into whiteouts.
    async fn hide_base(&self, chain: &Chain, writes: &mut Writes) -> Result<()> {
        if chain.bases.is_empty() {
            return Ok(());
        }
        let deleted = writes.iter().filter(|(key, value)| value.is_none() && is_inherited(key));
        let deleted: Vec<Key> = deleted.map(|(key, _)| key.clone()).collect();
        let inherited = self.get_stored(&deleted, Top::Base).await?;
        for (key, value) in deleted.into_iter().zip(inherited) {
            if value.is_some() {
                writes.insert(key, Some(whiteout()));
            }
        }
        Ok(())
    }
}
