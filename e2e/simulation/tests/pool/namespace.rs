//! The owner's logic at its edges.

use std::{sync::atomic::Ordering, time::Duration};

use millrace_client::fs::Placement;
use millrace_core::ids::InodeId;
use millrace_engine::Engine;
use millrace_protocol::metadata::{Changes, DirectoryName, Lock, LockMode, NewInode, RenameMode};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, random_bytes},
};

/// Writes every other byte, so that nothing merges and compaction has nothing to gain.
async fn scatter(client: &Client, name: &str, count: usize) -> (u64, Vec<u8>) {
    client.create(name).await.unwrap();
    let handle = client.open(name).await.unwrap();
    let mut bytes = vec![0; 2 * count - 1];
    for at in (0..bytes.len()).step_by(2) {
        bytes[at] = at as u8 | 1;
        client.write(handle, at, &bytes[at..=at]).await.unwrap();
    }
    client.0.sync(handle).await.unwrap();
    (handle, bytes)
}

#[tokio::test(flavor = "multi_thread")]
async fn edits_of_more_extents_than_a_batch_holds_are_whole() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    bed.engine.one_in.store(5, Ordering::Relaxed);
    let (handle, mut bytes) = scatter(&client, "f", 5000).await;
    assert!(client.read(handle).await.unwrap() == bytes);
    assert_eq!(client.0.seek(handle, 9000, false).await, Ok(9999));

    client.write(handle, 1000, &[7; 3000]).await.unwrap();
    bytes[1000..4000].fill(7);
    let inode = client.stat("f").await.unwrap().id;
    for size in [4500, 9000] {
        client
            .0
            .set_attr(&mut cx(), inode, Some(handle), Changes { size: Some(size), ..Changes::default() })
            .await
            .unwrap();
        bytes.resize(size as usize, 0);
    }
    assert!(client.read(handle).await.unwrap() == bytes);
    client.0.release(handle).await.unwrap();
    client.remove("f").await.unwrap();
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn small_appends_are_compacted_under_a_reader() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("a").await;
    let reader = bed.client("b").await;
    let bytes = random_bytes(3, 30_000);
    writer.create("log").await.unwrap();
    let handle = writer.open("log").await.unwrap();
    for line in bytes.chunks(100) {
        writer.0.write(&mut cx(), handle, Placement::End, line).await.unwrap();
        writer.0.sync(handle).await.unwrap();
    }
    let stale = reader.open("log").await.unwrap();
    let before = writer.stat("log").await.unwrap();
    eventually("the small blobs are gone", async || bed.shard_files() <= 2 * 17).await;
    assert!(reader.read(stale).await.unwrap() == bytes);
    let after = writer.stat("log").await.unwrap();
    assert!(after.extents <= 17);
    assert_eq!((after.modified, after.data_version), (before.modified, before.data_version));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quota_refuses_growth_and_nothing_else() {
    let bed = Bed::new(3, "2+1", Some(1000)).await;
    let client = bed.client("a").await;
    client.save("full", &[1; 1000]).await.unwrap();
    assert_eq!(client.save("more", b"x").await.unwrap_err().errno(), libc::ENOSPC);
    let handle = client.open("full").await.unwrap();
    client.write(handle, 0, &[2; 1000]).await.unwrap();
    client.0.release(handle).await.unwrap();
    assert_eq!(client.0.space().await.unwrap().free_bytes, 0);
    client.remove("full").await.unwrap();
    bed.expect_no_shards().await;
    client.save("again", &[3; 1000]).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_volume_removes_all_of_it_and_fences_its_clients() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    scatter(&client, "f", 700).await;
    bed.catalog.delete_volume(bed.volume).await.unwrap();
    assert!(client.create("late").await.is_err());
    bed.expect_no_shards().await;
    eventually("its keys are gone", async || {
        bed.engine
            .scan(b"N".to_vec()..b"w".to_vec(), 99)
            .await
            .unwrap()
            .iter()
            .all(|(key, _)| b"Sbcflmnp".contains(&key[0]))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_directory_cannot_move_beneath_itself() {
    let bed = Bed::new(3, "2+1", None).await;
    let fs = bed.client("a").await.0;
    let outer = fs
        .create(
            &mut cx(),
            DirectoryName { parent: InodeId::ROOT, name: b"outer" },
            NewInode::with_mode(0o40_755),
            0,
            None,
        )
        .await
        .unwrap()
        .id;
    let inner = fs
        .create(
            &mut cx(),
            DirectoryName { parent: outer, name: b"inner" },
            NewInode::with_mode(0o40_755),
            0,
            None,
        )
        .await
        .unwrap()
        .id;
    let refusal = async |from, to, mode| fs.rename(&mut cx(), from, to, mode).await.unwrap_err().errno();
    assert_eq!(
        refusal(
            DirectoryName { parent: InodeId::ROOT, name: b"outer" },
            DirectoryName { parent: inner, name: b"x" },
            RenameMode::Replace
        )
        .await,
        libc::EINVAL
    );
    assert_eq!(
        refusal(
            DirectoryName { parent: outer, name: b"inner" },
            DirectoryName { parent: InodeId::ROOT, name: b"outer" },
            RenameMode::Exchange
        )
        .await,
        libc::EINVAL
    );
    assert_eq!(
        refusal(
            DirectoryName { parent: outer, name: b"inner" },
            DirectoryName { parent: InodeId::ROOT, name: b"outer" },
            RenameMode::Replace
        )
        .await,
        libc::ENOTEMPTY
    );
    assert_eq!(fs.attr(&mut cx(), outer).await.unwrap().links, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn byte_range_locks_agree_with_a_table_and_outlive_their_owner() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let clients = [bed.client("a").await, bed.client("b").await];
    clients[0].create("f").await.unwrap();
    let handles = [clients[0].open("f").await.unwrap(), clients[1].open("f").await.unwrap()];
    let mut rng = fastrand::Rng::with_seed(4);
    let mut table = [[LockMode::Unlock; 12]; 2];
    for step in 0..300 {
        if step % 100 == 50 {
            bed.stop(step / 100).await;
            bed.start(step / 100).await;
        }
        let who = rng.usize(..2);
        let start = rng.usize(..12);
        let end = rng.usize(start..12);
        let mode = [LockMode::Shared, LockMode::Exclusive, LockMode::Unlock][rng.usize(..3)];
        let clashes = |held: &LockMode| {
            ![*held, mode].contains(&LockMode::Unlock) && [*held, mode].contains(&LockMode::Exclusive)
        };
        let lock = Lock {
            is_flock: false,
            mode,
            owner: 1,
            handle: handles[who],
            pid: 1,
            start: start as u64,
            end: end as u64,
            guards_memory: false,
        };
        let taken = clients[who].0.set_lock(&mut cx(), lock, None).await.is_ok();
        assert_eq!(taken, !table[1 - who][start..=end].iter().any(clashes), "step {step}");
        if taken {
            table[who][start..=end].fill(mode);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_overtakes_a_commit_unless_it_would_see_it() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let changed = client.create("f").await.unwrap().id;
    let other = client.create("g").await.unwrap().id;
    let stall = bed.engine.stall.write().await;
    let mut context = cx();
    let change =
        client.0.set_attr(&mut context, changed, None, Changes { uid: Some(7), ..Changes::default() });
    let look = async {
        eventually("the change holds up its file's queries", async || {
            let found =
                tokio::time::timeout(Duration::from_millis(300), client.0.attr(&mut cx(), changed)).await;
            found.inspect(|attr| assert_eq!(attr.as_ref().unwrap().uid, 0)).is_err()
        })
        .await;
        client.0.attr(&mut cx(), other).await.unwrap();
        drop(stall);
    };
    assert_eq!(tokio::join!(change, look).0.unwrap().uid, 7);
}
