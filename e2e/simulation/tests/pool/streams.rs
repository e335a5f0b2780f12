//! A file that is written faster than its blobs can be committed one by one.

use std::time::Duration;

use millrace_simulation::{
    bed::Bed,
    client::Client,
    helpers::{eventually, random_bytes},
};
use tokio::time::timeout;

const CELL_BYTES: usize = 4096;
/// At 2+1, with the most stripes that a blob can have.
const BLOB_BYTES: usize = 256 * 2 * CELL_BYTES;

/// Writes four full blobs while commits are stalled, and calls `meanwhile` once they are stored. Returns the bytes, what
/// the close gave, and how many commits that took.
async fn write_ahead_of_commits(
    bed: &Bed,
    client: &Client,
    meanwhile: impl AsyncFnOnce(),
) -> (Vec<u8>, Option<i32>, usize) {
    let bytes = random_bytes(1, 4 * BLOB_BYTES);
    client.create("f").await.unwrap();
    let handle = client.open("f").await.unwrap();
    let stall = bed.engine.stall.write().await;
    for (number, blob) in bytes.chunks(BLOB_BYTES).enumerate() {
        client.write(handle, number * BLOB_BYTES, blob).await.unwrap();
    }
    eventually("the blobs are stored", async || client.0.pool().stripes_in_flight() == 0).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    meanwhile().await;

    bed.engine.take_counts();
    drop(stall);
    let closed = client.0.release(handle).await.err().map(|error| error.errno());
    (bytes, closed, bed.engine.take_counts().commits)
}

async fn bed_with_small_blobs(quota_bytes: Option<u64>) -> Bed {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.use_new_volume("small", quota_bytes, |spec| spec.layout.cell_bytes = CELL_BYTES as u32).await;
    bed
}

#[tokio::test(flavor = "multi_thread")]
async fn full_blobs_that_wait_together_share_a_commit() {
    let bed = bed_with_small_blobs(None).await;
    let (bytes, closed, commits) = write_ahead_of_commits(&bed, &bed.client("a").await, async || ()).await;
    assert!(closed.is_none() && commits < 4, "{closed:?} after {commits} commits");
    assert!(bed.client("b").await.load("f").await.unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn full_blobs_that_a_move_fences_off_are_each_written_again() {
    let bed = bed_with_small_blobs(None).await;
    let fence = async || {
        let raise = |map: &mut millrace_core::pool_map::PoolMap| {
            for group in map.groups.iter_mut() {
                group.generation += 1;
            }
            Ok(())
        };
        bed.catalog.update_map(raise).await.unwrap();
    };
    let (bytes, closed, _) = write_ahead_of_commits(&bed, &bed.client("a").await, fence).await;
    assert!(closed.is_none() && bed.client("b").await.load("f").await.unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn full_blobs_that_exceed_the_quota_together_leave_a_prefix_and_an_error() {
    let bed = bed_with_small_blobs(Some(5 * BLOB_BYTES as u64 / 2)).await;
    let (bytes, closed, _) = write_ahead_of_commits(&bed, &bed.client("a").await, async || ()).await;
    assert_eq!(closed, Some(libc::ENOSPC));
    assert!(bytes.starts_with(&bed.client("b").await.load("f").await.unwrap()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_is_ahead_of_its_commits_waits_only_for_the_oldest() {
    let bed = bed_with_small_blobs(None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 5 * BLOB_BYTES);
    client.create("f").await.unwrap();
    let handle = client.open("f").await.unwrap();
    let write = async |blobs: std::ops::Range<usize>| {
        for start in blobs.map(|number| number * BLOB_BYTES) {
            client.write(handle, start, &bytes[start..start + BLOB_BYTES]).await.unwrap();
        }
    };

    let stall = bed.engine.stall.write().await;
    write(0..1).await;
    eventually("the blob is stored", async || client.0.pool().stripes_in_flight() == 0).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    write(1..4).await;
    assert!(timeout(Duration::from_millis(100), write(4..5)).await.is_err());

    // The lock is fair, so only the commit that is waiting for it gets through.
    let (stall, ()) = tokio::join!(biased; bed.engine.stall.write(), async { drop(stall) });
    assert!(timeout(Duration::from_secs(5), write(4..5)).await.is_ok());
    drop(stall);
    client.0.release(handle).await.unwrap();
    assert!(bed.client("b").await.load("f").await.unwrap() == bytes);
}
