//! Turns a Dataset into imports, a read-only claim, and staged copies on the selected nodes.

pub mod meter;
pub mod objects;
pub mod sweep;

mod adoption;
mod job;
mod rest;
mod status;
mod writers;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use millrace_admin::connection::MetadataClient;
use millrace_core::clock::unix_seconds;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::{
    dataset::{DatasetUpdate, Policy, node_key},
    error::Error as MetadataError,
    volume::{Volume, VolumeSpec},
};

pub use self::rest::Rests;
use self::status::Observed;
use crate::{Context, api, conditions, nodes};

/// On everything that is made for a Dataset.
pub const UID_LABEL: &str = "millrace.dev/dataset-uid";
const BUSY_INTERVAL: Duration = Duration::from_secs(2);
const SETTLED_INTERVAL: Duration = Duration::from_secs(5);

/// Something in the way, as a condition's reason and message.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Obstacle(&'static str, String);

fn invalid(message: String) -> Obstacle {
    Obstacle("InvalidSpec", message)
}

pub async fn reconcile(dataset: Arc<Dataset>, context: Arc<Context>) -> Result<Action> {
    if dataset.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let basis = context.rests.basis(&dataset, &context);
    if context.rests.holds(&dataset, basis) {
        return Ok(Action::requeue(SETTLED_INTERVAL));
    }
    let mut observed = Observed::default();
    if let Err(error) = converge(&dataset, &context, &mut observed).await {
        let reason = if error.is::<MetadataError>() { "ClusterNotReady" } else { "ApplyFailed" };
        observed.obstacle =
            Some((error.downcast_ref().map_or(reason, |Obstacle(reason, _)| reason), format!("{error:#}")));
    }
    let basis = basis.filter(|_| observed.job_trouble.is_none());
    let earlier = dataset.status.clone().unwrap_or_default();
    let status = status::plan(&dataset, observed);
    if status != earlier {
        context.kubernetes.set_status(&*dataset, &status).await?;
        conditions::announce(&context.kubernetes, &*dataset, &earlier.conditions, &status.conditions).await;
    }
    context.rests.settle(&dataset, basis.filter(|_| status == earlier), &status);
    let busy = status.conditions.iter().any(|condition| {
        matches!(&*condition.reason, "Importing" | "Refreshing" | "Binding" | "Staging" | "ClusterNotReady")
    });
    Ok(Action::requeue(if busy { BUSY_INTERVAL } else { SETTLED_INTERVAL }))
}

/// A Dataset's record in its pool, kept as the pool has it.
struct Record<'a> {
    metadata: &'a MetadataClient,
    volume: Volume,
}

impl Record<'_> {
    async fn update(&mut self, update: DatasetUpdate) -> Result<()> {
        self.metadata.update_dataset(self.volume.id, update).await?;
        self.volume = self.metadata.volume(self.volume.id).await?.volume;
        Ok(())
    }
}

fn grants(owner: &Dataset, reader: &Dataset) -> bool {
    let is_listed = owner
        .spec
        .share_with
        .iter()
        .any(|given| given == "*" || Some(given) == reader.metadata.namespace.as_ref());
    owner.spec.source.dataset.is_none() && (owner.namespace() == reader.namespace() || is_listed)
}

/// The Dataset that this one reads, if it may.
fn owner_of(dataset: &Dataset, context: &Context) -> Option<Arc<Dataset>> {
    let shared = dataset.spec.source.dataset.as_ref()?;
    context
        .datasets
        .get(&ObjectRef::new(&shared.name).within(&shared.namespace))
        .filter(|owner| grants(owner, dataset))
}

fn cluster_of(dataset: &Dataset) -> Option<&str> {
    dataset.spec.cluster.as_deref().or(dataset.status.as_ref().and_then(|status| status.cluster.as_deref()))
}

async fn converge(dataset: &Dataset, context: &Context, observed: &mut Observed) -> Result<()> {
    adoption::clear_earlier_claim(dataset, context).await?;
    let claim = context.kubernetes.ensure(objects::claim(dataset)).await?;
    let name = objects::volume_name(dataset);
    let shared = dataset.spec.source.dataset.as_ref();
    let owner = owner_of(dataset, context);
    // The same whether or not it exists, which is not this namespace's to know.
    let not_shared = || {
        Obstacle(
            "NotShared",
            "spec.source.dataset names no Dataset whose spec.shareWith has this namespace".into(),
        )
    };
    let cluster = match cluster_of(dataset).or(owner.as_deref().and_then(cluster_of)) {
        None if shared.is_some() && owner.is_none() => return Err(not_shared().into()),
        name => context
            .pools
            .cluster(name)
            .map_err(|message| MetadataError::Invalid(format!("spec.cluster: {message}")))?,
    };
    observed.cluster = Some(cluster.name_any());
    observed.selected = selected(dataset, context, &cluster);
    // Making a volume makes groups, and a new pool waits for all its nodes before it does that.
    if cluster.status.as_ref().is_none_or(|status| status.can_lose.is_none()) {
        return Err(
            MetadataError::Invalid(format!("StorageCluster {} is not ready", cluster.name_any())).into()
        );
    }
    let (keys, metadata) = context.pools.connect(&cluster).await?;

    let volume = if shared.is_some() {
        let home = owner.as_deref().map(objects::volume_name);
        let volumes = metadata.datasets().await?;
        let (homes, others): (Vec<_>, Vec<_>) =
            volumes.into_iter().partition(|volume| Some(&volume.spec.name) == home.as_ref());
        // The sweep ends a claim that is no longer granted.
        let has_left = others.iter().all(|volume| volume.dataset.claim(&name).is_none());
        match homes.into_iter().next() {
            _ if owner.is_none() => return Err(not_shared().into()),
            _ if !has_left => {
                return Err(Obstacle(
                    "InUse",
                    "spec.source.dataset has been made anew, and pods still use the old one".into(),
                )
                .into());
            }
            volume => volume.ok_or_else(|| {
                MetadataError::Invalid(format!(
                    "spec.source.dataset is not in StorageCluster {}: check spec.cluster",
                    cluster.name_any()
                ))
            })?,
        }
    } else {
        let protection = crate::cluster::protection(&cluster).map_err(anyhow::Error::msg)?;
        let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new(&name, protection) };
        metadata.create_volume(spec, None).await?.volume
    };
    let mut record = Record { metadata: &metadata, volume };
    if shared.is_none() {
        adoption::advance(dataset, context, &mut record).await?;
    }

    // The pin comes first, so that a shorter history cannot take its revision.
    let policy = Policy {
        revision: dataset.spec.revision.clone(),
        warm_nodes: observed.selected.iter().map(|node| node_key(node)).collect(),
        pinned: dataset.spec.warm.as_ref().is_some_and(|warm| warm.pinned),
        priority: dataset.spec.priority.unwrap_or(0),
        bytes_per_second: dataset.spec.bytes_per_second().map_err(invalid)?,
    };
    if record.volume.dataset.claim(&name).is_none_or(|claim| claim.policy != policy) {
        record.update(DatasetUpdate::Policy { claim: name.clone(), policy }).await?;
    }
    if shared.is_none() {
        let history = dataset.spec.history().map_err(invalid)?;
        // Nor can a mistyped pin lose the revision that was meant.
        let state = &record.volume.dataset;
        if state.history < history
            || (state.history > history && state.revision(dataset.spec.revision.as_deref()).is_some())
        {
            record.update(DatasetUpdate::History(history)).await?;
        }
        if let Some(run) = job::due(dataset, &record.volume.dataset, unix_seconds()).map_err(invalid)? {
            record.update(DatasetUpdate::Request { run }).await?;
        }
        let lender = match &record.volume.dataset.requested {
            Some(_) => job::lender(dataset, context, &cluster, &metadata).await?,
            None => None,
        };
        if lender != record.volume.dataset.lender {
            record.update(DatasetUpdate::Lender(lender)).await?;
        }
        observed.awaited_writer = writers::check(dataset, context, &mut record).await?;
        let kept =
            match record.volume.dataset.requested.as_ref().filter(|_| observed.awaited_writer.is_none()) {
                Some(run) => job::keep(dataset, context, &cluster, &keys, record.volume.id, run).await,
                None => job::end(dataset, context, &record.volume.dataset).await.map(|()| None),
            };
        observed.job_trouble = kept.unwrap_or_else(|error| Some(format!("{error:#}")));
    }
    observed.user = advance(dataset, context, &mut record).await?;

    let state = &record.volume.dataset;
    if let Some(revision) = state.claim(&name).and_then(|claim| state.served(claim)) {
        observed.caches = metadata.cache_reports().await?;
        observed.claim_is_bound = claim.data["status"]["phase"] == "Bound";
        if !observed.claim_is_bound {
            publish(dataset, context, &cluster.name_any(), &claim, revision.bytes).await?;
        }
    }
    observed.volume = Some(record.volume);
    Ok(())
}

fn selected(dataset: &Dataset, context: &Context, cluster: &StorageCluster) -> Vec<String> {
    let Some(warm) = &dataset.spec.warm else { return Vec::new() };
    let mut all = context.nodes.state();
    let clients = &cluster.spec.clients;
    all.retain(|node| nodes::has_labels(node, &warm.node_selector));
    nodes::selected(&all, &clients.node_selector, &clients.tolerations)
        .into_iter()
        .map(|node| node.name_any())
        .collect()
}

/// The pods that have a claim and have not ended, straight from the API server.
async fn users(context: &Context, namespace: &str, claim: &str) -> Result<Vec<Pod>> {
    let pods = Api::<Pod>::namespaced(context.kubernetes.client.clone(), namespace);
    let mut pods =
        pods.list(&ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed")).await?.items;
    pods.retain(|pod| {
        let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes.any(|volume| {
            volume.persistent_volume_claim.as_ref().is_some_and(|source| source.claim_name == claim)
        })
    });
    Ok(pods)
}

async fn user(dataset: &Dataset, context: &Context) -> Result<Option<String>> {
    Ok(users(context, &dataset.namespace().unwrap_or_default(), &dataset.name_any())
        .await?
        .first()
        .map(ResourceExt::name_any))
}

/// Gives the claim the revision that the spec asks for. Returns the pod that stands in the way, if one does.
///
/// The claim is closed before the pods are listed for the last time. A pod that mounted earlier is in that
/// list, and one that comes later gets the new revision, so pods that overlap never differ.
async fn advance(dataset: &Dataset, context: &Context, record: &mut Record<'_>) -> Result<Option<String>> {
    let name = objects::volume_name(dataset);
    let state = &record.volume.dataset;
    let (current, was_closed) =
        state.claim(&name).map_or((None, false), |claim| (claim.revision.clone(), claim.closed_s.is_some()));
    let wanted = state
        .revision(dataset.spec.revision.as_deref())
        .map(|revision| revision.digest.clone())
        .or(current.clone());
    let mut blocker = None;
    let mut is_closed = was_closed;
    if current.is_some() && wanted != current {
        blocker = user(dataset, context).await?;
        if blocker.is_none() {
            record.update(DatasetUpdate::Serve { claim: name.clone(), digest: None }).await?;
            blocker = user(dataset, context).await?;
            is_closed = true;
        }
    }
    let next = if blocker.is_some() { &current } else { &wanted };
    if next.is_some() && (is_closed || *next != current) {
        record.update(DatasetUpdate::Serve { claim: name, digest: next.clone() }).await?;
    }
    Ok(blocker)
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
