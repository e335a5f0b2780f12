//! The reconciler of Snapshots. Each is taken once: one that the pool has lost is never taken again.

use std::{sync::Arc, time::Duration};

use kube::{ResourceExt, runtime::controller::Action};
use millrace_admin::connection::MetadataClient;
use millrace_core::{
    clock::{date, unix_seconds},
    size,
};
use millrace_crds::{
    cluster::StorageCluster,
    snapshot::{Snapshot, SnapshotStatus},
};
use millrace_csi::handle::Handle;
use millrace_protocol::volume::{Label, Volume, VolumeInfo};

use crate::{
    context::Context,
    kube::{
        conditions::{Finding, Reason, Verdict, only_ready},
        definitions,
        error::{WriteError, describe},
        is_deleted, time_at, unix_s_of, volumes,
    },
    pool::Reached,
    team::{self, policy},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const SETTLED_INTERVAL: Duration = Duration::from_secs(3600);

pub async fn reconcile(snapshot: Arc<Snapshot>, context: Arc<Context>) -> Result<Action, WriteError> {
    if is_deleted(&*snapshot) {
        return Ok(Action::await_change());
    }
    let earlier = snapshot.status.clone().unwrap_or_default();
    let generation = snapshot.metadata.generation;
    let mut status = SnapshotStatus { observed_generation: generation, ..earlier.clone() };
    let verdict = converge(&snapshot, &context, &mut status).await;
    let interval = if verdict.is_ok() { SETTLED_INTERVAL } else { RETRY_INTERVAL };

    status.conditions = only_ready(verdict, generation, &earlier.conditions);
    context.kubernetes.report(&*snapshot, &earlier, &status, |status| &status.conditions).await?;
    Ok(Action::requeue(interval))
}

async fn converge(snapshot: &Snapshot, context: &Context, status: &mut SnapshotStatus) -> Verdict {
    let handle = match status.handle.as_deref().and_then(Handle::parse) {
        Some(handle) => handle,
        None => match find_own(snapshot, context).await? {
            Some(handle) => handle,
            None if snapshot.spec.adopt => return Err(Reason::Lost.with(NOTHING_TO_ADOPT)),
            None => take(snapshot, context).await?,
        },
    };
    status.handle = Some(handle.to_string());

    let Reached { cluster, metadata, .. } = context.pools.reach(&handle.cluster).await?;
    let Some(VolumeInfo { volume, usage }) = metadata.find_volume(&handle.name).await? else {
        return Err(Reason::Lost.with("the pool no longer has the snapshot: delete this object"));
    };
    status.time = volume.origin.as_ref().map(|origin| time_at(origin.unix_s));
    status.volume = volume.origin.as_ref().map(|origin| origin.source_name.clone());
    status.bytes = Some(usage.stored_bytes as i64);
    status.size = Some(size::display(usage.stored_bytes));
    status.locked_until = volume.locked_until_s().map(time_at);
    if let Some(until_s) = lock(snapshot, &cluster, &metadata, &volume).await? {
        status.locked_until = Some(time_at(until_s));
    }
    let has_lapsed = snapshot.spec.locked_until.is_some() && status.locked_until.is_none();
    let remark = if has_lapsed { "; spec.lockedUntil has passed, so it is not locked" } else { "" };
    Ok(Reason::Taken.with(format!("pods of the claim see it at .snapshots/{}{remark}", snapshot.name_any())))
}

const NOTHING_TO_ADOPT: &str =
    "no pool has a snapshot that an earlier object of this name has left: remove spec.adopt";

async fn label_of(snapshot: &Snapshot, context: &Context) -> Result<Label, Finding> {
    Ok(Label {
        owner: Some(format!("{}/{}", snapshot.namespace().unwrap_or_default(), snapshot.name_any())),
        source: snapshot.uid(),
        definition: definitions::standing::<Snapshot>(&context.kubernetes).await?,
    })
}

/// Whether a Snapshot of the label's name has made a volume. One that a VolumeSnapshot made has no UID in its label.
fn is_namesake(volume: &Volume, label: &Label) -> bool {
    volume.exists()
        && volume.is_snapshot()
        && volume.label.owner == label.owner
        && volume.label.source.is_some()
}

/// A new snapshot would take the name in `.snapshots` from one that is locked, and pass for it.
async fn refuse_to_hide(metadata: &MetadataClient, label: &Label) -> Result<(), Finding> {
    let records = metadata.volume_records().await?;
    let earlier =
        records.iter().filter(|volume| is_namesake(volume, label) && volume.label.source != label.source);
    match earlier.filter_map(Volume::locked_until_s).max() {
        Some(until_s) => Err(Reason::NotAllowed.with(format!(
            "an earlier snapshot of this name is locked until {}: set spec.adopt to have it back, or choose another name",
            date(until_s)
        ))),
        None => Ok(()),
    }
}

/// With `spec.adopt`: finds the newest snapshot that has the object's name, and makes it this object's.
async fn find_own(snapshot: &Snapshot, context: &Context) -> Result<Option<Handle>, Finding> {
    if !snapshot.spec.adopt {
        return Ok(None);
    }
    let label = label_of(snapshot, context).await?;
    for cluster in context.pools.clusters.state() {
        let metadata = context.pools.reach(&cluster.name_any()).await?.metadata;
        if let Some(found) =
            metadata.volume_records().await?.into_iter().rfind(|volume| is_namesake(volume, &label))
        {
            metadata.label_volume(found.id, label).await?;
            return Ok(Some(Handle { cluster: cluster.name_any(), name: found.spec.name }));
        }
    }
    Ok(None)
}

async fn take(snapshot: &Snapshot, context: &Context) -> Result<Handle, Finding> {
    let claim = &snapshot.spec.claim_name;
    let missing = || {
        Reason::NoSuchClaim.with(format!(
            "spec.claimName: this namespace has no bound claim {claim} of a Millrace volume: check the name; a Dataset \
             or a SharedVolume cannot be snapshotted"
        ))
    };
    let namespace = snapshot.namespace().unwrap_or_default();
    let Handle { cluster, name } =
        volumes::behind_claim(&context.kubernetes, &namespace, claim).await?.ok_or_else(missing)?;
    let metadata = context.pools.reach(&cluster).await?.metadata;
    let source = metadata
        .find_volume(&name)
        .await?
        .filter(|found| !found.volume.spec.is_dataset)
        .ok_or_else(missing)?;

    let name = format!("snapshot-{}", snapshot.uid().unwrap_or_default());
    let label = label_of(snapshot, context).await?;
    refuse_to_hide(&metadata, &label).await?;
    match context.quotas.take_snapshot(&cluster, &metadata, &source.volume, name.clone(), label).await {
        Ok(_) => Ok(Handle { cluster, name }),
        Err(team::Error::Exceeded(shortfall)) => Err(Reason::QuotaExceeded.with(shortfall.to_string())),
        Err(error) => Err(Reason::NotReady.with(describe(&error))),
    }
}

/// Locks the snapshot for longer if the spec asks for that, and returns until when.
async fn lock(
    snapshot: &Snapshot,
    cluster: &StorageCluster,
    metadata: &MetadataClient,
    volume: &Volume,
) -> Result<Option<u64>, Finding> {
    let wanted = snapshot.spec.locked_until.as_ref().map(unix_s_of);
    let Some(until_s) = wanted.filter(|until_s| *until_s > volume.locked_until_s().unwrap_or(unix_seconds()))
    else {
        return Ok(None);
    };
    policy::check_lock(cluster, &snapshot.namespace().unwrap_or_default(), until_s)
        .map_err(|trouble| Reason::NotAllowed.with(format!("spec.lockedUntil: {trouble}")))?;
    metadata.lock_snapshot(volume.id, until_s).await?;
    Ok(Some(until_s))
}
