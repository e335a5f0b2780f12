//! Pods that share a volume.

use std::fs;

use millrace_e2e::{
    cluster::{Namespace, claim, pod, sh},
    shared_memory::{COMMITS, commits_kept},
    shell::{bash, eventually, fails_with, must, outcome, repository, timed},
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn pods_of_one_node_share_memory_and_pods_of_two_lose_nothing() {
    let here = Namespace::new("mapped");
    here.apply(&claim("v", "fast", "1Gi"));
    let pods = [("one", 1), ("two", 1), ("far", 2)].map(|(name, node)| {
        // The test bed's nodes have this machine's /usr, and so its Python.
        let mut pod = pod(name, node, "v");
        pod["spec"]["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "usr", "hostPath": {"path": "/usr"}}));
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
        mounts.push(json!({"name": "usr", "mountPath": "/usr", "readOnly": true}));
        here.apply(&pod);
        pod
    });
    for pod in &pods {
        here.start(pod);
    }
    fs::copy(repository().join("e2e/programs/shared_memory.py"), here.mount_of("one", 1, "v").join("run.py"))
        .unwrap();
    let libraries = "/usr/lib/x86_64-linux-gnu";
    let python = format!(
        "{libraries}/ld-linux-x86-64.so.2 --library-path {libraries}:{libraries}/blas:{libraries}/lapack /usr/bin/python3"
    );
    let run = |folder: &str, pods: [&str; 2]| {
        commits_kept(|rank, command| {
            here.exec(pods[rank], &format!("{python} /v/run.py /v/{folder} {command}"))
        })
    };
    assert_eq!(run("together", ["one", "two"]), [2 * COMMITS; 2]);
    assert_eq!(run("apart", ["one", "far"]), [COMMITS; 2]);
    eventually("an event names the cause", || {
        here.kubectl("get events --field-selector reason=SharedMappingConflict")
            .contains("uses it as shared memory")
    });

    here.exec("two", "head -c 9000000 /dev/zero > /v/large");
    let written = |pod: &str| {
        let report: Value = serde_json::from_str(&sh(&format!(
            "kubectl millrace profile -n mapped {pod} --window 3600 -o json"
        )))
        .unwrap();
        report["mounts"][0]["write"]["bytes"].as_u64().unwrap()
    };
    assert!(written("two") >= 9_000_000 && written("one") < 9_000_000);
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn fs_group_shares_a_volume_with_no_chown() {
    let here = Namespace::new("m6");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("root", 1, "v"));
    here.exec("root", "mkdir -m 700 /v/cache && cd /v/cache && seq 3000 | xargs touch");
    let stored = || here.exec("root", "stat -c '%a %g %z' /v/cache/1 /v/cache/3000");
    let before = stored();
    for (name, node, user) in [("one", 2, 1000), ("two", 3, 1001)] {
        let mut pod = pod(name, node, "v");
        pod["spec"]["securityContext"] = json!({"runAsUser": user, "fsGroup": 2000});
        timed("starting a pod", || here.start(&pod));
    }
    for name in ["one", "two", "one"] {
        here.exec(
            name,
            &format!(
                "umask 022; cd /v/cache; mkdir -p sub; touch sub/{name}; echo {name} >> shared; echo x >> 7"
            ),
        );
    }
    assert_eq!(here.exec("two", "cat /v/cache/shared"), "one\ntwo\none");
    let lock = |pod, node, user| {
        let script = format!("setpriv --reuid={user} --regid=2000 --clear-groups flock cache/shared true");
        must(outcome(bash(&script).current_dir(here.mount_of(pod, node, "v"))));
    };
    lock("one", 2, 1000);
    lock("two", 3, 1001);
    assert_eq!(stored(), before, "nothing stored may have been changed");
    let mut stranger = pod("stranger", 2, "v");
    stranger["spec"]["securityContext"] = json!({"runAsUser": 1002});
    here.start(&stranger);
    fails_with(here.try_exec("stranger", "ls /v/cache"), "Permission denied");
}
