//! Reused answers: they cost no request, and are never out of date.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use millrace_client::fs::HandleOffset;
use millrace_core::ids::InodeId;
use millrace_protocol::metadata::{Allocation, Changes, DirectoryName, Lock, LockMode, RenameMode};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::eventually,
};

/// Until the client answers for itself.
async fn lease(client: &Client, name: &str) {
    eventually("a lease is granted", async || {
        let _ = client.stat(name).await;
        futures::FutureExt::now_or_never(client.stat(name)).is_some()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_stat_or_open_waits_for_nothing_and_sees_every_kind_of_change() {
    let bed = Bed::new(3, "2+1", None).await;
    let reader = bed.client("a").await;
    let writer = bed.client("b").await;
    lease(&reader, "f").await;
    writer.save("f", b"one").await.unwrap();
    eventually("an open has a cache grant", async || {
        assert_eq!(reader.load("f").await.unwrap(), b"one");
        futures::FutureExt::now_or_never(reader.open("f")).is_some()
    })
    .await;
    let id = writer.stat("f").await.unwrap().id;
    let handle = writer.open("f").await.unwrap();
    let root = InodeId::ROOT;
    for change in 0..8 {
        lease(&reader, "f").await;
        let fs = if change == 1 { &reader.0 } else { &writer.0 };
        let before = reader.stat("f").await;
        match change {
            0 => writer.write(handle, 3, b"two").await.and(fs.sync(handle).await),
            1 => fs
                .set_attr(&mut cx(), id, None, Changes { uid: Some(7), ..Changes::default() })
                .await
                .map(drop),
            2 => {
                fs.allocate(
                    &mut cx(),
                    handle,
                    Allocation { offset: 0, len: 100, punch: false, keep_size: false },
                )
                .await
            }
            3 => fs
                .copy(&mut cx(), HandleOffset { handle, offset: 0 }, HandleOffset { handle, offset: 100 }, 6)
                .await
                .map(drop),
            4 => fs.link(&mut cx(), id, root, b"g").await.map(drop),
            5 => writer.remove("g").await,
            6 => fs.set_xattr(&mut cx(), id, b"user.x", Some(b"y".to_vec().into()), None).await,
            _ => {
                fs.rename(
                    &mut cx(),
                    DirectoryName { parent: root, name: b"f" },
                    DirectoryName { parent: root, name: b"h" },
                    RenameMode::Replace,
                )
                .await
            }
        }
        .unwrap();
        assert_ne!(reader.stat("f").await, before, "change {change}");
        assert_eq!(reader.load("f").await, writer.load("f").await, "change {change}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_answer_is_older_than_one_already_given_whatever_becomes_of_the_owner() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("w").await;
    let seen = Arc::new(AtomicU64::new(0));
    let id = writer.create("f").await.unwrap().id;
    let mut readers = tokio::task::JoinSet::new();
    for name in ["a", "b"] {
        let reader = bed.client(name).await;
        let seen = seen.clone();
        readers.spawn(async move {
            loop {
                let least = seen.load(Ordering::SeqCst);
                let size = reader.stat("f").await.unwrap().size;
                assert!(size >= least);
                seen.fetch_max(size, Ordering::SeqCst);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
    }
    for size in 1..10 {
        lease(&writer, "f").await;
        match size % 3 {
            0 => {
                let owner = bed.owner().await;
                bed.stop(owner).await;
                bed.start(owner).await;
            }
            // The owner stops in doubt of another commit, and starts again on the same server.
            1 => {
                let lock = Lock {
                    is_flock: true,
                    mode: LockMode::Shared,
                    owner: size,
                    handle: writer.open("f").await.unwrap(),
                    pid: 0,
                    start: 0,
                    end: 0,
                    guards_memory: false,
                };
                bed.engine.commits.store(0, Ordering::Relaxed);
                bed.engine.one_in.store(1000, Ordering::Relaxed);
                writer.0.set_lock(&mut cx(), lock, None).await.unwrap();
            }
            _ => {}
        }
        writer
            .0
            .set_attr(&mut cx(), id, None, Changes { size: Some(size), ..Changes::default() })
            .await
            .unwrap();
        seen.fetch_max(size, Ordering::SeqCst);
        assert_eq!(writer.stat("f").await.unwrap().size, size);
    }
    assert!(readers.try_join_next().is_none(), "a reader saw an old size");
}
