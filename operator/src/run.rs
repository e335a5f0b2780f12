//! Starting the operator, electing a leader, and running the reconcilers while this replica leads.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use k8s_openapi::api::batch::v1::Job;
use kube::runtime::watcher;
use kube_lease_manager::LeaseManagerBuilder;
use millrace_telemetry::metrics::Gauge;

use crate::{
    accounting, backup, cluster,
    context::Context,
    csi::KnownClusters,
    dataset::{self, names::UID_LABEL},
    grant,
    kube::{
        Kubernetes,
        cache::cache,
        controller::{drive, watching},
        definitions,
    },
    monitoring::{
        gauges,
        relay::{self, RelaySettings},
        token,
    },
    pool::{Pools, pod_cache::PodCache},
    settings::Settings,
    snapshot, survey,
    team::Quotas,
    volume,
};

const LEASE_NAME: &str = "millrace-operator";
const LEASE_DURATION_S: u64 = 15;
/// How long before its Lease expires the leader renews it.
const LEASE_GRACE_S: u64 = 5;
/// How long a replica that is stopping waits for its Lease to be released.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

static LEADER: Gauge<0> = Gauge::new("operator_leader", "Whether this replica is the leader", []);

/// Runs the operator until `stop` completes. Losing the election after winning it is an error, so that the process
/// ends and nothing of its term lingers.
pub async fn run(settings: Settings, relay: RelaySettings, stop: impl Future<Output = ()>) -> Result<()> {
    let kubernetes = Kubernetes::connect(&settings.identity).await.context("cannot reach Kubernetes")?;
    definitions::upgrade(&kubernetes).await?;
    // Before any pod is made, which would otherwise get the token only at the kubelet's next round.
    token::ensure(&kubernetes.client, &settings.namespace).await?;
    relay::serve(relay, kubernetes.within(&settings.namespace)).await?;
    let context = Arc::new(load_context(settings, kubernetes).await?);

    let election = LeaseManagerBuilder::new(context.kubernetes.client.clone(), LEASE_NAME)
        .with_namespace(&context.settings.namespace)
        .with_identity(&context.settings.identity)
        .with_duration(LEASE_DURATION_S)
        .with_grace(LEASE_GRACE_S);
    let (mut is_leader, election) = election.build().await?.watch().await;
    millrace_telemetry::set_ready(true);
    LEADER.with([]).set(0.0);

    let lead = async {
        is_leader.wait_for(|leading| *leading).await?;
        tracing::info!("elected leader");
        LEADER.with([]).set(1.0);
        tokio::select! {
            () = reconcile_all(&context) => bail!("the reconcilers stopped"),
            _ = is_leader.wait_for(|leading| !leading) => bail!("another replica is the leader now"),
        }
    };
    let serve_csi = millrace_csi::server::serve_controller(&context.settings.csi_socket, context.csi.clone());
    tokio::select! {
        failed = lead => return failed,
        failed = serve_csi => return Ok(failed?),
        () = stop => {}
    }

    // Dropping the receiver releases the Lease, so that another replica need not wait it out.
    drop(is_leader);
    let _ = tokio::time::timeout(RELEASE_TIMEOUT, election).await;
    Ok(())
}

/// Starts the caches, and waits until each has been filled.
async fn load_context(settings: Settings, kubernetes: Kubernetes) -> Result<Context> {
    let client = &kubernetes.client;
    // A node that cannot run the image is no concern of the operator's.
    let platform = settings.pods.platform_selector();
    let (nodes, clusters, datasets) =
        tokio::try_join!(cache(client, &platform), cache(client, ""), cache(client, ""))?;
    let (dataset_claims, dataset_volumes) =
        tokio::try_join!(cache(client, UID_LABEL), cache(client, UID_LABEL))?;

    let pods = PodCache::start(&kubernetes, &settings.namespace).await?;

    let pools = Arc::new(Pools::new(client.clone(), settings.namespace.clone(), clusters));
    let (volumes, snapshots, schedules, grants, shared_volumes) = tokio::try_join!(
        cache(client, ""),
        cache(client, ""),
        cache(client, ""),
        cache(client, ""),
        cache(client, "")
    )?;
    let backups = cache(client, "").await?;
    let quotas = Arc::new(Quotas::start(client).await?);
    let known = KnownClusters { client: client.clone(), pools: pools.clone(), quotas: quotas.clone() };
    Ok(Context {
        csi: millrace_csi::controller::Controller(Arc::new(known)),
        settings,
        kubernetes,
        nodes,
        pods,
        datasets,
        dataset_claims,
        dataset_volumes,
        volumes,
        snapshots,
        schedules,
        backups,
        grants,
        shared_volumes,
        quotas,
        pools,
    })
}

/// Everything that only the leader does.
async fn reconcile_all(context: &Arc<Context>) {
    let kubernetes = &context.kubernetes;
    let datasets =
        watching(kubernetes).owns(kubernetes.all::<Job>(), watcher::Config::default().labels(UID_LABEL));
    let dataset_state = Arc::new(dataset::State::new(context.clone()));
    tokio::join!(
        drive("cluster", watching(kubernetes), context.clone(), cluster::reconcile),
        drive("dataset", datasets, dataset_state.clone(), dataset::reconcile),
        drive("snapshot", watching(kubernetes), context.clone(), snapshot::reconcile),
        drive("schedule", watching(kubernetes), context.clone(), snapshot::reconcile_schedule),
        drive("backup", watching(kubernetes), context.clone(), backup::reconcile),
        dataset::sweep::run(context),
        snapshot::sweep::run(context),
        grant::run(context),
        accounting::run(context),
        survey::run(context, &dataset_state.rests),
        gauges::run(context),
        token::keep(&kubernetes.client, &context.settings.namespace),
        reconcile_volumes(context),
    );
}

/// Provisions, changes and reclaims volumes. The upstream sidecars, if they run, leave only some claims to this.
async fn reconcile_volumes(context: &Arc<Context>) {
    let claims = drive("claim", watching(&context.kubernetes), context.clone(), volume::reconcile_claim);
    if context.settings.sidecars {
        return claims.await;
    }
    tokio::join!(
        claims,
        drive("volume", watching(&context.kubernetes), context.clone(), volume::reconcile_volume)
    );
}
