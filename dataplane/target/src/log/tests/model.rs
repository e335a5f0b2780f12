//! Random work on a drive that is killed and loses power, against a model of what it must have.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use millrace_core::buffer::Buffer;
use millrace_protocol::target::Error;
use parking_lot::Mutex;

use super::{
    CELL, blob, contents,
    disk::{Disk, LIMITS},
    get, put, shard,
};
use crate::{backend::FOLDERS, drive::Drive, log::SHARDS};

const WORKERS: u64 = 6;
const BLOBS_PER_WORKER: u64 = 10;

/// What a blob's slot has, as the seed of its contents.
type Value = Option<u64>;

#[derive(Clone, Copy, Debug)]
enum Expected {
    Exactly(Value),
    /// A change was cut short. The slot has what it had, or what it was to get, or nothing that can be read.
    Either {
        before: Value,
        after: Value,
    },
}

type Model = Mutex<Vec<Expected>>;

/// Whether the slot can be read, and has the contents of this seed.
async fn has(drive: &Drive, serial: u64, seed: u64) -> bool {
    let wanted = contents(seed);
    get(drive, serial, wanted.len()).await.is_ok_and(|found| found == wanted)
}

async fn expect(drive: &Drive, serial: u64, value: Value) {
    let is_listed = drive.list(blob(serial).spread() % FOLDERS).await.unwrap().contains(&blob(serial));
    match value {
        Some(seed) => assert!(is_listed && has(drive, serial, seed).await, "blob {serial} is lost"),
        None => assert_eq!(get(drive, serial, 1).await, Err(Error::NotFound), "blob {serial} is back"),
    }
}

/// Changes and reads one worker's blobs, for ever.
async fn work(drive: &Drive, model: &Model, worker: u64, mut rng: fastrand::Rng) {
    loop {
        let serial = worker * BLOBS_PER_WORKER + rng.u64(..BLOBS_PER_WORKER);
        let set = |expected| model.lock()[serial as usize] = expected;
        let Expected::Exactly(before) = model.lock()[serial as usize] else { unreachable!() };
        let fresh = rng.u64(..);
        let after = match (before, rng.u8(..12)) {
            (None, 0..=9) => {
                set(Expected::Either { before, after: Some(fresh) });
                put(drive, serial, &contents(fresh)).await.unwrap();
                Some(fresh)
            }
            (Some(seed), 0) => {
                put(drive, serial, &contents(seed)).await.unwrap();
                before
            }
            (Some(_), 1) => {
                assert_eq!(put(drive, serial, &contents(fresh)).await, Err(Error::Conflict));
                before
            }
            (Some(_), 2) => {
                set(Expected::Either { before, after: Some(fresh) });
                drive.replace(shard(serial), CELL, Buffer::copy_of(&contents(fresh))).await.unwrap();
                Some(fresh)
            }
            (Some(_), 3) => {
                set(Expected::Either { before, after: None });
                assert_eq!(drive.clear(blob(serial), 0, CELL).await, Ok(true));
                // Clearing a file's slot is not durable by itself, and there may be no file.
                let _ = drive.make_durable(blob(serial)).await;
                None
            }
            (_, 4..=8) => {
                set(Expected::Either { before, after: None });
                drive.remove(&[blob(serial)]).await.unwrap();
                None
            }
            _ => {
                expect(drive, serial, before).await;
                before
            }
        };
        set(Expected::Exactly(after));
    }
}

async fn verify(drive: &Arc<Drive>, model: &Model) {
    let all = model.lock().clone();
    let check = async |(serial, expected): (u64, Expected)| match expected {
        Expected::Exactly(value) => expect(drive, serial, value).await,
        Expected::Either { before, after } => {
            if let Ok(first_block) = get(drive, serial, 4096).await {
                let mut candidates = before.into_iter().chain(after);
                assert!(
                    candidates.any(|seed| contents(seed).starts_with(&first_block)),
                    "blob {serial} is wrong"
                );
            }
            drive.remove(&[blob(serial)]).await.unwrap();
            model.lock()[serial as usize] = Expected::Exactly(None);
        }
    };
    join_all((0..).zip(all).map(check)).await;
}

#[tokio::test(start_paused = true)]
async fn crashes_lose_no_acknowledged_shard_and_bring_back_no_deleted_one() {
    for seed in 0..12 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let disk = Disk::new(seed);
        disk.state().most_delay_ms = 6;
        disk.state().write_failures = if seed % 3 == 0 { 0.02 } else { 0.0 };
        let model = Mutex::new(vec![Expected::Exactly(None); (WORKERS * BLOBS_PER_WORKER) as usize]);
        for _ in 0..12 {
            let drive = disk.open();
            verify(&drive, &model).await;
            let lifetime = Duration::from_millis(rng.u64(..700));
            let workers = join_all((0..WORKERS).map(|worker| work(&drive, &model, worker, rng.fork())));
            assert!(tokio::time::timeout(lifetime, workers).await.is_err());
            assert!(disk.segment_bytes() <= LIMITS.total_bytes + LIMITS.most_segment_bytes);
            if rng.u8(..4) > 0 {
                disk.lose_power();
            }
        }
    }
    for outcome in ["appended", "declined", "moved"] {
        assert!(SHARDS.with([outcome]).get() > 0, "no shard was {outcome}");
    }
}
