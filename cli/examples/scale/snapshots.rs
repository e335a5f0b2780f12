//! What snapshots of a volume with many files cost its writers and its readers.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use millrace_client::{
    fs::{Context, FileSystem},
    pool::PoolClient,
};
use millrace_core::ids::InodeId;
use millrace_protocol::volume::{VolumeCopy, VolumeSpec};

use crate::pool::{FILES_PER_DIRECTORY, SAMPLES, make, volume};

const SNAPSHOTS: usize = 1000;

async fn time_lookups(uncached: &FileSystem, directories: &[InodeId]) -> Result<Duration> {
    let began = Instant::now();
    for _ in 0..SAMPLES {
        let directory = directories[fastrand::usize(..directories.len())];
        let name = fastrand::usize(..FILES_PER_DIRECTORY).to_string();
        uncached.lookup(&mut Context::default(), directory, name.as_bytes()).await?;
    }
    Ok(began.elapsed() / SAMPLES)
}

/// Makes snapshots while a writer makes files, and compares lookups before and after.
pub async fn measure(
    fs: &FileSystem,
    uncached: &FileSystem,
    pool: &PoolClient,
    directories: &[InodeId],
) -> Result<()> {
    let source = volume(pool).await?;
    let before = time_lookups(uncached, directories).await?;

    let is_done = Cell::new(false);
    let write = async {
        let mut waits = Vec::new();
        while !is_done.get() {
            let began = Instant::now();
            make(fs, directories[0], format!("amid-{}", waits.len()), 0o100_644).await?;
            waits.push(began.elapsed());
        }
        waits.sort();
        anyhow::Ok(waits)
    };
    let snapshot = async {
        for number in 0..SNAPSHOTS {
            let spec = VolumeSpec { name: format!("snapshot{number}"), ..source.spec.clone() };
            pool.metadata
                .copy_volume(
                    source.id,
                    VolumeCopy { spec, quota_bytes: None, is_snapshot: true, label: Default::default() },
                )
                .await?;
        }
        is_done.set(true);
        anyhow::Ok(())
    };
    let (waits, ()) = tokio::try_join!(write, snapshot)?;

    let after = time_lookups(uncached, directories).await?;
    let [median, longest] = [waits.len() / 2, waits.len() - 1].map(|place| waits[place]);
    println!(
        "amid {SNAPSHOTS} snapshots, a create takes {median:.1?} and at most {longest:.1?}; a lookup takes {before:.2?} \
         before them and {after:.2?} after"
    );
    Ok(())
}
