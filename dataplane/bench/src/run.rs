//! What every workload runs with, and what it reports.

use std::{
    path::Path,
    thread::ScopedJoinHandle,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

pub const MIB: f64 = (1 << 20) as f64;

/// One result of a workload.
pub struct Figure {
    pub name: &'static str,
    pub value: f64,
    pub unit: &'static str,
}

impl Figure {
    pub(crate) fn bandwidth(name: &'static str, bytes: u64, seconds: f64) -> Self {
        Self { name, value: bytes as f64 / MIB / seconds, unit: "MiB/s" }
    }
}

pub struct Run<'a> {
    /// An empty folder, which is removed afterwards.
    pub folder: &'a Path,
    pub size_bytes: u64,
    pub duration: Duration,
    pub threads: usize,
    pub stop: CancellationToken,
}

/// Work that all ranks did at once.
pub struct Phase<T> {
    /// What each rank returned.
    pub results: Vec<T>,
    /// How long the slowest took.
    pub seconds: f64,
}

impl Run<'_> {
    pub fn check_stop(&self) -> Result<()> {
        ensure!(!self.stop.is_cancelled(), "stopped");
        Ok(())
    }

    /// The rank whose files `rank` reads.
    pub fn neighbour(&self, rank: usize) -> usize {
        (rank + 1) % self.threads
    }

    /// Runs `work` on a thread for each rank.
    pub fn together<T: Send>(&self, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Phase<T>> {
        let began = Instant::now();
        let work = &work;
        let results: Result<Vec<T>> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.threads).map(|rank| scope.spawn(move || work(rank))).collect();
            threads.into_iter().map(joined).collect()
        });
        Ok(Phase { results: results?, seconds: began.elapsed().as_secs_f64() })
    }
}

/// Waits for a thread, and passes on its panic.
pub fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
