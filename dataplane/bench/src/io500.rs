//! The patterns of IO500's `ior` and `mdtest` phases, with threads for ranks. Each rank writes until the time
//! is up, and then reads what its neighbour wrote.

use std::{fs, fs::File, path::Path, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    Figure, MIB, Run,
    data::{Block, TRANSFER_BYTES, forget},
};

const HARD_TRANSFER_BYTES: usize = 47_008;
const HARD_FILE_BYTES: usize = 3901;

/// Calls `step` with 0, 1, … until the time is up or there have been `most`, and returns how many there were.
fn for_a_while(run: &Run, most: u64, mut step: impl FnMut(u64) -> Result<()>) -> Result<u64> {
    let began = Instant::now();
    let mut done = 0;
    while done < most && began.elapsed() < run.duration {
        run.check_stop().and_then(|()| step(done))?;
        done += 1;
    }
    Ok(done)
}

/// With `is_shared`, the ranks' transfers alternate in one file.
fn data(run: &Run, names: [&'static str; 2], len: usize, is_shared: bool) -> Result<[Figure; 2]> {
    let key = |rank: usize| if is_shared { 0 } else { rank as u64 };
    let path = |rank| run.folder.join(format!("data-{}", key(rank)));
    let offset = |rank: usize, number: u64| {
        len as u64 * if is_shared { number * run.threads as u64 + rank as u64 } else { number }
    };
    let (counts, write_s) = run.together(|rank| {
        let file = File::options().write(true).create(true).truncate(false).open(path(rank))?;
        let mut block = Block::new();
        let count = for_a_while(run, run.size_bytes / (len * run.threads) as u64, |number| {
            block.write(&file, key(rank), offset(rank, number), len)
        })?;
        file.sync_all()?;
        forget(&file).map(|()| count)
    })?;
    let (_, read_s) = run.together(|rank| {
        let other = (rank + 1) % run.threads;
        let mut block = Block::new();
        let file = File::open(path(other))?;
        (0..counts[other]).try_for_each(|number| {
            run.check_stop().and_then(|()| block.read(&file, key(other), offset(other, number), len))
        })
    })?;
    (0..if is_shared { 1 } else { run.threads }).try_for_each(|rank| fs::remove_file(path(rank)))?;
    let mebibytes = (counts.iter().sum::<u64>() * len as u64) as f64 / MIB;
    Ok([(names[0], write_s), (names[1], read_s)].map(|(name, seconds)| Figure {
        name,
        value: mebibytes / seconds,
        unit: "MiB/s",
    }))
}

/// Easy: empty files, in a folder for each rank. Hard: small files, all in one folder, which are also read.
fn metadata(run: &Run, names: &[&'static str], is_hard: bool) -> Result<Vec<Figure>> {
    let folder = |rank: usize| run.folder.join(if is_hard { "hard".into() } else { format!("easy-{rank}") });
    let path = |rank: usize, number: u64| folder(rank).join(format!("{rank}.{number}"));
    let len = if is_hard { HARD_FILE_BYTES } else { 0 };
    (0..run.threads).try_for_each(|rank| fs::create_dir_all(folder(rank)))?;
    let key = |rank: usize, number: u64| number * run.threads as u64 + rank as u64;
    let (counts, create_s) = run.together(|rank| {
        let mut block = Block::new();
        for_a_while(run, run.size_bytes / (4096 * run.threads) as u64, |number| {
            block.write(&File::create_new(path(rank, number))?, key(rank, number), 0, len)
        })
    })?;
    let visit = |action: &(dyn Fn(&mut Block, &Path, u64) -> Result<()> + Sync)| {
        let each = |rank: usize| {
            let other = (rank + 1) % run.threads;
            let mut block = Block::new();
            (0..counts[other]).try_for_each(|number| {
                run.check_stop().and_then(|()| action(&mut block, &path(other, number), key(other, number)))
            })
        };
        run.together(each).map(|(_, seconds)| seconds)
    };
    let stat_s = visit(&|_, path, _| {
        ensure!(fs::metadata(path)?.len() == len as u64, "WRONG SIZE of {}", path.display());
        Ok(())
    })?;
    let mut seconds = vec![create_s, stat_s];
    if is_hard {
        rustix::fs::syncfs(File::open(run.folder)?)?;
        visit(&|_, path, _| forget(&File::open(path)?))?;
        seconds.push(visit(&|block, path, key| block.read(&File::open(path)?, key, 0, len))?);
    }
    seconds.push(visit(&|_, path, _| Ok(fs::remove_file(path)?))?);
    let files = counts.iter().sum::<u64>() as f64;
    Ok(names
        .iter()
        .zip(seconds)
        .map(|(name, seconds)| Figure { name, value: files / seconds, unit: "files/s" })
        .collect())
}

pub fn run(run: &Run) -> Result<Vec<Figure>> {
    let mut figures = Vec::from(data(run, ["ior-easy-write", "ior-easy-read"], TRANSFER_BYTES, false)?);
    figures.extend(data(run, ["ior-hard-write", "ior-hard-read"], HARD_TRANSFER_BYTES, true)?);
    figures.extend(metadata(run, &["mdtest-easy-write", "mdtest-easy-stat", "mdtest-easy-delete"], false)?);
    figures.extend(metadata(
        run,
        &["mdtest-hard-write", "mdtest-hard-stat", "mdtest-hard-read", "mdtest-hard-delete"],
        true,
    )?);
    Ok(figures)
}
