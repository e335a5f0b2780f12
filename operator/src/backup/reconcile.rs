//! The reconciler of Backups.
//!
//! A claim's backup is of a Snapshot that the Backup makes and owns. The Snapshot of the last good backup stays, since
//! the pool tells from it what has changed. One that has yet to be sent stays until it has been, however long that takes.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{
    ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use millrace_core::{clock::unix_seconds, size};
use millrace_crds::backup::{Backup, BackupStatus};
use millrace_csi::handle::Handle;
use millrace_protocol::volume::Volume;
use millrace_transport::credential::{MAX_SOURCES, Permissions};
use serde::Deserialize;

use super::job::{self, Progress, Task};
use crate::{
    context::Context,
    dataset::names::volume_name,
    kube::{
        build::owned_by,
        conditions::{Finding, Reason, Verdict, has_reason, is_true, only_ready},
        error::WriteError,
        is_deleted, time_at, unix_s_of,
    },
    pool::{Reached, tokens},
    snapshot::schedule::{self, Series},
};

const LABEL: &str = "millrace.dev/backup";
const BUSY_INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_REST_S: u64 = 600;

/// What a Job says of the backup that it has made.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    name: String,
    time: u64,
    sent_bytes: u64,
    prune_failure: Option<String>,
}

/// What the next backup is to be of.
struct Pending {
    /// The Snapshot's name, or the revision's digest.
    name: String,
    handle: Handle,
}

pub async fn reconcile(backup: Arc<Backup>, context: Arc<Context>) -> Result<Action, WriteError> {
    if is_deleted(&*backup) {
        return Ok(Action::await_change());
    }
    let earlier = backup.status.clone().unwrap_or_default();
    let generation = backup.metadata.generation;
    let mut status = BackupStatus { observed_generation: generation, ..earlier.clone() };

    let mut rest = BUSY_INTERVAL;
    let verdict = match pending(&backup, &context, &earlier).await {
        Ok(Some(pending)) => send(&backup, &context, pending, &mut status).await,
        Ok(None) => {
            let interval_s = schedule::seconds(&backup.spec.interval, "spec.interval").unwrap_or(1);
            rest = Duration::from_secs((interval_s - unix_seconds() % interval_s).min(LONGEST_REST_S));
            // Old backups that could not be pruned stay a fault until the next backup.
            let unpruned =
                earlier.conditions.iter().find(|ready| ready.reason == Reason::PruneFailed.to_string());
            let verdict = unpruned
                .map_or_else(|| Ok(backed_up()), |ready| Err(Reason::PruneFailed.with(&ready.message)));
            job::end(&context, &*backup).await.and(verdict)
        }
        Err(trouble) => Err(trouble),
    };
    let verdict = in_light_of(earlier.conditions.first(), generation, verdict);

    status.conditions = only_ready(verdict, generation, &earlier.conditions);
    context.kubernetes.report(&*backup, &earlier, &status, |status| &status.conditions).await?;
    Ok(Action::requeue(rest))
}

/// A backup that is merely under way takes nothing from the last, and must not hide that the last attempt failed.
fn in_light_of(earlier: Option<&Condition>, generation: Option<i64>, verdict: Verdict) -> Verdict {
    let (Some(earlier), Err(step)) = (earlier, &verdict) else { return verdict };
    if !matches!(step.reason, Reason::BackingUp | Reason::Taking) {
        verdict
    } else if is_true(earlier) {
        verdict.or_else(Ok)
    } else if has_reason(earlier, &[Reason::BackupFailed]) && earlier.observed_generation == generation {
        Err(Reason::BackupFailed.with(&earlier.message))
    } else {
        verdict
    }
}

fn backed_up() -> Finding {
    Reason::BackedUp.with("the latest backup is in the bucket, and has been read back")
}

/// `None` while no backup is due.
async fn pending(
    backup: &Backup,
    context: &Context,
    status: &BackupStatus,
) -> Result<Option<Pending>, Finding> {
    let namespace = backup.namespace().unwrap_or_default();
    let due_s = schedule::due_s(&backup.spec.interval)?;
    let is_due = status.last_backup_time.as_ref().is_none_or(|last| unix_s_of(last) < due_s);
    let Some(claim) = &backup.spec.claim_name else {
        return if is_due { newest_revision(backup, context, &namespace).map(Some) } else { Ok(None) };
    };

    let series = Series {
        context,
        namespace,
        name: backup.name_any(),
        label: LABEL,
        claim,
        owner: Some(owned_by(backup)),
    };
    let mut snapshots = series.snapshots();
    snapshots.retain(|snapshot| {
        snapshot.owner_references().iter().any(|owner| Some(&owner.uid) == backup.metadata.uid.as_ref())
    });
    let last = snapshots.iter().position(|snapshot| Some(snapshot.name_any()) == status.last_source);
    for older in snapshots.drain(last.map_or(snapshots.len(), |last| last + 1)..) {
        context.kubernetes.delete(&*older).await?;
    }
    let Some(unsent) = snapshots[..last.unwrap_or(snapshots.len())].last() else {
        if !is_due {
            return Ok(None);
        }
        series.ask(due_s, "-backup", None).await?;
        return Err(Reason::Taking.with("taking a snapshot"));
    };

    if schedule::is_lost(unsent) {
        context.kubernetes.delete(&**unsent).await?;
    }
    if let Some(trouble) = schedule::trouble_of(unsent) {
        return Err(trouble);
    }
    let handle = unsent.status.as_ref().and_then(|status| Handle::parse(status.handle.as_ref()?));
    Ok(handle.map(|handle| Pending { name: unsent.name_any(), handle }))
}

fn newest_revision(backup: &Backup, context: &Context, namespace: &str) -> Result<Pending, Finding> {
    let name = backup.spec.dataset.as_deref().unwrap_or_default();
    let dataset = context.datasets.get(&ObjectRef::new(name).within(namespace));
    let pending = dataset.filter(|dataset| dataset.spec.source.dataset.is_none()).and_then(|dataset| {
        let status = dataset.status.as_ref()?;
        let handle = Handle { cluster: status.cluster.clone()?, name: volume_name(&dataset) };
        Some(Pending { name: status.revisions.first()?.revision.clone(), handle })
    });
    pending.ok_or_else(|| {
        Reason::NotReady
            .with(format!("spec.dataset: {name} is not a Dataset here that has a revision of its own"))
    })
}

/// A token that reads the volume. A blob's id can be guessed from its neighbours', so the token would also read what
/// the blobs' volumes have written since. All of those must therefore be this namespace's.
async fn reader(pool: &Reached, volume: &Volume, namespace: &str) -> Result<Permissions, Finding> {
    let found = pool.metadata.blob_sources(volume.id).await?;
    let is_foreign = |source: &Volume| {
        found.contains(&source.id) && source.id != volume.id && source.team() != Some(namespace)
    };
    if found.len() > MAX_SOURCES || pool.metadata.volume_records().await?.iter().any(is_foreign) {
        return Err(Reason::NotAllowed.with(format!(
            "it shares bytes with a volume that is not this namespace's, or with more than {MAX_SOURCES} volumes: copy the files \
             into a new claim, and back that up"
        )));
    }
    let sources = std::array::from_fn(|place| found.get(place).copied().unwrap_or(volume.id));
    Ok(Permissions::Reader { volume: volume.id, sources, expires_unix_s: tokens::expiry_s() })
}

async fn send(backup: &Backup, context: &Context, pending: Pending, status: &mut BackupStatus) -> Verdict {
    let spec = &backup.spec;
    let pool = context.pools.reach(&pending.handle.cluster).await?;
    let lost = || Reason::Lost.with(format!("the pool no longer has {}", pending.name));
    let volume = pool.metadata.find_volume(&pending.handle.name).await?.ok_or_else(lost)?.volume;

    let mut arguments = vec![format!("--keep={}", spec.keep)];
    arguments.extend(spec.lock_for.iter().map(|time| format!("--lock-for={}", time.0)));
    arguments.extend(spec.dataset.iter().map(|_| format!("--revision={}", pending.name)));
    let permissions = reader(&pool, &volume, &backup.namespace().unwrap_or_default()).await?;
    let task = Task { bucket: &spec.bucket, volume: volume.id, permissions, arguments };

    let under_way = Reason::BackingUp.with(format!("sending {}", pending.name));
    let words = match job::keep(context, backup, &pool, &task).await? {
        Progress::Running => return Err(under_way),
        Progress::Failing(trouble) => return Err(Reason::BackupFailed.with(trouble)),
        Progress::Done(words) => words,
    };
    // A Job that has been reported, or whose report has gone, is run again.
    let report = words.and_then(|words| serde_json::from_str::<Report>(&words).ok());
    let Some(report) = report.filter(|report| status.last_backup.as_ref() != Some(&report.name)) else {
        return job::end(context, backup).await.and(Err(under_way));
    };
    status.last_backup = Some(report.name);
    status.last_backup_time = Some(time_at(report.time));
    status.last_source = Some(pending.name);
    status.sent = Some(size::display(report.sent_bytes));
    match report.prune_failure {
        Some(failure) => {
            Err(Reason::PruneFailed.with(format!("the latest backup is good, but old ones stay: {failure}")))
        }
        None => Ok(backed_up()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_stays_until_an_attempt_succeeds_or_the_spec_changes() {
        let failed = only_ready(Err(Reason::BackupFailed.with("no key")), Some(1), &[]);
        let message = |generation, verdict| {
            only_ready(in_light_of(failed.first(), generation, verdict), generation, &[]).remove(0).message
        };
        let sending = || Err(Reason::BackingUp.with("sending"));
        assert_eq!(message(Some(1), sending()), "no key");
        assert_eq!(message(Some(2), sending()), "sending");
        assert_eq!(message(Some(1), Ok(Reason::BackedUp.with("good"))), "good");
    }
}
