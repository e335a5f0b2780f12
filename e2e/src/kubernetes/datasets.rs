//! Datasets, from the source to the pod.

use super::*;
use crate::shell::fails_with;

pub const S3_ADDRESS: &str = "10.200.0.1:9000";
const DIGEST: &str = "find . -type f | LC_ALL=C sort | xargs sha256sum | sha256sum";

/// A bucket of the test's own, which mirrors a folder, and a namespace that can read it.
pub struct Bucket {
    pub here: Namespace,
    folder: tempfile::TempDir,
}

impl Bucket {
    pub fn new(namespace: &'static str) -> Self {
        let here = Namespace::new(namespace);
        here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
        Self { here, folder: tempfile::tempdir().unwrap() }
    }

    /// Runs a script in the folder, and returns the digest of what the bucket then holds.
    pub fn edit(&self, script: &str) -> String {
        let folder = self.folder.path().display();
        let name = self.here.0;
        sh(&format!(
            "(cd {folder} && {script}); cluster run e2e/testbed/s3.sh rclone {S3_ADDRESS} sync --checksum {folder} s3:{name}; cd {folder}; {DIGEST}"
        ))
    }

    /// Applies the Dataset `d`, with these fields besides its source.
    pub fn apply(&self, mut spec: Value) {
        spec["source"] = json!({"s3": {"url": format!("s3://{}", self.here.0), "endpoint": format!("http://{S3_ADDRESS}"), "secretName": "keys"}});
        self.here.apply(&dataset("d", spec));
    }
}

impl Namespace {
    fn wait_for(&self, condition: &str) {
        self.kubectl(&format!("wait --for=condition={condition} --timeout=240s mds/d"));
    }

    fn status(&self) -> Value {
        self.get("mds/d")["status"].take()
    }

    fn expect(&self, text: &str) {
        expect_condition(&format!("-n {} mds/d", self.0), text);
    }

    pub fn digest(&self, pod: &str) -> String {
        self.exec(pod, &format!("cd /v; {DIGEST}"))
    }

    fn file_system(&self, pod: &str) -> String {
        self.exec(pod, "awk '$2 == \"/v\" { print $3 }' /proc/mounts")
    }

    fn warm_nodes(&self) -> String {
        sh(&format!(
            "kubectl get nodes -l {}=true -o jsonpath='{{.items[*].metadata.name}}'",
            self.status()["nodeLabel"].as_str().unwrap()
        ))
    }
}

fn reader(name: &str, node: u32) -> Value {
    let mut pod = pod(name, node, "d");
    pod["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    pod
}

fn on(node: u32) -> Value {
    json!({"nodeSelector": {"kubernetes.io/hostname": format!("node-{node}")}})
}

cases! { "needs the test cluster: make test-kubernetes";
    fn d1_a_dataset_outlives_its_source_its_pool_and_its_cache() {
        let bucket = Bucket::new("d1-test");
        let digest = bucket.edit("mkdir -p sub && head -c 80000000 /dev/urandom > large && head -c 3000000 /dev/urandom | split -b 10000 - sub/");
        bucket.apply(json!({"warm": on(2), "import": {"parallelism": 2}}));
        let here = &bucket.here;
        here.wait_for("Ready");
        sh(&format!("cluster run e2e/testbed/s3.sh rclone {S3_ADDRESS} purge s3:d1-test"));

        // A node that is not warm mounts at once, outlives its daemon, and becomes warm by use.
        here.start(&pod("cold", 3, "d"));
        assert_eq!(here.file_system("cold"), "fuse.millrace");
        fails_with(here.try_exec("cold", "touch /v/new"), "Read-only");
        let listing = "cd /v; find . -type f | sort | xargs stat -c '%n %s %a %Y'";
        let through_fuse = here.exec("cold", listing);
        crash(3, "client");
        assert_eq!(here.digest("cold"), digest);
        here.wait_for("Warm");
        eventually("both nodes are labelled", || here.warm_nodes() == "node-2 node-3");

        let mut seeker = reader("warm", 2);
        seeker["spec"]["nodeSelector"]["warm.millrace.dev/d1-test.d"] = "true".into();
        here.start(&seeker);
        here.start(&pod("careless", 3, "d"));
        assert!(["ext4", "xfs"].contains(&&*here.file_system("warm")) && here.file_system("careless") == "overlay");
        fails_with(here.try_exec("careless", "echo >> /v/large"), "Read-only");
        assert_eq!([here.exec("warm", listing), here.exec("careless", listing)], [through_fuse.clone(), through_fuse]);
        let mount = here.mount_of("warm", 2, "d");
        sh("cluster cut-node 2");
        let cut_off = outcome(bash(DIGEST).current_dir(mount));
        sh("cluster heal-node 2");
        assert_eq!(must(cut_off), digest);

        // The limit keeps it from being warm again before anyone has looked.
        here.kubectl("delete pod/warm");
        let mut slow = on(2);
        slow["bandwidth"] = "1Ki".into();
        bucket.apply(json!({"warm": slow}));
        here.wait_for("Warm");
        sh("cluster on node-2 sh -c 'rm -rf /var/lib/millrace/cache/fast/v1 || true'");
        timed("D1, from the wipe to not Warm", || here.wait_for("Warm=false"));
        eventually("the label is gone", || here.warm_nodes() == "node-3");
        bucket.apply(json!({"warm": on(2)}));
        here.start(&seeker);
        assert_eq!(here.digest("warm"), digest);
        eventually("the import's Job is gone", || here.get("jobs")["items"] == json!([]));
        wait_for_health();
    }

    fn d2_pods_keep_their_revision_through_a_refresh_and_it_can_be_rolled_back() {
        let bucket = Bucket::new("d2-test");
        let here = &bucket.here;
        let old_digest = bucket.edit("head -c 9000000 /dev/urandom > same; echo 1 > rewritten; echo > removed");
        bucket.apply(json!({"warm": on(1)}));
        here.wait_for("Warm");
        here.start(&reader("first", 1));
        let old = here.status()["revision"].clone();
        let staged = || client_metric(1, "millrace_dataset_staged_bytes_total");
        let before = staged();

        let new_digest = bucket.edit("echo 2 > rewritten; rm removed; echo > added");
        bucket.apply(json!({"warm": on(1), "refresh": {"request": "now"}}));
        here.expect("first still does");
        here.start(&reader("second", 4));
        assert_eq!([here.digest("first"), here.digest("second")], [old_digest.clone(), old_digest.clone()]);
        here.kubectl("delete pods first second");
        here.wait_for("UpToDate");
        here.wait_for("Warm");
        let after = staged();
        assert!(before > 0 && (1..100).contains(&(after - before)), "only what changed is staged: {before} bytes, then {after}");
        here.start(&reader("third", 1));
        assert_eq!(here.digest("third"), new_digest);
        here.kubectl("delete pod/third");

        bucket.edit("echo 3 > rewritten");
        bucket.apply(json!({"revision": old, "revisionHistoryLimit": 0, "refresh": {"request": "now", "interval": "10s"}}));
        let second = here.status()["revisions"][0].clone();
        eventually("only the pinned and the newest are kept", || {
            let status = here.status();
            status["revision"] == old && status["revisions"].as_array().is_some_and(|kept| kept.len() == 2 && !kept.contains(&second))
        });
        here.start(&reader("fourth", 2));
        assert_eq!(here.digest("fourth"), old_digest);
        bucket.apply(json!({"revision": "abcdef"}));
        here.expect("spec.revision is none of status.revisions");

        // Only its claim keeps that revision, which goes to the trash with the Dataset all the same.
        here.kubectl("delete pod/fourth mds/d");
        eventually("it comes back from the trash", || try_sh("kubectl millrace volume undelete d2-test/d").is_ok());
        bucket.apply(json!({"revision": old, "revisionHistoryLimit": 0}));
        here.start(&reader("fifth", 2));
        assert_eq!(here.digest("fifth"), old_digest);
    }

    fn d4_a_new_node_is_untainted_and_its_small_cache_gives_way_to_the_disk() {
        let bucket = Bucket::new("d4-test");
        let here = &bucket.here;
        let digest = bucket.edit("head -c 60M /dev/urandom | split -b 1M");
        let clients = |clients: Value| sh(&format!("kubectl patch msc/fast --type merge -p '{}'", json!({"spec": {"clients": clients}})));
        sh("kubectl taint node node-4 millrace.dev/not-ready:NoSchedule; cluster on node-4 sh -c 'mkdir -p /small && mount -t tmpfs -o size=40M small /small'");
        eventually("a node that can mount loses it", || get("node/node-4")["spec"]["taints"].is_null());
        clients(json!({"nodeSelector": {"joined": "yes"}, "cache": {"directory": "/small", "size": "20Mi"}}));
        eventually("no client runs", || get("-n millrace-system pods -l app.kubernetes.io/component=client")["items"] == json!([]));
        sh("kubectl taint node node-4 millrace.dev/not-ready:NoSchedule");
        bucket.apply(json!({"warm": {"pinned": true}}));
        here.expect("no client node matches");
        here.apply(&reader("p", 4));
        assert!(get("node/node-4")["spec"]["taints"].is_array());

        sh("kubectl label node node-4 joined=yes");
        here.expect("41Mi does not fit on node-4");
        here.start(&reader("p", 4));
        let used_mib = || sh("cluster on node-4 du -sm /small/fast | cut -f1").parse::<u32>().unwrap();
        assert_eq!((here.digest("p"), used_mib()), (digest.clone(), 20));

        here.kubectl("delete pod/p");
        bucket.apply(json!({}));
        sh("cluster on node-4 sh -c 'cat /dev/zero > /small/other || true'");
        eventually("the cache has shrunk", || used_mib() < 17);
        sh("cluster on node-4 sh -c 'cat /dev/zero >> /small/other || true'");
        here.start(&reader("p", 4));
        assert_eq!(here.digest("p"), digest);

        here.kubectl("delete pod/p");
        // The kubelet's defaults evict pods at 15% of the space and at 5% of the inodes.
        let free_percent = |columns: &str| sh(&format!("cluster on node-4 stat -f -c '{columns}' /small | awk '{{ print int(100 * $1 / $2) }}'")).parse::<u32>().unwrap();
        sh("cluster on node-4 truncate -s 20M /small/other");
        bucket.apply(json!({"warm": {}}));
        eventually("the cache takes the room", || used_mib() > 9);
        here.expect("does not fit on node-4");
        assert!(free_percent("%a %b") > 15);
        sh("cluster on node-4 sh -c 'mount -o remount,nr_inodes=100 /small; for n in $(seq 100); do touch /small/$n 2>/dev/null || break; done'");
        eventually("the cache gives inodes back", || free_percent("%d %c") > 5);
        clients(json!({"nodeSelector": null, "cache": null}));
        eventually("every client runs", || get("-n millrace-system daemonset/millrace-fast-client")["status"]["desiredNumberScheduled"] == 4);
        wait_for_health();
    }
}

mod alongside {
    use super::*;

    cases! { "needs the test cluster: make test-kubernetes";

    fn a_claim_is_imported_and_shared_only_by_a_grant() {
        let owner = Namespace::new("owner");
        let guest = Namespace::new("guest");
        owner.apply(&claim("nfs", "fast", "1Gi"));
        owner.start(&pod("writer", 1, "nfs"));
        let digest = owner.exec("writer", &format!("mkdir -m 700 /v/data; chown 1234 /v/data; cd /v/data; head -c 20000000 /dev/urandom > f; {DIGEST}"));
        let spec = |user: u32, grants: &[&str]| json!({"source": {"pvc": {"claimName": "nfs", "path": "data", "runAsUser": user}}, "shareWith": grants});
        owner.apply(&dataset("d", spec(1, &[])));
        owner.expect("waiting for the pod writer to finish");
        owner.kubectl("delete pod/writer");
        owner.expect("spec.source.pvc.runAsUser");
        owner.apply(&dataset("d", spec(1234, &["someone-else"])));
        owner.wait_for("Ready");

        guest.apply(&dataset("d", json!({"source": {"dataset": {"namespace": "owner", "name": "d"}}, "warm": on(2)})));
        guest.expect("names no Dataset whose spec.shareWith has this namespace");
        assert!(guest.status()["revision"].is_null() && guest.get("pvc/d")["status"]["phase"] == "Pending");
        owner.apply(&dataset("d", spec(1234, &["guest"])));
        guest.wait_for("Warm");
        for namespace in [&owner, &guest] {
            namespace.start(&reader("p", 2));
            assert_eq!(namespace.digest("p"), digest);
        }
        assert_eq!(owner.exec("p", "stat -c '%d %i' /v/f"), guest.exec("p", "stat -c '%d %i' /v/f"), "one cached copy");

        // Pods that run keep it, and no other gets it, even with the reader's own Dataset out of the way.
        guest.kubectl("delete mds/d --cascade=orphan");
        owner.kubectl("delete pod/p mds/d");
        eventually("the claim is closed", || sh("kubectl -n millrace-system logs --tail=-1 -l app.kubernetes.io/component=operator").contains("closed a claim"));
        // Later than clocks may differ by, so that this pod is known not to have mounted.
        std::thread::sleep(std::time::Duration::from_secs(7));
        guest.apply(&reader("late", 2));
        guest.expect_event("late", "no longer shared");
        assert_eq!(guest.digest("p"), digest);
        let cached = format!("cluster on node-2 find /var/lib/millrace/cache/fast -inum {}", guest.exec("p", "stat -c %i /v/f"));
        assert_ne!(sh(&cached), "");
        guest.kubectl("delete pod/p");
        eventually("the copy is removed", || try_sh(&cached).is_ok_and(|found| found.is_empty()));
    }

    fn a_claim_that_is_applied_with_the_job_that_fills_it_is_imported_whole() {
        let here = Namespace::new("filling");
        let mut filler = pod("fill", 2, "raw");
        let script = "echo > /v/1; echo > /v/2; until [ -e /tmp/go ]; do sleep 1; done; for n in $(seq 3 31); do echo > /v/$n; done";
        filler["spec"]["containers"][0]["command"] = json!(["sh", "-ec", script]);
        filler["spec"]["restartPolicy"] = "Never".into();
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "fill"}, "spec": {"template": {"spec": filler["spec"]}}});
        let items = [claim("raw", "fast", "1Gi"), dataset("d", json!({"source": {"pvc": {"claimName": "raw"}}})), job];
        here.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        eventually("two files are written", || here.try_exec("job/fill", "test -e /v/2").is_ok());
        here.expect("waiting for the Job fill to finish");
        assert!(here.status()["phase"] == "Pending" && here.status()["revision"].is_null());
        here.exec("job/fill", "touch /tmp/go");
        here.wait_for("Ready");
        assert_eq!([&here.status()["files"], &here.status()["revisions"][1]], [&json!(31), &Value::Null]);
    }

    fn a_service_account_is_exchanged_for_a_role_at_a_real_server() {
        let here = Namespace::new("identity");
        let folder = tempfile::tempdir().unwrap();
        let start = format!("exec e2e/testbed/cluster.sh run e2e/testbed/identity.sh 10.200.0.1 {}", folder.path().display());
        std::fs::write(folder.path().join("keys"), sh("kubectl get --raw /openid/v1/jwks")).unwrap();
        std::fs::write(folder.path().join("discovery"), sh("kubectl get --raw /.well-known/openid-configuration")).unwrap();
        let _server = crate::pool::Process(bash(&start).current_dir(repository()).spawn().unwrap());
        eventually("it has a file", || try_sh("cluster run e2e/testbed/s3.sh rclone 10.200.0.1:9100 copy LICENSE s3:private").is_ok());

        // MinIO names the role after the audience.
        let role = sh("printf arn:minio:iam:::role/; printf sts.amazonaws.com | openssl sha1 -binary | basenc --base64url | tr -d =");
        let mut s3 = json!({"url": "s3://private", "endpoint": "http://10.200.0.1:9100"});
        here.apply(&dataset("d", json!({"source": {"s3": s3}})));
        here.expect("or set spec.source.s3.serviceAccountName");
        s3["serviceAccountName"] = "importer".into();
        s3["roleArn"] = role.into();
        here.apply(&dataset("d", json!({"source": {"s3": s3}})));
        here.expect("check spec.source.s3.serviceAccountName");
        here.kubectl("create serviceaccount importer");
        here.wait_for("Ready");
        assert_eq!(here.status()["files"], 1);
    }

    }
}
