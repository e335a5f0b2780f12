//! The objects of made-up Datasets.

use k8s_openapi::ByteString;
use millrace_core::ids::VolumeId;
use millrace_crds::dataset::Dataset;
use millrace_protocol::dataset::DatasetState;
use millrace_transport::{credential::Permissions, keys::Keys};
use serde_json::{Value, json};

use super::*;
use crate::{dataset::runs::new_run, kube::limits::Limits, settings::Settings};

fn dataset(source: Value) -> Dataset {
    let mut dataset = Dataset::new("d", serde_json::from_value(json!({"source": source})).unwrap());
    dataset.metadata.namespace = Some("team".into());
    dataset.metadata.uid = Some("uid".into());
    dataset
}

#[test]
fn a_signed_url_reaches_the_import_only_through_the_secret() {
    let dataset = dataset(json!({"http": {"files": [{"url": "https://host/f?signature=s3cret"}]}}));
    let run = new_run(&dataset, &DatasetState::default(), 0);
    let job = json!(job(&dataset, &Settings::default(), &Limits::new(), "seed", VolumeId(1), &run));
    assert!(!job.to_string().contains("s3cret"));

    let keys = Keys::generate(&[]).unwrap();
    let secret = json!(token_secret(&dataset, &keys.cluster_key.issue(Permissions::Cluster), ""));
    let mounted = &job["spec"]["template"]["spec"]["volumes"][0]["secret"]["items"][2];
    let spec: ByteString =
        serde_json::from_value(secret["data"][mounted["key"].as_str().unwrap()].clone()).unwrap();
    assert!(mounted["path"] == "spec.json" && String::from_utf8(spec.0).unwrap().contains("s3cret"));
    assert!(!secret["metadata"].to_string().contains("s3cret"));
}

/// A change here restarts the imports that are running during an upgrade, even if the image stays the same.
#[test]
fn jobs_keep_their_names() {
    let sources = [
        json!({"s3": {"url": "s3://b", "secretName": "keys"}}),
        json!({"s3": {"url": "s3://b", "roleArn": "role", "serviceAccountName": "reader"}}),
        json!({"pvc": {"claimName": "raw", "runAsUser": 7, "runAsGroup": 8}}),
    ];
    let name = |source| {
        job(&dataset(source), &Settings::default(), &Limits::new(), "seed", VolumeId(1), "run")
            .metadata
            .name
            .unwrap()
    };
    assert_eq!(sources.map(name), ["d-import-003521ce", "d-import-332a6c35", "d-import-2ef066cc"]);
}

#[test]
fn a_dataset_adds_to_what_the_chart_gives_its_pods_and_cannot_replace_the_operators_labels() {
    let mut dataset = dataset(json!({"s3": {"url": "s3://b"}}));
    let import = json!({
        "labels": {"kueue.x-k8s.io/queue-name": "own", "millrace.dev/dataset-uid": "another"},
        "tolerations": [{"key": "own"}],
        "env": [{"name": "HTTPS_PROXY", "value": "http://own"}],
        "resources": {"requests": {"cpu": "3", "memory": "1Gi"}},
    });
    dataset.spec.import = serde_json::from_value(import).unwrap();
    let zones = [["a"], ["b"]]
        .map(|zone| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": zone}]}));
    let chart = json!({
        "architectures": ["arm64"],
        "proxy": {"HTTPS_PROXY": "http://chart", "NO_PROXY": ".svc"},
        "components": {"import": {
            "podLabels": {"kueue.x-k8s.io/queue-name": "chart"},
            "tolerations": [{"key": "chart"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": zones}}},
        }},
    });
    let settings = Settings { pods: serde_json::from_value(chart).unwrap(), ..Settings::default() };
    let demanded = serde_json::from_value(json!({"cpu": "1", "memory": "2Gi"})).unwrap();
    let job = json!(job(&dataset, &settings, &demanded, "seed", VolumeId(1), "run"));

    for labels in [&job["metadata"]["labels"], &job["spec"]["template"]["metadata"]["labels"]] {
        assert!(labels["kueue.x-k8s.io/queue-name"] == "own" && labels["millrace.dev/dataset-uid"] == "uid");
    }
    let pod = &job["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(pod["tolerations"], json!([{"key": "chart"}, {"key": "own"}]));
    assert!(container["env"][1]["value"] == "http://own" && container["env"][2]["value"] == ".svc");
    assert_eq!(container["resources"]["limits"], json!({"cpu": "3", "memory": "2Gi"}));
    assert!(container["securityContext"]["runAsUser"].is_null());
    assert_eq!(pod["affinity"].to_string().matches(r#"["arm64"]"#).count(), 2, "each term needs it");
}

#[test]
fn a_claim_has_an_empty_class_and_an_emptied_secret_has_empty_data() {
    let dataset = dataset(json!({"s3": {"url": "s3://b"}}));
    assert_eq!(json!(claim(&dataset))["spec"]["storageClassName"], "");
    assert_eq!(json!(emptied_token_secret(&dataset))["data"], json!({}));
}
