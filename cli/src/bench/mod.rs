//! `millrace bench`: workloads for any folder, on any file system.

mod checkpoint;
mod data;
mod io500;
mod training;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use millrace_core::size;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::output::Output;

const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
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

/// It makes its own files, checks what it reads, and removes them.
#[derive(Args)]
pub struct Bench {
    #[arg(value_enum)]
    workload: Workload,
    /// A folder on the file system to measure
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// How much data to make: the dataset, the whole checkpoint, or the most that an IO500 phase writes
    #[arg(long, default_value = "4Gi", value_parser = size::parse)]
    size: u64,
    /// How long a training trial or an IO500 phase lasts
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// Readers for each accelerator, or ranks
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    threads: u16,
    /// For training: emulate this many H100s [default: find the most that stay fed]
    #[arg(long, value_parser = value_parser!(u16).range(1..=i64::from(training::MAX_ACCELERATORS)))]
    accelerators: Option<u16>,
    #[command(flatten)]
    output: Output,
}

/// What every workload runs with.
struct Run<'a> {
    folder: &'a Path,
    size_bytes: u64,
    duration: Duration,
    threads: usize,
    stop: CancellationToken,
}

struct Figure {
    name: &'static str,
    value: f64,
    unit: &'static str,
}

impl Run<'_> {
    fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.is_cancelled(), "stopped");
        Ok(())
    }

    /// Runs `work` on each thread, and returns what each gave, and the seconds that all took.
    fn together<T: Send>(&self, work: impl Fn(usize) -> Result<T> + Sync) -> Result<(Vec<T>, f64)> {
        let (began, work) = (Instant::now(), &work);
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

impl Bench {
    fn measure(&self, folder: &Path, stop: CancellationToken) -> Result<Vec<Figure>> {
        let run = Run {
            folder,
            size_bytes: self.size,
            duration: Duration::from_secs(self.seconds),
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
                    self.size >> 20 >= self.threads.into(),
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

    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let (shown, scratch) =
            (self.folder.display(), self.folder.join(format!("millrace-bench-{:08x}", fastrand::u32(..))));
        let stats =
            rustix::fs::statvfs(&self.folder).with_context(|| format!("cannot use the folder {shown}"))?;
        let free = stats.f_bavail.saturating_mul(stats.f_frsize);
        ensure!(free >= self.size, "{shown} has {} free: lower --size", size::display(free));
        fs::create_dir(&scratch).with_context(|| format!("cannot write in {shown}"))?;
        let (figures, removed) =
            tokio::task::block_in_place(|| (self.measure(&scratch, stop), fs::remove_dir_all(&scratch)));
        let figures = figures?;
        let line = |Figure { name, value, unit }: &Figure| {
            format!("{name:<20} {value:>10.0$} {unit}\n", usize::from(value.fract() != 0.0))
        };
        let named =
            figures.iter().map(|figure| (figure.name, json!({"value": figure.value, "unit": figure.unit})));
        self.output.show(&named.collect::<serde_json::Value>(), || figures.iter().map(line).collect())?;
        removed.with_context(|| format!("cannot remove {}", scratch.display()))
    }
}
