//! Locking a Dataset's revisions as its spec asks, and letting them go when their time is up.

use kube::ResourceExt;
use millrace_core::clock::{date, unix_seconds};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::dataset::DatasetUpdate;

use super::{error::Error, record::Record};
use crate::{
    kube::{
        conditions::{Finding, Reason},
        unix_s_of,
    },
    team::policy,
};

/// Returns what is wrong with the first entry that could not be honoured.
pub async fn keep(
    dataset: &Dataset,
    cluster: &StorageCluster,
    record: &mut Record<'_>,
) -> Result<Option<Finding>, Error> {
    let now_s = unix_seconds();
    let mut refusals = Vec::new();
    for lock in dataset.spec.locks.iter().filter(|lock| unix_s_of(&lock.until) > now_s) {
        let until_s = unix_s_of(&lock.until);
        let about = |trouble: String| format!("spec.locks, revision {}: {trouble}", lock.revision);
        let Some(revision) = record.volume.dataset.revision(Some(&lock.revision)) else {
            refusals.push(Reason::NoSuchRevision.with(about("it is none of status.revisions".into())));
            continue;
        };
        if revision.locked_until_s > until_s {
            let trouble =
                format!("it is locked until {}, and that can only move later", date(revision.locked_until_s));
            refusals.push(Reason::NotAllowed.with(about(trouble)));
        } else if revision.locked_until_s < until_s {
            match policy::check_lock(cluster, &dataset.namespace().unwrap_or_default(), until_s) {
                Ok(()) => {
                    record.update(DatasetUpdate::Lock { digest: revision.digest.clone(), until_s }).await?
                }
                Err(trouble) => refusals.push(Reason::NotAllowed.with(about(trouble))),
            }
        }
    }

    if record.volume.dataset.revisions.iter().any(|revision| (1..=now_s).contains(&revision.locked_until_s)) {
        record.update(DatasetUpdate::Lapse { now_s }).await?;
    }
    Ok(refusals.into_iter().next())
}
