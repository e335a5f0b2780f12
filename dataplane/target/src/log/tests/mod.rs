//! Tests of the shard log, through a drive on a disk in memory. The drive's own tests cover a real folder.

mod disk;
mod model;

use std::{io, time::Duration};

use futures::future::join_all;
use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::Checksums,
    ids::{BlobId, ShardId, VolumeId, WriterId},
    pool_map::reserve_bytes,
};
use millrace_protocol::target::Error;
use tokio::time::sleep;

use self::disk::{CAPACITY_BYTES, Counts, Disk, LIMITS, Name};
use super::record::{self, Record};
use crate::{drive::Drive, slot::Header};

const CELL: u32 = 1 << 16;

fn blob(serial: u64) -> BlobId {
    BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial }
}

fn shard(serial: u64) -> ShardId {
    ShardId { blob: blob(serial), stripe: 0, index: 1 }
}

/// From one to three pages, which differ from seed to seed.
fn contents(seed: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; rng.usize(PAGE_BYTES..=3 * PAGE_BYTES)];
    rng.fill(&mut bytes);
    bytes
}

async fn put(drive: &Drive, serial: u64, bytes: &[u8]) -> Result<(), Error> {
    drive.put(shard(serial), CELL, Checksums::of(shard(serial), 0, bytes), Buffer::copy_of(bytes)).await
}

/// Reads and verifies the start of a shard, as a client does.
async fn get(drive: &Drive, serial: u64, len: usize) -> Result<Vec<u8>, Error> {
    let (checksums, bytes) = drive.get(shard(serial), CELL, 0, len as u32).await?;
    if checksums.matches(shard(serial), 0, &bytes) { Ok(bytes.to_vec()) } else { Err(Error::Corrupt) }
}

fn encoded(serial: u64, bytes: &[u8]) -> Buffer {
    let checksums = Checksums::of(shard(serial), 0, bytes);
    let header = Header { shard: shard(serial), len: bytes.len() as u32, checksums };
    let mut pages = Buffer::new(0);
    Record { cell_bytes: CELL, header }.encode(bytes, &mut pages);
    pages
}

#[tokio::test(start_paused = true)]
async fn concurrent_shards_share_one_write_and_one_flush_and_each_is_one_read() {
    let disk = Disk::new(0);
    let drive = disk.open();
    // The log grows to have room for the rest.
    for serial in 10..22 {
        put(&drive, serial, b"earlier").await.unwrap();
    }
    drive.remove(&Vec::from_iter((10..22).map(blob))).await.unwrap();
    sleep(Duration::from_secs(2)).await;
    disk.take_counts();

    let puts = join_all((0..4).map(|serial| put(&drive, serial, b"small")));
    assert!(puts.await.iter().all(Result::is_ok));
    assert_eq!(disk.take_counts(), Counts { writes: 1, flushes: 1, ..Counts::default() });
    assert_eq!(get(&drive, 1, 5).await.unwrap(), b"small");
    assert_eq!(disk.take_counts(), Counts { reads: 1, ..Counts::default() });
    drive.remove(&[0, 1, 2, 3].map(blob)).await.unwrap();
    assert_eq!(disk.take_counts(), Counts { writes: 4, flushes: 1, ..Counts::default() });
    assert!(disk.state().files.keys().all(|name| matches!(name, Name::Segment(_))));
}

#[tokio::test(start_paused = true)]
async fn old_shards_move_to_files_and_the_log_shrinks_when_they_are_deleted() {
    let disk = Disk::new(0);
    let drive = disk.open();
    for serial in 0..100 {
        put(&drive, serial, &contents(serial)).await.unwrap();
        sleep(Duration::from_millis(100)).await;
    }
    assert!(disk.segment_bytes() <= LIMITS.total_bytes);
    let has_file = |serial| disk.state().files.contains_key(&Name::Blob(blob(serial)));
    assert!(has_file(0) && !has_file(99));
    for serial in 0..100 {
        assert_eq!(get(&drive, serial, contents(serial).len()).await, Ok(contents(serial)));
    }

    drive.remove(&Vec::from_iter((0..100).map(blob))).await.unwrap();
    sleep(Duration::from_secs(70)).await;
    assert!(disk.segment_bytes() <= 2 * LIMITS.most_segment_bytes);
}

#[tokio::test(start_paused = true)]
async fn a_few_survivors_do_not_keep_their_segments_whether_or_not_the_drive_restarts() {
    for restarts in [false, true] {
        let disk = Disk::new(0);
        let mut drive = disk.open();
        let bytes = |serial: u64| contents(serial)[..PAGE_BYTES].to_vec();
        for serial in 0..22 {
            put(&drive, serial, &bytes(serial)).await.unwrap();
            sleep(Duration::from_millis(100)).await;
        }
        let files = || disk.state().files.keys().filter(|name| matches!(name, Name::Blob(_))).count();
        sleep(Duration::from_secs(200)).await;
        assert_eq!(files(), 0, "full segments are left alone");
        assert!(disk.segment_bytes() > 2 * LIMITS.most_segment_bytes);

        drive.remove(&Vec::from_iter((0..22).filter(|serial| serial % 4 != 0).map(blob))).await.unwrap();
        if restarts {
            drop(drive);
            drive = disk.open();
        }
        sleep(Duration::from_secs(50)).await;
        assert_eq!(files(), 0, "more deletions may yet come");
        let free_bytes = std::mem::replace(&mut disk.state().free_bytes, reserve_bytes(CAPACITY_BYTES) + 1);
        sleep(Duration::from_secs(20)).await;
        assert_eq!(files(), 0, "the survivors' files would fill the drive");
        disk.state().free_bytes = free_bytes;
        sleep(Duration::from_secs(70)).await;
        assert!(disk.segment_bytes() <= 2 * LIMITS.most_segment_bytes, "{}", disk.segment_bytes());

        drop(drive);
        disk.lose_power();
        let drive = disk.open();
        for serial in 0..22 {
            let expected = if serial % 4 == 0 { Ok(bytes(serial)) } else { Err(Error::NotFound) };
            assert_eq!(get(&drive, serial, PAGE_BYTES).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_drive_deletes_and_gives_its_empty_segments_back() {
    let disk = Disk::new(0);
    let drive = disk.open();
    for serial in 0..12 {
        put(&drive, serial, &contents(serial)).await.unwrap();
    }
    disk.state().free_bytes = 0;
    // A file system that copies on write refuses even to overwrite.
    disk.state().write_failures = 1.0;
    assert_eq!(put(&drive, 12, b"refused").await, Err(Error::Full));
    drive.remove(&Vec::from_iter((0..12).map(blob))).await.unwrap();
    sleep(Duration::from_secs(2)).await;
    assert!(disk.segment_bytes() <= LIMITS.most_segment_bytes);
    disk.lose_power();
    assert_eq!(get(&disk.open(), 11, 1).await, Err(Error::NotFound));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_follows_a_shard_whose_segment_is_reused() {
    let disk = Disk::new(0);
    let drive = disk.open();
    put(&drive, 0, b"first").await.unwrap();
    disk.state().read_delay = Duration::from_secs(30);
    let churn = async {
        sleep(Duration::from_millis(1)).await;
        disk.state().read_delay = Duration::ZERO;
        for serial in 1..100 {
            put(&drive, serial, &contents(serial)).await.unwrap();
            sleep(Duration::from_millis(100)).await;
        }
        let first_segment = disk.state().files[&Name::Segment(0)].clone();
        assert!(!first_segment.lock().bytes[PAGE_BYTES..].starts_with(b"first"));
    };
    assert_eq!(tokio::join!(get(&drive, 0, 5), churn).0.unwrap(), b"first");
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_looks_like_a_record_is_never_taken_for_one() {
    let disk = Disk::new(0);
    let forgery = [&[7; PAGE_BYTES][..], &encoded(9, b"forged")].concat();
    put(&disk.open(), 0, &forgery).await.unwrap();
    let drive = disk.open();
    assert_eq!(get(&drive, 9, 6).await, Err(Error::NotFound));
    assert_eq!(get(&drive, 0, forgery.len()).await, Ok(forgery));
}

#[tokio::test(start_paused = true)]
async fn a_failed_flush_fails_the_drive() {
    let disk = Disk::new(0);
    let drive = disk.open();
    put(&drive, 0, b"kept").await.unwrap();
    disk.state().do_flushes_fail = true;
    assert!(matches!(put(&drive, 1, b"in doubt").await, Err(Error::Unavailable(_))));
    disk.state().do_flushes_fail = false;
    assert!(put(&drive, 2, b"later").await.is_err() && drive.probe().await.is_err());
    assert_eq!(get(&drive, 0, 4).await.unwrap(), b"kept");
}

#[tokio::test(start_paused = true)]
async fn a_put_that_is_abandoned_keeps_its_slot_until_it_has_been_written() {
    let disk = Disk::new(0);
    let drive = disk.open();
    assert!(tokio::time::timeout(Duration::from_millis(1), put(&drive, 0, b"first")).await.is_err());
    assert!(matches!(put(&drive, 0, b"other").await, Err(Error::Unavailable(_))));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(put(&drive, 0, b"other").await, Err(Error::Conflict));
}

#[test]
fn a_damaged_or_unreadable_record_hides_no_other() {
    let mut segment: Vec<u8> = (0..4).flat_map(|serial| encoded(serial, b"small").to_vec()).collect();
    segment[30] ^= 1;
    let bad_page = 4 * PAGE_BYTES as u64;
    let found = record::scan(segment.len() as u64, |buffer, offset| {
        if (offset..offset + buffer.len() as u64).contains(&bad_page) {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        buffer.copy_from_slice(&segment[offset as usize..][..buffer.len()]);
        Ok(())
    });
    assert_eq!(
        Vec::from_iter(found.unwrap().iter().map(|placed| placed.record.header.shard)),
        [1, 3].map(shard)
    );
}

#[test]
fn the_layout_of_a_record_is_pinned() {
    let pages = encoded(7, b"123456789");
    let description = b"millrace logged shard\n\x1b\x00\x01\x92\xce\x00\x01\x00\x00\x93\x93\x94\x01\x01\x01\x07\x00\x01\x09\xc4\x04";
    assert_eq!(pages[..description.len()], *description);
    assert!(pages.len() == 2 * PAGE_BYTES && pages[PAGE_BYTES..].starts_with(b"123456789\0"));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_lost_to_a_later_one_does_not_come_back() {
    let disk = Disk::new(0);
    let segments =
        [[&encoded(1, b"late")[..], &encoded(2, b"neighbour")].concat(), encoded(1, b"right").to_vec()];
    for (number, bytes) in (0..).zip(segments) {
        disk.state().files.entry(Name::Segment(number)).or_default().lock().bytes = bytes;
    }
    let drive = disk.open();
    assert_eq!(get(&drive, 1, 5).await.unwrap(), b"right");
    drive.remove(&[blob(1)]).await.unwrap();
    assert_eq!(get(&disk.open(), 1, 4).await, Err(Error::NotFound));
}
