//! `millrace dataset stage`: imports and stages the Datasets of a manifest, in a local pool.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, ensure};
use clap::Args;
use millrace_crds::manifest::{self, MAX_MANIFEST_BYTES, NamedDataset};
use millrace_local::{
    StateDir,
    datasets::{self, Datasets, Request, Settings},
};

use crate::{
    options::source::{self, Means},
    output::print,
};

#[derive(Args)]
pub struct Stage {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The manifest, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// Also check the files that are staged already against their digests, and repair them
    #[arg(long)]
    scrub: bool,
}

fn read_manifest(path: &Path) -> Result<Vec<NamedDataset>> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_MANIFEST_BYTES, "it is over {} MiB", MAX_MANIFEST_BYTES >> 20);
    Ok(manifest::datasets(&bytes)?)
}

impl Stage {
    fn request(&self, state: &StateDir, dataset: &NamedDataset) -> Result<Request> {
        let NamedDataset { namespace, name, spec } = dataset;
        if let Some(directory) = &spec.source.directory {
            datasets::refuse_own_files(state, Path::new(&directory.path))?;
        }
        let (source, filter) = source::open(spec, &Means::Environment)?;
        let settings = Settings {
            pinned: spec.revision.clone(),
            history: spec.history().map_err(Error::msg)?,
            bytes_per_second: spec.bytes_per_second().map_err(Error::msg)?,
            scrub: self.scrub,
        };
        Ok(Request { namespace: namespace.clone(), name: name.clone(), source, filter, settings })
    }

    pub async fn run(self) -> Result<()> {
        let state = StateDir(self.state.clone());
        let manifest = read_manifest(&self.filename).with_context(|| self.filename.display().to_string())?;
        // Every mistake that can be found without work is found before any is done.
        let mut requests = Vec::new();
        for dataset in &manifest {
            requests
                .push(self.request(&state, dataset).with_context(|| format!("Dataset {}", dataset.name))?);
        }

        let datasets = Datasets::connect(state).await?;
        for request in requests {
            let subject = format!("Dataset {}", request.name);
            let path = datasets.stage(request).await.context(subject)?;
            print(&format!("{}\n", path.display()))?;
        }
        Ok(())
    }
}
