//! Moving from a real etcd to a real PostgreSQL.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use millrace_engine::{
    Batch, Engine,
    keys::{self, with},
    movable::{Movable, check_arrived, mover::Progress},
};
use millrace_protocol::error::Error;

use crate::bed::{Bed, eventually, postgres_in, writing};

const KEYS: u64 = 3000;

struct Beds {
    etcd: Bed,
    postgres: Bed,
}

impl Beds {
    async fn filled() -> Self {
        let dir = || tempfile::tempdir().unwrap();
        let (etcd, postgres) = tokio::join!(Bed::etcd(dir()), Bed::postgres(dir()));
        let mut batch = Batch::default();
        for number in 0..KEYS {
            batch.put(with(b"v", number), &number);
        }
        assert!(etcd.engine.commit(batch).await.unwrap());
        Self { etcd, postgres }
    }

    fn process(&self) -> Arc<Movable> {
        Arc::new(Movable::new(self.etcd.engine.clone(), Some(self.postgres.engine.clone())))
    }
}

/// Raises a counter, and takes a key away each time, until `stop`. Returns the count and the longest wait.
async fn count(engine: &dyn Engine, stop: &AtomicBool) -> (u64, Duration) {
    let mut longest = Duration::ZERO;
    let mut counted = 0u64;
    while !stop.load(Ordering::Relaxed) {
        let began = Instant::now();
        let mut batch = Batch::default();
        batch.guard(b"count".to_vec(), (counted > 0).then(|| millrace_core::record::stored(&counted)));
        batch.put(b"count".to_vec(), &(counted + 1)).delete(with(b"v", counted));
        assert!(engine.commit(batch).await.unwrap(), "count {counted} was lost");
        counted += 1;
        longest = longest.max(began.elapsed());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    (counted, longest)
}

async fn expect_counted(engine: &dyn Engine, counted: u64) {
    assert_eq!(engine.record(b"count").await.unwrap(), Some(counted));
    assert_eq!(engine.all::<u64>(keys::under(b"v")).await.unwrap(), Vec::from_iter(counted..KEYS));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and initdb on PATH: make test-unit"]
async fn writes_leases_and_watches_go_on_across_a_move_and_the_origin_is_shut() {
    let beds = Beds::filled().await;
    let [mover, writer, holder] = [(); 3].map(|()| beds.process());
    let lease = holder.grant(Duration::from_secs(60)).await.unwrap();
    assert!(holder.commit(Batch { lease: Some(lease), ..writing(&[(b"Lx", Some(b"mine"))]) }).await.unwrap());
    let mut watch = holder.watch();
    watch.catch_up().await.unwrap();

    let stop = AtomicBool::new(false);
    let moving = async {
        // A busy machine can make an attempt too slow, which costs nothing but the attempt.
        eventually("the move", async || mover.move_over(|_| ()).await.is_ok()).await;
        eventually("the writer follows", async || writer.has_moved()).await;
        stop.store(true, Ordering::Relaxed);
    };
    let ((counted, longest), ()) = tokio::join!(count(&*writer, &stop), moving);
    println!("the longest of {counted} commits took {longest:?}");
    expect_counted(&*beds.postgres.engine, counted).await;
    check_arrived(&*beds.postgres.engine).await.unwrap();

    assert!(watch.catch_up().await.is_err() && holder.watch().catch_up().await.is_ok());
    assert!(holder.renew(lease).await.unwrap());
    assert_eq!(writer.get(b"Lx").await.unwrap().unwrap(), b"mine");
    holder.revoke(lease).await.unwrap();
    assert_eq!(writer.get(b"Lx").await.unwrap(), None);

    let outdated = Movable::new(beds.etcd.engine.clone(), None);
    for refusal in
        [outdated.get(b"count").await.map(drop), outdated.commit(writing(&[(b"x", None)])).await.map(drop)]
    {
        assert!(matches!(refusal, Err(Error::Unavailable(why)) if why.contains("has moved")));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and initdb on PATH: make test-unit"]
async fn a_move_that_is_cut_short_at_each_step_loses_nothing() {
    let beds = Beds::filled().await;
    let writer = beds.process();
    let stop = AtomicBool::new(false);
    let moving = async {
        for step in [
            |progress| matches!(progress, Progress::Copied(_)),
            |progress| matches!(progress, Progress::Compared(_)),
        ] {
            let reached = tokio::sync::Notify::new();
            let mover = beds.process();
            tokio::select! {
                biased;
                () = reached.notified() => {}
                moved = mover.move_over(|progress| if step(progress) { reached.notify_one() }) => panic!("{moved:?}"),
            }
            assert!(matches!(check_arrived(&*beds.postgres.engine).await, Err(Error::Conflict(_))));
        }

        let mover = beds.process();
        let paused = async { while beds.etcd.engine.get(keys::MOVE_GATE).await.unwrap().is_none() {} };
        tokio::select! {
            biased;
            () = paused => {}
            _ = mover.move_over(|_| ()) => {}
        }
        eventually("the move", async || beds.process().move_over(|_| ()).await.is_ok()).await;
        stop.store(true, Ordering::Relaxed);
    };
    let ((counted, _), ()) = tokio::join!(count(&*writer, &stop), moving);
    expect_counted(&*beds.postgres.engine, counted).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and initdb on PATH: make test-unit"]
async fn a_database_that_has_other_metadata_is_refused_until_its_schema_is_dropped() {
    let beds = Beds::filled().await;
    assert!(beds.postgres.engine.commit(writing(&[(b"pool", Some(b"theirs"))])).await.unwrap());
    let mover = beds.process();
    assert!(
        matches!(mover.move_over(|_| ()).await, Err(Error::Conflict(why)) if why.contains("another database"))
    );
    assert_eq!(beds.postgres.engine.scan(keys::all_but_move(), 9).await.unwrap().len(), 1);
    assert!(mover.commit(writing(&[(b"x", Some(b"y"))])).await.unwrap() && !mover.has_moved());

    postgres_in(beds.postgres.dir.path(), "millrace_a-b").erase().await.unwrap();
    eventually("the move, once the schema is dropped", async || mover.move_over(|_| ()).await.is_ok()).await;
    assert!(mover.has_moved() && mover.get(b"x").await.unwrap().is_some());
}
