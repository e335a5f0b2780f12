//! Native calls across restarts of the client daemon. The pool's own mount, at `a`, stands for another node.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use millrace_e2e::{
    native::{create, open, read_all},
    node::{Node, Pod},
    pool::Pool,
    shell::{errno, eventually, random_bytes},
};
use rustix::process::Signal;

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn native_calls_outlive_a_planned_restart_and_lose_nothing() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod::named("p"));
    let bytes = random_bytes(1, (3 << 20) + 5);
    fs::write(pool.path("a/input"), &bytes).unwrap();
    let input = open(pool.path("p/input"));
    let output = create(pool.path("p/output"));
    assert!(input.is_native() && output.is_native());

    let rounds = AtomicU32::new(0);
    let last_round = AtomicU32::new(u32::MAX);
    // Each round has a stamp of its own, and the rounds go round a few places so that the file stays small.
    let stamped = |round: u32| [&round.to_le_bytes(), &bytes[4..]].concat();
    let place = |round: u32| u64::from(round % 4) * bytes.len() as u64;
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            while let round = rounds.load(Ordering::Relaxed)
                && round <= last_round.load(Ordering::Relaxed)
            {
                assert!(read_all(&input, bytes.len()).unwrap() == bytes);
                millrace_native::write(&output, place(round), &stamped(round)).unwrap();
                rounds.fetch_add(1, Ordering::Relaxed);
            }
        });
        eventually("it is at work", || rounds.load(Ordering::Relaxed) > 1 || worker.is_finished());
        node.client.take().unwrap().process.terminate();
        last_round.store(rounds.load(Ordering::Relaxed) + 2, Ordering::Relaxed);
        node.start_client();
    });

    output.as_std().sync_all().unwrap();
    let written = fs::read(pool.path("a/output")).unwrap();
    let last_round = last_round.into_inner();
    for round in last_round - 3..=last_round {
        assert!(written[place(round) as usize..][..bytes.len()] == stamped(round), "round {round}");
    }
    assert!(node.client.as_ref().unwrap().metric(&["native_bytes", "read"]) >= bytes.len() as u64);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_native_read_outlives_a_crash_and_lost_native_writes_are_reported() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod::named("p"));
    let bytes = random_bytes(1, 3 << 20);
    fs::write(pool.path("a/input"), &bytes).unwrap();
    let input = open(pool.path("p/input"));
    let output = create(pool.path("p/output"));
    assert!(read_all(&input, bytes.len()).unwrap() == bytes);

    // With the pool stopped, the write cannot become durable.
    pool.local().process.signal(Signal::STOP);
    millrace_native::write(&output, 0, b"unsynced").unwrap();
    node.client.as_ref().unwrap().process.signal(Signal::STOP);
    thread::scope(|scope| {
        let reader = scope.spawn(|| read_all(&input, bytes.len()).unwrap());
        node.client = None;
        pool.local().process.signal(Signal::CONT);
        node.start_client();
        assert!(reader.join().unwrap() == bytes);
    });
    assert_eq!(errno(output.as_std().sync_all()), Some(libc::EIO));
}
