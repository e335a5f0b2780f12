//! The objects that tests apply.

use serde_json::{Value, json};

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": size}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// An idle pod with a claim at `/v`.
pub fn pod(name: &str, node: u32, claim: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "nodeSelector": {"kubernetes.io/hostname": format!("node-{node}")}, "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "containers": [{
            "name": "main", "image": "busybox:1", "command": ["sleep", "3600"], "volumeMounts": [{"name": "v", "mountPath": "/v"}],
            "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "2", "memory": "2Gi"}},
        }],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}],
    }})
}

/// An object of one of Millrace's own kinds.
pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "storage.millrace.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A claim that starts with the files of a Snapshot or a Restore.
pub fn claim_from(name: &str, kind: &str, source: &str) -> Value {
    let mut claim = claim(name, "fast", "1Gi");
    claim["spec"]["dataSourceRef"] =
        json!({"apiGroup": "storage.millrace.dev", "kind": kind, "name": source});
    claim
}

pub fn dataset(name: &str, spec: Value) -> Value {
    resource("Dataset", name, spec)
}

pub fn storage_cluster(name: &str, spec: Value) -> Value {
    resource("StorageCluster", name, spec)
}

pub fn storage_class(name: &str, parameters: Value, reclaim: &str, binding: &str) -> Value {
    json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": "csi.millrace.dev",
        "parameters": parameters, "reclaimPolicy": reclaim, "volumeBindingMode": binding,
    })
}

pub fn dataset_reader(name: &str, node: u32) -> Value {
    let mut pod = pod(name, node, "d");
    pod["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    pod
}

pub fn only_node(node: u32) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": format!("node-{node}")}})
}
