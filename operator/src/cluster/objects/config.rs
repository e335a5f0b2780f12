//! A cluster's objects that run nothing: its keys, its ConfigMaps, its Service and its StorageClass.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret, Service, ServicePort, ServiceSpec},
    storage::v1::StorageClass,
};
use kube::api::ObjectMeta;
use millrace_crds::cluster::StorageCluster;
use millrace_protocol::etcd::{EtcdMembers, Founding};
use serde_json::json;

use super::{Objects, labels, metadata};
use crate::{
    cluster::{
        keys::{Keyring, ROTATION_ANNOTATION},
        labels::Component,
        members::{EtcdChoice, founding_token},
        placement::Domains,
    },
    kube::build::{owned_by, text_map},
    pool::{
        names::{Names, Port},
        spec::{self, FailureDomain},
    },
};

/// Where etcd and storage pods mount [`Objects::bootstrap_config`], and its two files.
pub const BOOTSTRAP_DIR: &str = "/etc/millrace/roster";
pub const MEMBERS_FILE: &str = "roster.json";
pub const POOL_FILE: &str = "pool";

/// The Secret with a cluster's keys. `replaced_version` is the resource version of the Secret that they were derived
/// from, so that applying them fails if that has changed.
pub fn keys_secret(
    cluster: &StorageCluster,
    names: &Names,
    keyring: &Keyring,
    replaced_version: Option<String>,
) -> serde_json::Result<Secret> {
    let metadata = ObjectMeta {
        resource_version: replaced_version,
        annotations: Some(text_map([(ROTATION_ANNOTATION, &serde_json::to_string(&keyring.state)?)])),
        ..metadata(cluster, names, names.keys(), "keys")
    };
    let files = keyring.keys.to_files().into_iter().map(|(name, text)| (name.into(), text));
    Ok(Secret { metadata, string_data: Some(files.collect()), ..Secret::default() })
}

impl Objects<'_> {
    /// The headless Service whose name resolves to every storage node, ready or not.
    pub fn service(&self) -> Service {
        let port = ServicePort {
            name: Some("metadata".into()),
            port: self.names.port(Port::Metadata),
            ..ServicePort::default()
        };
        let spec = ServiceSpec {
            cluster_ip: Some("None".into()),
            publish_not_ready_addresses: Some(true),
            selector: Some(self.labels(Component::Storage)),
            ports: Some(vec![port]),
            ..ServiceSpec::default()
        };
        let metadata = self.metadata(self.names.object("metadata"), Component::Storage);
        Service { metadata, spec: Some(spec), status: None }
    }

    pub fn storage_class(&self) -> StorageClass {
        let metadata = ObjectMeta {
            name: Some(self.names.cluster.clone()),
            labels: Some(labels(self.names, "class")),
            owner_references: Some(vec![owned_by(self.cluster)]),
            ..ObjectMeta::default()
        };
        StorageClass {
            metadata,
            provisioner: millrace_csi::DRIVER_NAME.into(),
            parameters: Some(text_map([("cluster", &self.names.cluster)])),
            reclaim_policy: Some("Delete".into()),
            volume_binding_mode: Some("Immediate".into()),
            allow_volume_expansion: Some(true),
            ..StorageClass::default()
        }
    }

    pub(super) fn bootstrap_config_name(&self) -> String {
        self.names.object(Component::Etcd.name())
    }

    /// The list of etcd's members, and the pool's UUID. They are not in the pods' template, so that replacing one etcd
    /// member restarts no other.
    pub fn bootstrap_config(&self) -> ConfigMap {
        let members = json!(self.etcd_members()).to_string();
        let pool = spec::pool_id(self.cluster).unwrap_or_default();
        ConfigMap {
            metadata: self.metadata(self.bootstrap_config_name(), Component::Etcd),
            data: Some(text_map([(MEMBERS_FILE, &members), (POOL_FILE, pool)])),
            ..ConfigMap::default()
        }
    }

    fn etcd_members(&self) -> EtcdMembers {
        let EtcdChoice { members, chosen_s, founding, resets } = self.etcd;
        EtcdMembers {
            members: members
                .iter()
                .filter_map(|member| Some((member.node.clone(), member.address.parse().ok()?)))
                .collect(),
            chosen_unix_s: *chosen_s,
            client_port: self.names.port(Port::EtcdClient) as u16,
            peer_port: self.names.port(Port::EtcdPeer) as u16,
            founding: founding
                .then(|| Founding { token: founding_token(self.cluster, *resets), is_reset: *resets > 0 }),
        }
    }

    /// Whether storage pods must be told their failure domains, since a pod cannot read its node's labels.
    pub fn has_domain_files(&self) -> bool {
        matches!(spec::failure_domain(self.cluster), FailureDomain::Label(_))
    }

    pub(super) fn domain_files_name(&self) -> String {
        self.names.object("domains")
    }

    /// A file for each storage node, with its failure domain.
    pub fn domain_files(&self, domains: &Domains) -> ConfigMap {
        ConfigMap {
            metadata: self.metadata(self.domain_files_name(), Component::Storage),
            data: Some(domains.clone()),
            ..ConfigMap::default()
        }
    }
}
