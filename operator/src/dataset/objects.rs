//! The Kubernetes objects that a Dataset becomes.

use kube::ResourceExt;
use millrace_core::ids::VolumeId;
use millrace_crds::dataset::{Dataset, DatasetSpec};
use millrace_csi::handle::Handle;
use millrace_transport::{credential::Credential, keys::CA_FILE};
use serde_json::{Value, json};

use super::UID_LABEL;
use crate::{
    Settings,
    api::{digest, owned_by, unprivileged},
};

/// One Secret holds the tokens of all a namespace's imports, each under its own field manager. With a
/// fixed name, the operator needs no right over any other Secret there.
const TOKEN_SECRET: &str = "millrace-import-tokens";
const CREDENTIALS_DIR: &str = "/etc/millrace/import";
const NOBODY: u32 = 65534;
const METRICS_PORT: u16 = 7402;
/// A claim must ask for something, and is made before the size is known.
const REQUEST_BYTES: u64 = 1 << 20;
/// The kubelet restarts a failed import ever more slowly, up to every five minutes.
const IMPORT_ATTEMPTS: u32 = 10_000;

pub fn uid(dataset: &Dataset) -> String {
    dataset.uid().unwrap_or_default()
}

/// What an import depends on, as JSON.
fn import_spec(dataset: &Dataset) -> String {
    // The kubelet would expand `$(NAME)` in an argument.
    json!(DatasetSpec { cluster: None, warm: None, ..dataset.spec.clone() })
        .to_string()
        .replace('$', "\\u0024")
}

/// The name of the Dataset's volume in the pool, and of its PersistentVolume. Until the status fixes it, it
/// follows the source, so an import of a source that has since been corrected is never published.
pub fn volume_name(dataset: &Dataset) -> String {
    let fixed = dataset.status.as_ref().and_then(|status| status.volume.clone());
    fixed.unwrap_or_else(|| format!("dataset-{}-{:.8}", uid(dataset), digest(&import_spec(dataset))))
}

fn metadata(dataset: &Dataset, name: &str) -> Value {
    json!({"name": name, "namespace": dataset.namespace(), "labels": {UID_LABEL: uid(dataset)}, "ownerReferences": owned_by(dataset)})
}

/// The selector keeps it from binding to anything but the Dataset's own volume, which appears at Ready.
pub fn claim(dataset: &Dataset) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata(dataset, &dataset.name_any()),
        "spec": {
            "accessModes": ["ReadOnlyMany"], "storageClassName": "", "selector": {"matchLabels": {UID_LABEL: uid(dataset)}},
            "resources": {"requests": {"storage": REQUEST_BYTES.to_string()}},
        },
    })
}

/// It is retained: the data goes with the Dataset, not with its claim.
pub fn volume(dataset: &Dataset, cluster: &str, claim_uid: &str, bytes: u64) -> Value {
    let handle = Handle { cluster: cluster.into(), name: volume_name(dataset) };
    json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": handle.name, "labels": {UID_LABEL: uid(dataset)}},
        "spec": {
            "accessModes": ["ReadOnlyMany"], "persistentVolumeReclaimPolicy": "Retain",
            "capacity": {"storage": format!("{}Mi", bytes.div_ceil(REQUEST_BYTES).max(1))},
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": dataset.namespace(), "name": dataset.name_any(), "uid": claim_uid},
            "csi": {"driver": millrace_csi::DRIVER_NAME, "volumeHandle": handle.to_string(), "readOnly": true},
        },
    })
}

/// With no credential, the Dataset's entries are removed.
pub fn token(dataset: &Dataset, credential: Option<(&Credential, &str)>) -> Value {
    let mut owners = owned_by(dataset);
    owners[0]["controller"] = false.into();
    let encoded = |text: String| k8s_openapi::ByteString(text.into_bytes());
    let data = credential.map_or(json!({}), |(token, authority)| {
        json!({format!("{}.token", uid(dataset)): encoded(token.to_string()), format!("{}.crt", uid(dataset)): encoded(authority.into())})
    });
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": TOKEN_SECRET, "namespace": dataset.namespace(), "ownerReferences": owners}, "data": data})
}

/// It runs unprivileged in the Dataset's namespace, with that namespace's credentials and no identity.
pub fn job(dataset: &Dataset, settings: &Settings, seed: &str, volume: VolumeId) -> Value {
    let command = [
        "millrace".into(),
        "import".into(),
        format!("--seed={seed}"),
        format!("--volume={volume}"),
        format!("--credentials={CREDENTIALS_DIR}"),
        format!("--metrics-address=0.0.0.0:{METRICS_PORT}"),
        format!("--spec={}", import_spec(dataset)),
    ];
    let secret = dataset.spec.source.s3.as_ref().and_then(|s3| s3.secret_name.as_ref());
    let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
    let from_secret = |name, key: &str| json!({"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": key == keys[2]}}});
    let mut env: Vec<Value> =
        secret.into_iter().flat_map(|name| keys.map(|key| from_secret(name, key))).collect();
    env.push(json!({"name": "RUST_LOG", "value": settings.log_level}));
    let items = json!([{"key": format!("{}.token", uid(dataset)), "path": "token"}, {"key": format!("{}.crt", uid(dataset)), "path": CA_FILE}]);
    let probe = |path| json!({"httpGet": {"path": path, "port": "metrics"}, "timeoutSeconds": 10, "failureThreshold": 6});
    let pod = json!({
        "restartPolicy": "OnFailure", "automountServiceAccountToken": false, "enableServiceLinks": false,
        "containers": [{
            "name": "import", "image": settings.image, "imagePullPolicy": settings.image_pull_policy, "command": command, "env": env,
            "ports": [{"name": "metrics", "containerPort": METRICS_PORT}], "livenessProbe": probe("/healthz"), "readinessProbe": probe("/readyz"),
            "resources": {"requests": {"cpu": "100m", "memory": "512Mi"}}, "securityContext": unprivileged(NOBODY),
            "volumeMounts": [{"name": "credentials", "mountPath": CREDENTIALS_DIR}], "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
        "volumes": [{"name": "credentials", "secret": {"secretName": TOKEN_SECRET, "items": items}}],
    });
    // A Job's pod cannot be changed, so a different pod is a different Job.
    let stem: String = dataset.name_any().replace('.', "-").chars().take(40).collect();
    let name = format!("{stem}-import-{:.8}", digest(&pod.to_string()));
    let template = json!({"metadata": {"labels": {UID_LABEL: uid(dataset)}}, "spec": pod});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata(dataset, &name), "spec": {"backoffLimit": IMPORT_ATTEMPTS, "template": template}})
}
