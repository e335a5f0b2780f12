//! Saving a known set of files, and looking at what the drives and the engine have.

use std::{ops::Range, os::unix::fs::MetadataExt, path::PathBuf};

use millrace_client::fs::Checked;
use millrace_core::ids::VolumeId;
use millrace_engine::Engine;
use millrace_protocol::{view::Health, volume::Volume};
use millrace_target::log_folder::{LoggedShard, logged_shards};

use super::{Bed, CELL_BYTES};
use crate::{
    client::Client,
    helpers::{eventually, random_bytes},
};

impl Bed {
    /// How many blobs the drives have shards of, counting each blob once for each drive.
    pub fn shard_files(&self) -> usize {
        (0..self.nodes.len()).map(|node| self.blobs_on(node)).sum()
    }

    /// How many blobs a drive has shards of, in files or in its log.
    pub fn blobs_on(&self, node: usize) -> usize {
        self.logged_on(node).len() + self.files_on(node).len()
    }

    pub fn logged_on(&self, node: usize) -> Vec<LoggedShard> {
        logged_shards(&self.drive(node)).unwrap()
    }

    /// What shards take of the drives, in files and in the logs. The logs' free room does not count.
    pub fn shard_bytes(&self) -> u64 {
        let nodes = 0..self.nodes.len();
        let logged = nodes.clone().flat_map(|node| self.logged_on(node)).map(|shard| shard.stored_bytes);
        let files = nodes.flat_map(|node| self.files_on(node)).flat_map(|path| path.metadata());
        logged.chain(files.map(|file| 512 * file.blocks())).sum()
    }

    pub async fn expect_no_shards(&self) {
        eventually("every shard is deleted", async || self.shard_files() == 0).await;
    }

    /// The files of a drive's blobs. A shard that is smaller than a cell may be in the drive's log instead.
    pub fn files_on(&self, node: usize) -> Vec<PathBuf> {
        walkdir::WalkDir::new(self.drive(node).join("shards"))
            .min_depth(2)
            .into_iter()
            .flatten()
            .map(|entry| entry.into_path())
            .filter(|path| !path.starts_with(self.drive(node).join("shards/log")))
            .collect()
    }

    pub async fn settle(&self) {
        eventually("the pool is healthy and still", async || {
            let view = self.catalog.view().await.unwrap();
            view.health() == Health::Healthy && view.progress().is_none()
        })
        .await;
    }

    pub async fn fill(&self, client: &Client, count: u64) {
        futures::future::try_join_all(
            (0..count).map(async |n| client.save(&n.to_string(), &contents(n)).await),
        )
        .await
        .unwrap();
    }

    pub async fn expect_all(&self, count: u64) {
        let client = self.client("reader").await;
        for n in 0..count {
            assert!(client.load(&n.to_string()).await.unwrap() == contents(n), "file {n}");
        }
    }

    pub async fn check(&self) -> (Checked, Vec<String>) {
        let mut paths = Vec::new();
        (self.client("fsck").await.0.check(|path, _| paths.push(path.to_owned())).await.unwrap(), paths)
    }

    /// The first of the volume's records of a kind.
    pub async fn stored(&self, kind: &[u8]) -> Vec<u8> {
        let prefix = [b"v", &self.volume.0.to_be_bytes()[..], kind].concat();
        self.engine.scan(prefix..b"w".to_vec(), 1).await.unwrap().remove(0).1
    }

    pub async fn has_keys(&self, range: Range<&[u8]>) -> bool {
        !self.engine.scan(range.start.to_vec()..range.end.to_vec(), 1).await.unwrap().is_empty()
    }

    pub async fn delete(&self, volume: VolumeId) {
        self.catalog.delete_volume(volume).await.unwrap();
        let key = [&b"V"[..], &volume.0.to_be_bytes()].concat();
        eventually("its garbage is sorted and deleted", async || {
            let record = self.catalog.engine.record::<Volume>(&key).await.unwrap();
            record.is_none_or(|volume| volume.is_retained)
                && !self.has_keys(b"Q"..b"R").await
                && !self.has_keys(b"D"..b"H").await
        })
        .await;
    }
}

fn contents(n: u64) -> Vec<u8> {
    random_bytes(n, 1 + (n as usize * 77_777) % (12 * CELL_BYTES))
}
