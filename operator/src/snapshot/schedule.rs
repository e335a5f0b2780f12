//! The reconciler of SnapshotSchedules, and what Backups share with it.
//!
//! A schedule's Snapshots have its name in a label, and no owner. Deleting the schedule therefore keeps them, and one
//! that is applied again goes on with them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::OwnerReference, jiff::Timestamp};
use kube::{
    Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
    runtime::controller::Action,
};
use millrace_core::clock::unix_seconds;
use millrace_crds::{
    Interval,
    snapshot::{ScheduleStatus, Snapshot, SnapshotSchedule, SnapshotSpec},
};

use crate::{
    context::Context,
    kube::{
        build::text_map,
        conditions::{Finding, Reason, Verdict, has_reason, is_true, only_ready},
        error::{WriteError, is_conflict},
        is_deleted, time_at, unix_s_of,
    },
};

const LABEL: &str = "millrace.dev/schedule";
/// A reconciliation that has nothing to do reads only caches.
const INTERVAL: Duration = Duration::from_secs(2);

pub fn seconds(interval: &Interval, field: &str) -> Result<u64, Finding> {
    let duration =
        interval.duration().map_err(|error| Reason::InvalidSpec.with(format!("{field} {error}")))?;
    Ok(duration.as_secs())
}

/// When the latest of a series was due: the last multiple of its interval.
pub fn due_s(interval: &Interval) -> Result<u64, Finding> {
    let interval_s = seconds(interval, "spec.interval")?;
    Ok(unix_seconds() / interval_s * interval_s)
}

/// The Snapshots that a schedule or a Backup makes of one claim.
pub struct Series<'a> {
    pub context: &'a Context,
    pub namespace: String,
    /// The name of the object that makes them, and the label that has it.
    pub name: String,
    pub label: &'static str,
    pub claim: &'a str,
    /// What they are deleted with, if anything.
    pub owner: Option<OwnerReference>,
}

impl Series<'_> {
    /// Its Snapshots, newest first.
    pub fn snapshots(&self) -> Vec<Arc<Snapshot>> {
        let mut own = self.context.snapshots.state();
        own.retain(|snapshot| {
            snapshot.meta().namespace.as_ref() == Some(&self.namespace)
                && snapshot.labels().get(self.label) == Some(&self.name)
                && snapshot.spec.claim_name == self.claim
        });
        own.sort_by_key(|snapshot| std::cmp::Reverse((snapshot.creation_timestamp(), snapshot.name_any())));
        own
    }

    /// Asks for a Snapshot whose name ends with this time and suffix, unless there is one.
    pub async fn ask(&self, time_s: u64, suffix: &str, locked_until_s: Option<u64>) -> Result<(), Finding> {
        let time = Timestamp::from_second(time_s as i64).unwrap_or_default().strftime("%Y%m%d-%H%M%S");
        let metadata = ObjectMeta {
            name: Some(format!("{}-{time}{suffix}", self.name)),
            labels: Some(text_map([(self.label, &self.name)])),
            owner_references: self.owner.clone().map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        let spec = SnapshotSpec {
            claim_name: self.claim.into(),
            locked_until: locked_until_s.map(time_at),
            adopt: false,
        };
        let api = self.context.kubernetes.within::<Snapshot>(&self.namespace);
        match api.create(&PostParams::default(), &Snapshot { metadata, spec, status: None }).await {
            Err(error) if !is_conflict(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

pub fn is_lost(snapshot: &Snapshot) -> bool {
    snapshot
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .any(|ready| has_reason(ready, &[Reason::Lost]))
}

fn taken_s(snapshot: &Snapshot) -> Option<u64> {
    snapshot.status.as_ref()?.time.as_ref().filter(|_| !is_lost(snapshot)).map(unix_s_of)
}

/// Why a Snapshot is not ready, if it is not.
pub fn trouble_of(snapshot: &Snapshot) -> Option<Finding> {
    let Some(ready) = snapshot.status.as_ref().and_then(|status| status.conditions.first()) else {
        return Some(Reason::Taking.with(format!("taking {}", snapshot.name_any())));
    };
    let reasons = [
        Reason::Taking,
        Reason::QuotaExceeded,
        Reason::NoSuchClaim,
        Reason::NotAllowed,
        Reason::ClusterNotReady,
    ];
    let reason =
        reasons.into_iter().find(|reason| reason.to_string() == ready.reason).unwrap_or(Reason::NotReady);
    (!is_true(ready)).then(|| reason.with(format!("Snapshot {}: {}", snapshot.name_any(), ready.message)))
}

/// Of Snapshots that are listed newest first, those to delete: all beyond the newest `keep` that were taken, unless they
/// are locked, and those that were never taken and have a successor.
///
/// Each volume has a count of its own, so that a claim that is made again, empty, does not displace the lost one.
fn surplus(snapshots: &[Arc<Snapshot>], keep: usize, now_s: u64) -> Vec<&Snapshot> {
    let is_locked = |snapshot: &Snapshot| {
        let in_pool = snapshot.status.as_ref().and_then(|status| status.locked_until.as_ref());
        in_pool.is_some_and(|until| unix_s_of(until) > now_s)
    };
    let mut counts = HashMap::new();
    let is_beyond_keep = |snapshot: &&Arc<Snapshot>| {
        let count =
            counts.entry(snapshot.status.as_ref().and_then(|status| status.volume.clone())).or_insert(0);
        *count += 1;
        *count > keep
    };
    let taken = snapshots.iter().filter(|snapshot| taken_s(snapshot).is_some());
    let failed = snapshots.iter().skip(1).filter(|snapshot| taken_s(snapshot).is_none());
    taken
        .filter(is_beyond_keep)
        .filter(|snapshot| !is_locked(snapshot))
        .chain(failed)
        .map(|snapshot| &**snapshot)
        .collect()
}

pub async fn reconcile(schedule: Arc<SnapshotSchedule>, context: Arc<Context>) -> Result<Action, WriteError> {
    if is_deleted(&*schedule) {
        return Ok(Action::await_change());
    }
    let earlier = schedule.status.clone().unwrap_or_default();
    let generation = schedule.metadata.generation;
    let mut status = ScheduleStatus { observed_generation: generation, ..earlier.clone() };
    let verdict = converge(&schedule, &context, &mut status).await;
    status.conditions = only_ready(verdict, generation, &earlier.conditions);
    context.kubernetes.report(&*schedule, &earlier, &status, |status| &status.conditions).await?;
    Ok(Action::requeue(INTERVAL))
}

async fn converge(schedule: &SnapshotSchedule, context: &Context, status: &mut ScheduleStatus) -> Verdict {
    let spec = &schedule.spec;
    let namespace = schedule.namespace().unwrap_or_default();
    let series = Series {
        context,
        namespace,
        name: schedule.name_any(),
        label: LABEL,
        claim: &spec.claim_name,
        owner: None,
    };
    let now_s = unix_seconds();
    let due_s = due_s(&spec.interval)?;
    if status.last_schedule_time.as_ref().is_none_or(|last| unix_s_of(last) < due_s) {
        let lock_s = spec.lock_for.as_ref().map(|lock| seconds(lock, "spec.lockFor")).transpose()?;
        // A name gives the time at which its snapshot was due, or else, as for the first, the true time.
        let time_s = if now_s - due_s < 60 { due_s } else { now_s };
        series.ask(time_s, "", lock_s.map(|lock_s| now_s + lock_s)).await?;
        status.last_schedule_time = Some(time_at(now_s));
    }

    let snapshots = series.snapshots();
    for snapshot in surplus(&snapshots, spec.keep as usize, now_s) {
        context.kubernetes.delete(snapshot).await?;
    }
    status.last_snapshot_time = snapshots.iter().find_map(|snapshot| taken_s(snapshot)).map(time_at);
    // One that is only on its way says nothing yet.
    let judged = snapshots
        .iter()
        .find(|snapshot| snapshot.status.as_ref().is_some_and(|status| !status.conditions.is_empty()));
    match judged.map(|snapshot| trouble_of(snapshot)) {
        Some(Some(trouble)) => Err(trouble),
        Some(None) => Ok(Reason::Taken.with("the latest snapshot has been taken")),
        None => Err(Reason::Taking.with("there is no snapshot yet")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn failures_never_push_out_good_snapshots_and_locked_ones_stay() {
        let snapshot = |name: &str, is_taken: bool, locked_until_s: u64| -> Arc<Snapshot> {
            let status =
                json!({"time": is_taken.then(|| time_at(1)), "lockedUntil": time_at(locked_until_s)});
            let object = json!({"metadata": {"name": name}, "spec": {"claimName": "c"}, "status": status});
            Arc::new(serde_json::from_value(object).unwrap())
        };
        let all = [
            snapshot("pending", false, 0),
            snapshot("failed", false, 0),
            snapshot("first", true, 0),
            snapshot("second", true, 0),
            snapshot("locked", true, 101),
            snapshot("lapsed", true, 100),
        ];
        assert_eq!(
            Vec::from_iter(surplus(&all, 2, 100).iter().map(|old| old.name_any())),
            ["lapsed", "failed"]
        );
    }

    #[test]
    fn a_claim_that_is_made_again_leaves_the_lost_ones_snapshots() {
        let all = ["new-3", "new-2", "new-1", "lost-2", "lost-1"].map(|name| -> Arc<Snapshot> {
            let status = json!({"time": time_at(1), "volume": name.split('-').next()});
            let object = json!({"metadata": {"name": name}, "spec": {"claimName": "c"}, "status": status});
            Arc::new(serde_json::from_value(object).unwrap())
        });
        assert_eq!(Vec::from_iter(surplus(&all, 2, 100).iter().map(|old| old.name_any())), ["new-1"]);
    }
}
