//! Refreshes, by workers that die.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use millrace_client::fs::{FileSystem, Options};
use millrace_dataset::source::s3::S3;
use millrace_protocol::dataset::DatasetUpdate;
use millrace_simulation::helpers::{eventually, random_bytes};
use parking_lot::Mutex;

use crate::{
    dataset::{dataset_bed, everything, expect_error, new_dataset},
    origin::{Origin, reply, s3_settings, under_prefix},
    trees::{Files, files},
};

#[tokio::test(flavor = "multi_thread")]
async fn any_edits_and_deaths_leave_every_kept_revision_exact_and_free_the_rest() {
    let bed = dataset_bed().await;
    let objects = Arc::<Mutex<Files>>::default();
    let served = objects.clone();
    let origin = Origin::new(move |asked| asked.bucket(&served.lock(), 7)).await;
    let source = || Arc::new(S3::new(s3_settings(&origin)).unwrap());
    for seed in 0..2 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let dataset = new_dataset(&bed, &seed.to_string()).await;
        dataset.update(DatasetUpdate::History(1)).await;
        let mut data = files(&[("kept", b"always")]);
        let mut known = BTreeMap::<String, Files>::new();
        for round in 0..7 {
            for _ in 0..rng.usize(..12) {
                let path = format!("{}/{}", rng.u8(..3), rng.u8(..6));
                let len = [0, 10, 5000, 300_000, 300_000, 9 << 20][rng.usize(..6)];
                if rng.u8(..4) == 0 {
                    data.remove(&path)
                } else {
                    data.insert(path, random_bytes(rng.u64(..), len))
                };
            }
            // A source that goes back makes a revision that is known already.
            if let Some(older) = dataset.state().await.revisions.last().filter(|_| round == 4) {
                data = known[&older.digest].clone();
            }
            *objects.lock() = under_prefix(&data);
            let run = dataset.request().await;
            let worker = async |name: &str, lifetimes_ms: [u64; 2]| {
                for lifetime in lifetimes_ms.map(Duration::from_millis) {
                    let _ = tokio::time::timeout(lifetime, dataset.work(&run, name, source(), everything()))
                        .await;
                }
                dataset.work(&run, name, source(), everything()).await.unwrap()
            };
            let [first, second] = [(); 2].map(|()| [rng.u64(..300), rng.u64(..1500)]);
            let (revision, same) = tokio::join!(worker("0", first), worker("1", second));
            assert_eq!(revision, same);
            assert!(*known.entry(revision.digest).or_insert_with(|| data.clone()) == data);
            eventually("old directories are removed", async || dataset.state().await.retired.is_empty())
                .await;
            let kept = dataset.state().await.revisions;
            assert!(kept.len() <= 2);
            for revision in &kept {
                assert!(
                    dataset.staged(revision).await == known[&revision.digest],
                    "seed {seed}, round {round}"
                );
            }
        }
        // A worker that died as it mounted may have left a session, which holds freed files until it expires.
        let options = Options { client: "import:1".into(), journal: None };
        FileSystem::mount(dataset.pool.clone(), dataset.volume, options)
            .await
            .unwrap()
            .unmount()
            .await
            .unwrap();
        *objects.lock() = files(&[("m/kept", b"always")]);
        dataset.update(DatasetUpdate::History(0)).await;
        dataset.work(&dataset.request().await, "0", source(), everything()).await.unwrap();
        eventually("the space is back", async || {
            bed.catalog.volume(dataset.volume).await.unwrap().usage.stored_bytes < 4096
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_that_keeps_failing_takes_no_more_room_each_time() {
    let bed = dataset_bed().await;
    let objects = files(&[("m/a", &random_bytes(1, 4 << 20)), ("m/b", b"forbidden")]);
    let origin =
        Origin::new(
            move |asked| {
                if asked.path == "/b/m/b" { reply(403, &[], "") } else { asked.bucket(&objects, 10) }
            },
        )
        .await;
    let dataset = new_dataset(&bed, "d").await;
    let run = dataset.request().await;
    for _ in 0..4 {
        expect_error(
            dataset.work(&run, "0", Arc::new(S3::new(s3_settings(&origin)).unwrap()), everything()).await,
            &["403"],
        );
    }
    eventually("one attempt's bytes are left", async || {
        bed.catalog.volume(dataset.volume).await.unwrap().usage.stored_bytes < 5 << 20
    })
    .await;
}
