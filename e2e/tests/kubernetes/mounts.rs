//! Mounts that pods are using, while things happen to the daemons and the node.

use millrace_e2e::{
    cluster::{Namespace, claim, crash, get, pod, sh, signal, try_sh, wait_for_health},
    shell::{eventually, timed},
};
use serde_json::json;

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn pods_notice_nothing_while_the_plugin_registers_again() {
    let here = Namespace::new("m4");
    here.apply(&claim("v", "fast", "1Gi"));
    let mut busy = pod("busy", 2, "v");
    busy["spec"]["containers"][0]["command"] =
        json!(["sh", "-ec", "while :; do date > /v/f; cat /v/f; sleep 0.1; done"]);
    here.start(&busy);
    let registered = |wanted: bool| {
        eventually("the registration changes", || {
            get("csinode/node-2")["spec"]["drivers"].is_array() == wanted
        })
    };
    let socket = "/var/lib/kubelet/plugins_registry/csi.millrace.dev-reg.sock";

    signal(2, "csi", "STOP");
    sh(&format!("cluster on node-2 rm {socket} /var/lib/kubelet/plugins/csi.millrace.dev/csi.sock"));
    registered(false);
    signal(2, "csi", "CONT");
    timed("after the sockets were deleted", || registered(true));

    // Without the right to write its CSINode, the kubelet refuses the registration.
    let deny = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"name": "m4"}, "spec": {
        "matchConstraints": {"resourceRules": [{"apiGroups": ["storage.k8s.io"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["csinodes"]}]},
        "validations": [{"expression": "has(oldObject.spec.drivers) && oldObject.spec.drivers != null && !has(object.metadata.labels)"}]}});
    here.apply(&deny);
    here.apply(&json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "m4"},
        "spec": {"policyName": "m4", "validationActions": ["Deny"]}}));
    eventually("the policy is in force", || {
        try_sh("kubectl label --dry-run=server csinode/node-2 probe=1").is_err()
    });
    sh(&format!("cluster on node-2 rm {socket}"));
    let plugin = "$(kubectl -n millrace-system get pod -o name --field-selector spec.nodeName=node-2 -l app.kubernetes.io/component=csi)";
    eventually("a registration fails", || {
        sh(&format!("kubectl -n millrace-system logs {plugin}")).contains("refused the registration")
    });
    sh("kubectl delete validatingadmissionpolicybinding/m4 validatingadmissionpolicy/m4");
    timed("after a refusal", || registered(true));

    sh(
        "cluster on node-2 sh -c 'pid=$(pgrep -x kubelet); kill -KILL $pid; while kill -0 $pid; do sleep 0.1; done'; cluster start-kubelet 2",
    );
    timed("from the kubelet's restart to a new pod", || here.start(&pod("late", 2, "v")));
    let container = &here.get("pod/busy")["status"]["containerStatuses"][0];
    assert!(container["restartCount"] == 0 && container["state"]["running"].is_object(), "{container}");
    wait_for_health();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn saving_a_checkpoint_during_a_drain_leaves_it_whole() {
    let here = Namespace::new("m5");
    here.apply(&claim("v", "fast", "1Gi"));
    let mut trainer = pod("trainer", 3, "v");
    let save = "sleep 20; head -c 30000000 /dev/urandom | tee /v/last | sha256sum > /v/sum; exit";
    trainer["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", format!("trap '{save}' TERM; touch /v/running; sleep 3600 & wait")]);
    trainer["spec"]["terminationGracePeriodSeconds"] = 120.into();
    here.start(&trainer);
    here.start(&pod("reader", 4, "v"));
    eventually("the trainer runs", || here.try_exec("reader", "ls /v/running").is_ok());
    sh(
        "kubectl drain node-3 --ignore-daemonsets --delete-emptydir-data --force --timeout=240s; kubectl uncordon node-3",
    );
    assert_eq!(here.exec("reader", "sha256sum < /v/last | cmp - /v/sum; wc -c < /v/last"), "30000000");
    wait_for_health();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn the_pod_sees_only_its_sub_path() {
    let here = Namespace::new("m7");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("whole", 3, "v"));
    here.exec("whole", "mkdir /v/run-1 /v/run-2 && touch /v/run-1/mine /v/run-2/theirs");
    let mut narrow = pod("narrow", 4, "v");
    narrow["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "run-1".into();
    narrow["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "until [ -e /tmp/stop ]; do sleep 0.1; done"]);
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
