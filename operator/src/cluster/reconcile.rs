//! The reconciler of StorageClusters.

use std::{sync::Arc, time::Duration};

use kube::runtime::{controller::Action, events::EventType};
use millrace_crds::cluster::{ClusterStatus, DriveStatus, StorageCluster};
use millrace_protocol::report::Standing;

use super::{converge::converge, erase, error::Error, members::EtcdChoice, observed::Observed, status};
use crate::{
    context::Context,
    kube::{
        Kubernetes,
        conditions::{self, Reason},
        error::describe,
        is_deleted,
    },
    pool::spec,
};

/// The pool's health is polled, since it is not in any Kubernetes object.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The interval while anything is changing or wrong.
const BUSY_INTERVAL: Duration = Duration::from_secs(2);

pub async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<Action, Error> {
    erase::keep_finalizer(&context.kubernetes, &cluster).await?;
    if is_deleted(&*cluster) && !erase::needs_finalizer(&cluster) {
        return Ok(Action::await_change());
    }

    let protection = spec::protection(&cluster)?;
    let earlier = cluster.status.clone().unwrap_or_default();
    let mut observed = Observed {
        etcd: EtcdChoice::recorded_in(&earlier),
        erasing: erase::outlook(&cluster),
        locked_until_s: earlier.locked_until.as_ref().map(crate::kube::unix_s_of),
        ..Observed::default()
    };
    if let Err(error) = converge(&cluster, protection, &context, &mut observed).await {
        observed.obstruct(Reason::ApplyFailed.with(describe(&error)));
    }

    let image = Some(context.settings.image.clone());
    let status = ClusterStatus { image, ..status::plan(&cluster, protection, observed) };
    if status != earlier {
        report(&context.kubernetes, &cluster, &earlier, &status).await?;
    }
    let is_settled = status.transport.is_some() && status.conditions.iter().all(conditions::is_true);
    Ok(Action::requeue(if is_settled { POLL_INTERVAL } else { BUSY_INTERVAL }))
}

/// Writes the status, and records events for what is new in it.
async fn report(
    kubernetes: &Kubernetes,
    cluster: &StorageCluster,
    earlier: &ClusterStatus,
    status: &ClusterStatus,
) -> Result<(), Error> {
    kubernetes.set_status(cluster, status).await?;
    conditions::announce(kubernetes, cluster, &earlier.conditions, &status.conditions).await;

    for drive in status.troubled_drives.iter().filter(|drive| is_new_loss(drive, earlier)) {
        let note = format!("{} on {}: {}", drive.path, drive.node, drive.reason);
        kubernetes.event(cluster, EventType::Warning, &format!("Drive{}", drive.state), &note).await;
    }
    for (old, new) in earlier.metadata_members.iter().zip(&status.metadata_members) {
        if old != new {
            let note = format!("the etcd member on {} is replaced by one on {}", old.node, new.node);
            kubernetes.event(cluster, EventType::Warning, "MemberReplaced", &note).await;
        }
    }
    Ok(())
}

/// Whether the drive has become lost or retired since the earlier status.
fn is_new_loss(drive: &DriveStatus, earlier: &ClusterStatus) -> bool {
    let is_loss = [Standing::Lost, Standing::Retired].map(status::state_name).contains(&drive.state);
    let is_same =
        |old: &DriveStatus| old.node == drive.node && old.path == drive.path && old.state == drive.state;
    is_loss && !earlier.troubled_drives.iter().any(is_same)
}
