//! Volumes, copies of them and the manager's work on both, against a plain map for each volume.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use fastrand::Rng;
use millrace_core::{
    blob::{Blob, Encoding, Location},
    ids::{BlobId, InodeId, PoolId, VolumeId, WriterId},
    layout::Layout,
    record,
};
use millrace_engine::{Batch, Engine, Key, Value, Writes, embedded::Embedded};
use millrace_protocol::volume::{Volume, VolumeSpec};

use super::{Base, Layers, Lineage, moved};
use crate::{
    catalog::{
        Catalog,
        lineage::{Pin, Request},
    },
    keys::{self, kind},
};

struct Modelled {
    /// It is kept open, so that its chain goes out of date.
    layers: Layers,
    plain: BTreeMap<Key, Value>,
}

struct Model {
    catalog: Catalog,
    pool: PoolId,
    random: Rng,
    volumes: BTreeMap<VolumeId, Modelled>,
    last: u64,
}

fn unstamped(value: &[u8]) -> Value {
    record::stamped(value, 0).unwrap()
}

impl Model {
    fn any_volume(&mut self) -> VolumeId {
        *self.random.choice(self.volumes.keys()).unwrap()
    }

    /// Some keys begin with others, and have zeros where the history's keys end.
    fn any_key(&mut self, volume: VolumeId) -> Key {
        let name = Vec::from_iter((0..self.random.usize(..3)).map(|_| [0, 1, 0xff][self.random.usize(..3)]));
        [keys::namespace(volume).xattrs(InodeId(self.random.u64(..3))), name].concat()
    }

    /// Takes or drops a lock, which is among the inherited keys and is not one of them.
    async fn lock(&mut self, volume: VolumeId) {
        let key = keys::namespace(volume).locks(InodeId(self.random.u64(..3)));
        let value = self.random.bool().then(|| record::stored(&1));
        let Modelled { layers, plain } = self.volumes.get_mut(&volume).unwrap();
        let batch = Batch { writes: [(key.clone(), value.clone())].into(), ..Batch::default() };
        assert!(layers.commit(batch, &Writes::new()).await.unwrap().is_some());
        match value {
            Some(value) => plain.insert(key, value),
            None => plain.remove(&key),
        };
    }

    async fn add_volume(&mut self, source: Option<VolumeId>) {
        self.last += 1;
        let id = VolumeId(self.last);
        let mut batch = Batch::default();
        batch
            .put(keys::volume(id), &Volume::new(id, VolumeSpec::new(id.to_string(), "1+0".parse().unwrap())));
        let mut plain = BTreeMap::new();
        if let Some(source) = source {
            let lineage = self.catalog.layers(source).await.unwrap().chain().own.lineage;
            let era = lineage.era;
            batch.put(keys::lineage(source), &Lineage { era: era + 1, last_pinned: Some(era), ..lineage });
            batch.put(
                keys::lineage(id),
                &Lineage { base: Some(Base { volume: source, era }), ..Lineage::default() },
            );
            batch.put(keys::namespace(source).pin(era, id), &Pin { era, copy: id });
            let copied = self.volumes[&source].plain.iter().filter(|(key, _)| super::is_inherited(key));
            plain.extend(copied.map(|(key, value)| (moved(key, keys::namespace(id)), value.clone())));
        }
        self.catalog.engine.commit(batch).await.unwrap();
        self.volumes.insert(id, Modelled { layers: self.catalog.layers(id).await.unwrap(), plain });
    }

    async fn write(&mut self) {
        let volume = self.any_volume();
        let namespace = keys::namespace(volume);
        let mut batch = Batch::default();
        for _ in 0..self.random.usize(1..6) {
            let value = (self.random.u8(..3) > 0).then(|| record::stored(&self.random.u16(..)));
            batch.writes.insert(self.any_key(volume), value);
        }
        let own_blobs = self.volumes[&volume].plain.range(keys::under(&namespace.blobs()));
        match self.random.choice(Vec::from_iter(own_blobs)).filter(|_| self.random.bool()) {
            Some((key, value)) => {
                let blob: Blob = record::decode(value).unwrap();
                batch.writes.extend(namespace.borrowed(blob.id).map(|key| (key, None)));
                batch.delete(key.clone());
            }
            None => {
                let id = BlobId { volume, incarnation: 1, writer: WriterId(1), serial: self.random.u64(..) };
                let blob = Blob {
                    id,
                    len: 1,
                    encoding: Encoding::ReedSolomonV1,
                    layout: Layout::new("1+0".parse().unwrap()),
                    location: Location::Archive,
                    abandoned: Vec::new(),
                    is_banded: false,
                };
                batch.put(namespace.blob(id), &blob);
            }
        }

        let Modelled { layers, plain } = self.volumes.get_mut(&volume).unwrap();
        let mut known = Writes::new();
        for key in batch.writes.keys().filter(|key| super::is_inherited(key) && self.random.bool()) {
            known.insert(key.clone(), layers.get(key).await.unwrap());
        }
        assert!(layers.commit(batch.clone(), &known).await.unwrap().is_some());
        for (key, value) in batch.writes.into_iter().filter(|(key, _)| super::is_inherited(key)) {
            match value {
                Some(value) => plain.insert(key, value),
                None => plain.remove(&key),
            };
        }
    }

    async fn tend(&self) {
        for _ in 0..8 {
            for volume in self.catalog.engine.all::<Volume>(keys::under(keys::VOLUMES)).await.unwrap() {
                while self.catalog.purge_some(self.pool, volume.id).await.unwrap() {}
            }
            self.catalog.flatten_copies(self.pool).await.unwrap();
            self.catalog.prune_histories(self.pool).await.unwrap();
        }
    }

    async fn check(&mut self) {
        let volume = self.any_volume();
        let ends = [self.any_key(volume), self.any_key(volume)];
        let range: Range<Key> = match self.random.u8(..3) {
            0 => keys::under(&keys::namespace(volume).kind(kind::INODE)),
            _ => ends.iter().min().unwrap().clone()..ends.iter().max().unwrap().clone(),
        };
        let limit = self.random.usize(1..30);
        let Modelled { layers, plain } = &self.volumes[&volume];

        let found = layers.scan(range.clone(), limit).await.unwrap();
        if !range.is_empty() {
            assert_eq!(layers.scan_at_once(range.clone(), limit).await.unwrap(), found);
        }
        let expected = plain.range(range).take(limit).map(|(key, value)| (key.clone(), value.clone()));
        assert_eq!(
            Vec::from_iter(found.iter().map(|(key, value)| (key.clone(), unstamped(value)))),
            Vec::from_iter(expected)
        );
        for (key, value) in ends.iter().zip(layers.get_many(&ends).await.unwrap()) {
            assert_eq!(value.as_deref().map(unstamped).as_ref(), plain.get(key));
        }

        let blobs = plain.range(keys::under(&keys::namespace(volume).blobs()));
        let blobs = Vec::from_iter(blobs.map(|(_, value)| record::decode::<Blob>(value).unwrap().id));
        assert!(self.catalog.locate(self.pool, &blobs).await.unwrap().0.iter().all(Option::is_some));
    }

    async fn step(&mut self) {
        let volume = self.any_volume();
        match self.random.u8(..20) {
            0..3 if self.volumes.len() < 8
                && self.catalog.layers(volume).await.unwrap().chain().bases.len() < 6 =>
            {
                self.add_volume(Some(volume)).await
            }
            3 if self.volumes.len() > 1 => {
                self.volumes.remove(&volume);
                self.catalog.delete_volume(volume).await.unwrap();
            }
            4 => {
                let mut batch = Batch::default();
                Request::add(keys::FLATTENINGS, volume, &mut batch);
                self.catalog.engine.commit(batch).await.unwrap();
            }
            5 | 6 => self.tend().await,
            7..10 => self.lock(volume).await,
            _ => self.write().await,
        }
    }
}

#[tokio::test]
async fn every_volume_reads_as_a_plain_map_keeps_its_blobs_and_leaves_nothing() {
    for seed in 0..40 {
        let folder = tempfile::tempdir().unwrap();
        let engine: Arc<dyn Engine> = Arc::new(Embedded::open(&folder.path().join("db")).unwrap());
        let catalog = Catalog::new(engine.clone());
        let pool = catalog.open_pool().await.unwrap().unwrap();
        let mut model =
            Model { catalog, pool, random: Rng::with_seed(seed), volumes: BTreeMap::new(), last: 0 };
        model.add_volume(None).await;
        for _ in 0..200 {
            model.step().await;
            for _ in 0..4 {
                model.check().await;
            }
        }

        for volume in model.volumes.keys() {
            model.catalog.delete_volume(*volume).await.unwrap();
        }
        model.tend().await;
        model.tend().await;
        let left = engine.scan(vec![0]..vec![0xff], 100_000).await.unwrap();
        let strays = left.iter().filter(|(key, _)| key != keys::POOL && !key.starts_with(keys::GARBAGE));
        assert_eq!(
            Vec::from_iter(strays.map(|(key, _)| key.escape_ascii().to_string())),
            [""; 0],
            "seed {seed}"
        );
    }
}
