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

    fn page(&self, scope: Scope, from: &[u8], has_map: bool) -> (Extent, Vec<Entry>) {
        let mut entries = Vec::new();
        let mut bytes = 0;
        for (key, value) in self.picture.entries_in(scope, from, has_map) {
            if bytes > PAGE_BYTES {
                return (Extent::Page { next: Some(key.into()), has_map }, entries);
            }
            let entry = entry(scope, key, Some(value));
            if entry.1.is_some() {
                bytes += bytes_of(&entry);
                entries.push(entry);
            }
        }
        (Extent::Page { next: None, has_map }, entries)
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
        let (after, wait, map) = match question {
            Question::From { key, has_map } => {
                return self.news(scope, |state| state.page(scope, &key, has_map));
            }
            Question::Since { after, wait, map } => (after, wait, map),
        };
        let after = after.filter(|after| after.source == self.id);

        // One who comes from another server must not be taken back in time.
        match after.filter(|_| wait == Wait::ForChange) {
            Some(after) => self.await_change(scope, after.serial).await,
            None => self.make_current().await?,
        }
        self.news(scope, |state| match after.and_then(|after| state.changes(scope, after.serial)) {
            Some(entries) => (Extent::Changes, entries),
            None => state.page(scope, &[], map.is_none() || map != state.picture.sound_head()),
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

#[cfg(test)]
mod tests {
    use millrace_admin::following::{NewsSource, fetch};
    use millrace_core::{
        ids::{GroupId, PoolId},
        pool_map::{Group, PoolMap},
    };
    use millrace_protocol::picture::{Head, Picture, Update, digest};

    use super::*;

    impl NewsSource for Mirror {
        async fn ask(&self, question: Question) -> Result<News> {
            let meet_demand = async {
                tokio::task::yield_now().await;
                for demand in self.demands.lock().drain(..) {
                    demand.send(Ok(())).unwrap();
                }
            };
            tokio::join!(biased; self.answer(Scope::StorageNode, question), meet_demand).0
        }
    }

    /// A map of one group, and enough other keys for several pages.
    fn entries(pool: PoolId, generation: u32) -> Vec<(Key, Value)> {
        let protection = "1+0".parse().unwrap();
        let group = Group { id: GroupId(0), protection, targets: vec![], generation, moves: vec![] };
        let group = record::stored(&group);
        let head = record::stored(&Head::of(&PoolMap::new(pool), digest(&group)));
        let filler = (0..4).map(|number| (keys::with(keys::OWNERS, number), vec![0; PAGE_BYTES]));
        filler.chain([(keys::group(GroupId(0)), group), (keys::POOL.to_vec(), head)]).collect()
    }

    #[tokio::test]
    async fn a_follower_from_another_server_is_sent_the_map_only_if_its_own_differs() {
        let pool = PoolId::generate();
        let mirror = Mirror::default();
        let writes = entries(pool, 1).into_iter().map(|(key, value)| (key, Some(value))).collect();
        mirror.apply(Update { is_whole: true, writes, ..Update::default() });

        for generation in [0, 1] {
            let gone = (keys::MANAGER.to_vec(), vec![1]);
            let mut picture = Picture::of(entries(pool, generation).into_iter().skip(1).chain([gone]), false);
            let (update, _) = fetch(&mirror, None, picture.sound_head(), Wait::UntilCurrent).await.unwrap();
            assert_eq!(update.writes.contains_key(&keys::group(GroupId(0))), generation == 0);
            picture.apply(update);
            assert!(picture.entries_in(Scope::StorageNode, &[], true).eq(entries(pool, 1)));
        }
    }
}
