//! Filling a new claim's volume from a backup, before the claim is bound to it.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use millrace_crds::backup::Restore;
use millrace_csi::handle::Handle;
use millrace_transport::credential::Permissions;

pub use super::job::end;
use super::job::{self, Progress, Task};
use crate::{
    context::Context,
    kube::conditions::{Finding, Reason},
    pool::tokens,
};

/// Keeps the restore going, and returns whether the volume now has all of the backup.
pub async fn advance(
    context: &Context,
    claim: &PersistentVolumeClaim,
    restore: &Restore,
    handle: &Handle,
) -> Result<bool, Finding> {
    let pool = context.pools.reach(&handle.cluster).await?;
    let gone = || Reason::Lost.with("the new volume has gone");
    let volume = pool.metadata.find_volume(&handle.name).await?.ok_or_else(gone)?.volume.id;
    let task = Task {
        bucket: &restore.spec.bucket,
        volume,
        permissions: Permissions::Volume { volume, expires_unix_s: tokens::expiry_s() },
        arguments: restore.spec.backup.iter().map(|name| format!("--backup={name}")).collect(),
    };
    match job::keep(context, claim, &pool, &task).await? {
        Progress::Running => Ok(false),
        Progress::Failing(trouble) => Err(Reason::BackupFailed.with(trouble)),
        Progress::Done(_) => Ok(true),
    }
}
