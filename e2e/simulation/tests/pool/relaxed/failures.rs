//! What crashes, failovers and ended sessions leave of a relaxed volume's change log.

use std::{path::Path, sync::atomic::Ordering, time::Duration};

use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::PoolClient,
};
use millrace_protocol::metadata::RenameMode;
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, random_bytes},
};
use millrace_transport::peers::Mode;
use tokio::time::{error::Elapsed, timeout};

use super::{FILE, STUCK_AFTER, in_root, names, relaxed_bed, save};

const IO_TIMEOUT: Duration = Duration::from_secs(60);
const FILES: u64 = 30;

fn name(n: u64) -> String {
    format!("{n:04}")
}

/// Writes each file under a temporary name, and renames it into place.
async fn publish(client: &Client, files: std::ops::Range<u64>) {
    for n in files {
        save(client, in_root("temporary"), &random_bytes(n, 300)).await.unwrap();
        client
            .0
            .rename(&mut cx(), in_root("temporary"), in_root(&name(n)), RenameMode::Replace)
            .await
            .unwrap();
    }
}

/// Publishes the files from the tenth on, while commits are stalled. One batch is sent, and the next stays in the log.
async fn publish_unsynced(client: &Client) {
    publish(client, 10..20).await;
    assert!(timeout(Duration::from_millis(200), client.0.sync_names()).await.is_err());
    publish(client, 20..FILES).await;
}

/// Checks that the published files are the first so many, each with its bytes, and returns how many that is.
async fn published(client: &Client) -> u64 {
    let mut found = names(client).await;
    found.retain(|name| name.parse::<u64>().is_ok());
    for (n, file) in (0..).zip(&found) {
        assert_eq!(*file, name(n));
        assert_eq!(client.load(file).await.unwrap(), random_bytes(n, 300), "{file}");
    }
    found.len() as u64
}

/// Has a client publish files, syncing only the first ten, and stops all of its tasks while the rest are in its log.
/// Its last change is the kernel's request number 7, which creates `last`.
async fn publish_and_crash(bed: &Bed, journal: Option<&Path>) -> Result<(), Elapsed> {
    let process = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let seed = bed.seed();
    let identity = bed.keys.identity();
    let volume = bed.volume;
    let options = Options { client: "a".into(), journal: journal.map(Into::into) };
    let start = process.spawn(async move {
        let pool = PoolClient::connect(seed, &identity, Mode::Tcp, IO_TIMEOUT).await.unwrap();
        let client = Client(FileSystem::mount(pool, volume, options).await.unwrap());
        publish(&client, 0..10).await;
        client.0.sync_names().await.unwrap();
        client
    });
    let client = start.await.unwrap();

    let _stall = bed.engine.stall.write().await;
    let rest = process.spawn(async move {
        publish_unsynced(&client).await;
        client.0.create(&mut Context::new(7, false), in_root("last"), FILE, 0, None).await.unwrap();
    });
    let outcome = timeout(STUCK_AFTER, rest).await;
    tokio::task::spawn_blocking(move || drop(process)).await.unwrap();
    outcome.map(Result::unwrap)
}

/// A bed on which that has happened. The client kept its journal in the bed's folder of this name, if any.
async fn crashed_bed(journal: Option<&str>) -> Bed {
    for _ in 0..5 {
        let bed = relaxed_bed(None).await;
        let journal = journal.map(|name| bed.dir.path().join(name));
        if publish_and_crash(&bed, journal.as_deref()).await.is_ok() {
            return bed;
        }
    }
    panic!("changes wait while nothing can commit");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_dies_leaves_what_was_synced_and_a_prefix_of_the_rest() {
    let bed = crashed_bed(None).await;
    let client = bed.client("a").await;
    assert!((10..FILES).contains(&published(&client).await));
    assert!(client.create("new").await.unwrap().id.0 > FILES + 2, "a lost file's number is not used again");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_successor_of_a_crashed_daemon_finishes_its_log_and_answers_its_last_request() {
    let bed = crashed_bed(Some("journal")).await;
    let journal = bed.dir.path().join("journal");

    let successor = bed.client_with("a", Some(journal), IO_TIMEOUT).await;
    let resent =
        successor.0.create(&mut Context::new(7, true), in_root("last"), FILE, 0, None).await.unwrap();
    let other = bed.client("b").await;
    assert_eq!(other.stat("last").await.unwrap(), resent);
    assert_eq!(published(&other).await, FILES);
    successor.create("new").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mount_whose_log_was_lost_in_a_crash_is_read_only_and_fails_syncs() {
    let bed = crashed_bed(Some("journal")).await;
    let journal = bed.dir.path().join("journal");
    // As its expiry would, this ends the session.
    bed.client("a").await.0.unmount().await.unwrap();

    let successor = bed.client_with("a", Some(journal), IO_TIMEOUT).await;
    assert_eq!(successor.create("new").await.unwrap_err().errno(), libc::EROFS);
    assert_eq!(successor.0.sync_names().await.unwrap_err().errno(), libc::EIO);
    assert!(published(&successor).await >= 10);
    let reader = successor.0.open(successor.stat(&name(0)).await.unwrap().id, false).await.unwrap();
    assert_eq!(successor.0.sync(reader.handle).await.unwrap_err().errno(), libc::EIO);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_was_applied_after_its_call_timed_out_loses_nothing() {
    let bed = relaxed_bed(None).await;
    let client = bed.client_with("a", None, Duration::from_secs(2)).await;
    publish(&client, 0..10).await;
    eventually("the log is applied", async || client.0.sync_names().await.is_ok()).await;

    let stall = bed.engine.stall.write().await;
    publish(&client, 10..11).await;
    tokio::time::sleep(Duration::from_millis(2800)).await;
    drop(stall);
    eventually("the log is applied", async || client.0.sync_names().await.is_ok()).await;
    assert_eq!(published(&bed.client("b").await).await, 11);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mount_whose_session_ends_with_changes_in_its_log_becomes_read_only() {
    eventually("the session ends before its log is applied", end_session_with_changes_in_its_log).await;
}

/// Returns false if a stall of the machine has upset the order of events.
async fn end_session_with_changes_in_its_log() -> bool {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    let pool = bed.pool(IO_TIMEOUT).await;
    publish(&client, 0..10).await;
    client.0.sync_names().await.unwrap();

    let stall = bed.engine.stall.write().await;
    if timeout(STUCK_AFTER, publish_unsynced(&client)).await.is_err() {
        return false;
    }
    let options = Options { client: "a".into(), journal: None };
    let usurper = tokio::spawn(FileSystem::mount(pool, bed.volume, options));
    // The usurper's call is then ahead of the log's second batch.
    tokio::time::sleep(Duration::from_millis(500)).await;
    drop(stall);
    drop(usurper.await.unwrap());

    let Err(error) = client.0.sync_names().await else {
        assert_eq!(published(&bed.client("b").await).await, FILES);
        return false;
    };
    assert_eq!(error.errno(), libc::EIO);
    eventually("the mount is read-only", async || {
        client.create("new").await.is_err_and(|error| error.errno() == libc::EROFS)
    })
    .await;
    assert_eq!(client.0.sync_names().await.unwrap_err().errno(), libc::EIO);
    true
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_applies_once_through_commits_in_doubt_and_changes_of_owner() {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    client.create("first").await.unwrap();
    bed.engine.one_in.store(3, Ordering::Relaxed);
    for round in 0..8 {
        publish(&client, 20 * round..20 * (round + 1)).await;
        if round < 7 {
            client.0.sync_names().await.unwrap();
        }
    }
    // The last round is recalled through an owner that did not give the delegation.
    assert_eq!(published(&bed.client("b").await).await, 160);
}
