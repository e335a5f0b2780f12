//! Status conditions, their reasons, and the events that mark their changes.

use std::fmt;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{Resource, runtime::events::EventType};
use millrace_protocol::error::Error as MetadataError;
use serde::Serialize;

use super::{
    client::Kubernetes,
    error::{WriteError, describe},
    write::Object,
};

/// The reason of a condition. Users and alerts see each variant's name as it is written here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    // Of both kinds of object.
    ApplyFailed,
    NotReady,

    // Of a StorageCluster's Ready.
    Serving,
    Starting,
    DataUnavailable,
    InvalidNodes,
    MetadataUnavailable,
    NoQuorum,
    PodFailing,
    PoolReplaced,
    PoolStopped,
    PortsInUse,
    RestoreNeeded,
    TooFewDrives,
    TooFewNodes,

    // Of its PodsPlaced, and then of its Ready too.
    PodRefused,
    Unschedulable,

    // Of its Healthy, Writable and ArchiveReady.
    Healthy,
    Degraded,
    Writable,
    WritesFail,
    Working,
    Failing,

    // Of its UpToDate.
    UpToDate,
    CacheInUse,
    RollingOut,
    RotatingKeys,

    // Of its DrainAllowed, Drained and NodesEmptied.
    Allowed,
    Waiting,
    Drained,
    Draining,
    NoSuchDrive,
    OnlyMember,
    Emptying,

    // Of its MetadataMoved.
    Moved,
    Moving,

    // Of its Erasing.
    Armed,
    Erasing,
    Locked,
    WrongPool,

    // Of a Dataset's Ready.
    Imported,
    Importing,
    ImportFailed,
    Binding,
    ClusterNotReady,
    InvalidSpec,
    NotShared,
    Queued,
    QuotaExceeded,
    WaitingForWriters,

    // Of its Warm.
    Staged,
    Staging,
    StagingFailed,
    CacheFull,
    NoNodes,
    NotRequested,

    // Of its UpToDate.
    Newest,
    Pinned,
    InUse,
    NoSuchRevision,
    Refreshing,
    RefreshFailed,
    NotAllowed,

    // Of the Ready of Snapshots, grants and Backups, besides those above.
    Taken,
    Taking,
    Lost,
    NoSuchClaim,
    NoSuchFolder,
    NoSuchNamespace,
    Granted,
    BackedUp,
    BackingUp,
    BackupFailed,
    PruneFailed,
}

/// The reasons for a false condition that are steps on the way, and not faults.
const EXPECTED: &[Reason] = &[
    Reason::Armed,
    Reason::BackingUp,
    Reason::Binding,
    Reason::Draining,
    Reason::Importing,
    Reason::InUse,
    Reason::Moving,
    Reason::Queued,
    Reason::Refreshing,
    Reason::RollingOut,
    Reason::RotatingKeys,
    Reason::Staging,
    Reason::Starting,
    Reason::Taking,
    Reason::Waiting,
    Reason::WaitingForWriters,
];
/// The reasons that get no event, since they say nothing of their own.
const SILENT: &[Reason] = &[Reason::NotReady, Reason::NotRequested];
/// The reasons that get a new event whenever their message changes.
const FAILURES: &[Reason] = &[
    Reason::ApplyFailed,
    Reason::BackupFailed,
    Reason::ImportFailed,
    Reason::RefreshFailed,
    Reason::StagingFailed,
];
/// The reasons that only a change of the spec can put an end to.
const DEAD_ENDS: &[Reason] = &[Reason::InvalidSpec, Reason::NoSuchRevision, Reason::PortsInUse];
/// The conditions by which Flux, and other users of the kstatus library, tell whether a change has taken effect.
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

impl Reason {
    pub fn with(self, message: impl Into<String>) -> Finding {
        Finding { reason: self, message: message.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A condition's reason and message.
#[derive(Clone, Debug)]
pub struct Finding {
    pub reason: Reason,
    pub message: String,
}

impl From<kube::Error> for Finding {
    fn from(error: kube::Error) -> Self {
        Reason::ApplyFailed.with(describe(&error))
    }
}

impl From<WriteError> for Finding {
    fn from(error: WriteError) -> Self {
        Reason::ApplyFailed.with(describe(&error))
    }
}

impl From<MetadataError> for Finding {
    fn from(error: MetadataError) -> Self {
        Reason::ClusterNotReady.with(error.to_string())
    }
}

/// What a condition says: `Ok` if it is true, and `Err` if it is false.
pub type Verdict = Result<Finding, Finding>;

pub fn is_true(condition: &Condition) -> bool {
    condition.status == "True"
}

/// Whether the condition has any of these reasons.
pub fn has_reason(condition: &Condition, reasons: &[Reason]) -> bool {
    reasons.iter().any(|reason| condition.reason == reason.to_string())
}

/// Makes a condition. It keeps the transition time that it had among the `earlier` ones, unless its truth has changed.
pub fn condition(kind: &str, verdict: Verdict, generation: Option<i64>, earlier: &[Condition]) -> Condition {
    let status = if verdict.is_ok() { "True" } else { "False" };
    let (Ok(finding) | Err(finding)) = verdict;
    let unchanged = earlier.iter().find(|old| old.type_ == kind && old.status == status);
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: finding.reason.to_string(),
        message: finding.message,
        observed_generation: generation,
        last_transition_time: unchanged
            .map_or_else(|| Time(Timestamp::now()), |old| old.last_transition_time.clone()),
    }
}

/// The conditions of an object that has only Ready.
pub fn only_ready(verdict: Verdict, generation: Option<i64>, earlier: &[Condition]) -> Vec<Condition> {
    let is_new_spec = earlier.first().is_none_or(|ready| ready.observed_generation != generation);
    let mut conditions = vec![condition("Ready", verdict, generation, earlier)];
    add_progress(&mut conditions, earlier, is_new_spec);
    conditions
}

/// Whether the condition only repeats another for GitOps tools. It gets no event and no metric, since it is true when the
/// other is false.
pub fn is_copy(condition: &Condition) -> bool {
    matches!(&*condition.type_, RECONCILING | STALLED)
}

/// Adds Stalled if the spec cannot be met. Otherwise it adds Reconciling from a change of the spec until the object is
/// Ready and UpToDate. Work that no change asked for, such as a scheduled refresh, adds neither. Nor does a revision that
/// waits for running pods, which can take weeks.
pub fn add_progress(conditions: &mut Vec<Condition>, earlier: &[Condition], is_new_spec: bool) {
    let is_unmet = |condition: &&Condition| {
        matches!(&*condition.type_, "Ready" | "UpToDate")
            && !is_true(condition)
            && !has_reason(condition, &[Reason::InUse, Reason::CacheInUse])
    };
    let Some(unmet) = conditions.iter().find(is_unmet) else { return };
    let was_changing = earlier.iter().any(is_copy);
    let kind = match has_reason(unmet, DEAD_ENDS) {
        true => STALLED,
        false if is_new_spec || was_changing => RECONCILING,
        false => return,
    };

    let since = earlier.iter().find(|old| old.type_ == kind).map(|old| old.last_transition_time.clone());
    conditions.push(Condition {
        type_: kind.into(),
        status: "True".into(),
        last_transition_time: since.unwrap_or_else(|| Time(Timestamp::now())),
        ..unmet.clone()
    });
}

fn is_repeat(new: &Condition, old: &Condition) -> bool {
    let has_same_reason = old.type_ == new.type_ && old.reason == new.reason;
    has_same_reason && (old.message == new.message || !has_reason(new, FAILURES))
}

impl Kubernetes {
    /// Writes a status that differs from the earlier one, and records events for what is new in its conditions.
    pub async fn report<K: Object, S: Serialize + PartialEq>(
        &self,
        object: &K,
        earlier: &S,
        status: &S,
        conditions: fn(&S) -> &[Condition],
    ) -> Result<(), WriteError> {
        if status != earlier {
            self.set_status(object, status).await?;
            announce(self, object, conditions(earlier), conditions(status)).await;
        }
        Ok(())
    }
}

/// Records an event for each condition that says something new.
pub async fn announce<K: Resource<DynamicType = ()>>(
    kubernetes: &Kubernetes,
    object: &K,
    earlier: &[Condition],
    now: &[Condition],
) {
    for new in now {
        if is_copy(new) || has_reason(new, SILENT) || earlier.iter().any(|old| is_repeat(new, old)) {
            continue;
        }
        let is_normal = is_true(new) || has_reason(new, EXPECTED);
        let kind = if is_normal { EventType::Normal } else { EventType::Warning };
        kubernetes.event(object, kind, &new.reason, &new.message).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_of_the_spec_counts_as_reconciling_and_only_until_it_has_taken_effect() {
        let steps = [
            (true, Err(Reason::Refreshing), Some(RECONCILING)),
            (false, Err(Reason::RefreshFailed), Some(RECONCILING)),
            (false, Err(Reason::InUse), None),
            (false, Err(Reason::Refreshing), None),
            (true, Err(Reason::NoSuchRevision), Some(STALLED)),
            (true, Ok(Reason::Newest), None),
        ];
        let mut earlier = Vec::new();
        for (is_new_spec, reason, expected) in steps {
            let verdict = reason.map(|reason| reason.with("")).map_err(|reason| reason.with(""));
            let mut conditions = vec![condition("UpToDate", verdict, Some(1), &earlier)];
            add_progress(&mut conditions, &earlier, is_new_spec);
            assert_eq!(conditions.get(1).map(|added| &*added.type_), expected, "{reason:?}");
            earlier = conditions;
        }
    }
}
