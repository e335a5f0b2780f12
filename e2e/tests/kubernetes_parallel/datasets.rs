//! Datasets that come from claims, from other namespaces and from private buckets.

use millrace_e2e::{
    cluster::{DIGEST, Namespace, claim, dataset, dataset_reader, only_node, pod, sh, try_sh},
    pool::Process,
    shell::{bash, eventually, repository},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_claim_is_imported_and_shared_only_by_a_grant() {
    let owner = Namespace::new("owner");
    let guest = Namespace::new("guest");
    owner.apply(&claim("nfs", "fast", "1Gi"));
    owner.start(&pod("writer", 1, "nfs"));
    let digest = owner.exec("writer", &format!("mkdir -m 700 /v/data; chown 1234 /v/data; cd /v/data; head -c 20000000 /dev/urandom > f; {DIGEST}"));
    let spec = |user: u32, grants: &[&str]| json!({"source": {"pvc": {"claimName": "nfs", "path": "data", "runAsUser": user}}, "shareWith": grants});
    owner.apply(&dataset("d", spec(1, &[])));
    owner.expect_dataset_condition("waiting for the pod writer to finish");
    owner.kubectl("delete pod/writer");
    owner.expect_dataset_condition("spec.source.pvc.runAsUser");
    owner.apply(&dataset("d", spec(1234, &["someone-else"])));
    owner.wait_for_dataset("Ready");

    guest.apply(&dataset(
        "d",
        json!({"source": {"dataset": {"namespace": "owner", "name": "d"}}, "warm": only_node(2)}),
    ));
    guest.expect_dataset_condition("names no Dataset whose spec.shareWith has this namespace");
    assert!(
        guest.dataset_status()["revision"].is_null() && guest.get("pvc/d")["status"]["phase"] == "Pending"
    );
    owner.apply(&dataset("d", spec(1234, &["guest"])));
    guest.wait_for_dataset("Warm");
    for namespace in [&owner, &guest] {
        namespace.start(&dataset_reader("p", 2));
        assert_eq!(namespace.digest("p"), digest);
    }
    assert_eq!(
        owner.exec("p", "stat -c '%d %i' /v/f"),
        guest.exec("p", "stat -c '%d %i' /v/f"),
        "one cached copy"
    );

    // Pods that run keep it, and no other gets it, even with the reader's own Dataset out of the way.
    guest.kubectl("delete mds/d --cascade=orphan");
    owner.kubectl("delete pod/p mds/d");
    eventually("the claim is closed", || {
        sh("kubectl -n millrace-system logs --tail=-1 -l app.kubernetes.io/component=operator")
            .contains("closed a claim")
    });
    // Later than clocks may differ by, so that this pod is known not to have mounted.
    std::thread::sleep(std::time::Duration::from_secs(7));
    guest.apply(&dataset_reader("late", 2));
    guest.expect_event("late", "no longer shared");
    assert_eq!(guest.digest("p"), digest);
    let cached = format!(
        "cluster on node-2 find /var/lib/millrace/cache/fast -inum {}",
        guest.exec("p", "stat -c %i /v/f")
    );
    assert_ne!(sh(&cached), "");
    guest.kubectl("delete pod/p");
    eventually("the copy is removed", || try_sh(&cached).is_ok_and(|found| found.is_empty()));
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_claim_that_is_applied_with_the_job_that_fills_it_is_imported_whole() {
    let here = Namespace::new("filling");
    let mut filler = pod("fill", 2, "raw");
    let script = "echo > /v/1; echo > /v/2; until [ -e /tmp/go ]; do sleep 1; done; for n in $(seq 3 31); do echo > /v/$n; done";
    filler["spec"]["containers"][0]["command"] = json!(["sh", "-ec", script]);
    filler["spec"]["restartPolicy"] = "Never".into();
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "fill"}, "spec": {"template": {"spec": filler["spec"]}}});
    let items =
        [claim("raw", "fast", "1Gi"), dataset("d", json!({"source": {"pvc": {"claimName": "raw"}}})), job];
    here.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    eventually("two files are written", || here.try_exec("job/fill", "test -e /v/2").is_ok());
    here.expect_dataset_condition("waiting for the Job fill to finish");
    assert!(here.dataset_status()["phase"] == "Pending" && here.dataset_status()["revision"].is_null());
    here.exec("job/fill", "touch /tmp/go");
    here.wait_for_dataset("Ready");
    assert_eq!(
        [&here.dataset_status()["files"], &here.dataset_status()["revisions"][1]],
        [&json!(31), &Value::Null]
    );
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_service_account_is_exchanged_for_a_role_at_a_real_server() {
    let here = Namespace::new("identity");
    let folder = tempfile::tempdir().unwrap();
    let start = format!(
        "exec e2e/testbed/cluster.sh run e2e/testbed/identity.sh 10.200.0.1 {}",
        folder.path().display()
    );
    std::fs::write(folder.path().join("keys"), sh("kubectl get --raw /openid/v1/jwks")).unwrap();
    std::fs::write(
        folder.path().join("discovery"),
        sh("kubectl get --raw /.well-known/openid-configuration"),
    )
    .unwrap();
    let _server = Process(bash(&start).current_dir(repository()).spawn().unwrap());
    eventually("it has a file", || {
        try_sh("cluster run e2e/testbed/s3.sh rclone 10.200.0.1:9100 copy LICENSE s3:private").is_ok()
    });

    // MinIO names the role after the audience.
    let role = sh(
        "printf arn:minio:iam:::role/; printf sts.amazonaws.com | openssl sha1 -binary | basenc --base64url | tr -d =",
    );
    let mut s3 = json!({"url": "s3://private", "endpoint": "http://10.200.0.1:9100"});
    here.apply(&dataset("d", json!({"source": {"s3": s3}})));
    here.expect_dataset_condition("or set spec.source.s3.serviceAccountName");
    s3["serviceAccountName"] = "importer".into();
    s3["roleArn"] = role.into();
    here.apply(&dataset("d", json!({"source": {"s3": s3}})));
    here.expect_dataset_condition("check spec.source.s3.serviceAccountName");
    here.kubectl("create serviceaccount importer");
    here.wait_for_dataset("Ready");
    assert_eq!(here.dataset_status()["files"], 1);
}
