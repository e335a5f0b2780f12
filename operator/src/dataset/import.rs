//! Running a Dataset's import Job, watching its pods, and removing it afterwards.

use k8s_openapi::api::batch::v1::Job;
use kube::{ResourceExt, api::ListParams};
use millrace_admin::connection::MetadataClient;
use millrace_core::{clock::unix_seconds, ids::VolumeId};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::dataset::DatasetState;
use millrace_transport::{credential::Permissions, keys::Keys};

use super::{
    error::Error,
    hindrance::{self, Hindrance},
    names::{UID_LABEL, uid},
    objects,
    runs::import_spec,
};
use crate::{
    context::Context,
    kube::{Kubernetes, error::describe, is_older_than, limits, volumes},
    pool::{names::Names, tokens},
};

/// The imports of a namespace share one Secret, which has room for 1 MiB.
const MAX_SPEC_BYTES: usize = 256 << 10;
/// How long a Job may stand finished with nothing to show, before it is run again.
const GRACE_S: i64 = 15;
/// How long a Job may go on tidying up after its revision has been published.
const TIDYING_S: u64 = 5;

/// What a Dataset's import Job is run with.
pub struct Importer<'a> {
    pub dataset: &'a Dataset,
    pub context: &'a Context,
    pub cluster: &'a StorageCluster,
    pub keys: &'a Keys,
}

impl Importer<'_> {
    /// Keeps the run's Job going, and returns what keeps its pods from running, if anything.
    pub async fn keep(&self, volume: VolumeId, run: &str) -> Result<Option<Hindrance>, Error> {
        let Self { dataset, context, cluster, keys } = *self;
        let kubernetes = &context.kubernetes;
        if import_spec(dataset).len() > MAX_SPEC_BYTES {
            return Err(Error::SpecTooLarge);
        }

        let expires_unix_s = tokens::expiry_s();
        let token = keys.cluster_key.issue(Permissions::Volume { volume, expires_unix_s });
        kubernetes.apply_as(&uid(dataset), &objects::token_secret(dataset, &token, &keys.ca_pem)).await?;

        let pool = Names::of(cluster, &context.settings.namespace);
        let demanded = limits::demanded(dataset, kubernetes).await?;
        let job = objects::job(dataset, &context.settings, &demanded, &pool.seed(), volume, run);
        let current = match kubernetes.ensure(job).await {
            Err(error) if error.is_invalid() => {
                let advice = "check spec.import, and the chart's dataPlane.import";
                return Ok(Some(Hindrance::Invalid(format!("{advice}: {}", describe(&error)))));
            }
            applied => applied?,
        };
        for job in self.jobs().await? {
            // One that ended long ago with no revision to show runs again.
            if job.uid() != current.uid() || has_ended_long_ago(&job) {
                kubernetes.delete(&job).await?;
            }
        }

        Ok(hindrance::find(dataset, kubernetes, &pool, &current).await?)
    }

    /// Removes the Jobs and the token of a Dataset that has no import to do, or none yet.
    pub async fn end(&self, state: &DatasetState) -> Result<(), Error> {
        let may_be_tidying =
            state.imported.as_ref().is_some_and(|(_, at_s)| at_s + TIDYING_S >= unix_seconds());
        if may_be_tidying {
            return Ok(());
        }

        let kubernetes = &self.context.kubernetes;
        let jobs = self.jobs().await?;
        for job in &jobs {
            kubernetes.delete(job).await?;
        }
        if !jobs.is_empty() {
            kubernetes.apply_as(&uid(self.dataset), &objects::emptied_token_secret(self.dataset)).await?;
        }
        Ok(())
    }

    async fn jobs(&self) -> kube::Result<Vec<Job>> {
        let of_dataset = ListParams::default().labels(&format!("{UID_LABEL}={}", uid(self.dataset)));
        Ok(self.context.kubernetes.beside::<Job>(self.dataset).list(&of_dataset).await?.items)
    }
}

fn has_ended_long_ago(job: &Job) -> bool {
    let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut endings = conditions.filter(|condition| matches!(&*condition.type_, "Complete" | "Failed"));
    is_older_than(endings.find_map(|ending| ending.last_transition_time.as_ref()), GRACE_S)
}

/// The volume of this pool that the source's claim is bound to. The Job mounts all of it, so it may share its blobs.
pub async fn lender(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    cluster: &StorageCluster,
    metadata: &MetadataClient,
) -> Result<Option<VolumeId>, Error> {
    let Some(source) = &dataset.spec.source.pvc else { return Ok(None) };
    let handle =
        volumes::behind_claim(kubernetes, &dataset.namespace().unwrap_or_default(), &source.claim_name)
            .await?;
    let Some(handle) = handle.filter(|handle| handle.cluster == cluster.name_any()) else { return Ok(None) };
    let found = metadata.find_volume(&handle.name).await?;
    Ok(found.filter(|found| !found.volume.spec.is_dataset).map(|found| found.volume.id))
}
