//! A Dataset's import: when one is due, and the Job that does it.

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
};
use kube::{Api, ResourceExt, api::ListParams};
use millrace_admin::connection::MetadataClient;
use millrace_core::{clock::unix_seconds, ids::VolumeId};
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_csi::handle::Handle;
use millrace_protocol::{dataset::DatasetState, volume::VolumeInfo};
use millrace_transport::{
    credential::Permissions,
    keys::{CA_FILE, Keys},
};
use serde_json::{Value, json};

use super::{
    UID_LABEL, objects,
    objects::{TOKEN_SECRET, uid},
};
use crate::{
    Context, Settings, api,
    api::{digest, unprivileged},
    cluster::names::Names,
    pods,
};

/// A token is replaced this often, and lasts from one to two such periods.
const TOKEN_PERIOD_S: u64 = 1800;
/// The imports of a namespace share one Secret, which holds 1 MiB.
const MAX_SPEC_BYTES: usize = 256 << 10;
const NOBODY: u32 = 65534;
const PROBE_PORT: u16 = 7402;
/// The kubelet restarts a failed import ever more slowly, up to every five minutes.
const IMPORT_ATTEMPTS: u32 = 10_000;
/// How long a Job may have no pod, or stand finished with nothing to show, before that counts.
const GRACE_S: i64 = 15;
/// The same for a pod that has not started, as when its source does not mount.
const START_S: i64 = 120;

/// What the importer needs of the spec, and nothing that may change without a new import.
pub fn import_spec(Dataset { spec, .. }: &Dataset) -> String {
    json!({"exclude": spec.exclude, "import": {"skipInvalidNames": spec.skips_invalid_names()}, "include": spec.include, "source": spec.source}).to_string()
}

/// A digest of what an import is asked for with. Its name begins with this.
fn stem(dataset: &Dataset) -> String {
    let request = dataset.spec.refresh.as_ref().and_then(|refresh| refresh.request.as_deref());
    digest(&format!("{} {}", import_spec(dataset), request.unwrap_or_default()))
}

/// The name for a new import. The last run's name is mixed in, so that this one cannot equal it.
pub fn new_run(dataset: &Dataset, state: &DatasetState, now_s: u64) -> String {
    format!("{}-{:.8}", stem(dataset), digest(&format!("{now_s} {:?}", state.imported)))
}

/// The import to ask for, if one is due.
pub fn due(dataset: &Dataset, state: &DatasetState, now_s: u64) -> Result<Option<String>, String> {
    let stem = stem(dataset);
    let interval = dataset.spec.refresh_interval()?;
    let is_due = match (&state.requested, &state.imported) {
        (Some(run), _) => !run.starts_with(&stem),
        (None, Some((run, at_s))) => {
            !run.starts_with(&stem) || interval.is_some_and(|interval| now_s >= at_s + interval.as_secs())
        }
        (None, None) => true,
    };
    Ok(is_due.then(|| new_run(dataset, state, now_s)))
}

/// It runs unprivileged in the Dataset's namespace, with that namespace's credentials.
fn job(dataset: &Dataset, settings: &Settings, seed: &str, volume: VolumeId, run: &str) -> Value {
    let source = &dataset.spec.source;
    let (_, secret, account) = dataset.spec.source.access();
    let mut command = vec![
        "millrace".into(),
        "import".into(),
        format!("--seed={seed}"),
        format!("--volume={volume}"),
        format!("--run={run}"),
        format!("--probe-address=0.0.0.0:{PROBE_PORT}"),
    ];
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    let mut mount = |name: &str, mut volume: Value| {
        volume["name"] = name.into();
        volumes.push(volume);
        mounts
            .push(json!({"name": name, "mountPath": format!("/var/run/millrace/{name}"), "readOnly": true}));
        format!("/var/run/millrace/{name}")
    };
    let items = json!([
        {"key": format!("{}.token", uid(dataset)), "path": "token"},
        {"key": format!("{}.crt", uid(dataset)), "path": CA_FILE},
        {"key": objects::spec_key(dataset), "path": "spec.json"},
    ]);
    let credentials = mount("credentials", json!({"secret": {"secretName": TOKEN_SECRET, "items": items}}));
    command.extend([format!("--credentials={credentials}"), format!("--spec={credentials}/spec.json")]);
    // Optional, so that the importer can say that it is missing.
    command.extend(secret.map(|name| {
        format!("--secret-dir={}", mount("secret", json!({"secret": {"secretName": name, "optional": true}})))
    }));

    let mut security =
        unprivileged(source.pvc.as_ref().and_then(|pvc| pvc.run_as_user).map_or(NOBODY, i32::unsigned_abs));
    if let Some(pvc) = &source.pvc {
        command.push(format!(
            "--claim-dir={}",
            mount("claim", json!({"persistentVolumeClaim": {"claimName": pvc.claim_name, "readOnly": true}}))
        ));
        pvc.run_as_group.inspect(|group| security["runAsGroup"] = (*group).into());
    }
    let mut env = vec![json!({"name": "RUST_LOG", "value": settings.log_level})];
    if source.s3.as_ref().is_some_and(|s3| s3.role_arn.is_some()) {
        let token = json!({"serviceAccountToken": {"audience": "sts.amazonaws.com", "path": "token"}});
        let folder = mount("identity", json!({"projected": {"sources": [token]}}));
        env.push(json!({"name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": format!("{folder}/token")}));
    }
    let probe = |path| json!({"httpGet": {"path": path, "port": "probes"}, "timeoutSeconds": 10, "failureThreshold": 6});
    let mut pod = json!({
        "restartPolicy": "OnFailure", "automountServiceAccountToken": false, "enableServiceLinks": false,
        "serviceAccountName": account.map_or("default", String::as_str), "volumes": volumes,
        "containers": [{
            "name": "import", "image": settings.image, "imagePullPolicy": settings.image_pull_policy, "command": command, "env": env,
            "ports": [{"name": "probes", "containerPort": PROBE_PORT}], "livenessProbe": probe("/healthz"), "readinessProbe": probe("/readyz"),
            "resources": settings.pods.resources("import", "512Mi"), "securityContext": security,
            "volumeMounts": mounts, "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
        "topologySpreadConstraints": [{
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {UID_LABEL: uid(dataset)}},
        }],
    });
    // With none, the ServiceAccount's apply.
    if !settings.pods.image_pull_secrets.is_empty() {
        pod["imagePullSecrets"] = json!(settings.pods.image_pull_secrets);
    }
    let pods = dataset.spec.import.clone().unwrap_or_default().parallelism;
    let labels = json!({UID_LABEL: uid(dataset), "app.kubernetes.io/name": "millrace", "app.kubernetes.io/component": "import"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"backoffLimit": IMPORT_ATTEMPTS, "completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template});
    // A Job's pod cannot be changed, so a different pod is a different Job.
    let stem: String = dataset.name_any().replace('.', "-").chars().take(36).collect();
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": objects::metadata(dataset, &format!("{stem}-import-{:.8}", digest(&spec.to_string()))), "spec": spec})
}

/// The volume of this pool that the source's claim is bound to. The Job mounts all of it, so it may share its blobs.
pub async fn lender(
    dataset: &Dataset,
    context: &Context,
    cluster: &StorageCluster,
    metadata: &MetadataClient,
) -> Result<Option<VolumeId>> {
    let (Some(source), client) = (&dataset.spec.source.pvc, &context.kubernetes.client) else {
        return Ok(None);
    };
    let claims =
        Api::<PersistentVolumeClaim>::namespaced(client.clone(), &dataset.namespace().unwrap_or_default());
    let Some(claim) = claims.get_opt(&source.claim_name).await? else { return Ok(None) };
    let Some(name) = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()) else { return Ok(None) };
    let volume =
        Api::<PersistentVolume>::all(client.clone()).get_opt(name).await?.and_then(|volume| volume.spec);
    // A claim can name any volume, but only the volume says whose it is.
    let bound = volume.filter(|spec| spec.claim_ref.as_ref().is_some_and(|owner| owner.uid == claim.uid()));
    let csi = bound.and_then(|spec| spec.csi).filter(|csi| csi.driver == millrace_csi::DRIVER_NAME);
    let handle = csi
        .and_then(|csi| Handle::parse(&csi.volume_handle))
        .filter(|handle| handle.cluster == cluster.name_any());
    let Some(handle) = handle else { return Ok(None) };
    Ok(metadata
        .find_volume(&handle.name)
        .await?
        .filter(|VolumeInfo { volume, .. }| !volume.spec.is_dataset)
        .map(|VolumeInfo { volume, .. }| volume.id))
}

/// Deletes the Dataset's Jobs but for `current`. Returns whether there were any.
async fn delete_others(dataset: &Dataset, context: &Context, current: Option<String>) -> Result<bool> {
    let jobs =
        Api::<Job>::namespaced(context.kubernetes.client.clone(), &dataset.namespace().unwrap_or_default());
    let found =
        jobs.list(&ListParams::default().labels(&format!("{UID_LABEL}={}", uid(dataset)))).await?.items;
    for job in &found {
        // One that ended long ago with no revision to show runs again.
        let conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let mut endings = conditions.filter(|condition| matches!(&*condition.type_, "Complete" | "Failed"));
        let ended_s = endings.find_map(|ended| Some(ended.last_transition_time.as_ref()?.0.as_second()));
        if job.uid() != current || ended_s.is_some_and(|at| at + GRACE_S < unix_seconds() as i64) {
            api::delete(&jobs, job).await?;
        }
    }
    Ok(!found.is_empty())
}

/// For a Dataset that has no import to do, or none yet. A Job that is still tidying up may finish first.
pub async fn end(dataset: &Dataset, context: &Context, state: &DatasetState) -> Result<()> {
    let is_settled = state.imported.as_ref().is_none_or(|(_, at_s)| at_s + 5 < unix_seconds());
    if is_settled && delete_others(dataset, context, None).await? {
        context.kubernetes.apply_as(&uid(dataset), &objects::token(dataset, None)).await?;
    }
    Ok(())
}

/// Keeps the Job running, and returns what is wrong with its pods, if anything.
pub async fn keep(
    dataset: &Dataset,
    context: &Context,
    cluster: &StorageCluster,
    keys: &Keys,
    volume: VolumeId,
    run: &str,
) -> Result<Option<String>> {
    ensure!(
        import_spec(dataset).len() <= MAX_SPEC_BYTES,
        "spec.source, spec.include and spec.exclude take over 256 KiB: split the files among several Datasets"
    );
    let kubernetes = &context.kubernetes;
    let token = keys.cluster_key.issue(Permissions::Volume {
        volume,
        expires_unix_s: (unix_seconds() / TOKEN_PERIOD_S + 2) * TOKEN_PERIOD_S,
    });
    kubernetes.apply_as(&uid(dataset), &objects::token(dataset, Some((&token, &keys.ca_pem)))).await?;
    let seed = Names::of(cluster, &context.settings.namespace).seed();
    let current = kubernetes.ensure(job(dataset, &context.settings, &seed, volume, run)).await?;
    delete_others(dataset, context, current.uid()).await?;

    let ours = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", current.name_any()));
    let pods = Api::<Pod>::namespaced(kubernetes.client.clone(), &dataset.namespace().unwrap_or_default())
        .list(&ours)
        .await?
        .items;
    let is_late =
        current.creation_timestamp().is_some_and(|made| made.0.as_second() + GRACE_S < unix_seconds() as i64);
    let (field, _, account) = dataset.spec.source.access();
    if pods.is_empty() && is_late {
        let suspect =
            account.map(|_| format!("spec.source.{field}.serviceAccountName, and ")).unwrap_or_default();
        return Ok(Some(format!(
            "the Job {} cannot make pods: check {suspect}its events",
            current.name_any()
        )));
    }
    let advice = if field == "pvc" { "; check spec.source.pvc.claimName" } else { "" };
    let stuck = |pod: &Pod| {
        let is_old = pod.creation_timestamp()?.0.as_second() + START_S < unix_seconds() as i64;
        (is_old && pod.status.as_ref()?.phase.as_deref() == Some("Pending"))
            .then(|| format!("pod {} does not start: see its events", pod.name_any()))
    };
    Ok(pods
        .iter()
        .find_map(|pod| pods::trouble(pod).or_else(|| stuck(pod)))
        .map(|trouble| format!("{trouble}{advice}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dataset(extra: Value) -> Dataset {
        let mut spec = json!({"source": {"s3": {"url": "s3://b/c"}}});
        spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Dataset::new("d", serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn a_signed_url_reaches_the_import_only_through_the_secret() {
        let dataset =
            dataset(json!({"source": {"http": {"files": [{"url": "https://host/f?signature=s3cret"}]}}}));
        let settings = Settings::default();
        let job =
            job(&dataset, &settings, "seed", VolumeId(1), &new_run(&dataset, &DatasetState::default(), 0));
        assert!(!job.to_string().contains("s3cret"));

        let keys = Keys::generate(&[]).unwrap();
        let secret = objects::token(&dataset, Some((&keys.cluster_key.issue(Permissions::Cluster), "")));
        let mounted = &job["spec"]["template"]["spec"]["volumes"][0]["secret"]["items"][2];
        let spec: k8s_openapi::ByteString =
            serde_json::from_value(secret["data"][mounted["key"].as_str().unwrap()].clone()).unwrap();
        assert!(mounted["path"] == "spec.json" && String::from_utf8(spec.0).unwrap().contains("s3cret"));
        assert!(!secret["metadata"].to_string().contains("s3cret"));
    }

    #[test]
    fn an_import_is_due_when_its_input_changes_or_its_time_comes() {
        let first = due(&dataset(json!({})), &DatasetState::default(), 0).unwrap().unwrap();
        // Pools store this. If it changed, an upgrade would refresh every Dataset.
        assert_eq!(&first[..16], "86cdadb4bed28c75");
        let done = DatasetState { imported: Some((first.clone(), 100)), ..DatasetState::default() };
        let is_due = |extra: Value, state: &DatasetState, now_s| {
            due(&dataset(extra), state, now_s).unwrap().is_some_and(|run| run != first)
        };
        assert!(!is_due(
            json!({"warm": {}, "priority": 1, "import": {"parallelism": 3}, "revision": "abcdef"}),
            &done,
            9999
        ));
        assert!(
            is_due(json!({"include": ["a"]}), &done, 100)
                && is_due(json!({"refresh": {"request": "now"}}), &done, 100)
        );
        let hourly = json!({"refresh": {"interval": "1h"}});
        assert_eq!([3699, 3700].map(|now_s| is_due(hourly.clone(), &done, now_s)), [false, true]);
        let running = |run: &str| DatasetState { requested: Some(run.into()), ..done.clone() };
        assert!(
            !is_due(hourly, &running(&first), 9999)
                && is_due(json!({}), &running("of a spec that was taken back"), 100)
        );
    }
}
