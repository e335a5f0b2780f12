//! Many clients that write and read at once.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use millrace_client::fs::{Context, FileSystem, Placement};
use millrace_core::ids::InodeId;

use crate::pool::{make, mount};

const FILE_BYTES: usize = 4 << 20;
const PHASE: Duration = Duration::from_secs(8);

/// Moves whole files until the phase has ended, and returns how many bytes that was.
async fn stream(fs: Arc<FileSystem>, file: InodeId, is_writing: bool, end: Instant) -> Result<usize> {
    let bytes = vec![file.0 as u8; FILE_BYTES];
    let mut moved = 0;
    let handle = fs.open(file, true).await?.handle;
    loop {
        if is_writing {
            fs.write(&mut Context::default(), handle, Placement::At(0), &bytes).await?;
            fs.sync(handle).await?;
        } else {
            let parts = fs.read_fixed(handle, 0, FILE_BYTES as u32).await?;
            ensure!(parts.len() == 4 && parts.iter().all(|part| part[0] == bytes[0]), "wrong bytes");
        }
        moved += FILE_BYTES;
        if Instant::now() > end {
            return Ok(fs.release(handle).await.map(|()| moved)?);
        }
    }
}

/// Returns the MiB a second that they write together, and that they read.
async fn clients(keys: &Path, seed: &str, count: usize) -> Result<[u64; 2]> {
    let run = fastrand::u32(..);
    let join = async |number| {
        let fs = mount(keys, seed, format!("{run}-{number}")).await?;
        anyhow::Ok((make(&fs, InodeId::ROOT, format!("{run}-{number}"), 0o100_644).await?, fs))
    };
    let clients = try_join_all((0..count).map(join)).await?;
    let mut rates = [0; 2];
    for (rate, (phase, is_writing)) in rates.iter_mut().zip([("write", true), ("read", false)]) {
        let began = Instant::now();
        let end = began + PHASE;
        let tasks = clients.iter().map(|(file, fs)| tokio::spawn(stream(fs.clone(), *file, is_writing, end)));
        let moved = try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?;
        let total = moved.iter().sum::<usize>();
        let slowest = moved.iter().min().unwrap_or(&0);
        *rate = ((total >> 20) as f64 / began.elapsed().as_secs_f64()) as u64;
        println!(
            "{count} clients {phase} {rate} MiB/s; the slowest gets {}% of the mean",
            100 * slowest * count / total.max(1)
        );
    }
    try_join_all(clients.iter().map(|(_, fs)| fs.unmount())).await?;
    Ok(rates)
}

/// Runs each of the counts in turn, and then prints the medians of those that are the same.
pub async fn compare(keys: &Path, seed: &str, counts: &[usize]) -> Result<()> {
    let mut runs = BTreeMap::<usize, Vec<[u64; 2]>>::new();
    for &count in counts {
        runs.entry(count).or_default().push(clients(keys, seed, count).await?);
    }
    for (count, mut runs) in runs {
        let [write, read] = [0, 1].map(|phase| {
            runs.sort_by_key(|rates| rates[phase]);
            runs[runs.len() / 2][phase]
        });
        println!(
            "{count} clients, as the median of {} runs: write {write} MiB/s, read {read} MiB/s",
            runs.len()
        );
    }
    Ok(())
}
