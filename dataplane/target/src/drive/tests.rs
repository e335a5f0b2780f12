//! Tests of the shard store, on a real folder.

use std::fs;

use millrace_core::ids::{VolumeId, WriterId};

use super::*;
use crate::label;

const CELL: u32 = 1 << 16;
const BLOB: BlobId = BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial: 1 };

fn shard(stripe: u32) -> ShardId {
    ShardId { blob: BLOB, stripe, index: 2 }
}

async fn put(drive: &Drive, stripe: u32, bytes: &[u8]) -> Result<(), Error> {
    drive.put(shard(stripe), CELL, Checksums::of(shard(stripe), 0, bytes), Buffer::copy_of(bytes)).await
}

async fn stores_and_deletes(io: fn() -> DirectIo) {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    Folder::format(dir.path(), pool).unwrap();
    let drive = Drive::open_with(dir.path(), pool, io).unwrap();
    let bytes: Vec<u8> = (0..10_000u32).map(|n| (n % 251) as u8).collect();
    put(&drive, 3, &bytes).await.unwrap();
    put(&drive, 3, &bytes).await.unwrap();
    assert_eq!(put(&drive, 3, b"other").await, Err(Error::Conflict));
    assert_eq!(
        drive.put(shard(1), CELL, Checksums::default(), Buffer::copy_of(b"x")).await,
        Err(Error::Corrupt)
    );
    drop(drive);

    let drive = Drive::open_with(dir.path(), pool, io).unwrap();
    let (checksums, tail) = drive.get(shard(3), CELL, 4096, 5904).await.unwrap();
    assert_eq!(tail[..], bytes[4096..]);
    assert!(checksums.matches(shard(3), 4096, &tail));
    for absent in [0, 4] {
        assert_eq!(drive.get(shard(absent), CELL, 0, 1).await.err(), Some(Error::NotFound));
    }
    assert!(matches!(drive.get(shard(3), CELL, 1, 1).await, Err(Error::Invalid(_))));
    assert_eq!((drive.clear(BLOB, 3, CELL).await, drive.clear(BLOB, 3, CELL).await), (Ok(true), Ok(false)));
    put(&drive, 3, b"other").await.unwrap();
    drive.replace(shard(3), CELL, Buffer::copy_of(&bytes)).await.unwrap();
    drive.check(shard(3), CELL, 10_000).await.unwrap();
    let files = async || drive.backend.list(BLOB.spread() % crate::backend::FOLDERS).await.unwrap();
    assert_eq!(files().await, [BLOB]);
    drive.backend.remove(&[BLOB]).await.unwrap();
    assert_eq!(drive.get(shard(3), CELL, 0, 1).await.err(), Some(Error::NotFound));
    assert_eq!(files().await, []);
}

#[tokio::test]
async fn stores_and_deletes_on_the_best_backend() {
    stores_and_deletes(DirectIo::best).await;
}

#[tokio::test]
async fn stores_and_deletes_on_threads() {
    stores_and_deletes(|| DirectIo::Threads).await;
}

#[tokio::test]
async fn only_its_own_pool_opens_a_drive_and_only_once() {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    let reason = |pool| Drive::open(dir.path(), pool).err().unwrap().to_string();
    assert_eq!(reason(pool), "it is empty");
    Folder::format(dir.path(), pool).unwrap();
    assert!(Folder::format(dir.path(), pool).is_err());
    assert!(reason(PoolId::generate()).contains("another pool"));
    let restored = PoolId { incarnation: 2, ..pool };
    let _first = Drive::open(dir.path(), restored).unwrap();
    assert!(reason(pool).contains("restored later"));
    assert!(reason(restored).contains("another Millrace process"));
    fs::remove_file(dir.path().join(label::FILE)).unwrap();
    assert!(Folder::format(dir.path(), pool).is_err(), "shards without a label are not blank");
}

#[tokio::test]
async fn a_write_to_a_removed_drive_is_not_acknowledged() {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    Folder::format(dir.path(), pool).unwrap();
    let drive = Drive::open(dir.path(), pool).unwrap();
    put(&drive, 0, b"first").await.unwrap();
    fs::remove_dir_all(dir.path()).unwrap();
    assert!(matches!(put(&drive, 1, b"through the open descriptor").await, Err(Error::Unavailable(_))));
    assert!(drive.probe().await.is_err());
}
