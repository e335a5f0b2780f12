//! The Kubernetes objects that a StorageCluster becomes.

use kube::ResourceExt;
use millrace_crds::cluster::{Archive, DRIVE_DOMAIN, NODE_DOMAIN, StorageCluster, StorageSet};
use millrace_protocol::etcd::{EtcdMembers, Founding};
use serde_json::{Value, json};

use super::{
    keys::Keyring,
    members,
    members::Choice,
    names::{Names, Port},
    placement::Domains,
};
use crate::{
    Settings,
    api::{digest, owned_by, unprivileged},
    monitoring::{TOKEN_DIR, TOKEN_SECRET},
    nodes::with_defaults,
};

pub const CLUSTER_LABEL: &str = "millrace.dev/cluster";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const INSTANCE_LABEL: &str = "app.kubernetes.io/instance";
pub const STORAGE: &str = "storage";
pub const ETCD: &str = "etcd";
pub const CLIENT: &str = "client";
pub const GUARD: &str = "guard";
/// Digests of a pod's whole template, of the keys that it was started with, and of those keys' first ancestor.
pub const TEMPLATE_ANNOTATION: &str = "millrace.dev/template";
pub const KEYS_ANNOTATION: &str = "millrace.dev/keys";
pub const LINEAGE_ANNOTATION: &str = "millrace.dev/key-lineage";
/// On storage pods: the format that they keep the pool in. Pods of format 1 have none.
pub const FORMAT_ANNOTATION: &str = "millrace.dev/format";
const KEYS_DIR: &str = "/etc/millrace/keys";
const ARCHIVE_DIR: &str = "/etc/millrace/archive";
const DOMAINS_DIR: &str = "/etc/millrace/domains";
const POSTGRES_DIR: &str = "/etc/millrace/postgres";
const ROSTER_DIR: &str = "/etc/millrace/roster";

pub struct Objects<'a> {
    pub cluster: &'a StorageCluster,
    pub settings: &'a Settings,
    pub names: &'a Names<'a>,
    pub etcd: &'a Choice,
    pub keyring: &'a Keyring,
    /// The pool that the pods are to erase, in place of serving it.
    pub erase: Option<&'a str>,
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

fn labels(names: &Names, component: &str) -> Value {
    json!({"app.kubernetes.io/name": "millrace", COMPONENT_LABEL: component, CLUSTER_LABEL: names.cluster})
}

pub fn metadata(cluster: &StorageCluster, names: &Names, name: &str, component: &str) -> Value {
    json!({"name": name, "namespace": names.namespace, "labels": labels(names, component), "ownerReferences": owned_by(cluster)})
}

impl Objects<'_> {
    pub fn labels(&self, component: &str) -> Value {
        labels(self.names, component)
    }

    pub fn metadata(&self, name: &str, component: &str) -> Value {
        metadata(self.cluster, self.names, name, component)
    }

    pub fn template(&self, workload: &str, component: &str, annotations: Value, spec: Value) -> Value {
        let mut template =
            json!({"metadata": {"labels": self.labels(component), "annotations": annotations}, "spec": spec});
        template["metadata"]["labels"][INSTANCE_LABEL] = workload.into();
        template["metadata"]["annotations"][TEMPLATE_ANNOTATION] = digest(&template.to_string()).into();
        template
    }

    /// A pod of this template that needs no scheduler, and has no owner yet.
    pub fn pod_on(&self, node: &str, component: &str, mut template: Value) -> Value {
        let name =
            format!("{}-{node:.40}-{:.6}", self.names.object(component), digest(node)).replace('.', "-");
        template["apiVersion"] = "v1".into();
        template["kind"] = "Pod".into();
        template["metadata"]["name"] = name.into();
        template["metadata"]["namespace"] = self.names.namespace.into();
        template["spec"]["nodeName"] = node.into();
        template
    }

    /// All but the Secret and the guards. `domains` is `None` while they cannot be told.
    pub fn all(&self, domains: Option<&Domains>) -> Vec<Value> {
        let mut objects = vec![self.roster(), self.client(), self.service(), self.storage_class()];
        objects.extend((!self.etcd.members.is_empty()).then(|| self.etcd()));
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

    fn etcd_urls(&self) -> Vec<String> {
        self.etcd
            .members
            .iter()
            .map(|member| format!("https://{}:{}", member.address, self.names.port(Port::EtcdClient)))
            .collect()
    }

    /// It is not in the pods' template, so that replacing one member restarts no other.
    fn roster(&self) -> Value {
        let Choice { members, chosen_s, founding, resets } = self.etcd;
        let roster = EtcdMembers {
            members: members
                .iter()
                .filter_map(|member| Some((member.node.clone(), member.address.parse().ok()?)))
                .collect(),
            chosen_unix_s: *chosen_s,
            client_port: self.names.port(Port::EtcdClient) as u16,
            peer_port: self.names.port(Port::EtcdPeer) as u16,
            founding: founding.then(|| Founding {
                token: members::founding_token(self.cluster, *resets),
                is_reset: *resets > 0,
            }),
        };
        let metadata = self.metadata(&self.names.object(ETCD), ETCD);
        let pool = super::pool_id(self.cluster).unwrap_or_default();
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"roster.json": json!(roster).to_string(), "pool": pool}})
    }

    fn etcd(&self) -> Value {
        let mut command = self.millrace(ETCD, Port::EtcdMetrics);
        command.extend([format!("--roster={ROSTER_DIR}/roster.json"), "--data-dir=/data".into()]);
        command.extend(self.erase.map(|_| "--erase".into()));
        self.daemon_set(Workload {
            name: self.names.object("etcd"),
            component: ETCD,
            node_selector: json!({self.names.member_label(): self.etcd.members.len().to_string()}),
            tolerations: json!([{"operator": "Exists"}]),
            command,
            ports: vec![
                ("metrics", Port::EtcdMetrics),
                ("client", Port::EtcdClient),
                ("peer", Port::EtcdPeer),
            ],
            // A member without a quorum is not helped by a restart.
            probe_paths: ["", if self.erase.is_some() { "/readyz" } else { "/health" }],
            security: unprivileged(0),
            memory: "128Mi",
            volumes: vec![
                (
                    host_folder(format!("{}/{}", self.cluster.spec.metadata.directory, self.names.cluster)),
                    "/data".into(),
                ),
                (json!({"configMap": {"name": self.names.object(ETCD)}}), ROSTER_DIR.into()),
            ],
        })
    }

    fn millrace(&self, role: &str, metrics: Port) -> Vec<String> {
        let mut command = vec![
            "millrace".into(),
            role.into(),
            "--node=$(NODE_NAME)".into(),
            format!("--keys={KEYS_DIR}"),
            format!("--metrics-address=$(POD_IP):{}", self.names.port(metrics)),
        ];
        if role != ETCD {
            command.push(format!("--cluster={}", self.names.cluster));
        }
        command
    }

    pub fn storage(&self, set: &StorageSet) -> Value {
        let drives = &set.drives;
        let mut command = self.millrace("storage", Port::StorageMetrics);
        command.push(format!("--data-address=$(POD_IP):{}", self.names.port(Port::Data)));
        command.extend(
            self.cluster.spec.network.storage.iter().map(|selector| format!("--storage-network={selector}")),
        );
        command.push(format!("--metadata-address=$(POD_IP):{}", self.names.port(Port::Metadata)));
        command.push(format!("--rebuild-delay={}", self.cluster.spec.repair.rebuild_delay.0));
        command.push(format!("--scrub-interval={}", self.cluster.spec.repair.scrub_interval.0));
        command.push(format!("--trash-retention={}", self.cluster.spec.trash.retention.0));
        command.extend(self.cluster.spec.network.tls.then(|| "--data-tls".into()));
        command.push(format!("--pool-file={ROSTER_DIR}/pool"));
        command.extend(self.erase.map(|pool| format!("--erase={pool}")));
        if self.erase.is_some() && super::erase::includes_archive(self.cluster) {
            command.push("--erase-archive".into());
        }
        command.extend(["--host-root=/host".into(), "--mount-root=/drives".into()]);
        command.extend(drives.model.iter().map(|model| format!("--drive-model={model}")));
        command.extend(drives.paths.iter().map(|path| format!("--drive-path={path}")));
        command.extend(drives.min_size.iter().map(|size| format!("--drive-min-size={size}")));
        command.extend(drives.network_attached.then(|| "--network-drives".into()));
        command.extend(drives.directories.iter().map(|path| format!("--drive-directory={path}")));
        let mut volumes = vec![
            (json!({"hostPath": {"path": "/dev"}}), "/host/dev".into()),
            (json!({"emptyDir": {}}), "/drives".into()),
            (json!({"configMap": {"name": self.names.object(ETCD)}}), ROSTER_DIR.into()),
        ];
        volumes.extend(
            drives.directories.iter().map(|path| (host_folder(path.clone()), format!("/host{path}"))),
        );
        let postgres = self.cluster.spec.metadata.postgres.iter();
        volumes.extend(postgres.map(|postgres| {
            (
                json!({"secret": {"secretName": postgres.secret_name, "defaultMode": 0o400}}),
                POSTGRES_DIR.into(),
            )
        }));
        if let Some(Archive { url, endpoint, region, secret_name }) = &self.cluster.spec.archive {
            command.extend([format!("--archive={url}"), format!("--archive-secret={ARCHIVE_DIR}")]);
            command.extend(endpoint.iter().map(|endpoint| format!("--archive-endpoint={endpoint}")));
            command.extend(region.iter().map(|region| format!("--archive-region={region}")));
            // Optional, so that the pool does not stop for want of it.
            volumes.push((
                json!({"secret": {"secretName": secret_name, "defaultMode": 0o400, "optional": true}}),
                ARCHIVE_DIR.into(),
            ));
        }
        if self.has_domain_files() {
            command.push(format!("--domain-file={DOMAINS_DIR}/$(NODE_NAME)"));
            volumes.push((json!({"configMap": {"name": self.names.object("domains")}}), DOMAINS_DIR.into()));
        } else if self.cluster.spec.protection.failure_domain == DRIVE_DOMAIN {
            command.push("--domain-per-drive".into());
        }
        self.daemon_set(Workload {
            name: self.names.object(&format!("storage-{}", set.name)),
            component: STORAGE,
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
        let clients = &self.cluster.spec.clients;
        let cluster = &self.names.cluster;
        let mut command = self.millrace("client", Port::ClientMetrics);
        command.extend([
            format!("--seed={}", self.names.seed()),
            "--run-dir=/run/millrace".into(),
            "--cache-dir=/cache".into(),
            format!("--scrub-interval={}", clients.cache.scrub_interval.0),
        ]);
        command.extend(clients.cache.size.iter().map(|size| format!("--cache-size={size}")));
        command.extend(self.erase.map(|pool| format!("--erase={pool}")));
        self.daemon_set(Workload {
            name: self.names.object("client"),
            component: CLIENT,
            node_selector: json!(clients.node_selector),
            tolerations: json!(with_defaults(&clients.tolerations)),
            command,
            ports: vec![("metrics", Port::ClientMetrics)],
            probe_paths: ["/healthz", "/readyz"],
            security: json!({"privileged": true, "runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": true}),
            memory: "512Mi",
            volumes: vec![
                (host_folder(format!("{}/{cluster}", self.settings.run_dir)), "/run/millrace".into()),
                (host_folder(format!("{}/{cluster}", super::cache_directory(self.cluster))), "/cache".into()),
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
        // Optional, so that the pool does not stop for want of it. etcd's metrics name no tenant.
        let metrics_token = (component != ETCD)
            .then(|| (json!({"secret": {"secretName": TOKEN_SECRET, "optional": true}}), TOKEN_DIR.into()));
        let mut sources = Vec::new();
        let mut mounts = Vec::new();
        for (number, (mut source, path)) in [keys].into_iter().chain(volumes).chain(metrics_token).enumerate()
        {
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
        let value = |name: &str, value: &str| json!({"name": name, "value": value});
        let mut env = vec![
            field("NODE_NAME", "spec.nodeName"),
            field("POD_IP", "status.podIP"),
            value("RUST_LOG", &self.settings.log_level),
        ];
        let network = &self.cluster.spec.network;
        let mut resources = self.settings.pods.resources(component, memory);
        let attachments =
            Some(network.attachments.join(",")).filter(|names| component != ETCD && !names.is_empty());
        // Not flags, since the commands that an administrator runs there need them too.
        if component != ETCD {
            env.extend([
                value("MILLRACE_KEYS", KEYS_DIR),
                value("MILLRACE_SEED", &self.names.seed()),
                value("MILLRACE_TRANSPORT", &format!("{:?}", network.transport)),
            ]);
            env.extend(network.dscp.map(|dscp| value("MILLRACE_DSCP", &dscp.to_string())));
            network
                .devices
                .iter()
                .for_each(|(name, count)| resources["limits"][name] = count.to_string().into());
        }
        if component == STORAGE {
            env.extend(match self.cluster.spec.metadata.postgres {
                Some(_) => vec![
                    value("MILLRACE_POSTGRES", POSTGRES_DIR),
                    value("MILLRACE_POSTGRES_SCHEMA", &format!("millrace_{}", self.names.cluster)),
                    value(
                        "MILLRACE_POSTGRES_ACCEPT_ASYNCHRONOUS_FAILOVER",
                        &self.cluster.spec.accept_asynchronous_failover.to_string(),
                    ),
                ],
                None => vec![value("MILLRACE_ETCD", &self.etcd_urls().join(","))],
            });
        }
        let mut container = json!({
            "name": component, "image": self.settings.image, "imagePullPolicy": self.settings.image_pull_policy,
            "command": command, "ports": ports, "securityContext": security, "volumeMounts": mounts,
            "env": env,
            "resources": resources,
            "readinessProbe": {"httpGet": {"path": ready, "port": "metrics"}, "periodSeconds": 2, "timeoutSeconds": 5},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        if !alive.is_empty() {
            container["livenessProbe"] = json!({"httpGet": {"path": alive, "port": "metrics"}, "timeoutSeconds": 10, "failureThreshold": 6});
        }
        let pod = json!({
            "hostNetwork": attachments.is_none(), "dnsPolicy": "ClusterFirstWithHostNet", "automountServiceAccountToken": false, "enableServiceLinks": false,
            "priorityClassName": self.settings.pods.priority_class_name, "imagePullSecrets": self.settings.pods.image_pull_secrets,
            // A client looks up the processes that wait for it, to tell their pods and whether they have been killed.
            "hostPID": component == CLIENT,
            // Process 1 would lose a SIGTERM that came before its handler, and run on for the whole grace period.
            "shareProcessNamespace": component != CLIENT,
            // A client daemon does not exit until the CSI plugin holds every mount.
            "terminationGracePeriodSeconds": if component == CLIENT { 3600 } else { 60 },
            "nodeSelector": node_selector, "tolerations": tolerations, "containers": [container], "volumes": sources,
        });
        // Pods read their keys once, so new keys must restart them.
        let mut annotations = json!({KEYS_ANNOTATION: digest(&self.keyring.keys.ca_pem), LINEAGE_ANNOTATION: self.keyring.state.lineage});
        if component == STORAGE {
            annotations[FORMAT_ANNOTATION] = millrace_core::pool_map::FORMAT.to_string().into();
        }
        if component == ETCD {
            annotations["millrace.dev/resets"] = self.etcd.resets.to_string().into();
        }
        if let Some(names) = attachments {
            annotations["k8s.v1.cni.cncf.io/networks"] = names.into();
        }
        let template = self.template(&name, component, annotations, pod);
        let strategy = match component {
            CLIENT => json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}}),
            _ => json!({"type": "OnDelete"}),
        };
        json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": self.metadata(&name, component),
            "spec": {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template, "updateStrategy": strategy},
        })
    }
}
