//! The limits that a namespace's quota demands of the pods of an import, a backup or a restore.
//!
//! An import has no limits by default, since the memory that it needs grows with the source's listing. But a quota on
//! limits admits no pod that lacks them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{LimitRange, ResourceQuota, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{Resource, api::ListParams};
use millrace_core::size;

use super::client::Kubernetes;

const DEFAULT_LIMITS: [(&str, &str); 2] = [("cpu", "1"), ("memory", "2Gi")];

/// Limits by the name of the resource.
pub type Limits = BTreeMap<String, Quantity>;

/// The default for each limit that a quota counts, unless a LimitRange gives one.
pub async fn demanded(owner: &impl Resource, kubernetes: &Kubernetes) -> kube::Result<Limits> {
    let quotas = kubernetes.beside::<ResourceQuota>(owner).list(&ListParams::default()).await?;
    let counted = Vec::from_iter(quotas.into_iter().filter_map(|quota| quota.spec?.hard));
    let mut limits = Limits::from(DEFAULT_LIMITS.map(|(name, limit)| (name.into(), Quantity(limit.into()))));
    limits.retain(|name, _| counted.iter().any(|hard| hard.contains_key(&format!("limits.{name}"))));
    if limits.is_empty() {
        return Ok(limits);
    }

    let ranges = kubernetes.beside::<LimitRange>(owner).list(&ListParams::default()).await?;
    for range in ranges.into_iter().filter_map(|range| range.spec).flat_map(|spec| spec.limits) {
        limits.retain(|name, _| range.default.iter().all(|given| !given.contains_key(name)));
    }
    Ok(limits)
}

/// Rewrites sizes such as `4GB`, which Millrace takes elsewhere and a pod does not.
pub fn respell(resources: &mut ResourceRequirements) {
    for amount in resources.requests.iter_mut().chain(&mut resources.limits).flat_map(Limits::values_mut) {
        if let Some(bytes) = size::parse(&amount.0).ok().filter(|_| amount.0.ends_with('B')) {
            amount.0 = bytes.to_string();
        }
    }
}

/// Adds those of the limits that are not set. A limit is raised to its request, which it may not be under.
pub fn add(resources: &mut ResourceRequirements, demanded: &Limits) {
    for (name, limit) in demanded {
        let request = resources.requests.as_ref().and_then(|requests| requests.get(name));
        let larger = request.filter(|request| size::parse(&request.0).ok() > size::parse(&limit.0).ok());
        let limit = larger.unwrap_or(limit).clone();
        resources.limits.get_or_insert_default().entry(name.clone()).or_insert(limit);
    }
}
