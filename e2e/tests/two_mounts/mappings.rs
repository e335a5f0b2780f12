//! Mappings and cached pages, between two clients at `a` and `b`.

use std::{fs, fs::File, os::unix::fs::FileExt};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{on_both, pair, read_write},
    shared_memory::{COMMITS, commits_kept},
    shell::errno,
};
use rustix::{
    fs::{FlockOperation, fcntl_lock, flock},
    io::Errno,
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn databases_keep_every_commit_that_they_report() {
    let (_b, pool) = pair(&[]);
    let run = |folders: [&str; 2]| {
        commits_kept(|rank, command| {
            pool.sh(&format!(
                "/usr/bin/python3 $REPOSITORY/e2e/programs/shared_memory.py {} {command}",
                folders[rank]
            ))
        })
    };
    assert_eq!(run(["a/together", "a/together"]), [2 * COMMITS; 2]);
    assert_eq!(run(["a/apart", "b/apart"]), [COMMITS; 2], "one rank goes on, and the other is refused");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_mapping_leaves_alone_what_another_mount_writes_appends_or_truncates() {
    let (_b, pool) = pair(&[]);
    for (change, expected) in
        [("printf X 1<> b/f", "XmC"), ("printf D >> b/f", "AmCD"), ("truncate -s 1 b/f", "A")]
    {
        fs::write(pool.path("a/f"), "ABC").unwrap();
        let file = read_write(&pool, "a/f");
        // Started first, since a child that inherits the descriptor would flush it.
        let other = pool.prepared(change);
        let mut mapping = Mapping::new(&file, true);
        mapping.bytes()[1] = b'm';
        other.run();
        file.sync_all().unwrap();
        assert_eq!(fs::read_to_string(pool.path("b/f")).unwrap(), expected);
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn two_mappings_that_change_one_byte_do_not_both_succeed() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "old").unwrap();
    let files = ["a/f", "b/f"].map(|name| read_write(&pool, name));
    let mut mappings = files.each_ref().map(|file| Mapping::new(file, true));
    mappings[0].bytes()[1] = b'A';
    mappings[1].bytes()[1] = b'B';
    let outcomes = files.each_ref().map(|file| errno(file.sync_all()));
    let expected = if outcomes == [None, Some(libc::EIO)] { "oAd" } else { "oBd" };
    assert!(outcomes.contains(&None) && outcomes.contains(&Some(libc::EIO)), "{outcomes:?}");
    on_both(|side| assert_eq!(fs::read_to_string(pool.path(side).join("f")).unwrap(), expected));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_mapped_counter_under_a_lock_loses_nothing() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/counter"), [0]).unwrap();
    on_both(|side| {
        let file = read_write(&pool, &format!("{side}/counter"));
        let mut mapping = Mapping::new(&file, true);
        for _ in 0..50 {
            fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
            mapping.bytes()[0] += 1;
            fcntl_lock(&file, FlockOperation::Unlock).unwrap();
        }
    });
    assert_eq!(fs::read(pool.path("b/counter")).unwrap(), [100]);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn an_unlock_waits_for_every_page_that_the_kernel_has_queued() {
    let (_b, pool) = pair(&[]);
    let file = read_write(&pool, "a/f");
    file.set_len(1000 * 8192).unwrap();
    let reader = File::open(pool.path("b/f")).unwrap();
    fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();
    let mut mapping = Mapping::new(&file, true);
    // Each page is a request of its own, which is far more than the kernel sends at once.
    for page in mapping.bytes().chunks_mut(8192) {
        page[0] = 1;
    }
    drop(mapping);
    fcntl_lock(&file, FlockOperation::Unlock).unwrap();
    assert!(Mapping::new(&reader, false).bytes().chunks(8192).all(|page| page[0] == 1));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_refused_lock_beside_it_does_not_hide_shared_memory() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "memory").unwrap();
    let [first, second, far] = ["a/f", "a/f", "b/f"].map(|name| read_write(&pool, name));
    flock(&first, FlockOperation::LockExclusive).unwrap();
    let mut mapping = Mapping::new(&first, true);
    mapping.bytes()[0] = b'M';
    assert_eq!(flock(&second, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    flock(&first, FlockOperation::LockShared).unwrap();
    assert_eq!(flock(&far, FlockOperation::LockShared), Err(Errno::NOLCK));

    // What describes that memory is in the pool before another mount gets in.
    let log = read_write(&pool, "a/log");
    log.write_all_at(b"commit", 0).unwrap();
    flock(&first, FlockOperation::Unlock).unwrap();
    flock(&far, FlockOperation::LockShared).unwrap();
    assert_eq!(fs::read(pool.path("b/log")).unwrap(), b"commit");
}
