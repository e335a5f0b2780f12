//! A Dataset in a bed: importing into it, and staging from it.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_dataset::{
    cache::{Cache, Contents, Limits, Pace, Settings, Tree},
    import::Import,
    source::{Filter, Source, directory::Directory},
};
use millrace_protocol::{
    dataset::{DatasetState, DatasetUpdate, Revision},
    volume::VolumeSpec,
};
use millrace_simulation::bed::Bed;

use crate::trees::{Files, read_tree, write_tree};

pub fn everything() -> Filter {
    Filter::new(&[], &[], false).unwrap()
}

#[track_caller]
pub fn expect_error<T>(outcome: anyhow::Result<T>, words: &[&str]) {
    let error = format!("{:#}", outcome.err().expect("it should have failed"));
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

/// One Dataset of a bed.
pub struct Dataset<'a> {
    pub bed: &'a Bed,
    pub pool: Arc<PoolClient>,
    pub volume: VolumeId,
}

pub async fn dataset_bed() -> Bed {
    millrace_transport::keys::install_crypto();
    Bed::new(3, "2+1", None).await
}

pub async fn new_dataset<'a>(bed: &'a Bed, name: &str) -> Dataset<'a> {
    let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new(name, "2+1".parse().unwrap()) };
    let volume = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    Dataset { bed, pool: bed.pool(Duration::from_secs(60)).await, volume }
}

/// A Dataset with these files as its one revision.
pub async fn imported<'a>(bed: &'a Bed, name: &str, files: &Files) -> (Dataset<'a>, Revision) {
    let dataset = new_dataset(bed, name).await;
    let folder = bed.dir.path().join(format!("source-{name}"));
    write_tree(&folder, files);
    let revision = dataset.import(Directory::local(folder.to_str().unwrap()).unwrap()).await.unwrap();
    (dataset, revision)
}

pub fn cache_folder(bed: &Bed) -> PathBuf {
    bed.dir.path().join("cache")
}

/// As a process that has just started would have it.
pub async fn open_cache(bed: &Bed, size_bytes: Option<u64>) -> Arc<Cache> {
    let limits = Limits { size_bytes, free_percent: 0 };
    let mount_references = Some(bed.dir.path().join("references"));
    Cache::open(
        bed.pool(Duration::from_secs(60)).await,
        Settings { folder: cache_folder(bed), node: "node".into(), limits, mount_references },
    )
    .unwrap()
}

impl Dataset<'_> {
    pub async fn update(&self, update: DatasetUpdate) {
        self.bed.catalog.update_dataset(self.volume, update).await.unwrap();
    }

    pub async fn state(&self) -> DatasetState {
        self.bed.catalog.volume(self.volume).await.unwrap().volume.dataset
    }

    pub async fn request(&self) -> String {
        let run = fastrand::u64(..).to_string();
        self.update(DatasetUpdate::Request { run: run.clone() }).await;
        run
    }

    pub async fn work(
        &self,
        run: &str,
        worker: &str,
        source: Arc<dyn Source>,
        filter: Filter,
    ) -> anyhow::Result<Revision> {
        Import {
            pool: &self.pool,
            volume: self.volume,
            run,
            worker,
            source,
            filter,
            needs_clearance: false,
            on_progress: &|_| (),
        }
        .run()
        .await
    }

    pub async fn import_with(
        &self,
        source: impl Source + 'static,
        filter: Filter,
    ) -> anyhow::Result<Revision> {
        self.work(&self.request().await, "0", Arc::new(source), filter).await
    }

    pub async fn import(&self, source: impl Source + 'static) -> anyhow::Result<Revision> {
        self.import_with(source, everything()).await
    }

    pub async fn open(&self, cache: &Arc<Cache>, revision: &Revision) -> (Arc<Tree>, Arc<Contents>) {
        let tree = cache.tree(self.volume, revision).unwrap();
        (tree.clone(), cache.contents(&tree, revision).await.unwrap())
    }

    /// From the pool alone.
    pub async fn staged(&self, revision: &Revision) -> Files {
        let _ = fs::remove_dir_all(cache_folder(self.bed));
        let (tree, contents) = self.open(&open_cache(self.bed, None).await, revision).await;
        assert_eq!(contents.fill(&Pace::default()).await.unwrap(), 0);
        contents.close().await;
        assert!(tree.is_whole());
        read_tree(&tree.files())
    }
}
