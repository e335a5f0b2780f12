//! A sharded checkpoint, saved as trainers do it: write, sync, rename.

use std::{fs, fs::File};

use anyhow::Result;

use crate::{
    Figure, MIB, Run,
    data::{Block, transfers},
};

pub fn run(run: &Run) -> Result<Vec<Figure>> {
    let shard_bytes = run.size_bytes / run.threads as u64;
    let path = |rank: usize| run.folder.join(format!("rank-{rank}"));
    let (_, save_s) = run.together(|rank| {
        let draft = path(rank).with_extension("tmp");
        Block::new().save(run, &draft, rank as u64, shard_bytes)?;
        fs::rename(draft, path(rank))?;
        Ok(File::open(run.folder)?.sync_all()?)
    })?;
    let (_, load_s) = run.together(|rank| {
        let other = (rank + 1) % run.threads;
        let mut block = Block::new();
        let file = File::open(path(other))?;
        transfers(shard_bytes).try_for_each(|(offset, len)| {
            run.check_stop().and_then(|()| block.read(&file, other as u64, offset, len))
        })
    })?;
    let rate = |name, seconds: f64| Figure {
        name,
        value: (shard_bytes * run.threads as u64) as f64 / MIB / seconds,
        unit: "MiB/s",
    };
    Ok(vec![rate("save", save_s), rate("load", load_s)])
}
