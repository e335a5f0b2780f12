//! The operator. Each reconciler observes, plans with pure functions, applies and reports.
//!
//! Only what is to destroy data as it goes has a finalizer: a volume that is deleted with its claim, a claim whose
//! volume is being made, and a StorageCluster that is to be erased. The data plane keeps serving while it is down.

mod api;
mod claim;
mod cluster;
mod conditions;
mod dataset;
mod definitions;
mod gauges;
mod monitoring;
mod nodes;
mod pods;
mod pools;
mod scheduling;
mod settings;
mod survey;
mod volume;

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail};
use futures::StreamExt;
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        reflector::{self, Store},
        watcher,
    },
};
use kube_lease_manager::LeaseManagerBuilder;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_telemetry::metrics::{Counter, Gauge, Histogram, outcome};
use serde::de::DeserializeOwned;
use tracing::Instrument;

use crate::{api::Kubernetes, pools::Pools};
pub use crate::{
    monitoring::relay::RelaySettings,
    settings::{PodOptions, Settings},
};

const LEASE_NAME: &str = "millrace-operator";
const RETRY: Duration = Duration::from_secs(5);
const CONCURRENCY: u16 = 16;

static RECONCILES: Counter<2> =
    Counter::new("operator_reconciles", "Reconciliations", ["reconciler", "result"]);
static SECONDS: Histogram<1> =
    Histogram::seconds("operator_reconcile_seconds", "How long reconciliations took", ["reconciler"]);
static LEADER: Gauge<0> = Gauge::new("operator_leader", "Whether this replica is the leader", []);

struct Context {
    settings: Settings,
    kubernetes: Kubernetes,
    nodes: Store<Node>,
    datasets: Store<Dataset>,
    /// Those of Datasets.
    claims: Store<PersistentVolumeClaim>,
    volumes: Store<PersistentVolume>,
    rests: dataset::Rests,
    pools: Arc<Pools>,
    csi: millrace_csi::controller::Controller,
}

/// A cache of the objects of a kind that have these labels, kept up to date in the background.
async fn cache<K>(client: &Client, labels: &str) -> Result<Store<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events =
        watcher(Api::<K>::all(client.clone()), watcher::Config::default().labels(labels)).default_backoff();
    let events = events.modify(|object| object.managed_fields_mut().clear()).reflect(writer);
    tokio::spawn(
        events.for_each(async |event| {
            drop(event.inspect_err(|error| tracing::warn!(%error, "a watch failed")))
        }),
    );
    store.wait_until_ready().await?;
    Ok(store)
}

async fn drive<K, F>(
    name: &'static str,
    controller: Controller<K>,
    context: &Arc<Context>,
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    F: Future<Output = Result<Action>> + Send + 'static,
{
    let counted = move |object: Arc<K>, context| {
        let span = tracing::info_span!(
            "reconcile",
            kind = name,
            namespace = object.namespace(),
            name = object.name_any()
        );
        let work = reconcile(object, context);
        async move {
            let began = Instant::now();
            let result = work.await.inspect_err(|error| tracing::warn!("{error:#}"));
            SECONDS.with([name]).observe(began.elapsed().as_secs_f64());
            RECONCILES.with([name, outcome(&result)]).inc();
            Ok::<_, std::convert::Infallible>(result.unwrap_or(Action::requeue(RETRY)))
        }
        .instrument(span)
    };
    let config = controller::Config::default().concurrency(CONCURRENCY).debounce(Duration::from_millis(200));
    controller
        .with_config(config)
        .run(counted, |_, _, _| Action::requeue(RETRY), context.clone())
        .for_each(async |_| ())
        .await;
}

async fn reconcile_all(context: Arc<Context>) {
    let client = &context.kubernetes.client;
    let all = watcher::Config::default;
    let clusters = Controller::new(Api::<StorageCluster>::all(client.clone()), all());
    let datasets = Controller::new(Api::<Dataset>::all(client.clone()), all())
        .owns(Api::<Job>::all(client.clone()), all().labels(dataset::UID_LABEL));
    let provisioning = async {
        if !context.settings.sidecars {
            tokio::join!(
                drive("claim", Controller::new(Api::all(client.clone()), all()), &context, claim::reconcile),
                drive(
                    "volume",
                    Controller::new(Api::all(client.clone()), all()),
                    &context,
                    volume::reconcile
                ),
            );
        }
    };
    tokio::join!(
        drive("cluster", clusters, &context, cluster::reconcile),
        drive("dataset", datasets, &context, dataset::reconcile),
        dataset::sweep::run(&context),
        survey::run(&context),
        gauges::run(&context),
        monitoring::keep_token(client, &context.settings.namespace),
        provisioning,
    );
}

/// Runs until `stop` completes. Losing the election after winning it is an error, so that the process
/// ends and nothing of its term lingers.
pub async fn run(settings: Settings, relay: RelaySettings, stop: impl Future<Output = ()>) -> Result<()> {
    let client = api::connect().await.context("cannot reach Kubernetes")?;
    let kubernetes = Kubernetes::new(client.clone(), &settings.identity);
    definitions::upgrade(&kubernetes).await?;
    // Before any pod is made, which would otherwise get the token only at the kubelet's next round.
    monitoring::ensure_token(&client, &settings.namespace).await?;
    monitoring::relay::serve(relay, Api::namespaced(client.clone(), &settings.namespace)).await?;
    let (nodes, clusters, datasets) =
        tokio::try_join!(cache(&client, ""), cache(&client, ""), cache(&client, ""))?;
    let (claims, volumes) =
        tokio::try_join!(cache(&client, dataset::UID_LABEL), cache(&client, dataset::UID_LABEL))?;
    let pools = Arc::new(Pools::new(client.clone(), settings.namespace.clone(), clusters));
    let csi = millrace_csi::controller::Controller(pools.clone());
    let election = LeaseManagerBuilder::new(client.clone(), LEASE_NAME)
        .with_namespace(&settings.namespace)
        .with_identity(&settings.identity);
    let (mut is_leader, election) = election.with_duration(15).with_grace(5).build().await?.watch().await;
    let context = Arc::new(Context {
        kubernetes,
        settings,
        nodes,
        datasets,
        claims,
        volumes,
        rests: Default::default(),
        pools,
        csi,
    });
    millrace_telemetry::set_ready(true);
    LEADER.with([]).set(0.0);

    let lead = async {
        is_leader.wait_for(|leading| *leading).await?;
        tracing::info!("elected leader");
        LEADER.with([]).set(1.0);
        tokio::select! {
            () = reconcile_all(context.clone()) => bail!("the reconcilers stopped"),
            _ = is_leader.wait_for(|leading| !leading) => bail!("another replica is the leader now"),
        }
    };
    tokio::select! {
        failed = lead => return failed,
        failed = millrace_csi::server::serve_controller(&context.settings.csi_socket, context.csi.clone()) => return Ok(failed?),
        () = stop => {}
    }
    // Dropping the receiver releases the lease, so that another replica need not wait it out.
    drop(is_leader);
    let _ = tokio::time::timeout(RETRY, election).await;
    Ok(())
}
