//! The patterns of IO500's `ior` and `mdtest` phases, with threads for ranks. Each rank writes until the time
//! is up, and then reads what its neighbour wrote.

use std::{fs, fs::File, path::Path, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    data::{Block, TRANSFER_BYTES, forget},
    run::{Figure, Run},
};

const HARD_TRANSFER_BYTES: usize = 47_008;
const HARD_FILE_BYTES: usize = 3901;

#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    Easy,
    Hard,
}

/// Calls `step` with 0, 1, … until the time is up or there have been `most`, and returns how many there were.
fn for_a_while(run: &Run, most: u64, mut step: impl FnMut(u64) -> Result<()>) -> Result<u64> {
    let began = Instant::now();
    let mut done = 0;
    while done < most && began.elapsed() < run.duration {
        run.check_stop()?;
        step(done)?;
        done += 1;
    }
    Ok(done)
}

/// The `ior` phases. Easy: large transfers, to a file for each rank. Hard: the ranks' odd-sized transfers alternate in
/// one file.
fn data(run: &Run, pattern: Pattern) -> Result<[Figure; 2]> {
    let is_shared = pattern == Pattern::Hard;
    let len = if is_shared { HARD_TRANSFER_BYTES } else { TRANSFER_BYTES };
    let key = |rank: usize| if is_shared { 0 } else { rank as u64 };
    let path = |rank| run.folder.join(format!("data-{}", key(rank)));
    let offset = |rank: usize, number: u64| {
        len as u64 * if is_shared { number * run.threads as u64 + rank as u64 } else { number }
    };

    let write = run.together(|rank| {
        let file = File::options().write(true).create(true).truncate(false).open(path(rank))?;
        let mut block = Block::new();
        let count = for_a_while(run, run.size_bytes / (len * run.threads) as u64, |number| {
            block.write(&file, key(rank), offset(rank, number), len)
        })?;
        file.sync_all()?;
        forget(&file)?;
        Ok(count)
    })?;
    let read = run.together(|rank| {
        let other = run.neighbour(rank);
        let mut block = Block::new();
        let file = File::open(path(other))?;
        for number in 0..write.results[other] {
            run.check_stop()?;
            block.read(&file, key(other), offset(other, number), len)?;
        }
        Ok(())
    })?;

    let files = if is_shared { 1 } else { run.threads };
    for rank in 0..files {
        fs::remove_file(path(rank))?;
    }

    let bytes = write.results.iter().sum::<u64>() * len as u64;
    let [write_name, read_name] = match pattern {
        Pattern::Easy => ["ior-easy-write", "ior-easy-read"],
        Pattern::Hard => ["ior-hard-write", "ior-hard-read"],
    };
    Ok([
        Figure::bandwidth(write_name, bytes, write.seconds),
        Figure::bandwidth(read_name, bytes, read.seconds),
    ])
}

/// The `mdtest` phases. Easy: empty files, in a folder for each rank. Hard: small files, all in one folder, which are
/// also read.
fn metadata(run: &Run, pattern: Pattern) -> Result<Vec<Figure>> {
    let is_hard = pattern == Pattern::Hard;
    let len = if is_hard { HARD_FILE_BYTES } else { 0 };
    let folder = |rank: usize| run.folder.join(if is_hard { "hard".into() } else { format!("easy-{rank}") });
    let path = |rank: usize, number: u64| folder(rank).join(format!("{rank}.{number}"));
    let key = |rank: usize, number: u64| number * run.threads as u64 + rank as u64;
    for rank in 0..run.threads {
        fs::create_dir_all(folder(rank))?;
    }

    let create = run.together(|rank| {
        let mut block = Block::new();
        for_a_while(run, run.size_bytes / (4096 * run.threads) as u64, |number| {
            block.write(&File::create_new(path(rank, number))?, key(rank, number), 0, len)
        })
    })?;
    // Has each rank act on every file of its neighbour's, and returns the seconds that it took.
    let visit = |action: &(dyn Fn(&mut Block, &Path, u64) -> Result<()> + Sync)| {
        let phase = run.together(|rank| {
            let other = run.neighbour(rank);
            let mut block = Block::new();
            for number in 0..create.results[other] {
                run.check_stop()?;
                action(&mut block, &path(other, number), key(other, number))?;
            }
            Ok(())
        });
        phase.map(|phase| phase.seconds)
    };
    let files = create.results.iter().sum::<u64>() as f64;
    let figure = |name, seconds: f64| Figure { name, value: files / seconds, unit: "files/s" };
    let [write_name, stat_name, delete_name] = match pattern {
        Pattern::Easy => ["mdtest-easy-write", "mdtest-easy-stat", "mdtest-easy-delete"],
        Pattern::Hard => ["mdtest-hard-write", "mdtest-hard-stat", "mdtest-hard-delete"],
    };

    let stat_s = visit(&|_, path, _| {
        ensure!(fs::metadata(path)?.len() == len as u64, "WRONG SIZE of {}", path.display());
        Ok(())
    })?;
    let mut figures = vec![figure(write_name, create.seconds), figure(stat_name, stat_s)];
    if is_hard {
        rustix::fs::syncfs(File::open(run.folder)?)?;
        visit(&|_, path, _| forget(&File::open(path)?))?;
        let read_s = visit(&|block, path, key| block.read(&File::open(path)?, key, 0, len))?;
        figures.push(figure("mdtest-hard-read", read_s));
    }
    let delete_s = visit(&|_, path, _| Ok(fs::remove_file(path)?))?;
    figures.push(figure(delete_name, delete_s));
    Ok(figures)
}

pub fn run(run: &Run) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    figures.extend(data(run, Pattern::Easy)?);
    figures.extend(data(run, Pattern::Hard)?);
    figures.extend(metadata(run, Pattern::Easy)?);
    figures.extend(metadata(run, Pattern::Hard)?);
    Ok(figures)
}
