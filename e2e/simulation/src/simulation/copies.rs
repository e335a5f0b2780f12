//! Snapshots and clones that are made and deleted amid the faults, and must outlive their sources.

use std::{collections::BTreeMap, sync::Arc};

use millrace_core::ids::VolumeId;
use millrace_protocol::volume::{VolumeCopy, VolumeInfo, VolumeSpec};
use tokio::time::{Instant, sleep};

use super::{
    cluster::{VOLUME, metadata, mount},
    seconds,
    workload::Model,
    world::{Checker, Process},
};

/// With some of the files that it must hold.
pub struct Copy(VolumeId, BTreeMap<String, Vec<u8>>);

pub async fn make(process: Arc<Process>, model: Arc<Model>, spec: VolumeSpec, until: Instant) -> Vec<Copy> {
    let metadata = metadata(&process);
    let mut copies = Vec::<Copy>::new();
    for number in 0.. {
        sleep(seconds(2..14)).await;
        if Instant::now() > until {
            break;
        }
        let request = VolumeCopy {
            spec: VolumeSpec { name: format!("copy{number}"), ..spec.clone() },
            quota_bytes: None,
            is_snapshot: false,
            label: Default::default(),
        };
        let (made, files) = match copies.last().filter(|_| fastrand::u8(..3) == 0) {
            Some(Copy(source, files)) => (metadata.copy_volume(*source, request).await, files.clone()),
            None => {
                model
                    .pinned(
                        metadata.copy_volume(VOLUME, VolumeCopy { is_snapshot: fastrand::bool(), ..request }),
                    )
                    .await
            }
        };
        model
            .world
            .note(format!("copy{number}: {:?}", made.as_ref().map(|VolumeInfo { volume, .. }| volume.id)));
        copies.extend(made.ok().map(|VolumeInfo { volume, .. }| Copy(volume.id, files)));
        if copies.len() > 1 && fastrand::bool() {
            // One that is left is deleted at the end.
            let _ = metadata.delete_volume(copies.remove(fastrand::usize(..copies.len() - 1)).0).await;
        }
    }
    copies
}

pub async fn check(process: &Arc<Process>, copies: &[Copy]) {
    for Copy(volume, files) in copies {
        let client = mount(process, *volume).await;
        for (name, bytes) in files {
            let read =
                async { client.read(client.0.open(client.stat(name).await?.id, false).await?.handle).await };
            let found = read.await.map(|found| found == *bytes);
            if found != Ok(true) {
                process.world.violate(
                    Checker::CopiesOutliveTheirSources,
                    format!("{name} of volume {volume}: {found:?}"),
                );
            }
        }
    }
}
