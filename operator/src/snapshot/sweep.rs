//! Moves the snapshots whose objects have been deleted to their pool's trash, once they are not locked.
//!
//! A missing object counts as deleted only while the definition that it belonged to stands. Deleting the definition, or
//! rebuilding the Kubernetes cluster, therefore leaves every snapshot in its pool.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use kube::{ResourceExt, api::ListParams};
use millrace_admin::connection::MetadataClient;
use millrace_core::ids::VolumeId;
use millrace_crds::snapshot::Snapshot;
use millrace_protocol::{
    error::Error as MetadataError,
    volume::{Label, Volume},
};

use crate::{
    context::Context,
    kube::{conditions::Finding, definitions},
    pool::spec,
};

const INTERVAL: Duration = Duration::from_secs(3);

/// A pool's snapshots of an earlier definition, each with its label. Adopting one changes that.
type Orphans = HashMap<VolumeId, Label>;

pub async fn run(context: &Context) {
    let mut orphans: HashMap<String, Orphans> = HashMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        for cluster in context.pools.clusters.state().iter().filter(|cluster| spec::is_serving(cluster)) {
            let name = cluster.name_any();
            let Some(metadata) = context.pools.known_connection(&name) else { continue };
            if let Err(trouble) = sweep(context, &metadata, orphans.entry(name.clone()).or_default()).await {
                tracing::warn!(cluster = name, "cannot look for deleted Snapshots: {}", trouble.message);
            }
        }
    }
}

/// The pool is listed first, and the API server itself after it, so a snapshot's object is either seen or really gone.
async fn sweep(context: &Context, metadata: &MetadataClient, orphans: &mut Orphans) -> Result<(), Finding> {
    let cached: HashSet<_> = context.snapshots.state().iter().map(|snapshot| snapshot.uid()).collect();
    let mut suspects = metadata.volume_records().await?;
    suspects.retain(|volume: &Volume| {
        let is_removable = volume.exists() && volume.is_snapshot() && volume.locked_until_s().is_none();
        let may_be_deleted = volume.label.definition.is_some() && !cached.contains(&volume.label.source);
        is_removable && may_be_deleted && orphans.get(&volume.id) != Some(&volume.label)
    });
    if suspects.is_empty() {
        return Ok(());
    }

    let listed = context.kubernetes.all::<Snapshot>().list(&ListParams::default()).await?;
    let uids: HashSet<_> = listed.iter().map(ResourceExt::uid).collect();
    // Such an object may be about to change a label.
    let is_adopting = |snapshot: &&Snapshot| {
        snapshot.spec.adopt && snapshot.status.as_ref().is_none_or(|status| status.handle.is_none())
    };
    let adopters: HashSet<_> = listed
        .iter()
        .filter(is_adopting)
        .map(|snapshot| (snapshot.namespace(), snapshot.name_any()))
        .collect();
    // It is read after the objects, since deleting the definition deletes them.
    let definition = definitions::standing::<Snapshot>(&context.kubernetes).await?;

    for suspect in suspects {
        let volume = metadata.volume(suspect.id).await?.volume;
        let owner = (volume.team().map(String::from), volume.short_name().to_owned());
        if volume.label != suspect.label || uids.contains(&volume.label.source) || adopters.contains(&owner) {
            continue;
        }
        if volume.label.definition != definition {
            orphans.insert(volume.id, volume.label);
            continue;
        }
        match metadata.delete_volume(volume.id).await {
            // A claim has been bound to the snapshot itself, and a pod uses that.
            Err(MetadataError::Mounted(_)) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
