//! The cost of operations as a volume grows.

use std::{
    cell::Cell,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::try_join_all;
use millrace_client::{
    fs::{Context, FileSystem},
    pool::PoolClient,
};
use millrace_core::ids::InodeId;

use crate::{
    pool::{FILES_PER_DIRECTORY, SAMPLES, make},
    snapshots,
};

const WRITERS: usize = 125;

/// The longest that a change took to reach the drives' backups, until `stop`. It is what a restore could have lost.
async fn worst_lag(pool: &PoolClient, stop: &Cell<bool>) -> Result<Duration> {
    let mut worst = Duration::ZERO;
    while !stop.get() {
        let began = Instant::now();
        pool.metadata.await_backups(pool.view().map.pool).await?;
        worst = worst.max(began.elapsed());
    }
    Ok(worst)
}

/// Makes files as fast as it can while a full backup is made.
async fn back_up_under_load(fs: &FileSystem, pool: &PoolClient, count: usize) -> Result<()> {
    let directory = make(fs, InodeId::ROOT, format!("load-{count}"), 0o40_755).await?;
    let stop = Cell::new(false);
    let load = async |writer| {
        for name in (writer..).step_by(WRITERS).take_while(|_| !stop.get()) {
            make(fs, directory, name, 0o100_644).await?;
        }
        anyhow::Ok(())
    };
    let back_up = async {
        let began = Instant::now();
        let serial: u64 = pool.metadata.request_backup().await?;
        while pool.refresh().await?.backup().is_none_or(|stamp| stamp.serial < serial) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        stop.set(true);
        anyhow::Ok(began.elapsed())
    };
    let (took, lag, _) =
        tokio::try_join!(back_up, worst_lag(pool, &stop), try_join_all((0..WRITERS).map(load)))?;
    println!(
        "{count} files: under that load, a full backup takes {took:.0?}, and the log lags at most {lag:.1?}"
    );
    Ok(())
}

/// `uncached` is a session that keeps no answers, so that each lookup is the owner's.
pub async fn grow(
    fs: Arc<FileSystem>,
    uncached: &FileSystem,
    pool: &PoolClient,
    pid: u32,
    counts: &[usize],
) -> Result<()> {
    let mut directories = Vec::new();
    for &count in counts {
        let began = Instant::now();
        let before = directories.len();
        for number in before..count / FILES_PER_DIRECTORY {
            let directory = make(&fs, InodeId::ROOT, number, 0o40_755).await?;
            let fs = &fs;
            let fill = async |first| {
                for name in (first..FILES_PER_DIRECTORY).step_by(WRITERS) {
                    make(fs, directory, name, 0o100_644).await?;
                }
                anyhow::Ok(())
            };
            try_join_all((0..WRITERS).map(fill)).await?;
            directories.push(directory);
        }
        let rate =
            ((directories.len() - before) * FILES_PER_DIRECTORY) as f64 / began.elapsed().as_secs_f64();
        let mut looking = Duration::ZERO;
        let mut making = Duration::ZERO;
        let somewhere = || directories[fastrand::usize(..directories.len())];
        for sample in 0..SAMPLES {
            let name = fastrand::usize(..FILES_PER_DIRECTORY).to_string();
            let began = Instant::now();
            uncached.lookup(&mut Context::default(), somewhere(), name.as_bytes()).await?;
            let looked = Instant::now();
            make(&fs, somewhere(), format!("{count}-{sample}"), 0o100_644).await?;
            looking += looked - began;
            making += looked.elapsed();
        }
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
        let lookup = looking / SAMPLES;
        let create = making / SAMPLES;
        println!(
            "{count} files: {rate:.0} creates/s together; alone, a lookup {lookup:.0?} and a create \
             {create:.0?}; peak {peak}"
        );
        back_up_under_load(&fs, pool, count).await?;
    }
    snapshots::measure(&fs, uncached, pool, &directories).await?;
    Ok(fs.unmount().await?)
}
