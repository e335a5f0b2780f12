//! Answering those who follow this mirror.

use std::{collections::BTreeSet, time::Duration};

use millrace_core::record;
use millrace_engine::{Key, Value};
use millrace_protocol::{
    error::{Error, Result},
    picture::{Cursor, Extent, News, Question, Scope, Wait},
    volume::Volume,
};
use serde_bytes::ByteBuf;
use tokio::time::{Instant, timeout_at};

use super::{Mirror, State, Upstream};
use crate::keys;

/// How long a question waits for a change. It is well within a client's timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// About the most that one answer holds.
const PAGE_BYTES: usize = 2 << 20;

type Entry = (ByteBuf, Option<ByteBuf>);

/// An entry as a scope has it. A volume that is no Dataset is absent from that scope.
fn entry(scope: Scope, key: Key, value: Option<Value>) -> Entry {
    let is_shown = |value: &Value| {
        let is_other = |volume: Volume| !volume.spec.is_dataset || !volume.exists();
        scope != Scope::Datasets
            || !key.starts_with(keys::VOLUMES)
            || !record::decode(value).is_ok_and(is_other)
    };
    let value = value.filter(is_shown).map(ByteBuf::from);
    (key.into(), value)
}

fn bytes_of((key, value): &Entry) -> usize {
    key.len() + value.as_ref().map_or(0, |value| value.len())
}

impl State {
    /// What has changed since a serial, or `None` if that is forgotten or is too much for one answer.
    fn changes(&self, scope: Scope, serial: u64) -> Option<Vec<Entry>> {
        if !(self.floor..=self.serial).contains(&serial) {
            return None;
        }
        let later = self.log.iter().rev().take_while(|(changed, _)| *changed > serial);
        let keys: BTreeSet<&Key> = later.map(|(_, key)| key).filter(|key| scope.has(key)).collect();
        let entries: Vec<Entry> =
            keys.into_iter().map(|key| entry(scope, key.clone(), self.picture.get(key))).collect();
        (entries.iter().map(bytes_of).sum::<usize>() <= PAGE_BYTES).then_some(entries)
    }

    fn page(&self, scope: Scope, from: &[u8]) -> (Extent, Vec<Entry>) {
        let mut entries = Vec::new();
        let mut bytes = 0;
        for (key, value) in self.picture.entries_in(scope, from) {
            if bytes > PAGE_BYTES {
                return (Extent::Page { next: Some(key.into()) }, entries);
            }
            let entry = entry(scope, key, Some(value));
            if entry.1.is_some() {
                bytes += bytes_of(&entry);
                entries.push(entry);
            }
        }
        (Extent::Page { next: None }, entries)
    }

    /// Only a root has the client nodes' reports. Only a root leads storage nodes, so that none follow each other in a
    /// circle.
    fn check_serves(&self, scope: Scope) -> Result<()> {
        match (scope, self.upstream) {
            (Scope::Caches | Scope::StorageNode, Some(Upstream::Root(root))) => Err(Error::NotOwner(root)),
            _ => Ok(()),
        }
    }
}

impl Mirror {
    pub(crate) async fn answer(&self, scope: Scope, question: Question) -> Result<News> {
        self.state.lock().check_serves(scope)?;
        let (after, wait) = match question {
            Question::From(key) => return self.news(scope, |state| state.page(scope, &key)),
            Question::Since(after, wait) => (after.filter(|after| after.source == self.id), wait),
        };

        // One who comes from another server must not be taken back in time.
        match after.filter(|_| wait == Wait::ForChange) {
            Some(after) => self.await_change(scope, after.serial).await,
            None => self.make_current().await?,
        }
        self.news(scope, |state| match after.and_then(|after| state.changes(scope, after.serial)) {
            Some(entries) => (Extent::Changes, entries),
            None => state.page(scope, &[]),
        })
    }

    async fn await_change(&self, scope: Scope, mut serial: u64) {
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            let change = self.changes.notified();
            {
                let state = self.state.lock();
                let mut later = state.log.iter().rev().take_while(|(changed, _)| *changed > serial);
                if serial < state.floor || later.any(|(_, key)| scope.has(key)) {
                    return;
                }
                serial = state.serial;
            }
            if timeout_at(deadline, change).await.is_err() {
                return;
            }
        }
    }

    fn news(&self, scope: Scope, select: impl FnOnce(&State) -> (Extent, Vec<Entry>)) -> Result<News> {
        let state = self.state.lock();
        state.check_in_touch()?;
        state.check_serves(scope)?;
        let (extent, entries) = select(&state);
        let cursor = Cursor { source: self.id, serial: state.serial };
        Ok(News { cursor, extent, entries, is_metadata_full: state.picture.is_metadata_full() })
    }
}
