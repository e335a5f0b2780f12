//! A sharded checkpoint, saved as trainers do it: write, sync, rename.

use std::{fs, fs::File};

use anyhow::Result;

use crate::{
    data::{Block, transfers},
    run::{Figure, Run},
};

pub fn run(run: &Run) -> Result<Vec<Figure>> {
    let shard_bytes = run.size_bytes / run.threads as u64;
    let path = |rank: usize| run.folder.join(format!("rank-{rank}"));

    let save = run.together(|rank| {
        let draft = path(rank).with_extension("tmp");
        Block::new().save(run, &draft, rank as u64, shard_bytes)?;
        fs::rename(draft, path(rank))?;
        Ok(File::open(run.folder)?.sync_all()?)
    })?;
    let load = run.together(|rank| {
        let other = run.neighbour(rank);
        let mut block = Block::new();
        let file = File::open(path(other))?;
        for (offset, len) in transfers(shard_bytes) {
            run.check_stop()?;
            block.read(&file, other as u64, offset, len)?;
        }
        Ok(())
    })?;

    let bytes = shard_bytes * run.threads as u64;
    Ok(vec![Figure::bandwidth("save", bytes, save.seconds), Figure::bandwidth("load", bytes, load.seconds)])
}
