//! The copy of the metadata that is kept beside archived objects.

use std::{collections::BTreeMap, io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_core::{archive::ArchiveStore, record};
use millrace_engine::{Batch, Key, MAX_BATCH_WRITES, Value, Writes, embedded::Embedded};
use millrace_metadata::{archive::Archive, catalog::Catalog};
use millrace_simulation::bed::Bed;
use parking_lot::Mutex;
use serde::Serialize;
use serde_bytes::ByteBuf;

/// A bucket that changes the metadata when it is given its first object.
#[derive(Default)]
struct Meddling {
    objects: Mutex<BTreeMap<String, Bytes>>,
    change: Mutex<Option<(Catalog, Writes)>>,
}

#[async_trait]
impl ArchiveStore for Meddling {
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        let change = self.change.lock().take();
        if let Some((catalog, writes)) = change {
            catalog.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap();
        }
        self.objects.lock().insert(key.into(), bytes);
        Ok(())
    }

    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes> {
        Ok(self.objects.lock()[key].slice(offset as usize..(offset + len) as usize))
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        self.objects.lock().remove(key);
        Ok(())
    }

    async fn list(&self, prefix: &str, after: Option<&str>) -> io::Result<Vec<String>> {
        let is_listed = |key: &&String| key.starts_with(prefix) && Some(key.as_str()) > after;
        Ok(self.objects.lock().keys().filter(is_listed).cloned().collect())
    }
}

async fn loaded(archive: &Archive) -> BTreeMap<Key, Value> {
    let folder = tempfile::tempdir().unwrap();
    let catalog = Catalog::new(Arc::new(Embedded::open(&folder.path().join("metadata")).unwrap()));
    archive.load_index(&catalog).await.unwrap();
    catalog.engine.scan(vec![0]..vec![0xff], usize::MAX).await.unwrap().into_iter().collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_has_what_changed_while_it_was_written() {
    let bed = Bed::new(3, "2+1", None).await;
    // These are keys of the volume, of a kind that nothing reads.
    let key = |number: usize| [&b"v"[..], &bed.volume.0.to_be_bytes(), b"~", &number.to_be_bytes()].concat();
    let count = 3 * MAX_BATCH_WRITES;
    for first in (0..count).step_by(512) {
        let writes = (first..count.min(first + 512)).map(|number| (key(number), Some(vec![1]))).collect();
        bed.catalog.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap();
    }
    // Two of the keys have been copied by then, and two have not.
    let change = Writes::from([
        (key(0), None),
        (key(1), Some(vec![2])),
        (key(count - 1), None),
        (key(count), Some(vec![3])),
    ]);
    let store = Meddling { change: Mutex::new(Some((bed.catalog.clone(), change))), ..Meddling::default() };
    let archive =
        Archive { store: Arc::new(store), pool: bed.catalog.find_map().await.unwrap().unwrap().pool };

    archive.write_index(&bed.catalog, &[bed.volume].into()).await.unwrap();

    let index = loaded(&archive).await;
    let live = bed.catalog.engine.scan(key(0)..key(count + 1), usize::MAX).await.unwrap();
    assert_eq!(live.len(), count - 1);
    assert!(index.range(key(0)..key(count + 1)).eq(live.iter().map(|(key, value)| (key, value))));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_of_format_1_loads() {
    #[derive(Serialize)]
    struct Head {
        generation: u64,
        parts: u64,
        unix_s: u64,
    }
    let bed = Bed::new(3, "2+1", None).await;
    let pool = bed.catalog.find_map().await.unwrap().unwrap().pool;
    let archive = Archive { store: Arc::new(Meddling::default()), pool };
    let head = record::stored(&Head { generation: 0xab, parts: 1, unix_s: 1 });
    let part = record::stored(&vec![(ByteBuf::from("key"), ByteBuf::from("value"))]);
    for (name, bytes) in [("head", head), ("00000000000000ab/0", part)] {
        let object = [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat();
        archive.store.put(&format!("{}/index/{name}", pool.uuid), object.into()).await.unwrap();
    }
    assert_eq!(loaded(&archive).await, [(b"key".to_vec(), b"value".to_vec())].into());
}
