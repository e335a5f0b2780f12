//! Narrow stripes, and how much of the drives a file takes.

use std::sync::atomic::Ordering;

use millrace_client::fs::Placement;
use millrace_engine::Engine;
use millrace_protocol::metadata::{Allocation, Changes};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    client::cx,
    helpers::{eventually, random_bytes},
};

async fn expect_compact(bed: &Bed, live_bytes: usize) {
    // With 2+1, and a page of header for each cell.
    let needed = live_bytes as u64 * 3 / 2 * (CELL_BYTES as u64 + 4096) / CELL_BYTES as u64;
    eventually("the drives hold little more than the file", async || bed.shard_bytes() <= needed * 5 / 4)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_nodes_take_writes_while_one_is_down_with_parity_and_widen_them_afterwards() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 21 * CELL_BYTES + 5);
    client.create("begun").await.unwrap();
    let handle = client.open("begun").await.unwrap();
    client.write(handle, 0, &bytes[..100]).await.unwrap();
    bed.nodes[2] = None;
    client.write(handle, 100, &bytes[100..]).await.unwrap();
    client.0.release(handle).await.unwrap();
    client.save("later", &bytes).await.unwrap();
    assert_eq!(bed.catalog.view().await.unwrap().unwritable(), None);

    let lost = bed.dir.path().join("lost");
    bed.stop(1).await;
    assert!(bed.catalog.view().await.unwrap().unwritable().unwrap().contains("parity"));
    std::fs::rename(bed.drive(1), &lost).unwrap();
    assert!(bed.client("b").await.load("later").await.unwrap() == bytes, "one node of the two must do");
    std::fs::rename(lost, bed.drive(1)).unwrap();
    bed.start(1).await;
    bed.start(2).await;
    expect_compact(&bed, 2 * bytes.len()).await;
    eventually("no narrow blob is left", async || {
        bed.engine.scan(vec![b'U', 1]..vec![b'U', 2], 1).await.unwrap().is_empty()
    })
    .await;
    bed.stop(0).await;
    for name in ["begun", "later"] {
        assert!(client.load(name).await.unwrap() == bytes);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn truncating_punching_overwriting_and_slow_writing_all_settle_near_the_live_bytes() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let len = 64 * CELL_BYTES;
    let mut files = ["truncated", "punched", "overwritten", "slow"]
        .map(|name| (name, random_bytes(name.len() as u64, len)));
    let mut handles = Vec::new();
    for (name, bytes) in &files {
        client.save(name, if *name == "slow" { b"" } else { bytes }).await.unwrap();
        handles.push(client.open(name).await.unwrap());
    }
    let shorter = Changes { size: Some(len as u64 / 8), ..Changes::default() };
    client.0.set_attr(&mut cx(), client.stat("truncated").await.unwrap().id, None, shorter).await.unwrap();
    files[0].1.truncate(len / 8);
    for start in (0..len).step_by(len / 4) {
        client
            .0
            .allocate(
                &mut cx(),
                handles[1],
                Allocation { offset: start as u64, len: len as u64 * 3 / 16, punch: true, keep_size: true },
            )
            .await
            .unwrap();
        files[1].1[start..][..len * 3 / 16].fill(0);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..600 {
        let at = random.usize(..len - 9000);
        client.write(handles[2], at, &[round as u8; 9000]).await.unwrap();
        files[2].1[at..][..9000].fill(round as u8);
    }
    client.0.sync(handles[2]).await.unwrap();
    // Too few in each window for the writer to compact them itself.
    files[3].1.truncate(15 * CELL_BYTES);
    for (number, piece) in files[3].1.chunks(CELL_BYTES).enumerate() {
        client
            .write(handles[3], number * CELL_BYTES, piece)
            .await
            .and(client.0.sync(handles[3]).await)
            .unwrap();
    }

    expect_compact(&bed, len / 8 + len / 4 + len + 15 * CELL_BYTES).await;
    eventually("every file has been seen to", async || {
        bed.catalog.compaction_notes(None).await.unwrap().is_empty()
    })
    .await;
    let slow = client.stat("slow").await.unwrap();
    assert!(slow.extents < 4 && client.stat("punched").await.unwrap().stored_bytes == len as u64 / 4);
    for ((name, bytes), handle) in files.iter().zip(handles) {
        assert!(client.read(handle).await.unwrap() == *bytes, "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn appends_and_overwrites_do_not_have_the_bytes_around_them_written_again() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let mut bytes = random_bytes(1, 48 * CELL_BYTES);
    client.save("log", &bytes).await.unwrap();
    let first = bed.catalog.blobs_of(bed.volume, None).await.unwrap();

    let handle = client.open("log").await.unwrap();
    for at in (0..bytes.len()).step_by(2 * CELL_BYTES) {
        client.write(handle, at, &[7; 4096]).await.unwrap();
        bytes[at..][..4096].fill(7);
    }
    client.0.release(handle).await.unwrap();
    for event in 0..64 {
        let handle = client.open("log").await.unwrap();
        client.0.write(&mut cx(), handle, Placement::End, &[event; 100]).await.unwrap();
        client.0.release(handle).await.unwrap();
        bytes.extend([event; 100]);
    }

    // Two for each overwrite, and what is left of the appends.
    eventually("the appends are merged", async || client.stat("log").await.unwrap().extents <= 48 + 17).await;
    client.0.compact().await;
    let blobs = bed.catalog.blobs_of(bed.volume, None).await.unwrap();
    let new_bytes: u64 = blobs.iter().filter(|blob| !first.contains(blob)).map(|blob| blob.len).sum();
    assert!(new_bytes <= 2 * (24 * 4096 + 64 * 100), "{new_bytes}");
    assert!(client.load("log").await.unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn merged_overwrites_fill_their_stripes_and_need_no_second_rewrite() {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.use_new_volume("wide", None, |spec| spec.layout.cell_bytes = 1 << 20).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 2 << 20);

    // The manager may get to a file first, so any of several will do.
    eventually("the mount merges a file into two full stripes", async || {
        let name = fastrand::u64(..).to_string();
        client.create(&name).await.unwrap();
        let handle = client.open(&name).await.unwrap();
        for (number, block) in bytes.chunks(4096).enumerate().rev() {
            client.write(handle, number * 4096, block).await.unwrap();
        }
        client.0.release(handle).await.unwrap();
        let written = bed.catalog.blobs_of(bed.volume, None).await.unwrap();

        client.0.compact().await;
        let mut merged = bed.catalog.blobs_of(bed.volume, None).await.unwrap();
        merged.retain(|blob| !written.contains(blob));
        assert!(client.load(&name).await.unwrap() == bytes);
        Vec::from_iter(merged.iter().map(|blob| blob.layout.stored_bytes(blob.len))) == [3 << 19; 2]
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_metadata_store_makes_the_pool_unwritable() {
    let bed = Bed::new(3, "2+1", None).await;
    bed.engine.is_full.store(true, Ordering::Relaxed);
    assert_eq!(bed.client("a").await.create("f").await.unwrap_err().errno(), libc::ENOSPC);
    assert!(bed.catalog.view().await.unwrap().unwritable().unwrap().contains("metadata store is full"));
}
