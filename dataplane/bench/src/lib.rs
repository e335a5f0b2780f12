//! `millrace bench`: workloads for any folder, on any file system.

mod checkpoint;
mod data;
mod io500;
mod training;

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use millrace_core::size;
use tokio_util::sync::CancellationToken;

pub use self::training::MAX_ACCELERATORS;

const MIB: f64 = (1 << 20) as f64;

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

/// What every workload runs with.
struct Run<'a> {
    folder: &'a Path,
    size_bytes: u64,
    duration: Duration,
    threads: usize,
    stop: CancellationToken,
}

pub struct Figure {
    pub name: &'static str,
    pub value: f64,
    pub unit: &'static str,
}

impl Run<'_> {
    fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.is_cancelled(), "stopped");
        Ok(())
    }

    /// Runs `work` on each thread, and returns what each gave, and the seconds that all took.
    fn together<T: Send>(&self, work: impl Fn(usize) -> Result<T> + Sync) -> Result<(Vec<T>, f64)> {
        let began = Instant::now();
        let work = &work;
        let outcomes: Result<Vec<T>> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.threads).map(|rank| scope.spawn(move || work(rank))).collect();
            threads.into_iter().map(joined).collect()
        });
        Ok((outcomes?, began.elapsed().as_secs_f64()))
    }
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Benchmark {
    fn measure(&self, folder: &Path, stop: CancellationToken) -> Result<Vec<Figure>> {
        let run = Run {
            folder,
            size_bytes: self.size_bytes,
            duration: self.duration,
            threads: self.threads.into(),
            stop,
        };
        let model = match self.workload {
            Workload::Unet3d => training::UNET3D,
            Workload::Resnet50 => training::RESNET50,
            Workload::Cosmoflow => training::COSMOFLOW,
            Workload::Checkpoint | Workload::Io500 => {
                ensure!(
                    self.accelerators.is_none(),
                    "--accelerators is for the training workloads; --threads sets the ranks"
                );
                ensure!(
                    self.size_bytes >> 20 >= self.threads.into(),
                    "--size must be at least 1Mi for each of --threads"
                );
                return if matches!(self.workload, Workload::Io500) {
                    io500::run(&run)
                } else {
                    checkpoint::run(&run)
                };
            }
        };
        training::run(&run, model, self.accelerators)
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
