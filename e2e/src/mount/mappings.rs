//! Mappings and cached pages, between two clients at `a` and `b`.

use std::{
    fs::{self, File, FileTimes},
    io::Read,
    os::unix::fs::FileExt,
};

use rustix::{
    fs::{FlockOperation, fcntl_lock, flock, sendfile},
    io::Errno,
};

use super::{on_both, pair, read_write};
use crate::{
    mapping::Mapping,
    shared_memory::{COMMITS, commits_kept},
    shell::{errno, random_bytes},
};

/// What the kernel sends from its cache, without asking for the file's attributes.
fn spliced(file: &File, len: usize) -> Vec<u8> {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut bytes = vec![0; sendfile(&writer, file, Some(&mut 0), len).unwrap()];
    reader.read_exact(&mut bytes).unwrap();
    bytes
}

cases! { "needs root and FUSE: make test-mount";

fn databases_keep_every_commit_that_they_report() {
    let (_b, pool) = pair(&[]);
    let run = |folders: [&str; 2]| {
        commits_kept(|rank, command| pool.sh(&format!("/usr/bin/python3 $REPOSITORY/e2e/programs/shared_memory.py {} {command}", folders[rank])))
    };
    assert_eq!(run(["a/together", "a/together"]), [2 * COMMITS; 2]);
    assert_eq!(run(["a/apart", "b/apart"]), [COMMITS; 2], "one rank goes on, and the other is refused");
}

fn mappings_write_back_only_the_bytes_that_they_changed() {
    let (_b, pool) = pair(&[]);
    let len = (5 << 20) + 1234;
    for (seed, run) in [(1, 1), (2, 3001), (3, len / 2)] {
        let wanted = random_bytes(seed, len);
        // Over a hole the first time, and then over the last round's bytes.
        read_write(&pool, "a/f").set_len(len as u64).unwrap();
        let files = ["a/f", "b/f"].map(|name| read_write(&pool, name));
        let mut mappings = files.each_ref().map(|file| Mapping::new(file, true));
        let len = if run == 1 { 50_000 } else { len };
        for (number, part) in wanted[..len].chunks(run).enumerate() {
            mappings[number % 2].bytes()[number * run..][..part.len()].copy_from_slice(part);
        }
        on_both(|side| files[usize::from(side == "b")].sync_all().unwrap());
        assert!(mappings.iter_mut().all(|mapping| mapping.bytes()[..len] == wanted[..len]), "runs of {run}");
        assert!(fs::read(pool.path("a/f")).unwrap()[..len] == wanted[..len]);
    }
}

fn a_mapping_leaves_alone_what_another_mount_writes_appends_or_truncates() {
    let (_b, pool) = pair(&[]);
    for (change, expected) in [("printf X 1<> b/f", "XmC"), ("printf D >> b/f", "AmCD"), ("truncate -s 1 b/f", "A")] {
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

fn no_way_of_reading_returns_bytes_that_were_overwritten_and_synced() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "0000").unwrap();
    let writer = read_write(&pool, "a/f");
    let times = FileTimes::new().set_modified(writer.metadata().unwrap().modified().unwrap());
    let reader = File::open(pool.path("b/f")).unwrap();
    let mut mapping = Mapping::new(&reader, false);
    for round in 0..30 {
        let text = format!("{round:04}").into_bytes();
        writer.write_all_at(&text, 0).unwrap();
        writer.set_times(times).and_then(|()| writer.sync_all()).unwrap();
        let mut found = vec![0; 4];
        match round % 3 {
            0 => found = spliced(&reader, 4),
            1 => found.copy_from_slice(mapping.bytes()),
            _ => reader.read_exact_at(&mut found, 0).unwrap(),
        }
        assert_eq!(found, text, "round {round}");
    }
}

fn no_way_of_reading_or_writing_stops_at_a_size_that_another_mount_has_outgrown() {
    let (_b, pool) = pair(&[]);
    for growth in ["head -c 8900 /dev/zero >> a/f", "truncate -s 9000 a/f", "fallocate -l 9000 a/f"] {
        fs::write(pool.path("a/f"), [1; 100]).unwrap();
        let other = pool.prepared(growth);
        let file = read_write(&pool, "b/f");
        let mut mapping = Mapping::with_len(&file, 9000, true);
        assert_eq!(mapping.bytes()[0], 1);
        other.run();
        assert_eq!(spliced(&file, 9000).len(), 9000, "{growth}");
        mapping.bytes()[2000] = 7;
        mapping.bytes()[8999] = 8;
        file.sync_all().unwrap();
        let found = fs::read(pool.path("a/f")).unwrap();
        assert_eq!([found[0], found[2000], found[8999]], [1, 7, 8], "{growth}");
    }
}

fn no_way_of_reading_stops_short_of_the_size_that_stat_has_shown() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), [1]).unwrap();
    let writer = read_write(&pool, "a/f");
    let reader = File::open(pool.path("b/f")).unwrap();
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for round in 0..150 {
                writer.write_all_at(&[1; 300], round * 300).and_then(|()| writer.sync_all()).unwrap();
            }
        });
        while !writing.is_finished() {
            let size = reader.metadata().unwrap().len() as usize;
            let found = spliced(&reader, size);
            assert!(found.len() == size && !found.contains(&0), "{} of {size} bytes", found.len());
        }
    });
}

}
