//! Emulated accelerators, shaped like MLPerf Storage's. Each has readers that fetch ahead of it. A step begins
//! when all of them have a batch, as after an all-reduce, and is then only a sleep.

use std::{
    fs::File,
    path::PathBuf,
    sync::{
        mpsc,
        mpsc::{Receiver, SyncSender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use millrace_core::size;

use crate::{
    data::{Block, forget, transfers},
    run::{Figure, MIB, Run, joined},
};

pub const MAX_ACCELERATORS: u16 = 256;
const MAX_READERS: usize = 2048;
const PREFETCHED_BATCHES: u64 = 2;

#[derive(Clone, Copy)]
pub struct Model {
    sample_bytes: u64,
    samples_per_file: u64,
    batch: u64,
    step: Duration,
    passing_percent: f64,
}

pub const UNET3D: Model = Model {
    sample_bytes: 146_600_000,
    samples_per_file: 1,
    batch: 7,
    step: Duration::from_millis(323),
    passing_percent: 90.0,
};
pub const RESNET50: Model = Model {
    sample_bytes: 114_700,
    samples_per_file: 1251,
    batch: 400,
    step: Duration::from_millis(224),
    passing_percent: 90.0,
};
pub const COSMOFLOW: Model = Model {
    sample_bytes: 2_830_000,
    samples_per_file: 1,
    batch: 1,
    step: Duration::from_micros(3500),
    passing_percent: 70.0,
};

impl Model {
    fn file_bytes(self) -> u64 {
        self.sample_bytes * self.samples_per_file
    }
}

/// How busy so many accelerators were kept.
#[derive(Clone, Copy)]
struct Trial {
    accelerators: usize,
    busy_percent: f64,
}

struct Dataset<'a> {
    run: &'a Run<'a>,
    model: Model,
    files: u64,
}

impl Dataset<'_> {
    fn path(&self, file: u64) -> PathBuf {
        self.run.folder.join(file.to_string())
    }

    /// Reads samples until nobody takes them. Readers share no file, so none is served from pages that another has
    /// cached.
    fn feed(&self, reader: usize, readers: usize, samples: SyncSender<()>) -> Result<()> {
        let mut own: Vec<u64> = (reader as u64..self.files).step_by(readers).collect();
        let mut block = Block::new();
        loop {
            fastrand::shuffle(&mut own);
            for &number in &own {
                let file = File::open(self.path(number))?;
                let mut sent = 0;
                for (offset, len) in transfers(self.model.file_bytes()) {
                    self.run.check_stop()?;
                    block.read(&file, number, offset, len)?;
                    while (sent + 1) * self.model.sample_bytes <= offset + len as u64 {
                        if samples.send(()).is_err() {
                            return forget(&file);
                        }
                        sent += 1;
                    }
                }
                forget(&file)?;
            }
        }
    }

    /// The share of the time that was spent computing, from the first batch on. `None` if a reader failed.
    fn train(&self, queues: Vec<Receiver<()>>) -> Option<f64> {
        let fetch =
            || queues.iter().try_for_each(|queue| (0..self.model.batch).try_for_each(|_| queue.recv().ok()));
        fetch()?;
        let began = Instant::now();
        let mut computing = Duration::ZERO;
        while began.elapsed() < self.run.duration {
            let step = Instant::now();
            std::thread::sleep(self.model.step);
            computing += step.elapsed();
            fetch()?;
        }
        Some(100.0 * computing.as_secs_f64() / began.elapsed().as_secs_f64())
    }

    fn trial(&self, accelerators: usize) -> Result<Trial> {
        let depth = (PREFETCHED_BATCHES * self.model.batch) as usize;
        let threads = self.run.threads;
        let percent = std::thread::scope(|scope| {
            let (senders, queues): (Vec<_>, Vec<_>) =
                (0..accelerators).map(|_| mpsc::sync_channel(depth)).unzip();
            let start = |reader: usize| {
                let sender = senders[reader / threads].clone();
                scope.spawn(move || self.feed(reader, accelerators * threads, sender))
            };
            let readers: Vec<_> = (0..accelerators * threads).map(start).collect();
            drop(senders);
            let percent = self.train(queues);
            readers.into_iter().try_for_each(joined)?;
            percent.context("the readers stopped")
        })?;
        eprintln!("{accelerators} accelerators: {percent:.1}% busy");
        Ok(Trial { accelerators, busy_percent: percent })
    }

    fn is_fed(&self, trial: Trial) -> bool {
        trial.busy_percent >= self.model.passing_percent
    }

    /// The largest trial that is fed, up to `most` accelerators. From one that is, it doubles their number until they
    /// starve, and then bisects.
    fn search(&self, mut fed: Trial, most: usize) -> Result<Trial> {
        let mut starved = None;
        while fed.accelerators + 1 < starved.unwrap_or(most + 1) {
            let count = match starved {
                Some(starved) => fed.accelerators.midpoint(starved),
                None => (2 * fed.accelerators).min(most),
            };
            let trial = self.trial(count)?;
            if self.is_fed(trial) {
                fed = trial;
            } else {
                starved = Some(count);
            }
        }
        if starved.is_none() {
            eprintln!("no more can be tried with this --size and --threads");
        }
        Ok(fed)
    }
}

/// Measures so many `accelerators`, or else finds the most that stay fed.
pub fn run(run: &Run, model: Model, accelerators: Option<u16>) -> Result<Vec<Figure>> {
    let dataset = Dataset { run, model, files: run.size_bytes / model.file_bytes() };
    let first = usize::from(accelerators.unwrap_or(1));
    let most = ((dataset.files as usize).min(MAX_READERS) / run.threads).min(MAX_ACCELERATORS.into());
    ensure!(
        first * run.threads <= MAX_READERS,
        "--accelerators times --threads can be at most {MAX_READERS}"
    );
    let needed = size::display((model.file_bytes() * (first * run.threads) as u64).next_multiple_of(1 << 30));
    ensure!(
        first <= most,
        "each reader needs a file of its own: raise --size to {needed}, or lower --threads"
    );
    run.together(|thread| {
        let mut block = Block::new();
        (thread as u64..dataset.files)
            .step_by(run.threads)
            .try_for_each(|file| block.save(run, &dataset.path(file), file, model.file_bytes()))
    })?;

    let mut shown = dataset.trial(first)?;
    if accelerators.is_none() && dataset.is_fed(shown) {
        shown = dataset.search(shown, most)?;
    }
    let fed = if dataset.is_fed(shown) { shown.accelerators } else { 0 };
    let count = shown.accelerators as f64;
    let percent = shown.busy_percent;
    let rate =
        count * percent / 100.0 * (model.batch * model.sample_bytes) as f64 / MIB / model.step.as_secs_f64();
    Ok(vec![
        Figure { name: "accelerators", value: count, unit: "emulated H100s, MLPerf-shaped" },
        Figure { name: "utilisation", value: percent, unit: "%" },
        Figure { name: "passing", value: model.passing_percent, unit: "%" },
        Figure { name: "read", value: rate, unit: "MiB/s" },
        Figure { name: "fed", value: fed as f64, unit: "emulated H100s" },
    ])
}
