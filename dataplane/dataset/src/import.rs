//! Copying a source into the pool. Many ranges are fetched at once, and packed in order.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::Pool,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_meta::{
    protocol::Request,
    volume::{DatasetUpdate, Progress, Revision, Usage, Volume},
};
use millrace_telemetry::metrics::Counter;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    manifest::{Entry, PAGE_ENTRIES, encode_page},
    pool_file::{MANIFEST, PACK, Writer},
    source::{Filter, Object, Source},
};

/// Together these bound an import's memory for downloads at 128 MiB.
const RANGE_BYTES: u64 = 4 << 20;
const CONCURRENT_RANGES: usize = 32;
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

static IMPORTED: Counter<0> =
    Counter::new("dataset_imported_bytes", "Bytes read from sources into the pool", []);

pub struct Import<'a> {
    pub pool: &'a Arc<Pool>,
    pub volume: VolumeId,
    pub source: Arc<dyn Source>,
    pub filter: Filter,
    pub on_progress: &'a (dyn Fn(Progress) + Sync),
}

/// Records a failure where the Dataset's status is read from.
pub async fn report_failure(pool: &Pool, volume: VolumeId, error: &anyhow::Error) {
    let update = DatasetUpdate::Failed(format!("{error:#}"));
    let _: Result<(), _> = pool.metadata.call(Request::UpdateDataset(volume, update)).await;
}

impl Import<'_> {
    /// Returns the revision that the pool now holds. An unchanged source is listed and not read.
    pub async fn run(self) -> Result<Revision> {
        let objects = self.filter.select(&self.source.location(), self.source.list().await?)?;
        let mut listing = blake3::Hasher::new();
        listing.update(self.source.location().as_bytes());
        for object in &objects {
            listing
                .update(format!("\0{:?}\0{}\0{}\0", object.kind, object.size, object.version).as_bytes())
                .update(&object.path);
        }
        let listing = listing.finalize().to_string();
        if let Some(current) = self.current().await?.filter(|current| current.listing == listing) {
            return Ok(current);
        }
        let fs = FileSystem::mount(
            self.pool.clone(),
            self.volume,
            Options { client: "import".into(), journal: None },
        )
        .await?;
        let outcome = self.replace(&fs, objects, listing).await;
        if let Err(error) = fs.unmount().await {
            tracing::debug!(%error, "the import's session is left to expire");
        }
        outcome
    }

    async fn update(&self, update: DatasetUpdate) -> Result<()> {
        Ok(self.pool.metadata.call(Request::UpdateDataset(self.volume, update)).await?)
    }

    async fn current(&self) -> Result<Option<Revision>> {
        let (volume, _): (Volume, Usage) = self.pool.metadata.call(Request::GetVolume(self.volume)).await?;
        Ok(volume.dataset.revision)
    }

    async fn replace(&self, fs: &Arc<FileSystem>, objects: Vec<Object>, listing: String) -> Result<Revision> {
        // Once this import has started, those listed before it can no longer publish, and can be removed.
        let earlier = fs.list(InodeId::ROOT, 0, 1024).await?.entries;
        let directory = format!("{:032x}", fastrand::u128(..));
        self.update(DatasetUpdate::Started { directory: directory.clone() }).await?;
        let current = self.current().await?.map(|current| current.directory);
        for entry in earlier
            .iter()
            .filter(|entry| current.as_ref().is_none_or(|current| current.as_bytes() != &entry.name[..]))
        {
            remove(fs, &entry.name).await;
        }

        let inode = fs
            .create(
                &mut Context::default(),
                (InodeId::ROOT, directory.as_bytes()),
                (0o040_755, 0, 0),
                0,
                None,
            )
            .await?
            .id;
        let (digest, Progress { files, bytes, .. }) = match self.pack(fs, inode, objects).await {
            Ok(packed) => packed,
            Err(error) => {
                remove(fs, directory.as_bytes()).await;
                return Err(error);
            }
        };
        let revision = Revision { digest, directory, listing, files, bytes };
        self.update(DatasetUpdate::Imported(revision.clone())).await?;
        if let Some(replaced) = current {
            remove(fs, replaced.as_bytes()).await;
        }
        Ok(revision)
    }

    async fn pack(
        &self,
        fs: &Arc<FileSystem>,
        directory: InodeId,
        objects: Vec<Object>,
    ) -> Result<(String, Progress)> {
        let objects: Arc<[Object]> = objects.into();
        let files =
            objects.iter().filter(|object| object.kind != crate::source::Kind::Directory).count() as u64;
        let mut progress =
            Progress { files, bytes: objects.iter().map(|object| object.size).sum(), ..Progress::default() };
        self.update(DatasetUpdate::Progress(progress)).await?;
        let (began, mut reported) = (Instant::now(), Instant::now());

        let ranges = (0..objects.len()).flat_map(|index| {
            (0..objects[index].size).step_by(RANGE_BYTES as usize).map(move |offset| (index, offset))
        });
        let fetch = |(index, offset): (usize, u64)| {
            let (source, objects) = (self.source.clone(), objects.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                source.read(&objects[index], offset, (objects[index].size - offset).min(RANGE_BYTES)).await
            }))
        };
        let mut downloads = stream::iter(ranges).map(fetch).buffered(CONCURRENT_RANGES);
        let (mut pack, mut manifest) =
            (Writer::create(fs, directory, PACK).await?, Writer::create(fs, directory, MANIFEST).await?);
        let mut revision = blake3::Hasher::new();
        for page in objects.chunks(PAGE_ENTRIES) {
            let mut entries = Vec::new();
            for object in page {
                let (offset, mut digest) = (pack.len, blake3::Hasher::new());
                while pack.len < offset + object.size {
                    let bytes = downloads.try_next().await?.context("the source ended early")??;
                    digest.update(&bytes);
                    pack.write(&bytes).await.context("cannot write to the pool")?;
                    IMPORTED.with([]).inc_by(bytes.len() as u64);
                    (progress.done_bytes, progress.elapsed_ms) =
                        (pack.len, began.elapsed().as_millis() as u64);
                    (self.on_progress)(progress);
                    if reported.elapsed() > REPORT_INTERVAL {
                        self.update(DatasetUpdate::Progress(progress)).await?;
                        reported = Instant::now();
                    }
                }
                let entry = Entry {
                    path: object.path.clone(),
                    kind: object.kind,
                    size: object.size,
                    digest: digest.finalize().into(),
                    offset,
                };
                entry.add_to(&mut revision);
                entries.push(entry);
            }
            manifest.write(&encode_page(&entries)).await.context("cannot write to the pool")?;
        }
        tokio::try_join!(pack.finish(), manifest.finish()).context("cannot write to the pool")?;
        Ok((revision.finalize().to_string(), progress))
    }
}

/// What cannot be removed now is removed by the next import, or with the Dataset.
async fn remove(fs: &Arc<FileSystem>, name: &[u8]) {
    let context = &mut Context::default();
    if let Ok(directory) = fs.lookup(context, InodeId::ROOT, name).await {
        for file in [PACK, MANIFEST] {
            let _ = fs.remove(context, directory.id, file, false).await;
        }
        let _ = fs.remove(context, InodeId::ROOT, name, true).await;
    }
}
