//! Two clients, at `a` and `b`, see one file system.

use std::{
    fs,
    fs::File,
    io::{Read, Write},
    os::unix::fs::FileExt,
    thread,
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{kernel_is_at_least, on_both, pair, read_write},
    pool::Pool,
    shell::{eventually, fails_with, random_bytes, timed},
};
use rustix::{
    fs::{AtFlags, FlockOperation, StatxFlags, fcntl_lock, flock, statx},
    io::Errno,
    process::Signal,
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_renamed_file_is_there_and_whole_at_once() {
    let (_b, pool) = pair(&[]);
    for round in 0..1000 {
        let name = format!("step-{round}");
        let bytes = random_bytes(round, 1 + round as usize * 20);
        assert!(!pool.path("b").join(&name).exists());
        fs::write(pool.path("a/tmp"), &bytes)
            .and(fs::rename(pool.path("a/tmp"), pool.path("a").join(&name)))
            .unwrap();
        assert!(fs::read_dir(pool.path("b")).unwrap().any(|entry| entry.unwrap().file_name() == *name));
        assert!(fs::read(pool.path("b").join(&name)).unwrap() == bytes);
        // Rewritten in place at the same size, which only the data version tells apart.
        fs::write(pool.path("a/same"), format!("{round:4}")).unwrap();
        assert_eq!(fs::read_to_string(pool.path("b/same")).unwrap(), format!("{round:4}"));
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn what_a_lone_client_has_cached_ends_before_a_second_can_write() {
    let pool = Pool::new(&[]);
    for round in 0..3 {
        pool.sh("echo old > a/f && stat a/f");
        let second = pool.mount(&["b"]);
        fs::write(pool.path("b/f"), "longer").unwrap();
        assert_eq!(fs::metadata(pool.path("a/f")).unwrap().len(), 6, "round {round}");
        second.process.terminate();
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_counter_under_either_lock_loses_nothing() {
    let (_b, pool) = pair(&[]);
    let locks: [fn(&File, FlockOperation); 2] =
        [|file, how| flock(file, how).unwrap(), |file, how| fcntl_lock(file, how).unwrap()];
    for lock in locks {
        fs::write(pool.path("a/counter"), [0; 4]).unwrap();
        on_both(|side| {
            let file = read_write(&pool, &format!("{side}/counter"));
            let mut count = [0; 4];
            for _ in 0..1000 {
                lock(&file, FlockOperation::LockExclusive);
                file.read_exact_at(&mut count, 0).unwrap();
                file.write_all_at(&(u32::from_le_bytes(count) + 1).to_le_bytes(), 0).unwrap();
                lock(&file, FlockOperation::Unlock);
            }
        });
        assert_eq!(fs::read(pool.path("b/counter")).unwrap(), 2000u32.to_le_bytes());
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_lock_ends_with_its_session_and_the_old_holder_cannot_write() {
    let (b, pool) = pair(&["--session-timeout", "5"]);
    let old = read_write(&pool, "b/f");
    let new = read_write(&pool, "a/f");
    flock(&old, FlockOperation::LockExclusive).unwrap();
    assert_eq!(flock(&new, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    fails_with(pool.try_sh("flock --verbose --timeout 0.3 a/f true"), "timeout");
    b.process.signal(Signal::STOP);
    flock(&new, FlockOperation::LockExclusive).unwrap();
    new.write_all_at(b"new", 0).and_then(|()| new.sync_all()).unwrap();
    b.process.signal(Signal::CONT);
    assert_eq!(
        old.write_all_at(b"old", 0).and_then(|()| old.sync_all()).unwrap_err().raw_os_error(),
        Some(libc::EIO)
    );
    assert_eq!(pool.sh("cat a/f b/f"), "newnew");
    drop(new);
    pool.sh("flock --timeout 60 b/f true");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn an_open_file_outlives_its_name_and_its_directory() {
    let (_b, pool) = pair(&[]);
    let old = random_bytes(3, 20 << 20);
    let empty = pool.drive_bytes();
    fs::create_dir(pool.path("b/d")).and(fs::write(pool.path("b/d/f"), &old)).unwrap();
    let stored = pool.drive_bytes();
    let mut file = File::open(pool.path("a/d/f")).unwrap();
    let mut mapping = Mapping::new(&file, false);
    pool.sh("head -c 9M /dev/zero > b/d/new && mv b/d/new b/d/f && rm -r b/d");
    eventually("the collector has run", || pool.drive_bytes() <= stored);
    let mut bytes = Vec::new();
    assert!(
        mapping.bytes()[10 << 20..] == old[10 << 20..]
            && file.read_to_end(&mut bytes).is_ok()
            && bytes == old
    );
    assert_eq!(pool.sh("ls -A a"), "");
    drop((mapping, file));
    eventually("the space is back", || pool.drive_bytes() == empty);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_tail_sees_each_record_and_appends_interleave_whole() {
    let (_b, pool) = pair(&[]);
    let appender =
        |side: &str| File::options().append(true).create(true).open(pool.path(side).join("log")).unwrap();
    let mut writer = appender("a");
    let mut tail = File::open(pool.path("b/log")).unwrap();
    for number in 0..5 {
        let record = format!("record {number}\n");
        let mut seen = String::new();
        writer.write_all(record.as_bytes()).unwrap();
        eventually("the record is seen", || tail.read_to_string(&mut seen).unwrap() > 0);
        assert_eq!(seen, record);
    }
    let line = |side: &str, number: usize| format!("{side} {number} {}\n", side.repeat(number % 97));
    on_both(|side| {
        let mut log = appender(side);
        for number in 0..1000 {
            log.write_all(line(side, number).as_bytes())
                .and_then(|()| if number % 7 == 0 { log.sync_data() } else { Ok(()) })
                .unwrap();
        }
    });
    let mut rest = String::new();
    tail.read_to_string(&mut rest).unwrap();
    assert_eq!(rest.lines().count(), 2000);
    for side in ["a", "b"] {
        assert!(
            rest.split_inclusive('\n')
                .filter(|line| line.starts_with(side))
                .eq((0..1000).map(|number| line(side, number)))
        );
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn eight_mappers_fetch_a_file_once_and_shared_writes_arrive() {
    let (_b, pool) = pair(&[]);
    let bytes = random_bytes(5, 256 << 20);
    fs::write(pool.path("a/model"), &bytes).unwrap();
    timed("one sequential read", || pool.sh("cat b/model >/dev/null"));
    pool.assert_fetches(bytes.len(), 1.2, |mount| {
        let map = || Mapping::new(&File::open(mount.join("model")).unwrap(), false);
        let touch = || map().bytes().iter().step_by(4096).fold(0, |sum, byte| sum ^ byte);
        timed("eight mappers", || thread::scope(|scope| drop([(); 8].map(|()| scope.spawn(touch)))));
        assert!(map().bytes() == bytes);
    });

    Mapping::new(&read_write(&pool, "b/model"), true).bytes()[5_000_000..][..6].copy_from_slice(b"edited");
    let mut edited = bytes;
    edited[5_000_000..][..6].copy_from_slice(b"edited");
    assert!(fs::read(pool.path("a/model")).unwrap() == edited);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn direct_io_and_interleaved_writes_are_exact() {
    let (_b, pool) = pair(&[]);
    let fio = "fio --name=f --size=32M --bs=16k --rw=randwrite --direct=1 --ioengine=libaio --iodepth=32 --verify=crc32c --verify_fatal=1";
    pool.sh(&format!("{fio} --directory=a && {fio} --directory=b --verify_only"));
    pool.sh("head -c 3000017 /dev/urandom > odd && dd if=odd of=a/odd bs=1M oflag=direct && dd if=b/odd bs=1M iflag=direct | cmp odd");

    const RECORD: usize = 47_008;
    let bytes = random_bytes(7, 401 * RECORD);
    on_both(|side| {
        let file = read_write(&pool, &format!("{side}/hard"));
        for (number, record) in bytes.chunks(RECORD).enumerate().skip(usize::from(side == "b")).step_by(2) {
            file.write_all_at(record, (number * RECORD) as u64).unwrap();
        }
    });
    on_both(|side| assert!(fs::read(pool.path(side).join("hard")).unwrap() == bytes));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_stream_passes_the_page_cache_by_and_still_sees_every_write() {
    let (b, pool) = pair(&[]);
    let bytes = random_bytes(8, 40 << 20);
    fs::write(pool.path("a/f"), &bytes).unwrap();
    let stream = File::open(pool.path("b/f")).unwrap();
    let mut found = [0; 4];
    let mut mapping = Mapping::new(&stream, false);
    for (side, text) in [("a", b"AAAA"), ("b", b"BBBB"), ("a", b"CCCC")] {
        // Long enough for read-ahead to have the old bytes, and for a cache grant.
        let reused = b.metric(&["client_leased_answers"]);
        eventually("reads have a cache grant", || {
            // An earlier kernel has the stream's pages, and with a grant it would ask the daemon nothing.
            if !kernel_is_at_least([6, 6]) {
                statx(&stream, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::SIZE)
                    .unwrap();
            }
            stream.read_at(&mut vec![0; 2 << 20], 0).is_ok() && b.metric(&["client_leased_answers"]) > reused
        });
        File::options()
            .write(true)
            .open(pool.path(side).join("f"))
            .unwrap()
            .write_all_at(text, 3 << 20)
            .unwrap();
        stream.read_exact_at(&mut found, 3 << 20).unwrap();
        stream.metadata().unwrap();
        assert_eq!([&found[..], &mapping.bytes()[3 << 20..][..4]], [text; 2]);
    }
    drop((mapping, stream));
    fs::write(pool.path("a/g"), &bytes).unwrap();
    let reads = [(); 3].map(|()| {
        assert!(fs::read(pool.path("b/g")).unwrap() == bytes);
        b.metric(&["fuse_requests", "\"read\""])
    });
    if kernel_is_at_least([6, 6]) {
        assert!(
            reads[0] < reads[1] && reads[2] - reads[1] < (reads[1] - reads[0]) / 2,
            "the second reading fills the cache: {reads:?}"
        );
    } else {
        assert_eq!(reads[0], reads[2], "the first reading fills the cache");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_frozen_client_holds_up_no_change_for_good_and_then_sees_it() {
    let (b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "old").unwrap();
    eventually("it has a cache grant", || {
        pool.path("b/f").exists() && b.metric(&["client_leased_answers"]) > 3
    });
    b.process.signal(Signal::STOP);
    fs::remove_file(pool.path("a/f")).unwrap();
    b.process.signal(Signal::CONT);
    assert!(!pool.path("b/f").exists());
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn cached_pages_give_way_to_another_clients_writes() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "first").unwrap();
    let writer = read_write(&pool, "a/f");
    let reader = File::open(pool.path("b/f")).unwrap();
    let mut bytes = [0; 16];
    for (offset, text, expected) in [(0, "", "first"), (5, "+more", "first+more"), (0, "FIRST", "FIRST+more")]
    {
        writer.write_all_at(text.as_bytes(), offset).and_then(|()| writer.sync_all()).unwrap();
        let len = reader.read_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes[..len], expected.as_bytes());
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_tree_and_its_locks_are_the_same_to_both_mounts_as_the_volume_is_split_and_merged() {
    let (_b, pool) = pair(&[]);
    let split =
        |parts: &str| pool.try_sh(&format!("$MILLRACE volume split --state state default --parts {parts}"));
    fails_with(split("65"), "1..=64");
    pool.sh("mkdir plain && echo 0 > a/counter");

    for (round, parts) in ["4", "2", "1"].into_iter().enumerate() {
        assert!(split(parts).unwrap().starts_with(&format!("default has {parts} part")));
        assert_eq!(pool.status()["volumes"][0]["parts"].as_u64().unwrap_or(1).to_string(), parts);
        for root in ["plain", "a"] {
            pool.sh(&format!(
                "mkdir -p {root}/tree/{round} && cd {root}/tree/{round} && for n in 1 2 3 4 5 6; do mkdir $n && \
                 seq $n 999 > $n/f && ln $n/f link$n && mv $n/f moved$n; done && mv 1 2 3/ && rmdir 4 && rm link5"
            ));
        }
        let listing =
            |root| pool.sh(&format!("cd {root}/tree && find . -type f -printf '%p %n %s\\n' | sort"));
        assert_eq!(listing("b"), listing("plain"));
        pool.sh("diff -r plain/tree b/tree");
        on_both(|side| {
            let add_one = format!(
                "flock {side}/lock sh -c 'n=$(cat {side}/counter); echo $((n + 1)) > {side}/counter'"
            );
            pool.sh(&format!("for n in $(seq 10); do {add_one}; done"));
        });
    }
    assert_eq!(fs::read_to_string(pool.path("b/counter")).unwrap(), "60\n");
}
