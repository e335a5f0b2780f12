//! The steps that bring a Dataset towards its spec, in order. Each notes what it sees in [`Observed`].

use kube::ResourceExt;
use millrace_core::clock::unix_seconds;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::{
    dataset::{DatasetUpdate, Policy, node_key},
    volume::VolumeSpec,
};

use super::{
    adoption,
    error::Error,
    hindrance::Hindrance,
    import::{self, Importer},
    locks,
    names::volume_name,
    objects,
    record::Record,
    runs, serving, sharing,
    status::Observed,
    writers,
};
use crate::{
    context::Context,
    kube::{conditions::Reason, error::describe, nodes, unix_s_of, volumes},
    pool::spec,
    team::{self, policy},
};

pub async fn converge(dataset: &Dataset, context: &Context, observed: &mut Observed) -> Result<(), Error> {
    let kubernetes = &context.kubernetes;
    adoption::clear_earlier_claim(dataset, context).await?;
    let claim = kubernetes.ensure(objects::claim(dataset)).await?;

    let owner = sharing::owner_of(dataset, context);
    let cluster = sharing::cluster_of(dataset, owner.as_deref(), context)?;
    observed.cluster = Some(cluster.name_any());
    observed.selected = selected_nodes(dataset, context, &cluster);
    // Making a volume makes groups, and a new pool waits for all its nodes before it does that.
    if !spec::is_serving(&cluster) {
        return Err(Error::ClusterNotReady { cluster: cluster.name_any() });
    }
    let (keys, metadata) = context.pools.connect(&cluster).await?;

    let name = volume_name(dataset);
    let volume = if sharing::is_reader(dataset) {
        sharing::owners_volume(dataset, owner.as_deref(), &cluster, &metadata).await?
    } else {
        let wanted = VolumeSpec { is_dataset: true, ..VolumeSpec::new(&name, spec::protection(&cluster)?) };
        let is_limited = context.quotas.limit(&cluster.name_any(), &dataset.namespace().unwrap_or_default());
        metadata.create_volume(wanted, is_limited.then_some(0)).await?.volume
    };
    let mut record = Record { metadata: &metadata, volume };

    if sharing::is_reader(dataset) {
        keep_policy(dataset, &cluster, observed, &mut record).await?;
    } else {
        adoption::advance(dataset, kubernetes, &mut record).await?;
        // The pin and the locks come first, so that a shorter history cannot take their revisions.
        keep_policy(dataset, &cluster, observed, &mut record).await?;
        observed.refusal = locks::keep(dataset, &cluster, &mut record).await?.or(observed.refusal.take());
        keep_history(dataset, &mut record).await?;
        let importer = Importer { dataset, context, cluster: &cluster, keys: &keys };
        keep_importing(&importer, &mut record, observed).await?;
    }
    observed.user = serving::advance(dataset, kubernetes, &mut record).await?;

    let state = &record.volume.dataset;
    if let Some(revision) = state.claim(&name).and_then(|claim| state.served(claim)) {
        observed.caches = metadata.cache_reports().await?;
        observed.claim_is_bound = serving::is_bound(&claim);
        if !observed.claim_is_bound {
            volumes::publish(kubernetes, objects::volume(dataset, &cluster, &claim, revision.bytes)).await?;
        }
    }
    observed.volume = Some(record.volume);
    Ok(())
}

/// The names of the client nodes that should be warm, in order.
fn selected_nodes(dataset: &Dataset, context: &Context, cluster: &StorageCluster) -> Vec<String> {
    let Some(warm) = &dataset.spec.warm else { return Vec::new() };
    let mut selected = context.nodes.state();
    selected.retain(|node| nodes::has_labels(node, &warm.node_selector) && nodes::is_client(node, cluster));
    let mut names: Vec<String> = selected.iter().map(|node| node.name_any()).collect();
    names.sort();
    names
}

/// Tells the pool which revision the Dataset's claim wants, and which nodes are to stage it.
async fn keep_policy(
    dataset: &Dataset,
    cluster: &StorageCluster,
    observed: &mut Observed,
    record: &mut Record<'_>,
) -> Result<(), Error> {
    let namespace = dataset.namespace().unwrap_or_default();
    let pin = dataset.spec.is_pinned().then(|| policy::check_pin(cluster, &namespace));
    observed.refusal = pin.clone().and_then(Result::err).map(|message| Reason::NotAllowed.with(message));
    let priority = dataset.spec.priority.unwrap_or(0);
    let name = volume_name(dataset);
    let policy = Policy {
        revision: dataset.spec.revision.clone(),
        warm_nodes: observed.selected.iter().map(|node| node_key(node)).collect(),
        pinned: pin == Some(Ok(())),
        priority,
        standing: policy::standing(cluster, &namespace, priority),
        bytes_per_second: dataset.spec.bytes_per_second().map_err(Error::InvalidSpec)?,
    };
    if record.volume.dataset.claim(&name).is_none_or(|claim| claim.policy != policy) {
        record.update(DatasetUpdate::Policy { claim: name, policy }).await?;
    }
    Ok(())
}

/// Tells the pool how many old revisions to keep. The history is not shortened while `spec.revision` or a lock matches none, so
/// that a typing error cannot lose the revision that was meant.
async fn keep_history(dataset: &Dataset, record: &mut Record<'_>) -> Result<(), Error> {
    let history = dataset.spec.history().map_err(Error::InvalidSpec)?;
    let state = &record.volume.dataset;
    let mut named = dataset.spec.locks.iter().filter(|lock| unix_s_of(&lock.until) > unix_seconds());
    let is_locked = |start: &str| state.revision(Some(start)).is_some_and(|kept| kept.locked_until_s > 0);
    let may_shorten = state.revision(dataset.spec.revision.as_deref()).is_some()
        && named.all(|lock| is_locked(&lock.revision));
    if state.history < history || (state.history > history && may_shorten) {
        record.update(DatasetUpdate::History(history)).await?;
    }
    Ok(())
}

/// Asks for an import if one is due, and runs or removes its Job. Trouble with the Job does not stop the later steps,
/// since an earlier revision can still be served.
async fn keep_importing(
    importer: &Importer<'_>,
    record: &mut Record<'_>,
    observed: &mut Observed,
) -> Result<(), Error> {
    let Importer { dataset, context, cluster, .. } = *importer;
    if let Some(run) = runs::due(dataset, &record.volume.dataset, unix_seconds())? {
        record.update(DatasetUpdate::Request { run }).await?;
    }

    let lender = match &record.volume.dataset.requested {
        Some(_) => import::lender(dataset, &context.kubernetes, cluster, record.metadata).await?,
        None => None,
    };
    if lender != record.volume.dataset.lender {
        record.update(DatasetUpdate::Lender(lender)).await?;
    }

    let stored = record.metadata.volume(record.volume.id).await?;
    let namespace = dataset.namespace().unwrap_or_default();
    match context.quotas.fit_dataset(&cluster.name_any(), record.metadata, &namespace, &stored).await {
        Ok(()) => {}
        Err(team::Error::Exceeded(shortfall)) => {
            observed.hindrance = Some(Hindrance::OverQuota(shortfall.to_string()));
            return importer.end(&record.volume.dataset).await;
        }
        Err(team::Error::Kubernetes(error)) => return Err(error.into()),
        Err(team::Error::Metadata(error)) => return Err(error.into()),
    }

    observed.awaited_writer = writers::check(dataset, &context.kubernetes, record).await?;
    let state = &record.volume.dataset;
    let trouble = match &state.requested {
        Some(run) if observed.awaited_writer.is_none() => importer.keep(record.volume.id, run).await,
        _ => importer.end(state).await.map(|()| None),
    };
    observed.hindrance = trouble.unwrap_or_else(|error| Some(Hindrance::Fault(describe(&error))));
    Ok(())
}
