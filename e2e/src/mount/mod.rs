//! Real FUSE mounts of a local pool.

mod bench;
mod commands;
mod datasets;
mod diagnosis;
mod drives;
mod durability;
mod exports;
mod forks;
mod formats;
mod healing;
mod mappings;
mod nodes;
mod posix;
mod programs;
mod sharing;
mod tiers;

use std::{fs::File, thread};

use crate::pool::{Mount, Pool};

/// A pool that is mounted at `a`, and a second client at `b`.
fn pair(arguments: &[&str]) -> (Mount, Pool) {
    let pool = Pool::new(arguments);
    (pool.mount(&["b"]), pool)
}

fn on_both(work: impl Fn(&str) + Sync) {
    thread::scope(|scope| drop(["a", "b"].map(|side| scope.spawn(|| work(side)))));
}

fn read_write(pool: &Pool, name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(pool.path(name)).unwrap()
}

fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split('.').take(2).map(|number| number.parse::<u32>().unwrap()).ge(version)
}
