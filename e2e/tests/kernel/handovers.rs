//! A pod's mount passes from one client daemon to the next. The pool's own mount, at `a`, stands for another
//! node.

use std::{
    fs,
    fs::File,
    io,
    io::Write,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, AtomicU32, Ordering},
    thread,
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{kernel_is_at_least, read_write},
    node::{Node, Pod},
    pool::Pool,
    shell::{errno, eventually},
};
use rustix::{
    fs::{FlockOperation, flock},
    process::Signal,
};

/// Whether the kernel sends a dead server's requests again, as Linux 6.9 does.
fn can_resend() -> bool {
    kernel_is_at_least([6, 9])
}

fn await_lock_request(node: &Node) {
    eventually("it waits for the lock", || {
        node.client.as_ref().unwrap().metric(&["fuse_requests", "\"lock\""]) > 0
    });
}

/// Ends a loop when it is dropped, so that a failure does not leave it running.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_planned_upgrade_of_either_daemon_gives_no_error() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod::named("p"));
    node.publish(Pod { namespace: "other", ..Pod::named("idle") });
    fs::write(pool.path("a/mapped"), "....").unwrap();
    let holder = read_write(&pool, "a/locked");
    flock(&holder, FlockOperation::LockExclusive).unwrap();
    let is_done = AtomicBool::new(false);
    let rounds = AtomicU32::new(0);
    let work = |name: &str| -> io::Result<()> {
        let mut log = File::options().append(true).create(true).open(pool.path("p").join(name))?;
        let folder = pool.path("p").join(format!("{name}.d"));
        let mut count = 0;
        while !is_done.load(Ordering::Relaxed) {
            fs::create_dir(&folder).and_then(|()| fs::remove_dir(&folder))?;
            log.write_all(b"x")?;
            count += 1;
            rounds.fetch_add(1, Ordering::Relaxed);
        }
        log.sync_all()?;
        assert_eq!(log.metadata()?.len(), count);
        Ok(())
    };
    let await_work = || {
        let before = rounds.load(Ordering::Relaxed);
        eventually("the pod gets on", || rounds.load(Ordering::Relaxed) > before + 5);
    };
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        scope.spawn(|| work("first").unwrap());
        scope.spawn(|| work("second").unwrap());
        scope.spawn(|| flock(read_write(&pool, "p/locked"), FlockOperation::LockExclusive).unwrap());
        await_lock_request(&node);
        let file = read_write(&pool, "p/mapped");
        let mut mapping = Mapping::new(&file, true);
        await_work();
        mapping.bytes()[0] = b'p';
        node.client.take().unwrap().process.terminate();
        read_write(&pool, "a/mapped").write_all_at(b"a", 1).unwrap();
        node.start_client();
        await_work();
        node.plugin.take().unwrap().process.terminate();
        node.start_plugin();
        await_work();
        flock(&holder, FlockOperation::Unlock).unwrap();
        file.sync_all().unwrap();
        assert_eq!(fs::read(pool.path("a/mapped")).unwrap(), b"pa..");
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn after_a_crash_every_waiting_call_is_answered() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod::named("p"));
    let holder = read_write(&pool, "a/locked");
    flock(&holder, FlockOperation::LockExclusive).unwrap();
    let waiter = read_write(&pool, "p/locked");
    let outcomes = thread::scope(|scope| {
        let lock = scope.spawn(|| Ok(flock(&waiter, FlockOperation::LockExclusive)?));
        await_lock_request(&node);
        pool.local().process.signal(Signal::STOP);
        let change = scope.spawn(|| waiter.set_len(5));
        eventually("it waits for the pool", || {
            node.client.as_ref().unwrap().metric(&["mount_oldest_request_seconds"]) > 0
        });
        node.client = None;
        pool.local().process.signal(Signal::CONT);
        node.start_client();
        flock(&holder, FlockOperation::Unlock).unwrap();
        [lock, change].map(|call| errno(call.join().unwrap()))
    });
    assert_eq!(outcomes, [if can_resend() { None } else { Some(libc::EIO) }; 2]);
    fs::write(pool.path("p/after"), "works").unwrap();
}
