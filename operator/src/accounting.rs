//! Telling each pool of the namespaces' limits and of who has each volume, and keeping the ledgers.
//!
//! A round asks a pool only for the records that have changed, and the API server for nothing, unless something has.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use kube::ResourceExt;
use millrace_admin::{
    accounts::{Account, Holdings, by_team, staged_bytes},
    connection::MetadataClient,
};
use millrace_crds::cluster::StorageCluster;
use millrace_protocol::{
    teams::TeamLimits,
    volume::{Label, Volume},
};
use millrace_telemetry::metrics::Gauge;

use crate::{
    context::Context,
    kube::{error::describe, volumes},
    pool::spec,
    team::{Error, ledger, policy},
};

const INTERVAL: Duration = Duration::from_secs(2);
/// A removed revision's files go for a while after its record has changed.
const SETTLES_WITHIN: Duration = Duration::from_secs(30);
/// How often everything is done again although nothing seems to have changed, as after a restore of the pool.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// How often a ledger that lacks room, or was refused, is tried again while the quota stays as it is.
const RETRY_AFTER: Duration = Duration::from_secs(10);

static STORED: Gauge<3> = Gauge::new(
    "namespace_stored_bytes",
    "What a namespace has besides its claims: datasets and snapshots in the pool, and whole copies in nodes' cache",
    ["storage_cluster", "workload_namespace", "kind"],
);
static CLAIMED: Gauge<4> = Gauge::new(
    "volume_claim",
    "1 for each volume that has or had a claim or a Dataset, to give the volume's metrics that name",
    ["storage_cluster", "volume", "workload_namespace", "claim"],
);

/// What is known of one namespace in one pool.
struct Team {
    holdings: Holdings,
    changed: Instant,
    account: Account,
    /// The bytes and the versions of quotas and ledgers with which the ledger was last seen to.
    posted: Option<(u64, Vec<Option<String>>)>,
    retry_at: Option<Instant>,
}

struct Pool {
    began: Instant,
    limits: Option<TeamLimits>,
    teams: BTreeMap<String, Team>,
    staged: BTreeMap<String, u64>,
}

impl Pool {
    fn new() -> Self {
        Self { began: Instant::now(), limits: None, teams: BTreeMap::new(), staged: BTreeMap::new() }
    }
}

pub async fn run(context: &Context) {
    let mut pools: HashMap<String, Pool> = HashMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let clusters = context.pools.clusters.state();
        let exists = |name: &String| clusters.iter().any(|cluster| cluster.name_any() == *name);
        pools.retain(|name, pool| exists(name) && pool.began.elapsed() < REPEAT_AFTER);

        for cluster in clusters.iter().filter(|cluster| spec::is_serving(cluster)) {
            let Some(metadata) = context.pools.known_connection(&cluster.name_any()) else { continue };
            let pool = pools.entry(cluster.name_any()).or_insert_with(Pool::new);
            if let Err(error) = round(context, cluster, &metadata, pool).await {
                tracing::warn!(
                    cluster = cluster.name_any(),
                    "cannot account for namespaces: {}",
                    describe(&error)
                );
            }
        }
        // The ledgers of a StorageCluster that has been deleted.
        for claim in context.quotas.ledgers.state() {
            let is_stray = |cluster: &String| !exists(cluster) && ledger::is_ledger(&claim, cluster);
            if claim.labels().get(ledger::LABEL).is_some_and(is_stray) {
                let _ = context.kubernetes.delete(&*claim).await;
            }
        }
        publish(&pools);
    }
}

async fn round(
    context: &Context,
    cluster: &StorageCluster,
    metadata: &MetadataClient,
    pool: &mut Pool,
) -> Result<(), Error> {
    let limits = policy::limits(cluster);
    if pool.limits.as_ref() != Some(&limits) {
        metadata.set_team_limits(limits.clone()).await?;
        pool.limits = Some(limits);
    }
    let name = cluster.name_any();
    let records = metadata.volume_records().await?;
    label_volumes(context, &name, metadata, &records).await?;
    pool.staged = staged_bytes(&records, &metadata.cache_reports().await?);

    let mut holdings = by_team(&records);
    let ledgers = context.quotas.ledgers.state();
    for namespace in ledgers.iter().filter_map(|claim| claim.namespace()) {
        holdings.entry(namespace).or_default();
    }
    pool.teams.retain(|namespace, _| holdings.contains_key(namespace));
    for (namespace, holdings) in holdings {
        let team = pool.teams.entry(namespace.clone()).or_insert_with(|| Team {
            holdings: Holdings::default(),
            changed: Instant::now(),
            account: Account::default(),
            posted: None,
            retry_at: None,
        });
        let has_changed =
            (&holdings.datasets, &holdings.snapshots) != (&team.holdings.datasets, &team.holdings.snapshots);
        if has_changed || team.changed.elapsed() < SETTLES_WITHIN {
            // Snapshots do not change, and are dear to measure.
            let is_known = holdings.snapshots == team.holdings.snapshots;
            let unknown = Holdings {
                snapshots: if is_known { Vec::new() } else { holdings.snapshots.clone() },
                ..holdings.clone()
            };
            let measured = unknown.measure(metadata).await?;
            let snapshot_bytes = if is_known { team.account.snapshot_bytes } else { measured.snapshot_bytes };
            team.account = Account { snapshot_bytes, ..measured };
        }
        if has_changed {
            team.changed = Instant::now();
        }
        team.holdings = holdings;
        keep_ledger(context, &name, &namespace, team).await;
    }
    Ok(())
}

/// Notes in the pool which claim each volume has. A volume that several claims have keeps the one that it had.
async fn label_volumes(
    context: &Context,
    cluster: &str,
    metadata: &MetadataClient,
    records: &[Volume],
) -> Result<(), Error> {
    let mut claims: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (claim, handle) in volumes::by_claim(&context.volumes.state()) {
        if handle.cluster == cluster {
            claims.entry(handle.name).or_default().insert(claim);
        }
    }
    for volume in
        records.iter().filter(|volume| volume.exists() && !volume.spec.is_dataset && !volume.is_snapshot())
    {
        if let Some(claims) = claims.get(&volume.spec.name)
            && volume.label.owner.as_ref().is_none_or(|owner| !claims.contains(owner))
        {
            metadata
                .label_volume(volume.id, Label { owner: claims.first().cloned(), ..Label::default() })
                .await?;
        }
    }
    Ok(())
}

async fn keep_ledger(context: &Context, cluster: &str, namespace: &str, team: &mut Team) {
    let quotas = &context.quotas;
    let is_here = |own: Option<String>| own.as_deref() == Some(namespace);
    let ledgers =
        Vec::from_iter(quotas.ledgers.state().into_iter().filter(|claim| is_here(claim.namespace())));
    if ledgers.is_empty() && !quotas.limit(cluster, namespace) {
        return;
    }

    // A quota's status changes with every pod, so only its limits count here.
    let known = quotas.known.state().into_iter().filter(|quota| is_here(quota.namespace()));
    let mut versions = Vec::from_iter(known.map(|quota| Some(format!("{:?}", quota.spec))));
    versions.extend(ledgers.iter().map(|claim| claim.resource_version()));
    versions.sort();
    let basis = Some((team.account.total_bytes(), versions));
    if team.posted == basis && team.retry_at.is_none_or(|at| at > Instant::now()) {
        return;
    }

    let outcome = quotas.post(cluster, namespace, team.account.total_bytes()).await;
    if let Err(error) = &outcome {
        tracing::warn!(
            namespace,
            "cannot count Datasets and snapshots against the quota: {}",
            describe(error)
        );
    }
    let is_first_setback = team.posted != basis;
    let delay = if is_first_setback { INTERVAL / 2 } else { RETRY_AFTER };
    team.retry_at = (!matches!(outcome, Ok(true))).then(|| Instant::now() + delay);
    team.posted = basis;
}

fn publish(pools: &HashMap<String, Pool>) {
    let mut stored = Vec::new();
    let mut claimed = Vec::new();
    for (cluster, pool) in pools {
        for (namespace, Team { account, holdings, .. }) in &pool.teams {
            let cache_bytes = pool.staged.get(namespace).copied().unwrap_or(0);
            for (kind, bytes) in [
                ("datasets", account.dataset_bytes),
                ("snapshots", account.snapshot_bytes),
                ("cache", cache_bytes),
            ] {
                stored.push(([cluster.clone(), namespace.clone(), kind.into()], bytes as f64));
            }
            for volume in holdings.volumes.iter().chain(&holdings.datasets) {
                let labels = [cluster.as_str(), &volume.spec.name, namespace, volume.short_name()];
                claimed.push((labels.map(String::from), 1.0));
            }
        }
    }
    STORED.replace(stored);
    CLAIMED.replace(claimed);
}
