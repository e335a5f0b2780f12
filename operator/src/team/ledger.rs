//! A namespace's ledger in one pool, and the room that its quotas leave for that. Nothing here does I/O.

use k8s_openapi::{
    api::core::v1::{
        PersistentVolumeClaim, PersistentVolumeClaimSpec, ResourceQuota, VolumeResourceRequirements,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{ResourceExt, api::ObjectMeta};
use millrace_core::size;

use crate::kube::build::{storage, text_map};

/// On a ledger: the name of its StorageCluster.
pub const LABEL: &str = "millrace.dev/usage-of";
const ALL_STORAGE: &str = "requests.storage";
const MIB: u64 = 1 << 20;

/// The quota's key for the claims of the StorageCluster's own class.
fn class_key(cluster: &str) -> String {
    format!("{cluster}.storageclass.storage.k8s.io/{ALL_STORAGE}")
}

fn hard_bytes(quota: &ResourceQuota, key: &str) -> Option<u64> {
    let spec = quota.spec.as_ref()?;
    let is_scoped =
        spec.scope_selector.is_some() || spec.scopes.as_ref().is_some_and(|scopes| !scopes.is_empty());
    size::parse(&spec.hard.as_ref().filter(|_| !is_scoped)?.get(key)?.0).ok()
}

/// Whether a quota limits what its namespace stores in the pool.
pub fn applies(quota: &ResourceQuota, cluster: &str) -> bool {
    hard_bytes(quota, ALL_STORAGE).or(hard_bytes(quota, &class_key(cluster))).is_some()
}

fn is_of(claim: &PersistentVolumeClaim, cluster: &str) -> bool {
    claim.labels().get(LABEL).is_some_and(|name| name == cluster)
}

fn requested_bytes(claim: &PersistentVolumeClaim) -> u64 {
    let requests = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref());
    requests.and_then(|requests| size::parse(&requests.get("storage")?.0).ok()).unwrap_or(0)
}

/// Whether a claim is one of a pool's ledgers, and not one of a user's that has been given the label.
pub fn is_ledger(claim: &PersistentVolumeClaim, cluster: &str) -> bool {
    is_of(claim, cluster)
        && claim.spec.as_ref().is_some_and(|spec| spec.volume_name == Some(never_made(cluster)))
}

/// The PersistentVolume that a ledger waits for. Naming one keeps the claim from being bound or provisioned.
fn never_made(cluster: &str) -> String {
    format!("millrace-{cluster}-datasets-and-snapshots")
}

/// What a namespace's tightest quota leaves for its Datasets and snapshots.
#[derive(Clone, Debug, PartialEq)]
pub struct Room {
    /// The ResourceQuota's name.
    pub quota: String,
    pub bytes: u64,
}

/// `None` if no quota applies. The claims are added up here, since a quota's own status lags.
pub fn room(quotas: &[ResourceQuota], claims: &[PersistentVolumeClaim], cluster: &str) -> Option<Room> {
    let used = |class: Option<&str>| {
        let is_counted = |claim: &&PersistentVolumeClaim| {
            let own = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref());
            !is_ledger(claim, cluster) && (class.is_none() || own == class)
        };
        claims.iter().filter(is_counted).map(requested_bytes).fold(0, u64::saturating_add)
    };
    let mut rooms = Vec::new();
    for quota in quotas {
        for (key, class) in [(ALL_STORAGE.into(), None), (class_key(cluster), Some(cluster))] {
            let left = hard_bytes(quota, &key).map(|hard| hard.saturating_sub(used(class)));
            rooms.extend(left.map(|bytes| Room { quota: quota.name_any(), bytes }));
        }
    }
    rooms.into_iter().min_by_key(|room| room.bytes)
}

/// The ledger for so many bytes, if they need one. A namespace that is over its quota gets one for all that is left. A
/// claim cannot change until it is bound, so its name says what it asks for.
pub fn wanted(
    namespace: &str,
    cluster: &str,
    quotas: &[ResourceQuota],
    room: &Room,
    bytes: u64,
) -> Option<PersistentVolumeClaim> {
    let mebibytes = bytes.div_ceil(MIB).min(room.bytes / MIB);
    let has_class = quotas.iter().any(|quota| hard_bytes(quota, &class_key(cluster)).is_some());
    let metadata = ObjectMeta {
        name: Some(format!("millrace-usage-{cluster}-{mebibytes}{}", if has_class { "-class" } else { "" })),
        namespace: Some(namespace.into()),
        labels: Some(text_map([(LABEL, cluster)])),
        annotations: Some(text_map([(
            "kubernetes.io/description",
            "Counts this namespace's Millrace Datasets and snapshots against its ResourceQuota. It stays Pending.",
        )])),
        ..ObjectMeta::default()
    };
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadOnlyMany".into()]),
        storage_class_name: Some(if has_class { cluster.into() } else { String::new() }),
        volume_name: Some(never_made(cluster)),
        resources: Some(VolumeResourceRequirements {
            requests: Some(storage(Quantity(format!("{mebibytes}Mi")))),
            limits: None,
        }),
        ..PersistentVolumeClaimSpec::default()
    };
    (mebibytes > 0).then_some(PersistentVolumeClaim { metadata, spec: Some(spec), status: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn quota(name: &str, spec: Value) -> ResourceQuota {
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn the_tightest_quota_counts_and_only_a_true_ledger_is_left_out_of_it() {
        let claim = |class: &str, size: &str| -> PersistentVolumeClaim {
            let spec = json!({"storageClassName": class, "resources": {"requests": {"storage": size}}});
            serde_json::from_value(json!({"metadata": {"labels": {LABEL: "fast"}}, "spec": spec})).unwrap()
        };
        let all = quota("all", json!({"hard": {"requests.storage": "100Mi"}}));
        let class = quota("class", json!({"hard": {class_key("fast"): "35Mi"}}));
        let scoped =
            quota("scoped", json!({"hard": {"requests.storage": "1"}, "scopes": ["VolumeAttributesClass"]}));
        let mut claims = vec![claim("fast", "30Mi"), claim("other", "50Mi")];

        assert_eq!(room(std::slice::from_ref(&scoped), &claims, "fast"), None);
        let quotas = [all, scoped, class];
        let left = room(&quotas[..2], &claims, "fast").unwrap();
        assert_eq!(left, Room { quota: "all".into(), bytes: 20 * MIB });
        claims.extend(wanted("team", "fast", &quotas, &left, 900 * MIB));
        assert_eq!(requested_bytes(&claims[2]), 20 * MIB);
        assert_eq!(room(&quotas, &claims, "fast"), Some(Room { quota: "class".into(), bytes: 5 * MIB }));
    }
}
