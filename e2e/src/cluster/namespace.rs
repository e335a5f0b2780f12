//! A test's own namespace, and the pods and claims in it.

use std::path::PathBuf;

use serde_json::Value;

use super::{
    commands::{get, sh, try_apply, try_sh},
    daemons::{assert_pods_are_not_stuck, on_node},
    storage::remove_other_pools_after_failure,
};
use crate::shell::{eventually, must};

/// Deleted, with all in it, when dropped. After a failure, that also undoes the harm that would fail the later tests.
pub struct Namespace(pub &'static str);

impl Namespace {
    /// A tenant's namespace, with a quota on limits and no traffic but its imports'. Its pods may run as root.
    pub fn new(name: &'static str) -> Self {
        Self::with_pod_security(name, "baseline")
    }

    pub fn with_pod_security(name: &'static str, level: &str) -> Self {
        assert_pods_are_not_stuck();
        sh(&format!("e2e/flow.sh tenant {name} {level}"));
        eventually("it has a service account", || {
            !get(&format!("-n {name} serviceaccount/default")).is_null()
        });
        Self(name)
    }

    pub fn apply(&self, object: &Value) {
        must(try_apply(&format!("-n {}", self.0), object));
    }

    pub fn get(&self, what: &str) -> Value {
        get(&format!("-n {} {what}", self.0))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        sh(&format!("kubectl -n {} {arguments}", self.0))
    }

    pub fn try_exec(&self, pod: &str, script: &str) -> Result<String, String> {
        try_sh(&format!("kubectl -n {} exec -i {pod} -- sh -e <<'END'\n{script}\nEND", self.0))
    }

    #[track_caller]
    pub fn exec(&self, pod: &str, script: &str) -> String {
        must(self.try_exec(pod, script))
    }

    pub fn start(&self, pod: &Value) {
        self.apply(pod);
        self.kubectl(&format!("wait --for=condition=Ready --timeout=240s pod/{}", pod["metadata"]["name"]));
    }

    /// The name of the claim's PersistentVolume, once it is bound.
    pub fn bound(&self, claim: &str) -> String {
        eventually(&format!("{claim} is bound"), || {
            self.get(&format!("pvc/{claim}"))["status"]["phase"] == "Bound"
        });
        self.get(&format!("pvc/{claim}"))["spec"]["volumeName"].as_str().unwrap().into()
    }

    /// The mount that the kubelet gave to a pod, so that a test can hold descriptors on it.
    pub fn mount_of(&self, pod: &str, node: u32, claim: &str) -> PathBuf {
        let uid = self.get(&format!("pod/{pod}"))["metadata"]["uid"].as_str().unwrap().to_owned();
        on_node(
            node,
            &format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{}/mount", self.bound(claim)),
        )
    }

    pub fn expect_event(&self, name: &str, text: &str) {
        let events = format!(
            "get events --field-selector involvedObject.name={name} -o jsonpath='{{.items[*].message}}'"
        );
        eventually(&format!("{name} has an event with {text:?}"), || self.kubectl(&events).contains(text));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!(
                "{:?}",
                try_sh(&format!(
                    "kubectl get msc -o yaml; kubectl get pods -A -o wide; kubectl -n {} get mds,pvc,quota,events",
                    self.0
                ))
                .map(|text| println!("{text}"))
            );
            let _ = try_sh("cluster revive; kubectl uncordon -l kubernetes.io/hostname");
        }
        // The next test must meet none of its pods, in a drain or in a node's mounts.
        let _ = try_sh(&format!(
            "kubectl delete namespace {0} --wait=false; kubectl -n {0} delete pods --all --grace-period=1 --timeout=60s",
            self.0
        ));
        remove_other_pools_after_failure();
    }
}

/// Claims an existing volume as `old-checkpoints`, as the example does.
pub fn claim_again(here: &Namespace, handle: &str) {
    let edits =
        format!("s|volumeHandle: .*|volumeHandle: {handle}|; s|namespace: default|namespace: {}|", here.0);
    let renames =
        format!("0,/name: old-checkpoints/s//name: {0}/; s|volumeName: .*|volumeName: {0}|", here.0);
    sh(&format!("sed '{edits}; {renames}' examples/retained-volume.yaml | kubectl -n {} apply -f -", here.0));
}
