//! Tests of the shard store, on a real folder.

use std::{fs, time::Duration};

use millrace_core::ids::{VolumeId, WriterId};

use super::*;
use crate::{label, label::Label, log_folder::logged_shards};

const CELL: u32 = 1 << 16;
const BLOB: BlobId = BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial: 1 };

fn shard(stripe: u32) -> ShardId {
    ShardId { blob: BLOB, stripe, index: 2 }
}

async fn put(drive: &Drive, stripe: u32, bytes: &[u8]) -> Result<(), Error> {
    drive.put(shard(stripe), CELL, Checksums::of(shard(stripe), 0, bytes), Buffer::copy_of(bytes)).await
}

fn small_shard(serial: u64) -> ShardId {
    ShardId { blob: BlobId { serial, ..BLOB }, ..shard(0) }
}

async fn put_small(drive: &Drive, serial: u64, bytes: &[u8]) -> Result<(), Error> {
    let shard = small_shard(serial);
    drive.put(shard, CELL, Checksums::of(shard, 0, bytes), Buffer::copy_of(bytes)).await
}

/// Opens a drive again, once the tasks of its log have let it go.
async fn reopen(drive: Drive, pool: PoolId, io: fn() -> DirectIo) -> Drive {
    let root = drive.root().unwrap().to_owned();
    drop(drive);
    loop {
        match Drive::open_with(&root, pool, io) {
            Err(OpenError::Locked) => tokio::time::sleep(Duration::from_millis(5)).await,
            opened => return opened.unwrap(),
        }
    }
}

async fn logs_small_shards(io: fn() -> DirectIo) {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    Folder::format(dir.path(), pool).unwrap();
    let drive = Drive::open_with(dir.path(), pool, io).unwrap();
    let has_log = || Label::read(dir.path()).unwrap().unwrap().has_log();
    let logged = || logged_shards(dir.path()).unwrap().len();
    put_small(&drive, 9, &vec![9; CELL as usize]).await.unwrap();
    assert!(!has_log(), "the label is as it was until the drive needs a log");

    let bytes: Vec<u8> = (0..10_000u32).map(|n| (n % 251) as u8).collect();
    for serial in 1..=4 {
        put_small(&drive, serial, &bytes).await.unwrap();
    }
    assert!(has_log() && drive.probe().await.is_ok());
    assert_eq!((logged(), drive.backend.list(BLOB.spread() % FOLDERS).await.unwrap()), (4, vec![]));
    drive.remove(&[small_shard(4).blob]).await.unwrap();

    let drive = reopen(drive, pool, io).await;
    assert_eq!(drive.check(small_shard(4), CELL, 10_000).await, Err(Error::NotFound));
    let (checksums, tail) = drive.get(shard(0), CELL, 4096, 5904).await.unwrap();
    assert!(tail[..] == bytes[4096..] && checksums.matches(shard(0), 4096, &tail));
    drive.make_durable(BLOB).await.unwrap();
    put(&drive, 1, b"in a file, beside the logged stripe").await.unwrap();
    assert_eq!(drive.list(BLOB.spread() % FOLDERS).await.unwrap(), [BLOB]);
    drive.check(shard(0), CELL, 10_000).await.unwrap();
    drive.remove(&[BLOB]).await.unwrap();
    assert_eq!(drive.list(BLOB.spread() % FOLDERS).await.unwrap(), []);

    // A file conflicts before its folder has been listed and after, and so does one that is made after that.
    assert_eq!(put_small(&drive, 9, b"other").await, Err(Error::Conflict));
    for folder in 0..FOLDERS {
        drive.list(folder).await.unwrap();
    }
    assert!(!drive.backend.may_have_file(small_shard(2).blob));
    drive.replace(small_shard(2), CELL, Buffer::copy_of(b"repaired")).await.unwrap();
    for serial in [2, 3, 9] {
        assert_eq!(put_small(&drive, serial, b"other").await, Err(Error::Conflict));
    }
    assert_eq!(logged(), 1);

    drop(drive);
    Folder::erase(dir.path()).unwrap();
    assert!(Folder::is_blank(dir.path()).unwrap());
}

#[tokio::test]
async fn logs_small_shards_on_the_best_backend() {
    logs_small_shards(DirectIo::best).await;
}

#[tokio::test]
async fn logs_small_shards_on_threads() {
    logs_small_shards(|| DirectIo::Threads).await;
}

#[tokio::test]
async fn a_drive_whose_folder_is_swapped_for_a_copy_fails_its_probe_and_leaves_the_copy_alone() {
    let dir = tempfile::tempdir().unwrap();
    let [root, away] = ["drive", "away"].map(|name| dir.path().join(name));
    let pool = PoolId::generate();
    fs::create_dir(&root).unwrap();
    Folder::format(&root, pool).unwrap();
    let drive = Drive::open(&root, pool).unwrap();
    fs::rename(&root, &away).unwrap();
    for number in 0..crate::backend::FOLDERS {
        fs::create_dir_all(root.join(format!("shards/{number:02}"))).unwrap();
    }
    fs::copy(away.join(label::FILE), root.join(label::FILE)).unwrap();

    assert!(drive.probe().await.is_err() && put_small(&drive, 1, b"small").await.is_err());
    assert!(!Label::read(&root).unwrap().unwrap().has_log() && !root.join("shards/log").exists());
}

#[tokio::test]
async fn a_drive_whose_folder_is_emptied_leaves_it_blank() {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    Folder::format(dir.path(), pool).unwrap();
    let drive = Drive::open(dir.path(), pool).unwrap();
    fs::remove_dir_all(dir.path().join("shards")).unwrap();
    fs::remove_file(dir.path().join(label::FILE)).unwrap();

    assert!(put_small(&drive, 1, b"small").await.is_err());
    assert!(Folder::is_blank(dir.path()).unwrap());
}

#[tokio::test]
async fn the_shards_of_a_deleted_segment_are_missed_without_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let pool = PoolId::generate();
    Folder::format(dir.path(), pool).unwrap();
    let drive = Drive::open(dir.path(), pool).unwrap();
    put_small(&drive, 1, b"small").await.unwrap();
    fs::remove_file(&logged_shards(dir.path()).unwrap()[0].segment).unwrap();
    let missed = async {
        while drive.check(small_shard(1), CELL, 5).await != Err(Error::NotFound) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), missed).await.unwrap();
    put_small(&drive, 2, b"small").await.unwrap();
    assert_eq!(logged_shards(dir.path()).unwrap().len(), 1);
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
    let files = async || drive.list(BLOB.spread() % FOLDERS).await.unwrap();
    assert_eq!(files().await, [BLOB]);
    drive.remove(&[BLOB]).await.unwrap();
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
    put(&drive, 0, b"in the log").await.unwrap();
    put(&drive, 2, b"in a file").await.unwrap();
    fs::remove_dir_all(dir.path()).unwrap();
    assert!(matches!(put_small(&drive, 2, b"through the open segment").await, Err(Error::Unavailable(_))));
    assert!(matches!(put(&drive, 1, b"through the open descriptor").await, Err(Error::Unavailable(_))));
    assert!(drive.probe().await.is_err());
}
