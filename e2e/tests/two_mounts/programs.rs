//! What ordinary programs take for granted, between two clients at `a` and `b`.

use std::{
    fs,
    fs::{File, FileTimes},
    io::Write,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, UNIX_EPOCH},
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{pair, read_write},
    pool::{Pool, Process},
    shell::{errno, eventually, random_bytes},
};
use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
    process::Signal,
};

fn times(metadata: std::io::Result<fs::Metadata>) -> [i64; 4] {
    let metadata = metadata.unwrap();
    [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()]
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_lock_is_free_when_close_returns_and_not_before_the_last() {
    let (_b, pool) = pair(&[]);
    // A program that another test starts would hold a copy of the descriptor for a moment.
    pool.sh("python3 -c 'import fcntl, os
for round in range(600):
    file = os.open(\"aabb\"[round % 4] + \"/x.h5\", os.O_RDWR | os.O_CREAT)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(file)'");
    let holder = read_write(&pool, "a/x.h5");
    flock(&holder, FlockOperation::LockExclusive).unwrap();
    drop(holder.try_clone());
    assert_eq!(flock(read_write(&pool, "b/x.h5"), FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn ranks_that_remove_and_replace_the_same_names_never_get_estale() {
    let (_b, pool) = pair(&[]);
    pool.sh("for step in $(seq 6); do
            mkdir -p a/step/{1..6} && touch a/step/{1..6}/data
            printf '%s\\n' a b a b | xargs -P 4 -I @ rm -rf @/step
            test ! -e a/step
        done
        mkdir a/old a/new && echo x > a/file && ln -s file a/link");
    let replaced = File::open(pool.path("b/old")).unwrap();
    fs::rename(pool.path("a/new"), pool.path("a/old")).unwrap();
    assert_eq!(replaced.metadata().unwrap().nlink(), 0);
    assert_eq!(rustix::fs::mkdirat(&replaced, "d", rustix::fs::Mode::RWXU), Err(Errno::NOENT));

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!(fs::read(pool.path("b/link")).unwrap(), b"x\n");
            }
        });
        for _ in 0..100 {
            fs::write(pool.path("a/next"), "x\n")
                .and(fs::rename(pool.path("a/next"), pool.path("a/file")))
                .unwrap();
            std::os::unix::fs::symlink("file", pool.path("a/next")).unwrap();
            fs::rename(pool.path("a/next"), pool.path("a/link")).unwrap();
        }
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_time_that_was_shown_or_set_changes_only_with_a_later_write() {
    let (_b, pool) = pair(&[]);
    let _tiered = pool.mount(&["c", "--local-tier", "tier"]);
    for side in ["a", "c"] {
        let mut file = File::create_new(pool.path(side).join(side)).unwrap();
        file.write_all(&[1; 300_000]).unwrap();
        let shown = times(file.metadata());
        drop(file);
        assert_eq!(fs::read(pool.path("b").join(side)).unwrap().len(), 300_000);
        assert_eq!(times(fs::metadata(pool.path("b").join(side))), shown, "through {side}");
    }

    let file = read_write(&pool, "a/a");
    let mut mapping = Mapping::new(&file, true);
    mapping.bytes()[7] = 7;
    let before_1970 = UNIX_EPOCH - Duration::new(86_400, 1);
    file.set_times(FileTimes::new().set_modified(before_1970)).unwrap();
    drop((mapping, file));
    assert_eq!(fs::metadata(pool.path("b/a")).unwrap().modified().unwrap(), before_1970);

    pool.sh(
        "git() { command git -c user.name=test -c user.email=test@example.com \"$@\"; }
        cp -r $REPOSITORY/docs source && git -C source init -q && git -C source add -A && git -C source commit -qm first
        git clone -q source a/clone && git -C b/clone diff-files --quiet",
    );
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn the_parts_of_an_asynchronous_append_keep_their_order() {
    let pool = Pool::new(&[]);
    let bytes = random_bytes(4, 16 << 20);
    fs::write(pool.path("source"), &bytes).unwrap();
    pool.sh("python3 $REPOSITORY/e2e/programs/append.py source a/log 4");
    assert!(fs::read(pool.path("a/log")).unwrap() == bytes.repeat(4));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_failed_direct_write_does_not_truncate_what_others_have_synced() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "old").unwrap();
    let direct =
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(pool.path("b/f")).unwrap();
    let mapped = read_write(&pool, "b/f");
    let writer = read_write(&pool, "a/f");
    // The kernel fails this one itself, and sends only the truncation.
    writer.write_all_at(b"longer", 0).and_then(|()| writer.sync_all()).unwrap();
    fs::write(pool.path("empty"), [0; 4096]).unwrap();
    let empty = read_write(&pool, "empty");
    let mut unreadable = Mapping::new(&empty, false);
    empty.set_len(0).unwrap();
    assert_eq!(errno(direct.write_at(unreadable.bytes(), 8192)), Some(libc::EFAULT));
    assert_eq!(fs::read(pool.path("a/f")).unwrap(), b"longer");

    // A conflict is one way for a mount to lose a batch.
    let mut mapping = Mapping::new(&mapped, true);
    eventually("the mount has lost a batch", || {
        mapping.bytes()[0] += 1;
        writer.write_all_at(&[mapping.bytes()[0] + 1], 0).and_then(|()| writer.sync_all()).unwrap();
        mapped.sync_all().is_err()
    });
    writer.write_all_at(&[1; 5000], 0).and_then(|()| writer.sync_all()).unwrap();
    assert_eq!(errno(direct.write_at(&[2; 4096], 8192)), Some(libc::EIO));
    assert_eq!(fs::read(pool.path("a/f")).unwrap(), [1; 5000]);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_killed_process_leaves_its_wait_and_loses_nobody_their_writes() {
    let (_b, pool) = pair(&[]);
    let survivor = read_write(&pool, "b/shared");
    let waits = [
        "os.statvfs('b')",
        "os.mkdir('b/made')",
        "os.fsync(file)",
        // Nothing waits until the process has been killed, and closes its file.
        "time.sleep(600)",
    ];
    let mut victims = waits.map(|wait| {
        let open = "file = os.open('b/shared', os.O_WRONLY)";
        // Its first signal is harmless, and takes the kernel's only INTERRUPT.
        let code = format!("import os, signal, time; signal.signal(signal.SIGUSR1, print); {open}; print(flush=True); input(); {wait}");
        pool.prepared_program(&["python3", "-c", &code])
    });
    pool.local().process.signal(Signal::STOP);
    survivor.write_all_at(b"kept", 0).unwrap();
    for victim in &mut victims {
        victim.release();
        thread::sleep(Duration::from_millis(200));
        victim.0.signal(Signal::USR1);
        thread::sleep(Duration::from_millis(300));
        let Process(child) = &mut victim.0;
        assert!(child.try_wait().unwrap().is_none(), "a signal that is handled ends no wait");
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    pool.local().process.signal(Signal::CONT);
    survivor.sync_all().unwrap();
    assert_eq!(fs::read(pool.path("a/shared")).unwrap(), b"kept");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_program_that_starts_while_its_close_waits_goes_on() {
    let (_b, pool) = pair(&[]);
    let code = "import os; file = os.open('b/f', os.O_WRONLY | os.O_CREAT); print(flush=True); input(); os.write(file, b'y'); os.execvp('true', ['true'])";
    let mut program = pool.prepared_program(&["python3", "-c", code]);
    pool.local().process.signal(Signal::STOP);
    program.release();
    thread::sleep(Duration::from_secs(1));
    pool.local().process.signal(Signal::CONT);
    assert!(program.0.0.wait().unwrap().success());
    assert_eq!(fs::read(pool.path("a/f")).unwrap(), b"y");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_lazily_unmounted_client_and_its_replacement_both_work() {
    let (old, pool) = pair(&[]);
    let lingering = read_write(&pool, "b/old");
    pool.sh("umount --lazy b");
    let _new = pool.mount(&["b"]);
    let fresh = read_write(&pool, "b/new");
    for file in [&lingering, &fresh, &lingering, &fresh] {
        file.write_all_at(b"x", 0).and_then(|()| file.sync_all()).unwrap();
    }
    old.process.terminate();
    assert_eq!(pool.sh("cat b/old b/new"), "xx");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_client_that_is_killed_while_it_drops_pages_exits() {
    let (mut b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), random_bytes(1, 1 << 20)).unwrap();
    let reader = File::open(pool.path("b/f")).unwrap();
    let locker = read_write(&pool, "b/f");
    locker.read_exact_at(&mut [0], 0).and(reader.read_exact_at(&mut [0], 0)).unwrap();
    flock(&locker, FlockOperation::LockExclusive).unwrap();
    let mut mapping = Mapping::new(&reader, false);
    let address = mapping.bytes();
    pool.local().process.signal(Signal::STOP);
    thread::scope(|scope| {
        // The read of this page stays unanswered, and the unlock has the kernel wait for it.
        scope.spawn(|| rustix::io::write(std::io::pipe().unwrap().1, &address[900_000..][..1]));
        thread::sleep(Duration::from_millis(300));
        scope.spawn(|| flock(&locker, FlockOperation::Unlock));
        thread::sleep(Duration::from_millis(500));
        b.process.0.kill().and_then(|()| b.process.0.wait()).unwrap();
    });
}
