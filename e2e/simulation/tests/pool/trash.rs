//! What is deleted by order, and what is merely not found.

use std::{sync::Arc, time::Duration};

use millrace_core::ids::VolumeId;
use millrace_engine::{Batch, Engine, Writes};
use millrace_protocol::{
    dataset::{DatasetUpdate, Policy, Revision},
    error::Error as MetadataError,
    volume::{Volume, VolumeSpec},
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    helpers::{eventually, random_bytes},
};
use millrace_storage_node::config::Timing;

const DAY: Duration = Duration::from_hours(24);

async fn entries(bed: &Bed, start: &[u8], end: &[u8]) -> Writes {
    let found = bed.engine.scan(start.to_vec()..end.to_vec(), 999).await.unwrap();
    found.into_iter().map(|(key, value)| (key, Some(value))).collect()
}

async fn dataset_volume(bed: &Bed, name: &str, has_imported: bool) -> VolumeId {
    let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new(name, "2+1".parse().unwrap()) };
    let id = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    if has_imported {
        pin(bed, id, name, None).await;
        publish(bed, id, '1').await;
    }
    id
}

async fn pin(bed: &Bed, id: VolumeId, claim: &str, revision: Option<&str>) {
    let policy = Policy { revision: revision.map(Into::into), ..Policy::default() };
    bed.catalog.update_dataset(id, DatasetUpdate::Policy { claim: claim.into(), policy }).await.unwrap();
}

/// Records a revision whose digest is all that digit.
async fn publish(bed: &Bed, id: VolumeId, digit: char) {
    let name = || digit.to_string();
    let revision =
        Revision { digest: name().repeat(64), directory: name(), listing: "l".into(), ..Revision::default() };
    for update in [
        DatasetUpdate::Request { run: name() },
        DatasetUpdate::Started { run: name(), directory: name(), abandoned: Vec::new() },
        DatasetUpdate::Imported { run: name(), revision },
    ] {
        bed.catalog.update_dataset(id, update).await.unwrap();
    }
}

/// The digit of each revision that is kept, newest first.
async fn revisions_of(bed: &Bed, name: &str) -> String {
    let dataset = bed.catalog.find_volume(name).await.unwrap().volume.dataset;
    dataset.revisions.iter().map(|revision| &revision.digest[..1]).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_volume_counts_as_free_comes_back_whole_and_goes_when_its_time_is_up() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    bed.fill(&client, 8).await;
    assert_eq!(bed.catalog.trash_volume(bed.volume, DAY).await, Err(MetadataError::Mounted("a".into())));
    assert!(matches!(bed.catalog.purge_volume(bed.volume).await, Err(MetadataError::Conflict(_))));
    client.0.unmount().await.unwrap();
    bed.catalog.trash_volume(bed.volume, DAY).await.unwrap();
    let stored_bytes = bed.catalog.trash().await.unwrap()[0].usage.stored_bytes;
    eventually("it counts as free", async || {
        bed.catalog.view().await.unwrap().notices.trash_bytes > stored_bytes
    })
    .await;

    let namesake =
        bed.catalog.create_volume(VolumeSpec::new("test", "2+1".parse().unwrap()), None).await.unwrap();
    assert_eq!(namesake.usage.stored_bytes, 0);
    assert!(matches!(bed.catalog.undelete_volume(bed.volume, "test").await, Err(MetadataError::Conflict(_))));
    bed.catalog.undelete_volume(bed.volume, "back").await.unwrap();
    bed.expect_all(8).await;

    bed.client("reader").await.0.unmount().await.unwrap();
    bed.catalog.trash_volume(bed.volume, Duration::from_secs(2)).await.unwrap();
    bed.expect_no_shards().await;
    assert_eq!(bed.catalog.undelete_volume(bed.volume, "back").await, Err(MetadataError::NoSuchVolume));
    assert_eq!(bed.catalog.find_volume("test").await.unwrap(), namesake);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blob_with_no_record_waits_out_its_grace_and_a_backup_and_reads_if_the_record_returns() {
    let timing = Timing {
        trash_retention: Duration::from_secs(1),
        sweep_interval: Duration::from_secs(1),
        ..Timing::default()
    };
    let bed = Bed::timed(3, "2+1", None, timing).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 2 * CELL_BYTES);
    client.save("f", &bytes).await.unwrap();
    client.0.unmount().await.unwrap();
    bed.back_up().await;
    let blobs = |kind: u8| [b"v", &bed.volume.0.to_be_bytes()[..], &[kind]].concat();
    let records = entries(&bed, &blobs(b'b'), &blobs(b'c')).await;
    let lose = async || {
        let writes = records.keys().map(|key| (key.clone(), None)).collect();
        bed.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap();
        eventually("every drive has set it aside", async || entries(&bed, b"A", b"B").await.len() == 3).await;
    };
    lose().await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(bed.shard_files(), 3);

    bed.engine.commit(Batch { writes: records.clone(), ..Batch::default() }).await.unwrap();
    bed.back_up().await;
    eventually("it is off the lists", async || entries(&bed, b"A", b"B").await.is_empty()).await;
    assert!(bed.client("b").await.load("f").await.unwrap() == bytes);

    lose().await;
    bed.back_up().await;
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_crashed_writer_left_is_kept_for_the_grace_period_whatever_is_backed_up() {
    let bed = Arc::new(Bed::new(3, "2+1", None).await);
    let shared = bed.clone();
    let write = async move || {
        let client = shared.client("a").await;
        client.create("f").await.unwrap();
        client.write(client.open("f").await.unwrap(), 0, &random_bytes(1, 4 * CELL_BYTES)).await.unwrap();
        eventually("the shards are there", async || shared.shard_files() == 3).await;
    };
    let crash =
        move || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(write());
    tokio::task::spawn_blocking(crash).await.unwrap();

    bed.client("a").await.remove("f").await.unwrap();
    eventually("every drive has set it aside", async || entries(&bed, b"A", b"B").await.len() == 3).await;
    bed.back_up().await;
    let pool = bed.catalog.map().await.unwrap().pool;
    let location = millrace_metadata::catalog::orphans::Location::Drive(millrace_core::ids::TargetId(0));
    for (grace, count) in [(DAY, 0), (Duration::ZERO, 1)] {
        assert_eq!(
            bed.catalog.expired_orphans(pool, location, grace, None).await.unwrap().blobs.len(),
            count
        );
    }
    assert_eq!(bed.shard_files(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dataset_is_adopted_without_its_readers_and_never_from_the_trash_or_over_data() {
    let bed = Bed::new(3, "2+1", None).await;
    let orphan = dataset_volume(&bed, "old", true).await;
    let deleted = dataset_volume(&bed, "deleted", true).await;
    dataset_volume(&bed, "busy", true).await;
    dataset_volume(&bed, "new", false).await;
    bed.catalog.trash_volume(deleted, DAY).await.unwrap();
    assert_eq!(bed.catalog.adopt_dataset(deleted, "new", DAY).await, Err(MetadataError::NoSuchVolume));
    assert!(matches!(bed.catalog.adopt_dataset(orphan, "busy", DAY).await, Err(MetadataError::Conflict(_))));
    assert_eq!(bed.catalog.adopt_dataset(orphan, "test", DAY).await, Err(MetadataError::NoSuchVolume));

    bed.catalog.adopt_dataset(orphan, "new", DAY).await.unwrap();
    let Volume { id, dataset, .. } = bed.catalog.find_volume("new").await.unwrap().volume;
    assert!(id == orphan && dataset.revisions.len() == 1 && dataset.claims.is_empty());
    assert!(bed.catalog.find_volume("old").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn pinned_revisions_outlast_deletion_and_adoption_until_their_claims_have_had_time_to_return() {
    let bed = Bed::new(3, "2+1", None).await;
    let id = dataset_volume(&bed, "old", true).await;
    pin(&bed, id, "old", Some("1")).await;
    publish(&bed, id, '2').await;
    pin(&bed, id, "reader", Some("2")).await;
    publish(&bed, id, '3').await;

    // The owner's time is up long before the last reader lets it go to the trash.
    let release = DatasetUpdate::Release { claim: "old".into(), spared_until_s: Some(0) };
    bed.catalog.update_dataset(id, release).await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(revisions_of(&bed, "old").await, "321");

    bed.catalog.adopt_dataset(id, "new", DAY).await.unwrap();
    pin(&bed, id, "new", None).await;
    bed.catalog.update_dataset(id, DatasetUpdate::History(0)).await.unwrap();
    publish(&bed, id, '4').await;
    assert_eq!(revisions_of(&bed, "new").await, "421");

    bed.catalog.adopt_dataset(id, "newer", Duration::ZERO).await.unwrap();
    pin(&bed, id, "reader", Some("2")).await;
    pin(&bed, id, "newer", None).await;
    eventually("only what is claimed again stays", async || revisions_of(&bed, "newer").await == "42").await;
}
