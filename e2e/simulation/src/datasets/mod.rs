//! Imports into a real pool, and staging from it.

mod cache;
mod changes;
mod exports;
mod origin;
mod revisions;
mod sources;

use std::{collections::BTreeMap, fs, path::Path};

use millrace_dataset::{
    cache::{Cache, Contents, Limits, Pace, Settings, Tree},
    import::Import,
    source::{Filter, Source, directory::Directory},
};
use millrace_protocol::dataset::{DatasetState, DatasetUpdate, Revision};

use crate::*;

/// Contents by path. An empty directory's path ends in `/`.
type Files = BTreeMap<String, Vec<u8>>;

fn files(entries: &[(&str, &[u8])]) -> Files {
    entries.iter().map(|(path, bytes)| (path.to_string(), bytes.to_vec())).collect()
}

fn read_tree(root: &Path) -> Files {
    let entry = |entry: walkdir::DirEntry| {
        let path = entry.path().strip_prefix(root).unwrap().to_str().unwrap().to_owned();
        match fs::read_dir(entry.path()) {
            Ok(mut children) => children.next().is_none().then(|| (path + "/", Vec::new())),
            Err(_) => Some((path, fs::read(entry.path()).unwrap())),
        }
    };
    walkdir::WalkDir::new(root)
        .min_depth(1)
        .into_iter()
        .map(|found| found.unwrap())
        .filter_map(entry)
        .collect()
}

fn write_tree(root: &Path, files: &Files) {
    for (path, bytes) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), bytes).unwrap();
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

fn everything() -> Filter {
    Filter::new(&[], &[], false).unwrap()
}

#[track_caller]
fn expect_error<T>(outcome: anyhow::Result<T>, words: &[&str]) {
    let error = format!("{:#}", outcome.err().expect("it should have failed"));
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

/// One Dataset of a bed.
struct Dataset<'a> {
    bed: &'a Bed,
    pool: Arc<PoolClient>,
    volume: VolumeId,
}

impl Bed {
    async fn for_datasets() -> Self {
        millrace_transport::keys::install_crypto();
        Self::new(3, "2+1", None).await
    }

    async fn dataset(&self, name: &str) -> Dataset<'_> {
        let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new(name, "2+1".parse().unwrap()) };
        let volume = self.catalog.create_volume(spec, None).await.unwrap().volume.id;
        Dataset { bed: self, pool: self.pool(Duration::from_secs(60)).await, volume }
    }

    /// A Dataset with these files as its one revision.
    async fn imported(&self, name: &str, files: &Files) -> (Dataset<'_>, Revision) {
        let dataset = self.dataset(name).await;
        let folder = self.dir.path().join(format!("source-{name}"));
        write_tree(&folder, files);
        let revision = dataset.import(Directory::local(folder.to_str().unwrap()).unwrap()).await.unwrap();
        (dataset, revision)
    }

    fn cache_folder(&self) -> PathBuf {
        self.dir.path().join("cache")
    }

    /// As a process that has just started would have it.
    async fn cache(&self, size_bytes: Option<u64>) -> Arc<Cache> {
        let limits = Limits { size_bytes, free_percent: 0 };
        let loans = Some(self.dir.path().join("loans"));
        Cache::open(
            self.pool(Duration::from_secs(60)).await,
            Settings { folder: self.cache_folder(), node: "node".into(), limits, loans },
        )
        .unwrap()
    }
}

impl Dataset<'_> {
    async fn update(&self, update: DatasetUpdate) {
        self.bed.catalog.update_dataset(self.volume, update).await.unwrap();
    }

    async fn state(&self) -> DatasetState {
        self.bed.catalog.volume(self.volume).await.unwrap().volume.dataset
    }

    async fn request(&self) -> String {
        let run = fastrand::u64(..).to_string();
        self.update(DatasetUpdate::Request { run: run.clone() }).await;
        run
    }

    async fn work(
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

    async fn import_with(&self, source: impl Source + 'static, filter: Filter) -> anyhow::Result<Revision> {
        self.work(&self.request().await, "0", Arc::new(source), filter).await
    }

    async fn import(&self, source: impl Source + 'static) -> anyhow::Result<Revision> {
        self.import_with(source, everything()).await
    }

    async fn open(&self, cache: &Arc<Cache>, revision: &Revision) -> (Arc<Tree>, Arc<Contents>) {
        let tree = cache.tree(self.volume, revision).unwrap();
        (tree.clone(), cache.contents(&tree, revision).await.unwrap())
    }

    /// From the pool alone.
    async fn staged(&self, revision: &Revision) -> Files {
        let _ = fs::remove_dir_all(self.bed.cache_folder());
        let (tree, contents) = self.open(&self.bed.cache(None).await, revision).await;
        assert_eq!(contents.fill(&Pace::default()).await.unwrap(), 0);
        contents.close().await;
        assert!(tree.is_whole());
        read_tree(&tree.files())
    }
}
