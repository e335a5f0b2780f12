//! Running the Job of a backup or a restore. Its pod is made as an import's is, so the same policies let it through.

use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::{Container, PodSpec, PodTemplateSpec, SecretVolumeSource, Volume, VolumeMount},
};
use kube::{
    Resource, ResourceExt,
    api::{ListParams, ObjectMeta},
};
use millrace_core::ids::VolumeId;
use millrace_crds::backup::Bucket;
use millrace_transport::credential::Permissions;

use crate::{
    context::Context,
    kube::{
        build::{app_labels, env_var, owned_by, requesting, text_map, unprivileged},
        conditions::Finding,
        digest_object, jobs,
        limits::{self, Limits},
        pods,
    },
    pod_options::add_missing,
    pool::{Reached, names::Names, tokens},
    settings::Settings,
};

const COMPONENT: &str = "import";
/// The label, with the UID of the Backup or the claim, of its Jobs.
const UID_LABEL: &str = "millrace.dev/offsite-uid";
/// The kubelet restarts a failed pod ever more slowly, up to every five minutes.
const ATTEMPTS: i32 = 10_000;
const MAX_STEM_CHARS: usize = 40;

/// What a Job is to do.
pub struct Task<'a> {
    pub bucket: &'a Bucket,
    pub volume: VolumeId,
    pub permissions: Permissions,
    pub arguments: Vec<String>,
}

pub enum Progress {
    Running,
    /// Why it fails, or does not start. It is tried again meanwhile.
    Failing(String),
    /// With its pod's last words, if that is still there.
    Done(Option<String>),
}

fn build<K: Resource<DynamicType = ()>>(
    owner: &K,
    settings: &Settings,
    demanded: &Limits,
    seed: &str,
    task: &Task,
) -> Job {
    let Bucket { url, endpoint, region, secret_name } = task.bucket;
    let mut command = Vec::from(["millrace", "offsite-job"].map(String::from));
    command.extend([format!("--seed={seed}"), format!("--volume={}", task.volume), format!("--url={url}")]);
    command.extend(endpoint.iter().map(|endpoint| format!("--endpoint={endpoint}")));
    command.extend(region.iter().map(|region| format!("--region={region}")));
    command.extend(task.arguments.clone());

    // It is optional, so that the pod can say that it is missing.
    let own = SecretVolumeSource {
        secret_name: Some(secret_name.clone()),
        optional: Some(true),
        ..Default::default()
    };
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (name, secret) in [("credentials", tokens::volume(owner, None)), ("secret-dir", own)] {
        let mount_path = format!("/var/run/millrace/{name}");
        command.push(format!("--{name}={mount_path}"));
        volumes.push(Volume { name: name.into(), secret: Some(secret), ..Volume::default() });
        mounts.push(VolumeMount {
            name: name.into(),
            mount_path,
            read_only: Some(true),
            ..VolumeMount::default()
        });
    }

    let extras = settings.pods.extras(COMPONENT);
    let mut resources = settings.pods.resources(COMPONENT).unwrap_or(requesting("100m", "512Mi"));
    limits::add(&mut resources, demanded);
    let container = Container {
        name: "offsite".into(),
        image: Some(settings.image.clone()),
        image_pull_policy: Some(settings.image_pull_policy.clone()),
        // The kubelet would expand $(NAME) in a user's text.
        command: Some(command.iter().map(|word| word.replace('$', "$$")).collect()),
        env: Some(vec![env_var("RUST_LOG", &settings.log_level)]),
        resources: Some(resources),
        security_context: Some(unprivileged(None)),
        volume_mounts: Some(mounts),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    };
    let pod = PodSpec {
        restart_policy: Some("OnFailure".into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        image_pull_secrets: Some(settings.pods.image_pull_secrets.clone())
            .filter(|secrets| !secrets.is_empty()),
        containers: vec![container],
        volumes: Some(volumes),
        affinity: Some(settings.pods.confine(extras.affinity.clone(), &[])),
        node_selector: Some(extras.node_selector.clone()),
        tolerations: Some(extras.tolerations.clone()),
        ..PodSpec::default()
    };
    let mut template = PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: Some(app_labels(COMPONENT)), ..ObjectMeta::default() }),
        spec: Some(pod),
    };
    settings.pods.equip_for_outside(&mut template);
    extras.add_to(&mut template);

    // A Job's pod cannot be changed, so the Job's name has a digest of it.
    let spec = JobSpec { backoff_limit: Some(ATTEMPTS), template, ..JobSpec::default() };
    let stem: String = owner.name_any().replace('.', "-").chars().take(MAX_STEM_CHARS).collect();
    let mut labels = text_map([(UID_LABEL, &owner.uid().unwrap_or_default())]);
    add_missing(&mut labels, &extras.pod_labels);
    let metadata = ObjectMeta {
        name: Some(format!("{stem}-offsite-{:.8}", digest_object(&spec))),
        namespace: owner.namespace(),
        labels: Some(labels),
        owner_references: Some(vec![owned_by(owner)]),
        ..ObjectMeta::default()
    };
    Job { metadata, spec: Some(spec), status: None }
}

async fn jobs_of(context: &Context, owner: &impl Resource) -> kube::Result<Vec<Job>> {
    let own = ListParams::default()
        .labels(&format!("{UID_LABEL}={}", owner.meta().uid.as_deref().unwrap_or_default()));
    Ok(context.kubernetes.beside::<Job>(owner).list(&own).await?.items)
}

/// Keeps the owner's Job going, with a fresh token, and removes any other Job that it has.
pub async fn keep<K: Resource<DynamicType = ()>>(
    context: &Context,
    owner: &K,
    pool: &Reached,
    task: &Task<'_>,
) -> Result<Progress, Finding> {
    let kubernetes = &context.kubernetes;
    let token = pool.keys.cluster_key.issue(task.permissions);
    let secret = tokens::secret(owner, tokens::entries(owner, &token, &pool.keys.ca_pem));
    kubernetes.apply_as(&owner.uid().unwrap_or_default(), &secret).await?;

    let seed = Names::of(&pool.cluster, &context.settings.namespace).seed();
    let demanded = limits::demanded(owner, kubernetes).await?;
    let job = kubernetes.ensure(build(owner, &context.settings, &demanded, &seed, task)).await?;
    let has_ended = |kind: &str| {
        job.status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten())
            .any(|found| found.type_ == kind)
    };
    for other in jobs_of(context, owner).await? {
        if other.uid() != job.uid() || has_ended("Failed") {
            kubernetes.delete(&other).await?;
        }
    }

    let pods = jobs::pods_of(kubernetes, &job).await?;
    if has_ended("Complete") {
        let containers = pods.into_iter().filter_map(|pod| pod.status?.container_statuses).flatten();
        let mut endings = containers.filter_map(|container| container.state?.terminated);
        return Ok(Progress::Done(
            endings.find(|ending| ending.exit_code == 0).and_then(|ending| ending.message),
        ));
    }
    let trouble = match &pods[..] {
        [] => jobs::why_no_pods(kubernetes, &job, |refusal| refusal.into()).await?,
        pods => {
            pods.iter().find_map(|pod| pods::trouble(pod).or(pods::why_unschedulable(pod).map(String::from)))
        }
    };
    Ok(trouble.map_or(Progress::Running, Progress::Failing))
}

/// Removes the owner's Jobs and its token.
pub async fn end<K: Resource<DynamicType = ()>>(context: &Context, owner: &K) -> Result<(), Finding> {
    let kubernetes = &context.kubernetes;
    kubernetes.apply_as(&owner.uid().unwrap_or_default(), &tokens::secret(owner, Default::default())).await?;
    for job in jobs_of(context, owner).await? {
        kubernetes.delete(&job).await?;
    }
    Ok(())
}
