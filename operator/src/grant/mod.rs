//! Sharing a volume, or one folder of it, with other namespaces.
//!
//! A SharedVolume whose VolumeGrant lists its namespace becomes a *guest* in the volume's record, and gets a claim whose
//! PersistentVolume names that guest. Every mount hears of the record within seconds, so removing the guest takes the
//! folder from running pods too. Each round works all guests out afresh from the caches.
//!
//! A SharedVolume's status reads the same whether its grant is missing or is for others, which is not its to know.

mod claim;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Resource, ResourceExt, runtime::reflector::ObjectRef};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_crds::grant::{ShareStatus, SharedVolume, VolumeGrant};
use millrace_csi::handle::Handle;
use millrace_protocol::{
    error::Error as MetadataError,
    teams::MAX_GUESTS,
    volume::{Guest, Volume},
};

use crate::{
    context::Context,
    kube::{
        Object,
        conditions::{Finding, Reason, Verdict, only_ready},
        error::describe,
        volumes,
    },
    pool::spec,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// How often a grant's path and namespaces are looked up again, and how often while that fails.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// What a grant stands for.
#[derive(Clone)]
struct Offer {
    cluster: String,
    volume: VolumeId,
    folder: InodeId,
}

/// What was found when a grant was last looked into.
struct Checked {
    /// The grant's generation and its claim's volume at the time.
    basis: (Option<i64>, Option<Handle>),
    until: Instant,
    offer: Result<Offer, Finding>,
    missing_namespace: Option<String>,
}

/// The records of each pool that has answered, by the name of its StorageCluster.
type Records = HashMap<String, Vec<Volume>>;

pub async fn run(context: &Context) {
    // By the grant's UID.
    let mut checked = HashMap::new();
    let mut claims = claim::Claims::default();
    let mut idle_until = Instant::now();
    loop {
        tokio::time::sleep(INTERVAL).await;
        claims.sweep(context).await;
        let is_unused = context.grants.is_empty() && context.shared_volumes.is_empty();
        if is_unused && checked.is_empty() && idle_until > Instant::now() {
            continue;
        }
        match round(context, &mut checked, &mut claims).await {
            Ok(true) => idle_until = Instant::now() + RECHECK_AFTER,
            Ok(false) => idle_until = Instant::now(),
            Err(trouble) => {
                idle_until = Instant::now();
                tracing::warn!("cannot see to shared volumes: {}", trouble.message);
            }
        }
    }
}

/// Returns whether every pool has answered.
async fn round(
    context: &Context,
    checked: &mut HashMap<Option<String>, Checked>,
    claims: &mut claim::Claims,
) -> Result<bool, Finding> {
    let clusters = context.pools.clusters.state();
    let mut records = Records::new();
    for name in clusters.iter().filter(|cluster| spec::is_serving(cluster)).map(|cluster| cluster.name_any())
    {
        if let Some(metadata) = context.pools.known_connection(&name)
            && let Ok(found) = metadata.volume_records().await
        {
            records.insert(name, found);
        }
    }

    let grants = context.grants.state();
    let handles =
        if grants.is_empty() { BTreeMap::new() } else { volumes::by_claim(&context.volumes.state()) };
    checked.retain(|uid, _| grants.iter().any(|grant| grant.meta().uid == *uid));
    for grant in &grants {
        let handle =
            handles.get(&format!("{}/{}", grant.namespace().unwrap_or_default(), grant.spec.claim_name));
        let basis = (grant.metadata.generation, handle.cloned());
        let is_fresh = |known: &Checked| known.basis == basis && known.until > Instant::now();
        let is_silent = handle.is_some_and(|handle| !records.contains_key(&handle.cluster));
        if !checked.get(&grant.uid()).is_some_and(|known| is_silent || is_fresh(known)) {
            let outcome = check(context, grant, basis.clone(), &records).await.unwrap_or_else(|trouble| {
                // It says nothing about the grant, so what was known stands, and other grants are not held up.
                let known = checked.remove(&grant.uid()).filter(|known| known.basis == basis);
                let until = Instant::now() + RETRY_AFTER;
                match known {
                    Some(known) => Checked { until, ..known },
                    None => Checked { basis, until, offer: Err(trouble), missing_namespace: None },
                }
            });
            checked.insert(grant.uid(), outcome);
        }
        report(context, &**grant, grant.status.clone(), verdict(&checked[&grant.uid()])).await;
    }

    let shared = context.shared_volumes.state();
    let mut guests: BTreeMap<(String, VolumeId), Vec<Guest>> = BTreeMap::new();
    let mut offers = Vec::new();
    for volume in &shared {
        let found = grant_of(context, volume)
            .and_then(|grant| Some((checked.get(&grant.uid())?.offer.clone(), grant)));
        if let Some((Ok(offer), grant)) = &found {
            let guest = Guest {
                name: claim::guest_name(volume),
                folder: offer.folder,
                is_writable: grant.spec.writable,
            };
            guests.entry((offer.cluster.clone(), offer.volume)).or_default().push(guest);
        }
        offers.push(found);
    }
    let refusals = set_guests(context, &records, guests).await;

    for (volume, found) in shared.iter().zip(offers) {
        let verdict = match found {
            None => Err(Reason::NotShared
                .with("spec.grant names no VolumeGrant whose spec.namespaces has this namespace")),
            Some((Err(_), _)) => Err(Reason::NotReady.with("the VolumeGrant is not ready: ask its owner")),
            Some((Ok(offer), grant)) => match refusals.get(&(offer.cluster.clone(), offer.volume)) {
                Some(refusal) => Err(refusal.clone()),
                None => claims.keep(context, volume, &offer.cluster, grant.spec.writable).await,
            },
        };
        report(context, &**volume, volume.status.clone(), verdict).await;
    }
    Ok(refusals.is_empty() && records.len() == clusters.len())
}

/// The grant that a SharedVolume names, if that is for its namespace.
fn grant_of(context: &Context, shared: &SharedVolume) -> Option<Arc<VolumeGrant>> {
    let named = &shared.spec.grant;
    let grant = context.grants.get(&ObjectRef::new(&named.name).within(&named.namespace))?;
    let covers = |entry: &String| entry == "*" || Some(entry) == shared.metadata.namespace.as_ref();
    grant.spec.namespaces.iter().any(covers).then_some(grant)
}

/// Looks up a grant's folder and namespaces. An error is one that says nothing about the grant, and so ends no access.
async fn check(
    context: &Context,
    grant: &VolumeGrant,
    basis: (Option<i64>, Option<Handle>),
    records: &Records,
) -> Result<Checked, Finding> {
    let mut missing_namespace = None;
    for name in grant.spec.namespaces.iter().filter(|name| *name != "*") {
        if let Ok(None) = context.kubernetes.all::<Namespace>().get_metadata_opt(name).await {
            missing_namespace = Some(name.clone());
        }
    }

    let found = basis.1.as_ref().and_then(|handle| {
        let is_it =
            |volume: &&Volume| volume.exists() && !volume.spec.is_dataset && volume.spec.name == handle.name;
        let volume = records.get(&handle.cluster)?.iter().find(is_it)?.id;
        Some((handle.cluster.clone(), context.pools.known_connection(&handle.cluster)?, volume))
    });
    let offer = match found {
        Some((cluster, metadata, volume)) => match metadata.find_folder(volume, &grant.spec.path).await {
            Ok(folder) => Ok(Offer { cluster, volume, folder }),
            Err(MetadataError::Invalid(reason)) => Err(Reason::NoSuchFolder.with(format!("spec.path: {reason}"))),
            Err(error) => return Err(error.into()),
        },
        None => Err(Reason::NoSuchClaim.with(format!(
            "spec.claimName: {} is not a bound claim of a volume in a pool that serves; a Dataset has spec.shareWith, and \
             a SharedVolume cannot be passed on",
            grant.spec.claim_name
        ))),
    };
    let rest = match (&offer, &missing_namespace) {
        (Ok(_), None) => RECHECK_AFTER,
        (Err(trouble), _) if trouble.reason == Reason::NoSuchClaim => INTERVAL,
        _ => RETRY_AFTER,
    };
    Ok(Checked { basis, until: Instant::now() + rest, offer, missing_namespace })
}

fn verdict(checked: &Checked) -> Verdict {
    match (&checked.offer, &checked.missing_namespace) {
        (Err(trouble), _) => Err(trouble.clone()),
        (Ok(_), Some(name)) => Err(Reason::NoSuchNamespace.with(format!(
            "spec.namespaces: there is no namespace {name}, and whoever makes one would get access"
        ))),
        (Ok(_), None) => {
            Ok(Reason::Granted.with("each namespace can now make a SharedVolume that names this grant"))
        }
    }
}

/// Gives every volume exactly its guests, and returns why any could not be given them.
async fn set_guests(
    context: &Context,
    records: &Records,
    mut guests: BTreeMap<(String, VolumeId), Vec<Guest>>,
) -> HashMap<(String, VolumeId), Finding> {
    let mut refusals = HashMap::new();
    for (cluster, volumes) in records {
        let Some(metadata) = context.pools.known_connection(cluster) else { continue };
        for volume in volumes.iter().filter(|volume| volume.exists()) {
            let mut wanted = guests.remove(&(cluster.clone(), volume.id)).unwrap_or_default();
            // Those who came first stay, so that newcomers can neither displace them nor keep one from being removed.
            wanted.sort_by_key(|guest| {
                (volume.guests.iter().all(|known| known.name != guest.name), guest.name.clone())
            });
            let is_crowded = wanted.len() > MAX_GUESTS;
            wanted.truncate(MAX_GUESTS);
            wanted.sort_by(|a, b| a.name.cmp(&b.name));

            let outcome =
                if wanted == volume.guests { Ok(()) } else { metadata.set_guests(volume.id, wanted).await };
            let crowded = || Reason::NotAllowed.with(format!("a volume can be shared {MAX_GUESTS} times"));
            let refusal = outcome.err().map(Finding::from).or(is_crowded.then(crowded));
            refusals.extend(refusal.map(|refusal| ((cluster.clone(), volume.id), refusal)));
        }
    }
    refusals
}

async fn report<K: Object>(context: &Context, object: &K, earlier: Option<ShareStatus>, verdict: Verdict) {
    let earlier = earlier.unwrap_or_default();
    let generation = object.meta().generation;
    let status = ShareStatus {
        observed_generation: generation,
        conditions: only_ready(verdict, generation, &earlier.conditions),
    };
    if let Err(error) =
        context.kubernetes.report(object, &earlier, &status, |status| &status.conditions).await
    {
        tracing::warn!(name = object.name_any(), "{}", describe(&error));
    }
}
