//! A real cluster of four nodes, with the chart installed and the StorageCluster `fast` healthy. Each test
//! leaves it so. They run one at a time, but for those in `volumes` and in modules named `alongside`, which harm no
//! daemon or node and look only at what they made.

mod api;
mod chaos;
mod checkpoints;
mod datasets;
mod healing;
mod lifecycle;
mod monitoring;
mod mounts;
mod plugin;
mod removal;
mod tiers;
mod volumes;

use std::{path::PathBuf, sync::Mutex};

use serde_json::{Value, json};

use crate::shell::{bash, eventually, must, outcome, repository, timed};

/// Poisoned once Millrace's pods have failed to become ready. Later tests then fail at once, and not each by a timeout.
static WAITING_FOR_PODS: Mutex<()> = Mutex::new(());

/// A script with `kubectl`, `helm` and `cluster` (the test bed's script) at hand.
pub fn try_sh(script: &str) -> Result<String, String> {
    let prelude = "PATH=$CLUSTER_DIR/live/bin:${MILLRACE%/*}:$PATH; cluster() { e2e/testbed/cluster.sh \"$@\"; }";
    outcome(bash(&format!("{prelude}\n{script}")).current_dir(repository()))
}

#[track_caller]
pub fn sh(script: &str) -> String {
    must(try_sh(script))
}

pub fn try_apply(options: &str, object: &Value) -> Result<String, String> {
    try_sh(&format!("kubectl apply {options} -f - <<'END'\n{object}\nEND"))
}

pub fn get(what: &str) -> Value {
    try_sh(&format!("kubectl get {what} -o json"))
        .map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
}

/// A path of a node, as this process can reach it.
pub fn on_node(node: u32, path: &str) -> PathBuf {
    let pid = sh(&format!("cut -d' ' -f1 $CLUSTER_DIR/live/node-{node}/pid"));
    format!("/proc/{pid}/root{path}").into()
}

/// Signals `millrace ROLE` on a node, whose own PID namespace holds only what the test bed started.
pub fn signal(node: u32, role: &str, signal: &str) {
    let kill = format!("cluster on node-{node} sh -c 'kill -{signal} $(pgrep -f \"^(millrace )?{role} \")'");
    eventually(&format!("{role} runs on node-{node}"), || try_sh(&kill).is_ok());
}

/// Kills a daemon outright. Its pod is replaced too, or the kubelet would restart it ever more slowly.
pub fn crash(node: u32, role: &str) {
    let pods = format!(
        "-n millrace-system pods --field-selector spec.nodeName=node-{node} -l app.kubernetes.io/component={role}"
    );
    signal(node, role, "KILL");
    sh(&format!("kubectl delete {pods} --grace-period=1"));
    // A DaemonSet's counts lag behind its pods, so they cannot show that this one is back.
    eventually("the pod is replaced", || get(&pods)["items"][0].is_object());
    wait_for_pods();
}

pub fn wait_for_pods() {
    let settled = |pod: &Value| {
        pod["metadata"]["deletionTimestamp"].is_null()
            && pod["status"]["containerStatuses"][0]["ready"] == true
    };
    let rolled_out = |set: &Value| {
        let status = &set["status"];
        status["observedGeneration"] == set["metadata"]["generation"]
            && [&status["updatedNumberScheduled"], &status["numberAvailable"]]
                == [&status["desiredNumberScheduled"]; 2]
    };
    let _waiting = WAITING_FOR_PODS.lock().expect("an earlier test left Millrace's pods stuck");
    eventually("Millrace's pods are ready", || {
        let all = get("-n millrace-system pods,daemonsets");
        all["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|item| if item["kind"] == "Pod" { settled(item) } else { rolled_out(item) })
    });
}

pub fn wait_for_health() {
    wait_for_pods();
    wait_until("Healthy");
}

/// Until a condition of the StorageCluster is true of its current spec.
pub fn wait_until(kind: &str) {
    eventually(&format!("the StorageCluster is {kind}"), || {
        let cluster = get("msc/fast");
        let mut conditions = cluster["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| {
            condition["type"] == kind
                && condition["status"] == "True"
                && condition["observedGeneration"] == cluster["metadata"]["generation"]
        })
    });
}

pub fn edit_spec(changes: Value) {
    sh(&format!("kubectl patch msc/fast --type=merge -p '{}'", json!({"spec": changes})));
}

/// The numbers of the nodes that run etcd.
pub fn members() -> Vec<u32> {
    let number = |member: &Value| member["node"].as_str().unwrap()["node-".len()..].parse().unwrap();
    get("msc/fast")["status"]["metadataMembers"].as_array().unwrap().iter().map(number).collect()
}

/// Runs `millrace` in a node's storage pod.
pub fn administer(node: u32, arguments: &str) -> Result<String, String> {
    let pod = format!(
        "kubectl -n millrace-system get pods -o name --field-selector spec.nodeName=node-{node} -l app.kubernetes.io/instance=millrace-fast-storage-nvme"
    );
    try_sh(&format!("kubectl -n millrace-system exec $({pod}) -- millrace {arguments}"))
}

pub fn expect_drained(node: u32) {
    let line = format!("node-{node}:/dev/nvme0n1  Drained");
    eventually("status shows the drained drive", || {
        administer(4, "status").is_ok_and(|status| status.contains(&line))
    });
}

/// Deleted, with all in it, when dropped.
pub struct Namespace(pub &'static str);

impl Namespace {
    pub fn new(name: &'static str) -> Self {
        assert!(!WAITING_FOR_PODS.is_poisoned(), "an earlier test left Millrace's pods stuck");
        sh(&format!("kubectl create namespace {name}"));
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
            let _ = try_sh("kubectl uncordon -l kubernetes.io/hostname");
            println!(
                "{:?}",
                try_sh(&format!(
                    "kubectl get msc -o yaml; kubectl get pods -A -o wide; kubectl -n {} get mds,pvc,events",
                    self.0
                ))
                .map(|text| println!("{text}"))
            );
        }
        // The next test must meet none of its pods, in a drain or in a node's mounts.
        let _ = try_sh(&format!(
            "kubectl delete namespace {0} --wait=false; kubectl -n {0} delete pods --all --grace-period=1 --timeout=60s",
            self.0
        ));
    }
}

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": size}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// An idle pod with a claim at `/v`.
pub fn pod(name: &str, node: u32, claim: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "nodeSelector": {"kubernetes.io/hostname": format!("node-{node}")}, "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "main", "image": "busybox:1", "command": ["sleep", "3600"], "volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}],
    }})
}

pub fn purge_trash() {
    for volume in
        monitoring::plugin("volumes").as_array().unwrap().iter().filter(|volume| volume["trash"].is_object())
    {
        sh(&format!("kubectl millrace volume purge {} --id {}", volume["name"], volume["trash"]["id"]));
    }
}

/// What the drives of all nodes hold in shard files, seen from inside each storage pod.
pub fn shard_files() -> u64 {
    let count =
        "find /proc/$(pgrep -f \"^millrace storage \")/root/drives/ -path \"*/shards/*\" -type f | wc -l";
    (1..=4).map(|node| sh(&format!("cluster on node-{node} sh -c '{count}'")).parse::<u64>().unwrap()).sum()
}

pub fn metrics_token() -> String {
    sh(
        "kubectl -n millrace-system get secret/millrace-metrics -o go-template='{{.data.token | base64decode}}'",
    )
}

/// Asks a process for `/metrics`, from another machine.
pub fn scrape(address: &str, token: &str) -> Result<String, String> {
    try_sh(&format!(
        "cluster on control busybox wget -qO- --header 'Authorization: Bearer {token}' http://{address}/metrics"
    ))
}

/// The first series of a metric, which the node's client daemon must export.
pub fn client_metric(node: u32, name: &str) -> u64 {
    let text = must(scrape(&format!("10.200.0.{}:7403", 10 + node), &metrics_token()));
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.rsplit(' ').next()?.parse::<f64>().ok());
    value.unwrap_or_else(|| panic!("node-{node} does not export {name}")) as u64
}

pub fn dataset(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "storage.millrace.dev/v1alpha1", "kind": "Dataset", "metadata": {"name": name}, "spec": spec})
}

pub fn expect_condition(what: &str, text: &str) {
    eventually(&format!("{what} says {text:?}"), || {
        get(what)["status"]["conditions"].to_string().contains(text)
    });
}
