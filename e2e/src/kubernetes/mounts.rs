//! Mounts that pods are using, while things happen to the daemons and the node.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
};

use super::*;
use crate::{
    mapping::Mapping,
    shared_memory::{COMMITS, commits_kept},
    shell::{fails_with, random_bytes},
};

cases! { "needs the test cluster: make test-kubernetes";

fn m1_descriptors_outlive_five_kills_of_each_daemon() {
    const PART: usize = 8 << 20;
    let here = Namespace::new("m1");
    let bytes = random_bytes(1, 10 * PART);
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("p", 1, "v"));
    let mount = here.mount_of("p", 1, "v");
    for name in ["read", "mapped"] {
        fs::write(mount.join(name), &bytes).unwrap();
    }
    let reader = File::open(mount.join("read")).unwrap();
    let mut writer = File::create(mount.join("written")).unwrap();
    let mut mapping = Mapping::new(&File::open(mount.join("mapped")).unwrap(), false);
    fs::remove_file(mount.join("mapped")).unwrap();

    for (round, role) in ["csi", "client"].repeat(5).into_iter().enumerate() {
        let range = round * PART..(round + 1) * PART;
        let mut read = vec![0; PART];
        let mut unsynced = File::create(mount.join("unsynced")).unwrap();
        // Requests are in flight when the daemon dies, and each must apply exactly once.
        let stop = std::sync::atomic::AtomicBool::new(false);
        let made = std::thread::scope(|scope| {
            let folders = scope.spawn(|| {
                let going = (0..).take_while(|_| !stop.load(std::sync::atomic::Ordering::Relaxed));
                let pause = |path| {
                    let began = std::time::Instant::now();
                    fs::create_dir(&path).and_then(|()| fs::remove_dir(&path)).map(|()| began.elapsed())
                };
                going.map(|n| pause(mount.join(format!("d{n}")))).collect::<Result<Vec<_>, _>>()
            });
            unsynced.write_all(b"unsynced").unwrap();
            crash(1, role);
            stop.store(true, std::sync::atomic::Ordering::Relaxed);
            folders.join().unwrap()
        });
        println!("measured: M1, the longest pause when {role} is killed: {:.1?}", made.unwrap().iter().max().unwrap());
        match unsynced.sync_all() {
            Ok(()) => assert_eq!(fs::read(mount.join("unsynced")).unwrap(), b"unsynced"),
            Err(error) => assert!(role == "client" && error.raw_os_error() == Some(libc::EIO), "{error}"),
        }
        reader.read_exact_at(&mut read, range.start as u64).unwrap();
        assert!(read == bytes[range.clone()] && mapping.bytes()[range.clone()] == read);
        writer.write_all(&read).and_then(|()| writer.sync_all()).unwrap();
    }
    assert!(fs::read(mount.join("written")).unwrap() == bytes);
    assert_eq!(sh(&format!("cluster on node-1 grep -c {}/mount /proc/mounts", here.bound("v"))), "1");
}

fn m4_the_plugin_registers_again_and_pods_notice_nothing() {
    let here = Namespace::new("m4");
    here.apply(&claim("v", "fast", "1Gi"));
    let mut busy = pod("busy", 2, "v");
    busy["spec"]["containers"][0]["command"] = json!(["sh", "-ec", "while :; do date > /v/f; cat /v/f; sleep 0.1; done"]);
    here.start(&busy);
    let registered = |wanted: bool| eventually("the registration changes", || get("csinode/node-2")["spec"]["drivers"].is_array() == wanted);
    let socket = "/var/lib/kubelet/plugins_registry/csi.millrace.dev-reg.sock";

    signal(2, "csi", "STOP");
    sh(&format!("cluster on node-2 rm {socket} /var/lib/kubelet/plugins/csi.millrace.dev/csi.sock"));
    registered(false);
    signal(2, "csi", "CONT");
    timed("M4, after the sockets were deleted", || registered(true));

    // Without the right to write its CSINode, the kubelet refuses the registration.
    let deny = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"name": "m4"}, "spec": {
        "matchConstraints": {"resourceRules": [{"apiGroups": ["storage.k8s.io"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["csinodes"]}]},
        "validations": [{"expression": "has(oldObject.spec.drivers) && oldObject.spec.drivers != null && !has(object.metadata.labels)"}]}});
    here.apply(&deny);
    here.apply(&json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "m4"},
        "spec": {"policyName": "m4", "validationActions": ["Deny"]}}));
    eventually("the policy is in force", || try_sh("kubectl label --dry-run=server csinode/node-2 probe=1").is_err());
    sh(&format!("cluster on node-2 rm {socket}"));
    let plugin = "$(kubectl -n millrace-system get pod -o name --field-selector spec.nodeName=node-2 -l app.kubernetes.io/component=csi)";
    eventually("a registration fails", || sh(&format!("kubectl -n millrace-system logs {plugin}")).contains("refused the registration"));
    sh("kubectl delete validatingadmissionpolicybinding/m4 validatingadmissionpolicy/m4");
    timed("M4, after a refusal", || registered(true));

    sh("cluster on node-2 sh -c 'pid=$(pgrep -x kubelet); kill -KILL $pid; while kill -0 $pid; do sleep 0.1; done'; cluster start-kubelet 2");
    timed("M4, from the kubelet's restart to a new pod", || here.start(&pod("late", 2, "v")));
    let container = &here.get("pod/busy")["status"]["containerStatuses"][0];
    assert!(container["restartCount"] == 0 && container["state"]["running"].is_object(), "{container}");
    wait_for_health();
}

fn m5_a_checkpoint_saved_during_a_drain_is_whole() {
    let here = Namespace::new("m5");
    here.apply(&claim("v", "fast", "1Gi"));
    let mut trainer = pod("trainer", 3, "v");
    let save = "sleep 20; head -c 30000000 /dev/urandom | tee /v/last | sha256sum > /v/sum; exit";
    trainer["spec"]["containers"][0]["command"] = json!(["sh", "-c", format!("trap '{save}' TERM; touch /v/running; sleep 3600 & wait")]);
    trainer["spec"]["terminationGracePeriodSeconds"] = 120.into();
    here.start(&trainer);
    here.start(&pod("reader", 4, "v"));
    eventually("the trainer runs", || here.try_exec("reader", "ls /v/running").is_ok());
    sh("kubectl drain node-3 --ignore-daemonsets --delete-emptydir-data --force --timeout=240s; kubectl uncordon node-3");
    assert_eq!(here.exec("reader", "sha256sum < /v/last | cmp - /v/sum; wc -c < /v/last"), "30000000");
    wait_for_health();
}

fn m7_a_sub_path_is_all_that_the_pod_sees() {
    let here = Namespace::new("m7");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("whole", 3, "v"));
    here.exec("whole", "mkdir /v/run-1 /v/run-2 && touch /v/run-1/mine /v/run-2/theirs");
    let mut narrow = pod("narrow", 4, "v");
    narrow["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "run-1".into();
    narrow["spec"]["containers"][0]["command"] = json!(["sh", "-c", "until [ -e /tmp/stop ]; do sleep 0.1; done"]);
    here.start(&narrow);
    crash(4, "client");
    assert_eq!(here.exec("narrow", "ls /v"), "mine");
    let _ = here.try_exec("narrow", "touch /tmp/stop");
    eventually("the container has restarted", || {
        let container = &here.get("pod/narrow")["status"]["containerStatuses"][0];
        container["restartCount"] == 1 && container["ready"] == true
    });
    assert_eq!(here.exec("narrow", "ls /v"), "mine");
}

}

mod alongside {
    use super::*;

    cases! { "needs the test cluster: make test-kubernetes";

    fn pods_of_one_node_share_memory_and_pods_of_two_lose_nothing() {
        let here = Namespace::new("mapped");
        here.apply(&claim("v", "fast", "1Gi"));
        let pods = [("one", 1), ("two", 1), ("far", 2)].map(|(name, node)| {
            // The test bed's nodes have this machine's /usr, and so its Python.
            let mut pod = pod(name, node, "v");
            pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "usr", "hostPath": {"path": "/usr"}}));
            let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
            mounts.push(json!({"name": "usr", "mountPath": "/usr", "readOnly": true}));
            here.apply(&pod);
            pod
        });
        pods.iter().for_each(|pod| here.start(pod));
        fs::copy(repository().join("e2e/programs/shared_memory.py"), here.mount_of("one", 1, "v").join("run.py")).unwrap();
        let libraries = "/usr/lib/x86_64-linux-gnu";
        let python = format!("{libraries}/ld-linux-x86-64.so.2 --library-path {libraries}:{libraries}/blas:{libraries}/lapack /usr/bin/python3");
        let run = |folder: &str, pods: [&str; 2]| {
            commits_kept(|rank, command| here.exec(pods[rank], &format!("{python} /v/run.py /v/{folder} {command}")))
        };
        assert_eq!(run("together", ["one", "two"]), [2 * COMMITS; 2]);
        assert_eq!(run("apart", ["one", "far"]), [COMMITS; 2]);
        eventually("an event names the cause", || {
            here.kubectl("get events --field-selector reason=SharedMappingConflict").contains("uses it as shared memory")
        });

        here.exec("two", "head -c 9000000 /dev/zero > /v/large");
        let written = |pod: &str| {
            let report: Value = serde_json::from_str(&sh(&format!("kubectl millrace profile -n mapped {pod} -o json"))).unwrap();
            report["mounts"][0]["write"]["bytes"].as_u64().unwrap()
        };
        assert!(written("two") >= 9_000_000 && written("one") < 9_000_000);
    }

    fn m6_fs_group_shares_a_volume_with_no_chown() {
        let here = Namespace::new("m6");
        here.apply(&claim("v", "fast", "1Gi"));
        here.start(&pod("root", 1, "v"));
        here.exec("root", "mkdir -m 700 /v/cache && cd /v/cache && seq 3000 | xargs touch");
        let stored = || here.exec("root", "stat -c '%a %g %z' /v/cache/1 /v/cache/3000");
        let before = stored();
        for (name, node, user) in [("one", 2, 1000), ("two", 3, 1001)] {
            let mut pod = pod(name, node, "v");
            pod["spec"]["securityContext"] = json!({"runAsUser": user, "fsGroup": 2000});
            timed("M6, starting a pod", || here.start(&pod));
        }
        for name in ["one", "two", "one"] {
            here.exec(name, &format!("umask 022; cd /v/cache; mkdir -p sub; touch sub/{name}; echo {name} >> shared; echo x >> 7"));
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

    }
}
