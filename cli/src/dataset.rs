//! Importing and staging the Datasets of a manifest, on one machine.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Error, Result, ensure};
use clap::Subcommand;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use millrace_admin::status::DATASET_PREFIX;
use millrace_client::pool::{DEFAULT_IO_TIMEOUT, PoolClient};
use millrace_core::{ids::VolumeId, size};
use millrace_crds::{
    dataset::DatasetSpec,
    manifest,
    manifest::{MAX_MANIFEST_BYTES, NamedDataset},
};
use millrace_dataset::{
    cache,
    cache::{Cache, Limits, Pace},
    import::{Import, report_failure},
    source::{Filter, Source},
};
use millrace_local::StateDir;
use millrace_protocol::{
    dataset::{DatasetState, DatasetUpdate, Policy, Progress, Revision},
    volume::{VolumeInfo, VolumeSpec},
};
use millrace_transport::peers::Mode;

use crate::options::{source, source::Means};

/// The name of this machine's worker, node and claim.
const LOCAL: &str = "local";

#[derive(Subcommand)]
pub enum Command {
    /// Import and stage each Dataset in a manifest, and print its staged path
    ///
    /// Credentials come from the usual variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
    /// AWS_SESSION_TOKEN; AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE; HF_TOKEN.
    Stage {
        /// The pool's folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// The manifest, or - for standard input
        #[arg(short, long, value_name = "FILE")]
        filename: PathBuf,
        /// Also check the files that are staged already against their digests, and mend them
        #[arg(long)]
        scrub: bool,
    },
    /// Move a Dataset to the trash, with all its revisions, and remove its staged paths
    Remove {
        /// The pool's folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// As `millrace status` shows it; the namespace "default" can be left out
        #[arg(value_name = "[NAMESPACE/]NAME")]
        name: String,
    },
    /// In Kubernetes: give a Dataset the revisions of one whose object has gone
    Adopt(crate::trash::Adopt),
}

fn read_manifest(path: &Path) -> Result<Vec<NamedDataset>> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_MANIFEST_BYTES, "it is over {} MiB", MAX_MANIFEST_BYTES >> 20);
    Ok(manifest::datasets(&bytes)?)
}

/// Drawn on standard error, and only if that is a terminal.
fn progress_bar(label: String, bytes: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    Ok(ProgressBar::new(bytes).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear))
}

/// One Dataset of the manifest, for which no other process has the turn.
struct Staging<'a> {
    pool: &'a Arc<PoolClient>,
    cache: &'a Arc<Cache>,
    volume: VolumeId,
    name: &'a str,
    spec: &'a DatasetSpec,
}

impl Staging<'_> {
    async fn update(&self, update: DatasetUpdate) -> Result<()> {
        Ok(self.pool.metadata.update_dataset(self.volume, update).await?)
    }

    async fn state(&self) -> Result<DatasetState> {
        let volume = self.pool.metadata.volume(self.volume).await?.volume;
        Ok(volume.dataset)
    }

    async fn import(&self, (source, filter): (Arc<dyn Source>, Filter)) -> Result<Revision> {
        let run = format!("{:032x}", fastrand::u128(..));
        let bar = progress_bar(format!("importing {}", self.name), 0)?;
        self.update(DatasetUpdate::Request { run: run.clone() }).await?;
        let on_progress = |progress: Progress| {
            bar.set_length(progress.bytes);
            bar.set_position(progress.done_bytes);
        };
        let imported = Import {
            pool: self.pool,
            volume: self.volume,
            run: &run,
            worker: LOCAL,
            source,
            filter,
            needs_clearance: false,
            on_progress: &on_progress,
        }
        .run()
        .await;
        if let Err(error) = &imported {
            report_failure(self.pool, self.volume, &run, error).await;
        }
        imported
    }

    /// A pinned revision needs nothing of the source, unless this pool has never had it.
    async fn choose(&self, source: (Arc<dyn Source>, Filter)) -> Result<Revision> {
        let wanted = self.spec.revision.as_deref();
        let policy = Policy { revision: self.spec.revision.clone(), ..Policy::default() };
        self.update(DatasetUpdate::Policy { claim: LOCAL.into(), policy }).await?;
        let state = self.state().await?;
        // A shorter history waits until the run has succeeded, so that a mistake drops nothing.
        self.update(DatasetUpdate::History(state.history.max(self.spec.history().map_err(Error::msg)?)))
            .await?;
        if wanted.is_none() || state.revisions.is_empty() {
            self.import(source).await?;
        }
        let state = self.state().await?;
        let kept = || {
            state
                .revisions
                .iter()
                .map(|revision| format!("{:.12}", revision.digest))
                .collect::<Vec<_>>()
                .join(", ")
        };
        state
            .revision(wanted)
            .cloned()
            .with_context(|| format!("spec.revision is none of the revisions that are kept: {}", kept()))
    }

    async fn fill(&self, revision: &Revision, scrub: bool) -> Result<PathBuf> {
        let pace = |verb: &str, rate| {
            let bar = progress_bar(format!("{verb} {}", self.name), revision.bytes)?;
            anyhow::Ok(Pace::new(rate, move |bytes| bar.inc(bytes)))
        };
        let tree = self.cache.tree(self.volume, revision)?;
        let contents = self.cache.contents(&tree, revision).await?;
        let filled = async {
            if tree.exists() && (scrub || !tree.is_trusted()) {
                contents.scrub(&pace("checking", None)?).await?;
            }
            contents.inherit().await?;
            contents.fill(&pace("staging", self.spec.bytes_per_second().map_err(Error::msg)?)?).await
        };
        let lacking = filled.await;
        contents.close().await;
        let lacking = lacking.with_context(|| format!("cannot fill {}", tree.files().display()))?;
        ensure!(
            lacking == 0,
            "the disk of {} needs {} more free space",
            tree.files().display(),
            size::display(lacking)
        );
        Ok(tree.files())
    }

    async fn run(&self, source: (Arc<dyn Source>, Filter), scrub: bool) -> Result<PathBuf> {
        let began = Instant::now();
        let revision = self.choose(source).await?;
        let imported = began.elapsed().as_secs_f64();
        let path = self.fill(&revision, scrub).await?;
        let staged = began.elapsed().as_secs_f64() - imported;
        self.update(DatasetUpdate::Serve { claim: LOCAL.into(), digest: Some(revision.digest.clone()) })
            .await?;
        self.update(DatasetUpdate::History(self.spec.history().map_err(Error::msg)?)).await?;
        let state = self.state().await?;
        for tree in
            self.cache.trees_of(self.volume).iter().filter(|tree| state.revision(Some(&tree.key.1)).is_none())
        {
            self.cache.remove(tree).context("cannot remove an old revision's tree")?;
        }
        let Revision { digest, files, bytes, skipped, snapshot, .. } = revision;
        let commit = snapshot.map(|commit| format!(" from commit {commit}")).unwrap_or_default();
        let skipped = if skipped > 0 { format!(", {skipped} skipped") } else { String::new() };
        eprintln!(
            "{}: revision {digest:.12}{commit}, {files} files{skipped}, {}; imported in {imported:.2} s, staged in {staged:.2} s",
            self.name,
            size::display(bytes)
        );
        Ok(path)
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Stage { state, filename, scrub } => stage(StateDir(state), &filename, scrub).await,
            Self::Remove { state, name } => remove(StateDir(state), &name).await,
            Self::Adopt(adopt) => adopt.run().await,
        }
    }
}

async fn connect(state: &StateDir) -> Result<(Arc<PoolClient>, Arc<Cache>)> {
    let pool = state.connect(Mode::Auto, DEFAULT_IO_TIMEOUT).await?;
    let settings = cache::Settings {
        folder: std::path::absolute(state.cache())?,
        node: LOCAL.into(),
        limits: Limits::default(),
        loans: None,
    };
    Ok((pool.clone(), Cache::open(pool, settings)?))
}

async fn remove(state: StateDir, name: &str) -> Result<()> {
    let (pool, cache) = connect(&state).await?;
    let namespace = if name.contains('/') { "" } else { "default/" };
    let found = pool.metadata.find_volume(&format!("{DATASET_PREFIX}{namespace}{name}")).await?;
    let VolumeInfo { volume, .. } = found
        .with_context(|| format!("there is no Dataset {namespace}{name}: `millrace status` lists them"))?;
    let _turn = cache.take_turn(volume.id).await?;
    cache
        .trees_of(volume.id)
        .iter()
        .try_for_each(|tree| cache.remove(tree))
        .context("cannot remove its staged files")?;
    pool.metadata.delete_volume(volume.id).await?;
    eprintln!(
        "{name} is in the trash: `millrace volume undelete` brings it back, and `purge` deletes it for good"
    );
    Ok(())
}

/// An import of the pool's own drives would grow the pool with every run.
fn refuse_own_files(state: &StateDir, spec: &DatasetSpec) -> Result<()> {
    let Some(directory) = &spec.source.directory else { return Ok(()) };
    let (Ok(source), Ok(state)) = (Path::new(&directory.path).canonicalize(), state.0.canonicalize()) else {
        return Ok(());
    };
    ensure!(
        !state.starts_with(&source) && !source.starts_with(state.join("drives")),
        "spec.source.directory.path holds the pool's own files, in {}: choose a folder outside them",
        state.display()
    );
    Ok(())
}

async fn stage(state: StateDir, filename: &Path, scrub: bool) -> Result<()> {
    let datasets = read_manifest(filename).with_context(|| filename.display().to_string())?;
    // Every mistake that can be found without work is found before any is done.
    let sources = datasets.iter().map(|dataset| {
        let open = || {
            refuse_own_files(&state, &dataset.spec)?;
            source::open(&dataset.spec, &Means::Environment)
        };
        open().with_context(|| format!("Dataset {}", dataset.name))
    });
    let sources: Vec<_> = sources.collect::<Result<_>>()?;
    let (pool, cache) = connect(&state).await?;
    for (NamedDataset { namespace, name, spec }, source) in datasets.iter().zip(sources) {
        let stage = async {
            let volume = VolumeSpec {
                is_dataset: true,
                ..VolumeSpec::new(format!("{DATASET_PREFIX}{namespace}/{name}"), state.protection()?)
            };
            let volume = pool.metadata.create_volume(volume, None).await?.volume;
            let _turn = cache.take_turn(volume.id).await?;
            let staged = Staging { pool: &pool, cache: &cache, volume: volume.id, name, spec }
                .run(source, scrub)
                .await;
            if staged.is_err()
                && let Ok(Some(hint)) =
                    crate::trash::revision_hint(&pool, volume.id, spec.revision.as_deref()).await
            {
                return staged.context(hint);
            }
            staged
        };
        crate::output::print(&format!(
            "{}\n",
            stage.await.with_context(|| format!("Dataset {name}"))?.display()
        ))?;
    }
    Ok(())
}
