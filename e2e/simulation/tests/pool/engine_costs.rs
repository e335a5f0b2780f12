//! How many reads, commits and writes the engine is asked for. On etcd, these are most of an operation's cost.

use std::{cell::Cell, time::Duration};

use futures::future::join_all;
use millrace_client::fs::Placement;
use millrace_core::ids::InodeId;
use millrace_protocol::metadata::{Changes, DirectoryName, RenameMode};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::eventually,
};
use millrace_storage_node::config::Timing;

/// A pool whose manager leaves small files as they are, so that only the test's own work is counted.
async fn bed_with_no_bundling() -> Bed {
    Bed::timed(3, "2+1", None, Timing { bundling_delay: Duration::from_hours(1), ..Timing::default() }).await
}

fn in_root(name: &str) -> DirectoryName<'_> {
    DirectoryName { parent: InodeId::ROOT, name: name.as_bytes() }
}

async fn create_many(client: &Client, count: usize) {
    for created in join_all((0..count).map(async |n| client.create(&format!("old {n}")).await)).await {
        created.unwrap();
    }
}

/// Checks that the engine has been asked for one commit and no read since the last count.
#[track_caller]
fn expect_one_commit(bed: &Bed, most_writes: usize) {
    let counts = bed.engine.take_counts();
    assert!(counts.reads == 0 && counts.commits == 1 && counts.writes <= most_writes, "{counts:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_in_a_familiar_folder_is_one_commit_and_no_read() {
    let bed = bed_with_no_bundling().await;
    let client = bed.client("a").await;
    create_many(&client, 100).await;
    // This owner has to learn the folder, the session's slots and the writer's blobs.
    bed.restart_owner(&client).await;
    for n in 0..5 {
        client.save(&format!("first {n}"), b"bytes").await.unwrap();
    }
    bed.engine.take_counts();

    // More than one block of inodes and of blobs.
    for n in 0..40 {
        let name = n.to_string();
        let inode = client.create(&name).await.unwrap().id;
        expect_one_commit(&bed, 6);

        let handle = client.open(&name).await.unwrap();
        client.write(handle, 0, &[1; 32 << 10]).await.unwrap();
        client.0.release(handle).await.unwrap();
        expect_one_commit(&bed, 9);

        let changes = Changes { permissions: Some(0o600), ..Changes::default() };
        client.0.set_attr(&mut cx(), inode, None, changes).await.unwrap();
        expect_one_commit(&bed, 3);

        let new_name = format!("renamed {n}");
        client.0.rename(&mut cx(), in_root(&name), in_root(&new_name), RenameMode::Replace).await.unwrap();
        expect_one_commit(&bed, 6);
    }

    // This comes last, since it leads to commits in the background.
    let handle = client.open("first 0").await.unwrap();
    client.0.write(&mut cx(), handle, Placement::End, b"more").await.unwrap();
    client.0.release(handle).await.unwrap();
    expect_one_commit(&bed, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn removed_files_are_reaped_with_no_read_and_no_needless_write() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    create_many(&client, 50).await;
    bed.engine.take_counts();
    for n in 0..50 {
        client.remove(&format!("old {n}")).await.unwrap();
    }
    eventually("only the root is left", async || {
        bed.catalog.volume(bed.volume).await.unwrap().usage.inodes == 1
    })
    .await;
    // An unlink writes five keys, and its reaping two. Each commit adds the sequence number, and may add the totals.
    let counts = bed.engine.take_counts();
    let reapings = counts.commits - 50;
    assert!(counts.reads == 0 && counts.writes <= 50 * 7 + counts.commits + 1 + reapings, "{counts:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_owner_reads_small_files_in_far_fewer_trips_than_there_are_files() {
    const FILES: usize = 128;
    let bed = bed_with_no_bundling().await;
    let writer = bed.client("a").await;
    for saved in join_all((0..FILES).map(async |n| writer.save(&n.to_string(), &[n as u8; 100]).await)).await
    {
        saved.unwrap();
    }
    let reader = bed.client("b").await;
    bed.restart_owner(&writer).await;
    bed.engine.take_counts();

    for n in (0..FILES).map(|n| n * 37 % FILES) {
        assert_eq!(reader.load(&n.to_string()).await.unwrap(), [n as u8; 100]);
    }
    let counts = bed.engine.take_counts();
    println!("measured: {counts:?}");
    assert!(counts.reads <= FILES / 4, "{counts:?}");

    reader.0.list_with_attrs(&mut cx(), InodeId::ROOT, 0, 256).await.unwrap();
    assert!(bed.engine.take_counts().reads <= 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_does_not_wait_for_the_commit_of_another_name_in_its_folder() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("a").await;
    let reader = bed.client("b").await;
    writer.create("old").await.unwrap();

    let stall = bed.engine.stall.write().await;
    let look_up = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        reader.stat("old").await.unwrap();
        assert_eq!(reader.stat("none").await.unwrap_err().errno(), libc::ENOENT);
        let early = tokio::time::timeout(Duration::from_millis(200), reader.stat("new")).await;
        assert!(!matches!(early, Ok(Ok(_))), "a name was found before its commit");
        drop(stall);
    };
    let (created, ()) = tokio::join!(writer.create("new"), look_up);
    created.unwrap();
}

/// On one thread, so that the clients' turns are not at the mercy of a busy machine's scheduler.
#[tokio::test]
async fn four_clients_that_each_wait_for_their_answers_share_commits() {
    const EACH: usize = 40;
    let bed = Bed::new(1, "1+0", None).await;
    let client = bed.client("a").await;
    *bed.engine.delay.lock() = Duration::from_millis(5);
    let created = Cell::new(0);
    let create_in_turn = async |worker: u64| {
        tokio::time::sleep(Duration::from_millis(3 * worker)).await;
        for _ in 0..EACH {
            client.create(&created.replace(created.get() + 1).to_string()).await.unwrap();
        }
    };
    // Clients that a busy machine holds up are rightly not waited for.
    eventually("they need well under the commits of two groups that take turns", async || {
        bed.engine.take_counts();
        join_all((0..4).map(&create_in_turn)).await;
        let counts = bed.engine.take_counts();
        println!("measured: {counts:?}");
        counts.commits < EACH * 3 / 2
    })
    .await;
}
