//! The Kubernetes objects that a StorageCluster becomes.

use kube::ResourceExt;
use millrace_crds::cluster::{DRIVE_DOMAIN, MetadataMember, NODE_DOMAIN, StorageCluster, StorageSet};
use millrace_transport::keys::{CA_FILE, CERTIFICATE_FILE, Keys, PRIVATE_KEY_FILE};
use serde_json::{Value, json};

use super::{
    names::{Names, Port},
    placement::Domains,
};
use crate::{
    Settings,
    api::{digest, owned_by, unprivileged},
    nodes::with_defaults,
};

pub const CLUSTER_LABEL: &str = "millrace.dev/cluster";
/// A digest of the keys that a pod was started with.
pub const KEYS_ANNOTATION: &str = "millrace.dev/keys";
const KEYS_DIR: &str = "/etc/millrace/keys";
const DOMAINS_DIR: &str = "/etc/millrace/domains";

pub struct Objects<'a> {
    pub cluster: &'a StorageCluster,
    pub settings: &'a Settings,
    pub names: &'a Names<'a>,
    pub members: &'a [MetadataMember],
    pub keys: &'a Keys,
}

/// What differs between a cluster's DaemonSets.
struct Workload {
    name: String,
    component: &'static str,
    node_selector: Value,
    tolerations: Value,
    command: Vec<String>,
    /// The first serves `/metrics` and the probes.
    ports: Vec<(&'static str, Port)>,
    probe_paths: [&'static str; 2],
    security: Value,
    memory: &'static str,
    /// Each source, and where it is mounted.
    volumes: Vec<(Value, String)>,
}

fn host_folder(path: String) -> Value {
    json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}})
}

impl Objects<'_> {
    fn labels(&self, component: &str) -> Value {
        json!({"app.kubernetes.io/name": "millrace", "app.kubernetes.io/component": component, CLUSTER_LABEL: self.names.cluster})
    }

    fn metadata(&self, name: &str, component: &str) -> Value {
        json!({"name": name, "namespace": self.names.namespace, "labels": self.labels(component), "ownerReferences": owned_by(self.cluster)})
    }

    pub fn secret(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": self.metadata(&self.names.keys(), "keys"), "stringData": self.keys.to_files()})
    }

    /// Everything but the Secret, with etcd's and the clients' DaemonSets first. `domains` is `None` while they cannot be told.
    pub fn all(&self, domains: Option<&Domains>) -> Vec<Value> {
        let mut objects = vec![self.etcd(), self.client(), self.service(), self.storage_class()];
        if let Some(domains) = domains {
            let metadata = self.metadata(&self.names.object("domains"), "storage");
            objects.extend(self.has_domain_files().then(
                || json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": domains}),
            ));
            objects.extend(self.cluster.spec.storage.iter().map(|set| self.storage(set)));
        }
        objects
    }

    fn has_domain_files(&self) -> bool {
        ![NODE_DOMAIN, DRIVE_DOMAIN].contains(&&*self.cluster.spec.protection.failure_domain)
    }

    fn service(&self) -> Value {
        let ports = json!([{"name": "metadata", "port": self.names.port(Port::Metadata)}]);
        let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": self.labels("storage"), "ports": ports});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": self.metadata(&self.names.object("metadata"), "storage"), "spec": spec})
    }

    fn storage_class(&self) -> Value {
        json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
            "metadata": {"name": self.cluster.name_any(), "labels": self.labels("class"), "ownerReferences": owned_by(self.cluster)},
            "provisioner": millrace_csi::DRIVER_NAME, "parameters": {"cluster": self.names.cluster},
            "reclaimPolicy": "Delete", "volumeBindingMode": "Immediate", "allowVolumeExpansion": true,
        })
    }

    fn url(&self, address: &str, port: Port) -> String {
        format!("https://{address}:{}", self.names.port(port))
    }

    fn etcd(&self) -> Value {
        let peers: Vec<String> = self
            .members
            .iter()
            .map(|member| format!("{}={}", member.node, self.url(&member.address, Port::EtcdPeer)))
            .collect();
        let (client, peer) =
            (self.url("$(HOST_IP)", Port::EtcdClient), self.url("$(HOST_IP)", Port::EtcdPeer));
        let mut command = vec![
            "etcd".into(),
            "--name=$(NODE_NAME)".into(),
            "--data-dir=/data/etcd".into(),
            "--logger=zap".into(),
            "--enable-grpc-gateway=false".into(),
            format!("--initial-cluster={}", peers.join(",")),
            format!("--initial-cluster-token={}", self.names.object("etcd")),
            format!("--listen-client-urls={client}"),
            format!("--advertise-client-urls={client}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--listen-metrics-urls=http://$(HOST_IP):{}", self.names.port(Port::EtcdMetrics)),
        ];
        command.extend(millrace_meta::engine::etcd::server_flags());
        for side in ["", "peer-"] {
            let files = [
                ("cert-file", CERTIFICATE_FILE),
                ("key-file", PRIVATE_KEY_FILE),
                ("trusted-ca-file", CA_FILE),
            ];
            command.extend(files.map(|(flag, file)| format!("--{side}{flag}={KEYS_DIR}/{file}")));
            command.push(format!("--{side}client-cert-auth"));
        }
        self.daemon_set(Workload {
            name: self.names.object("etcd"),
            component: "etcd",
            node_selector: json!({self.names.member_label(): self.members.len().to_string()}),
            tolerations: json!([{"operator": "Exists"}]),
            command,
            ports: vec![
                ("metrics", Port::EtcdMetrics),
                ("client", Port::EtcdClient),
                ("peer", Port::EtcdPeer),
            ],
            // A member without a quorum is not helped by a restart.
            probe_paths: ["", "/health"],
            security: unprivileged(0),
            memory: "128Mi",
            volumes: vec![(
                host_folder(format!("{}/{}", self.cluster.spec.metadata.directory, self.names.cluster)),
                "/data".into(),
            )],
        })
    }

    fn millrace(&self, role: &str, metrics: Port) -> Vec<String> {
        vec![
            "millrace".into(),
            role.into(),
            "--node=$(NODE_NAME)".into(),
            format!("--keys={KEYS_DIR}"),
            format!("--transport={:?}", self.cluster.spec.network.transport),
            format!("--metrics-address=$(HOST_IP):{}", self.names.port(metrics)),
        ]
    }

    fn storage(&self, set: &StorageSet) -> Value {
        let (drives, mut command) = (&set.drives, self.millrace("storage", Port::StorageMetrics));
        command.push(format!("--data-address=$(HOST_IP):{}", self.names.port(Port::Data)));
        command.push(format!("--metadata-address=$(HOST_IP):{}", self.names.port(Port::Metadata)));
        command.extend(
            self.members
                .iter()
                .map(|member| format!("--etcd={}", self.url(&member.address, Port::EtcdClient))),
        );
        command.extend(["--host-root=/host".into(), "--mount-root=/drives".into()]);
        command.extend(drives.model.iter().map(|model| format!("--drive-model={model}")));
        command.extend(drives.paths.iter().map(|path| format!("--drive-path={path}")));
        command.extend(drives.min_size.iter().map(|size| format!("--drive-min-size={size}")));
        command.extend(drives.directories.iter().map(|path| format!("--drive-directory={path}")));
        let mut volumes = vec![
            (json!({"hostPath": {"path": "/dev"}}), "/host/dev".into()),
            (json!({"emptyDir": {}}), "/drives".into()),
        ];
        volumes.extend(
            drives.directories.iter().map(|path| (host_folder(path.clone()), format!("/host{path}"))),
        );
        if self.has_domain_files() {
            command.push(format!("--domain-file={DOMAINS_DIR}/$(NODE_NAME)"));
            volumes.push((json!({"configMap": {"name": self.names.object("domains")}}), DOMAINS_DIR.into()));
        } else if self.cluster.spec.protection.failure_domain == DRIVE_DOMAIN {
            command.push("--domain-per-drive".into());
        }
        self.daemon_set(Workload {
            name: self.names.object(&format!("storage-{}", set.name)),
            component: "storage",
            node_selector: json!(set.node_selector),
            tolerations: json!(with_defaults(&set.tolerations)),
            command,
            ports: vec![
                ("metrics", Port::StorageMetrics),
                ("data", Port::Data),
                ("metadata", Port::Metadata),
            ],
            probe_paths: ["/healthz", "/readyz"],
            security: json!({"privileged": true, "runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": true}),
            memory: "512Mi",
            volumes,
        })
    }

    fn client(&self) -> Value {
        let (clients, cluster, mut command) =
            (&self.cluster.spec.clients, &self.names.cluster, self.millrace("client", Port::ClientMetrics));
        command.extend([
            format!("--seed={}", self.names.seed()),
            "--run-dir=/run/millrace".into(),
            "--cache-dir=/cache".into(),
            format!("--scrub-interval={}", clients.cache.scrub_interval.0),
        ]);
        command.extend(clients.cache.size.iter().map(|size| format!("--cache-size={size}")));
        self.daemon_set(Workload {
            name: self.names.object("client"),
            component: "client",
            node_selector: json!(clients.node_selector),
            tolerations: json!(with_defaults(&clients.tolerations)),
            command,
            ports: vec![("metrics", Port::ClientMetrics)],
            probe_paths: ["/healthz", "/readyz"],
            security: json!({"privileged": true, "runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": true}),
            memory: "512Mi",
            volumes: vec![
                (host_folder(format!("{}/{cluster}", self.settings.run_dir)), "/run/millrace".into()),
                (host_folder(format!("{}/{cluster}", clients.cache.directory)), "/cache".into()),
            ],
        })
    }

    fn daemon_set(&self, workload: Workload) -> Value {
        let Workload {
            name,
            component,
            node_selector,
            tolerations,
            command,
            ports,
            probe_paths: [alive, ready],
            security,
            memory,
            volumes,
        } = workload;
        let keys =
            (json!({"secret": {"secretName": self.names.keys(), "defaultMode": 0o400}}), KEYS_DIR.into());
        let (mut sources, mut mounts) = (Vec::new(), Vec::new());
        for (number, (mut source, path)) in [keys].into_iter().chain(volumes).enumerate() {
            source["name"] = format!("volume-{number}").into();
            mounts.push(json!({"name": source["name"], "mountPath": path}));
            sources.push(source);
        }
        let field =
            |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let ports: Vec<Value> = ports
            .into_iter()
            .map(|(name, port)| json!({"name": name, "containerPort": self.names.port(port)}))
            .collect();
        let mut container = json!({
            "name": component, "image": self.settings.image, "imagePullPolicy": self.settings.image_pull_policy,
            "command": command, "ports": ports, "securityContext": security, "volumeMounts": mounts,
            "env": [field("NODE_NAME", "spec.nodeName"), field("HOST_IP", "status.hostIP"), {"name": "RUST_LOG", "value": self.settings.log_level}],
            "resources": {"requests": {"cpu": "100m", "memory": memory}},
            "readinessProbe": {"httpGet": {"path": ready, "port": "metrics"}, "periodSeconds": 2, "timeoutSeconds": 5},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        if !alive.is_empty() {
            container["livenessProbe"] = json!({"httpGet": {"path": alive, "port": "metrics"}, "timeoutSeconds": 10, "failureThreshold": 6});
        }
        let mut labels = self.labels(component);
        labels["app.kubernetes.io/instance"] = name.clone().into();
        let pod = json!({
            "hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet", "automountServiceAccountToken": false, "enableServiceLinks": false,
            "priorityClassName": "system-node-critical",
            // A client daemon does not exit until the CSI plugin holds every mount.
            "terminationGracePeriodSeconds": if component == "client" { 3600 } else { 60 },
            "nodeSelector": node_selector, "tolerations": tolerations, "containers": [container], "volumes": sources,
        });
        // Pods read their keys once, so new keys must restart them.
        let template = json!({"metadata": {"labels": labels, "annotations": {KEYS_ANNOTATION: digest(&self.keys.ca_pem)}}, "spec": pod});
        let (unavailable, settle_s) = if component == "client" { (json!("10%"), 0) } else { (json!(1), 5) };
        json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": self.metadata(&name, component),
            "spec": {
                "selector": {"matchLabels": labels}, "template": template, "minReadySeconds": settle_s,
                "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": unavailable}},
            },
        })
    }
}
