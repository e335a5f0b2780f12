//! Turns a Dataset into an import Job, a read-only claim, and staged copies on the selected nodes.

mod objects;
mod status;
pub mod sweep;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{PersistentVolume, Pod},
};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams},
    runtime::controller::Action,
};
use millrace_core::unix_seconds;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_meta::{
    error::Error as MetaError,
    protocol::Request,
    volume::{DatasetUpdate, Usage, Volume, VolumeSpec},
};
use millrace_transport::{credential::Claims, keys::Keys};

use self::status::Observed;
use crate::{Context, api, cluster::names::Names, conditions, nodes, pods};

/// On everything that is made for a Dataset.
pub const UID_LABEL: &str = "millrace.dev/dataset-uid";
/// A token is replaced this often, and lasts from one to two such periods.
const TOKEN_PERIOD_S: u64 = 1800;
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const SETTLED_INTERVAL: Duration = Duration::from_secs(10);

pub async fn reconcile(dataset: Arc<Dataset>, context: Arc<Context>) -> Result<Action> {
    if dataset.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let mut observed = Observed::default();
    if let Err(error) = converge(&dataset, &context, &mut observed).await {
        let reason = if error.is::<MetaError>() { "ClusterNotReady" } else { "ApplyFailed" };
        observed.obstacle = Some((reason, format!("{error:#}")));
    }
    let (earlier, status) = (dataset.status.clone().unwrap_or_default(), status::plan(&dataset, observed));
    if status != earlier {
        context.kubernetes.set_status(&*dataset, &status).await?;
        conditions::announce(&context.kubernetes, &*dataset, &earlier.conditions, &status.conditions).await;
    }
    let busy = status.conditions.iter().any(|condition| {
        matches!(&*condition.reason, "Importing" | "Binding" | "Staging" | "ClusterNotReady")
    });
    Ok(Action::requeue(if busy { BUSY_INTERVAL } else { SETTLED_INTERVAL }))
}

async fn converge(dataset: &Dataset, context: &Context, observed: &mut Observed) -> Result<()> {
    let claim = context.kubernetes.ensure(objects::claim(dataset)).await?;
    let name =
        dataset.spec.cluster.as_ref().or(dataset.status.as_ref().and_then(|status| status.cluster.as_ref()));
    let cluster = context
        .pools
        .cluster(name.map(String::as_str))
        .map_err(|message| MetaError::Invalid(format!("spec.cluster: {message}")))?;
    observed.cluster = Some(cluster.name_any());
    if let Some(warm) = &dataset.spec.warm {
        let (all, clients) = (context.nodes.state(), &cluster.spec.clients);
        let selected = nodes::selected(&all, &clients.node_selector, &clients.tolerations).into_iter();
        observed.selected = selected
            .filter(|node| nodes::has_labels(node, &warm.node_selector))
            .map(|node| node.name_any())
            .collect();
    }

    // Making a volume makes groups, and a new pool waits for all its nodes before it does that.
    if cluster.status.as_ref().is_none_or(|status| status.can_lose.is_none()) {
        return Err(MetaError::Invalid(format!("StorageCluster {} is not ready", cluster.name_any())).into());
    }
    let (keys, metadata) = context.pools.connect(&cluster).await?;
    let protection = crate::cluster::protection(&cluster).map_err(anyhow::Error::msg)?;
    let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new(objects::volume_name(dataset), protection) };
    let (volume, _): (Volume, Usage) =
        metadata.call(Request::CreateVolume { spec, quota_bytes: None }).await?;
    observed.volume = Some(volume.clone());
    if volume.dataset.warm_nodes != observed.selected {
        metadata
            .call::<()>(Request::UpdateDataset(
                volume.id,
                DatasetUpdate::WarmNodes(observed.selected.clone()),
            ))
            .await?;
    }
    let Some(revision) = &volume.dataset.revision else {
        observed.obstacle = import(dataset, context, &cluster, &keys, &volume)
            .await?
            .map(|trouble| ("ImportFailed", trouble));
        return Ok(());
    };
    observed.caches = metadata.call(Request::ListCaches).await?;
    observed.claim_is_bound = claim.data["status"]["phase"] == "Bound";
    // Only once the status has the revision is the spec fixed, and so safe to publish.
    if !observed.claim_is_bound && dataset.status.as_ref().is_some_and(|status| status.revision.is_some()) {
        context.kubernetes.apply_as(&objects::uid(dataset), &objects::token(dataset, None)).await?;
        publish(dataset, context, &cluster.name_any(), &claim, revision.bytes).await?;
    }
    Ok(())
}

/// Keeps the import Job running, and returns what is wrong with its pod, if anything.
async fn import(
    dataset: &Dataset,
    context: &Context,
    cluster: &StorageCluster,
    keys: &Keys,
    volume: &Volume,
) -> Result<Option<String>> {
    let (kubernetes, namespace) = (&context.kubernetes, dataset.namespace().unwrap_or_default());
    let expires_unix_s = (unix_seconds() / TOKEN_PERIOD_S + 2) * TOKEN_PERIOD_S;
    let token = keys.cluster_key.issue(Claims::Volume { volume: volume.id, expires_unix_s });
    kubernetes
        .apply_as(&objects::uid(dataset), &objects::token(dataset, Some((&token, &keys.ca_pem))))
        .await?;
    let seed = Names::of(cluster, &context.settings.namespace).seed();
    let current = kubernetes.ensure(objects::job(dataset, &context.settings, &seed, volume.id)).await?;

    let ours = ListParams::default().labels(&format!("{UID_LABEL}={}", objects::uid(dataset)));
    let jobs = Api::<Job>::namespaced(kubernetes.client.clone(), &namespace);
    for job in jobs.list(&ours).await? {
        // One that has ended long ago with no revision to show, as in a pool that was replaced, runs again.
        let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let ended_s = conditions
            .filter(|condition| matches!(&*condition.type_, "Complete" | "Failed"))
            .find_map(|ended| Some(ended.last_transition_time.as_ref()?.0.as_second()));
        if job.uid() != current.uid() || ended_s.is_some_and(|at| at + 60 < unix_seconds() as i64) {
            api::delete(&jobs, &job).await?;
        }
    }
    let running =
        ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", current.name_any()));
    Ok(Api::<Pod>::namespaced(kubernetes.client.clone(), &namespace)
        .list(&running)
        .await?
        .iter()
        .find_map(pods::trouble))
}

async fn publish(
    dataset: &Dataset,
    context: &Context,
    cluster: &str,
    claim: &DynamicObject,
    bytes: u64,
) -> Result<()> {
    let volumes = Api::<PersistentVolume>::all(context.kubernetes.client.clone());
    match volumes.get_opt(&objects::volume_name(dataset)).await? {
        // Its claim was deleted, and has been made again.
        Some(volume) if crate::volume::is_released(&volume) => api::delete(&volumes, &volume).await,
        Some(_) => Ok(()),
        None => context
            .kubernetes
            .ensure(objects::volume(dataset, cluster, &claim.uid().unwrap_or_default(), bytes))
            .await
            .map(drop),
    }
}
