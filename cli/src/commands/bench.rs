//! `millrace bench`: workloads for any folder, on any file system.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, value_parser};
use millrace_bench::{Benchmark, Figure, MAX_ACCELERATORS, Workload};
use millrace_core::size;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::output::Output;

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
    #[arg(long, value_parser = value_parser!(u16).range(1..=i64::from(MAX_ACCELERATORS)))]
    accelerators: Option<u16>,
    #[command(flatten)]
    output: Output,
}

impl Bench {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let benchmark = Benchmark {
            workload: self.workload,
            size_bytes: self.size,
            duration: Duration::from_secs(self.seconds),
            threads: self.threads,
            accelerators: self.accelerators,
        };
        let outcome = tokio::task::block_in_place(|| benchmark.run(&self.folder, stop))?;
        let figures = outcome.figures;
        let line = |Figure { name, value, unit }: &Figure| {
            format!("{name:<20} {value:>10.0$} {unit}\n", usize::from(value.fract() != 0.0))
        };
        let named =
            figures.iter().map(|figure| (figure.name, json!({"value": figure.value, "unit": figure.unit})));
        self.output.show(&named.collect::<serde_json::Value>(), || figures.iter().map(line).collect())?;
        outcome.cleanup
    }
}
