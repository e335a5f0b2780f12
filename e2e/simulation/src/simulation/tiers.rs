//! A client's own disk, and the archive's bucket.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_client::local_tier::SpoolFolder;
use millrace_core::{archive::ArchiveStore, buffer::Buffer, ids::BlobId};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::world::{Bug, Checker, ENGINE_HOST, Process};

/// Each file's bytes, and those that have been flushed.
#[derive(Default)]
pub struct LocalDisk(Mutex<BTreeMap<String, [Vec<u8>; 2]>>);

impl LocalDisk {
    pub fn lose_power(&self) {
        for [bytes, durable] in self.0.lock().values_mut() {
            bytes.truncate(fastrand::usize(durable.len()..=bytes.len()));
            for sector in bytes[durable.len()..].chunks_mut(512) {
                if fastrand::bool() {
                    sector.fill(0);
                }
            }
        }
    }
}

pub struct LocalSpoolFolder(pub Arc<LocalDisk>, pub Arc<Process>);

impl LocalSpoolFolder {
    async fn turn(&self) {
        sleep(Duration::from_millis(fastrand::u64(..60))).await;
        self.1.step().await
    }

    async fn with<T>(&self, name: &str, work: impl FnOnce(&mut [Vec<u8>; 2]) -> Option<T>) -> io::Result<T> {
        self.turn().await;
        self.0.0.lock().get_mut(name).and_then(work).ok_or(io::ErrorKind::NotFound.into())
    }
}

#[async_trait]
impl SpoolFolder for LocalSpoolFolder {
    async fn list(&self) -> io::Result<Vec<(String, u64)>> {
        Ok(self.0.0.lock().iter().map(|(name, [bytes, _])| (name.clone(), bytes.len() as u64)).collect())
    }

    async fn create(&self, name: &str) -> io::Result<()> {
        self.turn().await;
        self.0.0.lock().insert(name.into(), Default::default());
        Ok(())
    }

    async fn write(&self, name: &str, position: u64, new: Buffer) -> io::Result<()> {
        let write = |[bytes, _]: &mut [Vec<u8>; 2]| {
            bytes.resize(bytes.len().max(position as usize + new.len()), 0);
            bytes[position as usize..][..new.len()].copy_from_slice(&new);
            Some(())
        };
        self.with(name, write).await
    }

    async fn sync(&self, name: &str) -> io::Result<()> {
        let works = self.1.world.bug != Some(Bug::SpoolsAreNotFlushed);
        self.with(name, |[bytes, durable]| works.then(|| durable.clone_from(bytes)).or(Some(()))).await
    }

    async fn read(&self, name: &str, position: u64, len: usize) -> io::Result<Buffer> {
        self.with(name, |[bytes, _]| Some(Buffer::copy_of(bytes.get(position as usize..)?.get(..len)?))).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.turn().await;
        self.0.0.lock().remove(name);
        Ok(())
    }

    fn room_bytes(&self) -> u64 {
        u64::MAX
    }

    fn mark(&self, _: &str, _: bool) -> io::Result<()> {
        Ok(())
    }
}

/// It is on the engine's host, so the same cuts and losses befall it.
pub struct Bucket(pub Arc<Process>);

impl Bucket {
    async fn call<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Bytes>) -> Option<T>) -> io::Result<T> {
        let process = &self.0;
        let world = &self.0.world;
        sleep(Duration::from_millis(fastrand::u64(..300))).await;
        process.step().await;
        let outcome = world.carry(process.host, ENGINE_HOST).await.then(|| work(&mut world.objects.lock()));
        let is_answered = world.carry(ENGINE_HOST, process.host).await;
        process.step().await;
        outcome.filter(|_| is_answered).ok_or(io::ErrorKind::TimedOut)?.ok_or(io::ErrorKind::NotFound.into())
    }
}

pub fn blob_of(key: &str) -> Option<BlobId> {
    BlobId::parse(key.split_once('/').unwrap().1)
}

#[async_trait]
impl ArchiveStore for Bucket {
    async fn put(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.call(|objects| objects.insert(key.into(), bytes).map(drop).or(Some(()))).await
    }

    async fn get(&self, key: &str, offset: u64, len: u64) -> io::Result<Bytes> {
        let forgets = self.0.world.bug == Some(Bug::ObjectsAreReadOnce);
        let get = |objects: &mut BTreeMap<String, Bytes>| {
            let object = if forgets { objects.remove(key) } else { objects.get(key).cloned() }?;
            Some(Bytes::copy_from_slice(object.get(offset as usize..)?.get(..len as usize)?))
        };
        self.call(get).await
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        let world = &self.0.world;
        let id = blob_of(key);
        let delete = |objects: &mut BTreeMap<String, Bytes>| {
            if world.truth(|store| store.blobs()).iter().any(|blob| Some(blob.id) == id) {
                world.violate(Checker::NothingLiveIsFreed, format!("the object {key} was deleted"));
            }
            if let Some(id) = id {
                world.note_freed(id, None);
            }
            objects.remove(key);
            Some(())
        };
        self.call(delete).await
    }

    async fn list(&self, prefix: &str, after: Option<&str>) -> io::Result<Vec<String>> {
        self.call(|objects| {
            Some(
                objects
                    .keys()
                    .filter(|key| key.starts_with(prefix) && after < Some(key))
                    .take(20)
                    .cloned()
                    .collect(),
            )
        })
        .await
    }
}
