//! What small files cost the drives.

use std::fs;

use millrace_e2e::{pool::Pool, shell::random_bytes};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_small_file_costs_each_of_its_drives_one_flush_and_no_inode_and_outlives_a_kill() {
    const FILES: u64 = 200;
    let mut pool = Pool::new(&[]);
    for number in 0..FILES {
        fs::write(pool.path(&format!("a/{number}")), random_bytes(number, 32 << 10)).unwrap();
    }
    // At 4+2 a small file has three shards, and a file for each would take six flushes. The margin is for making the
    // logs, and for background work.
    let flushes = pool.local().metric(&["target_flushes"]);
    assert!(flushes <= 4 * FILES, "{flushes} flushes");
    let inodes: u64 = pool.sh("find state/drives -path '*/shards/*' -type f | wc -l").parse().unwrap();
    assert!(inodes <= FILES / 2, "{inodes} files on the drives");

    pool.kill();
    pool.start(&[]);
    for number in 0..FILES {
        assert!(fs::read(pool.path(&format!("a/{number}"))).unwrap() == random_bytes(number, 32 << 10));
    }
}
