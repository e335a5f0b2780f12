//! Two mounts of one pool, and what tests do with files on them.

use std::{fs::File, thread};

use crate::pool::{Mount, Pool};

/// A pool that is mounted at `a`, and a second client at `b`.
pub fn pair(arguments: &[&str]) -> (Mount, Pool) {
    let pool = Pool::new(arguments);
    (pool.mount(&["b"]), pool)
}

pub fn on_both(work: impl Fn(&str) + Sync) {
    thread::scope(|scope| drop(["a", "b"].map(|side| scope.spawn(|| work(side)))));
}

pub fn read_write(pool: &Pool, name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(pool.path(name)).unwrap()
}

pub fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    release.split('.').take(2).map(|number| number.parse::<u32>().unwrap()).ge(version)
}
