//! What the operator makes of mistaken Datasets, and how its pods stop.

use millrace_e2e::{
    cluster::{Namespace, claim, dataset, expect_condition, get, pod},
    shell::eventually,
};
use serde_json::json;

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_failing_dataset_names_its_field_and_recovers_when_corrected() {
    let here = Namespace::new("failing");
    let source = |url: &str| json!({"source": {"s3": {"url": url, "endpoint": "http://10.200.0.1:9000", "secretName": "keys"}}, "include": ["etc/*.py"]});
    here.apply(&dataset("d", source("s3://absent/")));
    expect_condition("-n failing mds/d", "spec.source.s3.secretName must name a Secret");
    here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
    expect_condition("-n failing mds/d", "check the bucket in spec.source.s3.url");
    // It has the same reason as the failure before, whose message a repeated event would keep.
    here.expect_event("d", "check the bucket in spec.source.s3.url");
    assert_eq!(
        [&here.get("mds/d")["status"]["phase"], &here.get("pvc/d")["status"]["phase"]],
        ["Failed", "Pending"]
    );

    here.apply(&dataset("d", source("s3://training/corpus")));
    here.start(&pod("reader", 3, "d"));
    assert!(here.exec("reader", "grep ' /v ' /proc/mounts").contains("ro,nosuid,nodev"));
    here.kubectl("delete mds/d");
    here.apply(&dataset("elsewhere", json!({"cluster": "absent", "source": {"s3": {"url": "s3://b"}}})));
    expect_condition("-n failing mds/elsewhere", "no StorageCluster named absent");
    assert!(
        here.exec("reader", "cat /v/etc/*.py | wc -l").parse::<u32>().unwrap() > 100,
        "a pod keeps a deleted Dataset"
    );

    here.apply(&dataset("signed", json!({"source": {"http": {"files": [{"url": "http://10.200.0.1:9000/training/f?signature=s3cret"}]}}})));
    expect_condition("-n failing mds/signed", "check its url");
    let logs = here.kubectl(&format!(
        "logs --tail=-1 -l millrace.dev/dataset-uid={}",
        here.get("mds/signed")["metadata"]["uid"]
    ));
    let readable =
        format!("{} {} {logs}", here.get("jobs,pods,pvc,events"), here.get("mds/signed")["status"]);
    assert!(readable.contains("signed-import") && !readable.contains("s3cret"), "{readable}");
    // Another owner keeps the Secret from the garbage collector.
    here.apply(&dataset("staying", source("s3://absent/")));
    expect_condition("-n failing mds/staying", "check the bucket");
    let uid = here.get("mds/signed")["metadata"]["uid"].as_str().unwrap().to_owned();
    let has_its_spec = || here.get("secret/millrace-import-tokens")["data"].to_string().contains(&uid);
    assert!(has_its_spec());
    here.kubectl("delete mds/signed");
    eventually("the deleted Dataset's spec has left the Secret", || !has_its_spec());

    here.apply(&claim("taken", "none", "1Gi"));
    here.apply(&dataset("taken", source("s3://training/corpus")));
    expect_condition("-n failing mds/taken", "is not Millrace's");
}

/// `sleep` stands for a daemon in its first moments, when it has no handler for SIGTERM.
#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_pod_that_is_deleted_as_it_starts_does_not_wait_out_its_grace_period() {
    let here = Namespace::new("early-stop");
    for component in ["client", "csi", "etcd", "guard", "operator", "storage"] {
        let pods = get(&format!("-n millrace-system pods -l app.kubernetes.io/component={component}"));
        let mut spec = pods["items"][0]["spec"].clone();
        spec["containers"] = json!([{"name": "main", "image": "busybox:1", "command": ["sleep", "3600"]}]);
        spec["terminationGracePeriodSeconds"] = 3600.into();
        for field in ["volumes", "serviceAccount", "serviceAccountName"] {
            spec[field].take();
        }
        here.apply(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": component}, "spec": spec}),
        );
    }
    here.kubectl("wait --for=condition=Ready --timeout=240s pods --all");
    here.kubectl("delete pods --all --timeout=240s");
}
