//! Choosing a workload, and running it in a folder of its own.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use millrace_core::size;
use tokio_util::sync::CancellationToken;

use crate::{
    checkpoint, io500,
    run::{Figure, Run},
    training,
};

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    /// MLPerf-shaped: samples of 146.6 MB, one to a file
    Unet3d,
    /// MLPerf-shaped: samples of 114.7 kB, 1,251 to a file
    Resnet50,
    /// MLPerf-shaped: samples of 2.83 MB, one to a file
    Cosmoflow,
    /// Every rank saves a shard, and loads another's
    Checkpoint,
    /// The easy and hard patterns of IO500, for data and for metadata
    Io500,
}

/// A workload and its size. It makes its own files, checks what it reads, and removes them.
pub struct Benchmark {
    pub workload: Workload,
    /// How much data to make: the dataset, the whole checkpoint, or the most that an IO500 phase writes.
    pub size_bytes: u64,
    /// How long a training trial or an IO500 phase lasts.
    pub duration: Duration,
    /// Readers for each accelerator, or ranks.
    pub threads: u16,
    /// How many accelerators training emulates, or `None` to find the most that stay fed.
    pub accelerators: Option<u16>,
}

/// What a benchmark measured. The figures stand even if its files could not be removed.
pub struct Outcome {
    pub figures: Vec<Figure>,
    pub cleanup: Result<()>,
}

impl Benchmark {
    /// Fails unless the settings suit a workload that has ranks, and no accelerators.
    fn check_ranks(&self) -> Result<()> {
        ensure!(
            self.accelerators.is_none(),
            "--accelerators is for the training workloads; --threads sets the ranks"
        );
        ensure!(
            self.size_bytes >> 20 >= self.threads.into(),
            "--size must be at least 1Mi for each of --threads"
        );
        Ok(())
    }

    fn measure(&self, folder: &Path, stop: CancellationToken) -> Result<Vec<Figure>> {
        let run = Run {
            folder,
            size_bytes: self.size_bytes,
            duration: self.duration,
            threads: self.threads.into(),
            stop,
        };
        match self.workload {
            Workload::Unet3d => training::run(&run, training::UNET3D, self.accelerators),
            Workload::Resnet50 => training::run(&run, training::RESNET50, self.accelerators),
            Workload::Cosmoflow => training::run(&run, training::COSMOFLOW, self.accelerators),
            Workload::Checkpoint => {
                self.check_ranks()?;
                checkpoint::run(&run)
            }
            Workload::Io500 => {
                self.check_ranks()?;
                io500::run(&run)
            }
        }
    }

    /// Runs in a new folder inside `folder`. It blocks.
    pub fn run(&self, folder: &Path, stop: CancellationToken) -> Result<Outcome> {
        let shown = folder.display();
        let stats = rustix::fs::statvfs(folder).with_context(|| format!("cannot use the folder {shown}"))?;
        let free = stats.f_bavail.saturating_mul(stats.f_frsize);
        ensure!(free >= self.size_bytes, "{shown} has {} free: lower --size", size::display(free));

        let scratch = folder.join(format!("millrace-bench-{:08x}", fastrand::u32(..)));
        fs::create_dir(&scratch).with_context(|| format!("cannot write in {shown}"))?;
        let figures = self.measure(&scratch, stop);
        let cleanup =
            fs::remove_dir_all(&scratch).with_context(|| format!("cannot remove {}", scratch.display()));
        Ok(Outcome { figures: figures?, cleanup })
    }
}
