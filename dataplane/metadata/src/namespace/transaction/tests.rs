//! A transaction against a plain map for each of its layers.

use fastrand::Rng;
use millrace_core::ids::{BlobId, InodeId, VolumeId, WriterId};
use millrace_engine::embedded::Embedded;

use super::*;

type Plain = BTreeMap<Key, u64>;

/// A transaction, and a plain map for each of its layers.
struct Model {
    store: Transaction,
    keys: keys::NamespaceKeys,
    random: Rng,
    committed: Plain,
    kept: Plain,
    current: Plain,
    last_inode: u64,
}

impl Model {
    fn any_key(&mut self) -> Key {
        let inode = InodeId(self.random.u64(..=self.last_inode));
        let writer = WriterId(self.random.u64(..2));
        let blob =
            BlobId { volume: self.keys.volume, incarnation: 1, writer, serial: 9 * self.random.u64(..9) };
        match self.random.u8(..5) {
            0 => self.keys.blob(blob),
            1 => keys::with(&self.keys.references(blob), self.random.u64(..2)),
            2 => self.keys.inode(inode),
            // Enough to cut a block or a scan short.
            3 => keys::with(&self.keys.extents(InodeId(1)), self.random.u64(..400)),
            _ => self.keys.entry(inode, &[self.random.u8(..3)]),
        }
    }

    /// Makes one read, which must be right. With no operation in hand, it must also be right of the committed keys
    /// unless it is said to have read the batch.
    async fn read(&mut self) {
        let key = self.any_key();
        self.store.has_read_batch = false;
        let mut range = key.clone()..self.any_key().max(key.clone());
        let limit = self.random.usize(1..60);
        let found = match self.random.u8(..8) {
            0 => {
                let wanted = vec![key, self.any_key(), self.any_key()];
                let expected = Vec::from_iter(wanted.iter().map(|key| self.current.get(key).copied()));
                return assert_eq!(self.store.get_many(wanted).await.unwrap(), expected);
            }
            1 => self.store.scan_afresh(range.clone(), limit).await.unwrap(),
            2..5 => self.store.scan(range.clone(), limit).await.unwrap(),
            _ => {
                range.end = successor(&key);
                Vec::from_iter(self.store.get(&key).await.unwrap().map(|value| (key, value)))
            }
        };
        let expected = |plain: &Plain| -> Vec<(Key, u64)> {
            plain.range(range.clone()).take(limit).map(|(key, value)| (key.clone(), *value)).collect()
        };
        assert_eq!(found, expected(&self.current));
        if self.store.operation.is_empty() && !self.store.has_read_batch {
            assert_eq!(found, expected(&self.committed));
        }
    }

    async fn operate(&mut self) {
        if self.random.u8(..4) == 0 {
            self.last_inode += 1;
            self.store.note_unused(&self.keys.of(InodeId(self.last_inode)));
        }
        for _ in 0..self.random.usize(..12) {
            let key = self.any_key();
            if self.random.u8(..3) == 0 {
                self.store.delete(key.clone());
                self.current.remove(&key);
            } else {
                // Few values, so that some writes change nothing.
                let value = self.random.u64(..3);
                self.store.put(key.clone(), &value);
                self.current.insert(key, value);
            }
            self.read().await;
        }
        if self.random.u8(..4) == 0 {
            self.store.roll_back();
            self.current = self.kept.clone();
        } else {
            self.store.keep().await.unwrap();
            self.kept = self.current.clone();
        }
    }

    /// Commits, with reads both before and after the engine has applied the batch.
    async fn commit(&mut self) {
        let sending = self.store.send();
        self.read().await;
        let outcome = sending.await;
        for _ in 0..4 {
            self.read().await;
        }
        self.store.finish(outcome).unwrap();
        self.committed = self.kept.clone();
    }
}

#[tokio::test]
async fn a_transaction_reads_as_a_plain_map_however_little_it_may_know() {
    let folder = tempfile::tempdir().unwrap();
    let engine: Arc<dyn Engine> = Arc::new(Embedded::open(&folder.path().join("db")).unwrap());
    for (seed, known_bytes) in (1..=8).zip([0, 3000, 30_000, KNOWN_BYTES].into_iter().cycle()) {
        let keys = keys::namespace(VolumeId(seed));
        let fence = Fence { key: keys::owner(keys.volume, 0), value: record::stored(&seed) };
        let mut batch = Batch::default();
        batch.put(fence.key.clone(), &seed);
        engine.commit(batch).await.unwrap();

        let sequence = Sequence { key: keys::with(b"sequence", seed), committed: None };
        let mut model = Model {
            store: Transaction::new(
                engine.clone(),
                Layers::open(engine.clone(), keys.volume).await.unwrap(),
                fence,
                sequence,
                Territory::default(),
            ),
            keys,
            random: Rng::with_seed(seed),
            committed: Plain::new(),
            kept: Plain::new(),
            current: Plain::new(),
            last_inode: 1,
        };
        for round in 0..40 {
            if round % 10 == 0 {
                model.store.known = Known::new(known_bytes);
            }
            for _ in 0..5 {
                model.operate().await;
                model.read().await;
            }
            model.commit().await;
        }
        let stored = engine.records::<u64>(keys::under(&keys.all()), 10_000).await.unwrap();
        assert_eq!(Plain::from_iter(stored), model.committed, "seed {seed}");
    }
}
