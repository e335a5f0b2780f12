//! The Job that does one run of a Dataset's import. It runs unprivileged in the Dataset's namespace, with that
//! namespace's credentials.
//!
//! A Job's pod cannot be changed, so the Job's name has a digest of its spec. Any change to that spec, even from an
//! absent field to an empty one, therefore restarts the imports that are running during an upgrade.

use k8s_openapi::api::{
    batch::v1::{Job, JobSpec},
    core::v1::{
        Container, EnvVar, PersistentVolumeClaimVolumeSource, PodSpec, PodTemplateSpec,
        ProjectedVolumeSource, ResourceRequirements, SecretVolumeSource, SecurityContext,
        ServiceAccountTokenProjection, TopologySpreadConstraint, Volume, VolumeMount, VolumeProjection,
    },
};
use kube::{ResourceExt, api::ObjectMeta};
use millrace_core::ids::VolumeId;
use millrace_crds::{
    dataset::{Dataset, Import},
    source::Source,
};

use super::secret::{SPEC_FILE, credentials_volume};
use crate::{
    dataset::names::{labels, metadata},
    kube::{
        build::{
            HOSTNAME_LABEL, app_labels, container_port, env_var, lenient_probe, requesting, selecting,
            unprivileged,
        },
        digest_object,
        limits::{self, Limits},
    },
    pod_options::{Extras, add_missing},
    settings::Settings,
};

const COMPONENT: &str = "import";
const PROBE_PORT: i32 = 7402;
const PROBE_PORT_NAME: &str = "probes";
/// The kubelet restarts a failed import ever more slowly, up to every five minutes.
const IMPORT_ATTEMPTS: i32 = 10_000;
/// How much of the Dataset's name begins the Job's, which must fit in a label with room for a pod's index.
const MAX_STEM_CHARS: usize = 36;

/// `demanded` has the limits that the pods must have, if nobody has set them.
pub fn job(
    dataset: &Dataset,
    settings: &Settings,
    demanded: &Limits,
    seed: &str,
    volume: VolumeId,
    run: &str,
) -> Job {
    let mut inputs = Inputs {
        command: vec![
            "millrace".into(),
            COMPONENT.into(),
            format!("--seed={seed}"),
            format!("--volume={volume}"),
            format!("--run={run}"),
            format!("--probe-address=[::]:{PROBE_PORT}"),
        ],
        env: vec![env_var("RUST_LOG", &settings.log_level)],
        ..Inputs::default()
    };
    inputs.add_credentials(dataset);
    inputs.add_source(&dataset.spec.source);

    let mut pod_labels = app_labels(COMPONENT);
    pod_labels.extend(labels(dataset));
    let import = dataset.spec.import.clone().unwrap_or_default();
    let extras = extras(&import, settings);
    let mut resources = import
        .resources
        .clone()
        .or(settings.pods.resources(COMPONENT))
        .unwrap_or(requesting("100m", "512Mi"));
    limits::respell(&mut resources);
    limits::add(&mut resources, demanded);

    let mut template = PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: Some(pod_labels), ..ObjectMeta::default() }),
        spec: Some(pod_spec(dataset, settings, &extras, resources, inputs)),
    };
    settings.pods.equip_for_outside(&mut template);
    extras.add_to(&mut template);
    let spec = JobSpec {
        backoff_limit: Some(IMPORT_ATTEMPTS),
        completion_mode: Some("Indexed".into()),
        completions: Some(import.parallelism),
        parallelism: Some(import.parallelism),
        template,
        ..JobSpec::default()
    };

    let stem: String = dataset.name_any().replace('.', "-").chars().take(MAX_STEM_CHARS).collect();
    let name = format!("{stem}-import-{:.8}", digest_object(&spec));
    let mut job = Job { metadata: metadata(dataset, name), spec: Some(spec), status: None };
    // Kueue looks for its queue's name on the Job.
    add_missing(job.labels_mut(), &extras.pod_labels);
    job
}

/// What the chart adds to every import, with what the Dataset adds to its own. The Dataset has the last word.
fn extras(import: &Import, settings: &Settings) -> Extras {
    let mut extras = settings.pods.extras(COMPONENT);
    extras.pod_labels.extend(import.labels.clone());
    extras.pod_annotations.extend(import.annotations.clone());
    extras.node_selector.extend(import.node_selector.clone());
    extras.tolerations.extend(import.tolerations.clone());
    extras.env.extend(import.env.clone());
    if let Some(name) = &import.priority_class_name {
        extras.priority_class_name = name.clone();
    }
    extras
}

/// What the importer is given: its flags, its environment and its files.
#[derive(Default)]
struct Inputs {
    command: Vec<String>,
    env: Vec<EnvVar>,
    volumes: Vec<Volume>,
    mounts: Vec<VolumeMount>,
}

impl Inputs {
    /// Names the volume and mounts it read-only. Returns its folder.
    fn mount(&mut self, name: &str, volume: Volume) -> String {
        let folder = format!("/var/run/millrace/{name}");
        self.volumes.push(Volume { name: name.into(), ..volume });
        self.mounts.push(VolumeMount {
            name: name.into(),
            mount_path: folder.clone(),
            read_only: Some(true),
            ..VolumeMount::default()
        });
        folder
    }

    /// Adds what the importer needs to reach the pool, and its spec.
    fn add_credentials(&mut self, dataset: &Dataset) {
        let volume = Volume { secret: Some(credentials_volume(dataset)), ..Volume::default() };
        let folder = self.mount("credentials", volume);
        self.command.push(format!("--credentials={folder}"));
        self.command.push(format!("--spec={folder}/{SPEC_FILE}"));
    }

    /// Adds what the importer needs to reach the source.
    fn add_source(&mut self, source: &Source) {
        if let Some(name) = source.access().secret {
            // It is optional, so that the importer can say that it is missing.
            let secret = SecretVolumeSource {
                secret_name: Some(name.clone()),
                optional: Some(true),
                ..SecretVolumeSource::default()
            };
            let folder = self.mount("secret", Volume { secret: Some(secret), ..Volume::default() });
            self.command.push(format!("--secret-dir={folder}"));
        }
        if let Some(pvc) = &source.pvc {
            let claim = PersistentVolumeClaimVolumeSource {
                claim_name: pvc.claim_name.clone(),
                read_only: Some(true),
            };
            let folder =
                self.mount("claim", Volume { persistent_volume_claim: Some(claim), ..Volume::default() });
            self.command.push(format!("--claim-dir={folder}"));
        }
        if source.s3.as_ref().is_some_and(|s3| s3.role_arn.is_some()) {
            let folder = self.mount("identity", web_identity_volume());
            self.env.push(env_var("AWS_WEB_IDENTITY_TOKEN_FILE", &format!("{folder}/token")));
        }
    }
}

/// A volume with a token of the pod's ServiceAccount that only AWS's token service accepts.
fn web_identity_volume() -> Volume {
    let token = ServiceAccountTokenProjection {
        audience: Some("sts.amazonaws.com".into()),
        path: "token".into(),
        expiration_seconds: None,
    };
    let sources =
        vec![VolumeProjection { service_account_token: Some(token), ..VolumeProjection::default() }];
    let projected = ProjectedVolumeSource { sources: Some(sources), default_mode: None };
    Volume { projected: Some(projected), ..Volume::default() }
}

/// The importer names no user, unless the source is a claim that names the user or group who can read it.
fn security_context(source: &Source) -> SecurityContext {
    let Some(pvc) = &source.pvc else { return unprivileged(None) };
    let mut context = unprivileged(pvc.run_as_user.map(i32::unsigned_abs));
    if let Some(group) = pvc.run_as_group {
        context.run_as_group = Some(group.into());
    }
    context
}

fn pod_spec(
    dataset: &Dataset,
    settings: &Settings,
    extras: &Extras,
    resources: ResourceRequirements,
    inputs: Inputs,
) -> PodSpec {
    let source = &dataset.spec.source;
    let container = Container {
        name: COMPONENT.into(),
        image: Some(settings.image.clone()),
        image_pull_policy: Some(settings.image_pull_policy.clone()),
        command: Some(inputs.command),
        env: Some(inputs.env),
        ports: Some(vec![container_port(PROBE_PORT_NAME, PROBE_PORT)]),
        liveness_probe: Some(lenient_probe(PROBE_PORT_NAME, "/healthz")),
        readiness_probe: Some(lenient_probe(PROBE_PORT_NAME, "/readyz")),
        resources: Some(resources),
        security_context: Some(security_context(source)),
        volume_mounts: Some(inputs.mounts),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..Container::default()
    };
    let across_nodes = TopologySpreadConstraint {
        max_skew: 1,
        topology_key: HOSTNAME_LABEL.into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        label_selector: Some(selecting(labels(dataset))),
        ..TopologySpreadConstraint::default()
    };
    let service_account = source.access().service_account;
    let pull_secrets = &settings.pods.image_pull_secrets;
    PodSpec {
        restart_policy: Some("OnFailure".into()),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        service_account_name: Some(service_account.map_or("default", String::as_str).into()),
        // With none, the ServiceAccount's apply.
        image_pull_secrets: (!pull_secrets.is_empty()).then(|| pull_secrets.clone()),
        volumes: Some(inputs.volumes),
        containers: vec![container],
        node_selector: Some(extras.node_selector.clone()),
        tolerations: Some(extras.tolerations.clone()),
        affinity: Some(settings.pods.confine(extras.affinity.clone(), &[])),
        topology_spread_constraints: Some(vec![across_nodes]),
        ..PodSpec::default()
    }
}
