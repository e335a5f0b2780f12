//! The StorageCluster resource.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Toleration,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Interval, Quantity, requirement::NodeRequirement, team::NamespacePolicy};

pub const NODE_DOMAIN: &str = "kubernetes.io/hostname";
pub const DEFAULT_SCRUB_INTERVAL: &str = "168h";
pub const DEFAULT_REBUILD_DELAY: &str = "10m";
pub const DEFAULT_TRASH_RETENTION: &str = "24h";
pub const DRIVE_DOMAIN: &str = "Drive";

/// Where a pool's drives are, how its data is protected, and which nodes can mount it.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "StorageCluster",
    shortname = "msc",
    category = "millrace"
)]
#[kube(status = "ClusterStatus", doc = "A pool of drives, and a StorageClass of the same name.")]
#[kube(validation = Rule::new("self.metadata.name.matches('^[a-z]([a-z0-9-]{0,28}[a-z0-9])?$')")
    .message("the name must be at most 30 lower-case letters, digits and dashes, and begin with a letter"))]
#[kube(validation = Rule::new("!has(oldSelf.status) || !has(oldSelf.status.poolId) || self.spec.protection == oldSelf.spec.protection")
    .message("protection is immutable once the pool exists; a StorageClass can set another"))]
#[kube(printcolumn = r#"{"name": "Health", "type": "string", "jsonPath": ".status.health"}"#)]
#[kube(printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.nodes"}"#)]
#[kube(printcolumn = r#"{"name": "Drives", "type": "string", "jsonPath": ".status.drives"}"#)]
#[kube(printcolumn = r#"{"name": "Layout", "type": "string", "jsonPath": ".status.layout"}"#)]
#[kube(printcolumn = r#"{"name": "Can-lose", "type": "string", "jsonPath": ".status.canLose"}"#)]
#[kube(printcolumn = r#"{"name": "Usable", "type": "string", "jsonPath": ".status.usable"}"#)]
#[kube(printcolumn = r#"{"name": "Used", "type": "string", "jsonPath": ".status.used"}"#)]
#[kube(printcolumn = r#"{"name": "Transport", "type": "string", "jsonPath": ".status.transport"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("(self.deletionPolicy == 'Erase') == has(self.erasePoolId)")
    .message("deletionPolicy: Erase and erasePoolId, which must be status.poolId, go together"))]
#[x_kube(validation = Rule::new("!has(self.acceptAsynchronousFailover) || !self.acceptAsynchronousFailover || has(self.metadata.postgres)")
    .message("acceptAsynchronousFailover is for metadata.postgres: leave it out with etcd"))]
#[x_kube(validation = Rule::new("has(self.archive) || !has(oldSelf.archive)")
    .message("archive cannot be removed, since it may have the only copy of some files"))]
#[serde(rename_all = "camelCase")]
pub struct StorageClusterSpec {
    /// Named sets of nodes that hold the pool. A node can be in only one.
    #[schemars(length(min = 1, max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub storage: Vec<StorageSet>,
    /// The nodes that mount volumes and stage Datasets.
    #[serde(default)]
    pub clients: Clients,
    /// How data is protected, unless a StorageClass says otherwise. Immutable once status.poolId is set.
    #[serde(default)]
    pub protection: Protection,
    /// How data travels.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self.port == oldSelf.port").message("port is immutable"))]
    #[x_kube(validation = Rule::new("!has(self.attachments) || size(self.attachments) == 0 || (has(self.storage) && size(self.storage) > 0)")
        .message("attachments needs storage, which names their interfaces: try storage: ['net*']"))]
    pub network: Network,
    /// What holds file names and the pool's map. Adding postgres moves them there from etcd, while the pool is in use.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self.directory == oldSelf.directory").message("metadata is immutable, except to add postgres"))]
    #[x_kube(validation = Rule::new("has(self.postgres) || self == oldSelf").message("metadata is immutable, except to add postgres"))]
    #[x_kube(validation = Rule::new("!has(self.postgres) || !has(self.members)").message("members is for etcd: leave it out with postgres"))]
    pub metadata: Metadata,
    /// With metadata.postgres: go on after a failover to an asynchronous standby, as long as no loss is seen. Changes of
    /// the last second may then go missing unnoticed. By default, such a failover stops the pool until it is restored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub accept_asynchronous_failover: bool,
    /// When drives are rebuilt and verified.
    #[serde(default)]
    pub repair: Repair,
    /// What becomes of deleted volumes, snapshots and Datasets.
    #[serde(default)]
    pub trash: Trash,
    /// Where volumes whose class has archiveAfter send their unused files. It can be added, but not removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// What each namespace may use, besides the space that its ResourceQuota gives it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub namespaces: Vec<NamespacePolicy>,
    /// Nodes and drives to empty. They can be removed once the condition Drained is true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub drain: Vec<Drain>,
    /// Changing this number replaces the cluster's keys, with no downtime.
    #[serde(default)]
    pub key_generation: i32,
    /// What deleting this object does to the pool. With Retain, drives and metadata stay as they are, and
    /// applying the object again adopts them. Erase destroys all data, and needs erasePoolId.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// The pool that deletionPolicy: Erase may destroy, as status.poolId names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"))]
    pub erase_pool_id: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Repair {
    /// How long a node may be down before its drives are rebuilt and its etcd member is replaced. A drive
    /// that fails on a running node is rebuilt at once.
    pub rebuild_delay: Interval,
    /// How often each drive verifies its shards.
    pub scrub_interval: Interval,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trash {
    /// How long deleted volumes, snapshots and Datasets can be brought back, unless the pool needs the room. Shards and
    /// archived objects that the metadata does not know are kept this long too, however full the pool is.
    pub retention: Interval,
}

impl Default for Trash {
    fn default() -> Self {
        Self { retention: Interval(DEFAULT_TRASH_RETENTION.into()) }
    }
}

impl Default for Repair {
    fn default() -> Self {
        Self {
            rebuild_delay: Interval(DEFAULT_REBUILD_DELAY.into()),
            scrub_interval: Interval(DEFAULT_SCRUB_INTERVAL.into()),
        }
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    /// The node's name.
    pub node: String,
    /// One of its drives. Without it, all of them are drained, and the node's etcd member moves too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StorageSet {
    /// Part of the name of the set's DaemonSet.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9-]{0,18}[a-z0-9])?$"))]
    pub name: String,
    /// The labels that the set's nodes have. Empty means every node.
    #[serde(default)]
    pub node_selector: BTreeMap<String, String>,
    /// Further requirements on those nodes' labels, as in a pod's matchExpressions. A node must meet them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub node_affinity: Vec<NodeRequirement>,
    /// Taints that the set's pods tolerate, besides nvidia.com/gpu.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The drives to use on each node: none by default. Only blank ones are formatted; the others are
    /// left untouched and listed in status.unusedDrives.
    #[serde(default)]
    pub drives: Drives,
    /// Overrides of the sizes that the set's storage daemons take from their hardware.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sizes: Option<Sizes>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sizes {
    /// The speed of the links that Millrace uses on a node, all together, in Gbit/s. The other sizes follow it. By default,
    /// what the node's links report.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 25600))]
    pub link_gbps: Option<i32>,
    /// How many threads move data.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub threads: Option<i32>,
    /// Each of a daemon's budgets for bytes in flight, from 64Mi to 64Gi. A daemon may use several times as much memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^((6[4-9]|[7-9][0-9]|[1-9][0-9]{2,3})Mi|([1-9]|[1-5][0-9]|6[0-4])Gi)B?$')",
        "message": "write a whole number of Mi or Gi, from 64Mi to 64Gi",
    }]))]
    pub buffers: Option<String>,
    /// The most TCP connections for large calls to each address of a storage node.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 64))]
    pub tcp_connections: Option<i32>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.minSize) || has(self.model) || has(self.paths)").message("minSize only narrows model or paths; set one of them"))]
#[serde(rename_all = "camelCase")]
pub struct Drives {
    /// A glob for the model that a block device reports, such as "KCM7*".
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 128))]
    pub model: Option<String>,
    /// Globs for block devices, such as /dev/nvme*n1. With a model too, a device must match both.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern("^/dev/.")))]
    pub paths: Vec<String>,
    /// Block devices smaller than this are passed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_size: Option<Quantity>,
    /// Also format blank disks that are attached over a network, such as EBS, Persistent Disk, NVMe-oF and iSCSI volumes.
    /// Those may be other tenants', so by default only a model that names them does. If several nodes see one, only one uses it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub network_attached: bool,
    /// Empty host folders to use as drives, each best on an XFS or ext4 file system of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern("^/.")))]
    pub directories: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Clients {
    /// The labels that client nodes have. Empty means every node.
    pub node_selector: BTreeMap<String, String>,
    /// Further requirements on those nodes' labels, as in a pod's matchExpressions. A node must meet them all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub node_affinity: Vec<NodeRequirement>,
    /// Taints that client pods tolerate, besides nvidia.com/gpu.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// Where each node stages Datasets, and keeps its local tier.
    pub cache: Cache,
    /// Overrides of the sizes that client daemons take from their hardware.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sizes: Option<Sizes>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cache {
    /// A host folder, best on local NVMe. Each cluster keeps to a folder of its own name within it. A change waits until no local tier is in use. Its folder local-tier has the only copy of files that have not drained.
    #[schemars(pattern("^/."))]
    pub directory: String,
    /// The most that staged Datasets may take on a node. With or without it, they give way to keep 17% of the disk, and 7% of its inodes, free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Quantity>,
    /// How often each node checks its staged files against their digests.
    pub scrub_interval: Interval,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            directory: "/var/lib/millrace/cache".into(),
            size: None,
            scrub_interval: Interval(DEFAULT_SCRUB_INTERVAL.into()),
        }
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Protection {
    /// Data cells in a stripe.
    #[schemars(range(min = 1, max = 16))]
    pub data: i32,
    /// Parity cells in a stripe: how many failure domains can be lost at once.
    #[schemars(range(min = 0, max = 4))]
    pub parity: i32,
    /// The node label whose values fail independently, or Drive. There must be data + parity of them.
    #[schemars(length(min = 1, max = 317))]
    pub failure_domain: String,
}

impl Default for Protection {
    fn default() -> Self {
        Self { data: 4, parity: 2, failure_domain: NODE_DOMAIN.into() }
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    /// Auto uses RDMA to each peer that it reaches, and TCP to the others. RDMA never falls back.
    pub transport: Transport,
    /// The first of the seven host ports that the cluster uses. Immutable.
    #[schemars(range(min = 1024, max = 65529))]
    pub port: i32,
    /// A separate network for shards: ranges such as 10.1.0.0/16 or fd00:1::/64, or interfaces such as ib*. Clients use all of a
    /// storage node's addresses that match, and its own address only while none of them works.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 16),
        inner(pattern(
            r"^([0-9]{1,3}([.][0-9]{1,3}){3}/([12]?[0-9]|3[0-2])|[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}/[0-9]{1,3}|[a-zA-Z*?][a-zA-Z0-9*?._-]{0,30})$"
        ))
    )]
    pub storage: Vec<String>,
    /// The DSCP of RDMA traffic, by which a RoCE fabric puts it in its lossless class. By default, the device's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 63))]
    pub dscp: Option<i32>,
    /// Whether RDMA devices may reorder their writes over PCIe, which is much faster on some processors. True by default.
    #[serde(rename = "relaxedOrdering", skip_serializing_if = "Option::is_none")]
    pub relaxed_ordering: Option<bool>,
    /// Encrypts the shards that travel over TCP. RDMA is never encrypted, so to cover all of them set transport to TCP.
    pub tls: bool,
    /// What storage and client pods request of a device plugin, such as {"rdma/hca": 1}. They run only on nodes that have it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16, "additionalProperties" = {"type": "integer", "minimum": 1, "maximum": 1000}))]
    pub devices: BTreeMap<String, i32>,
    /// Multus NetworkAttachmentDefinitions, as NAME or NAMESPACE/NAME. With any, storage and client pods leave the host's
    /// network, and storage must name the attached interfaces, such as net*.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(pattern(r"^([a-z0-9-]{1,63}/)?[a-z0-9.-]{1,253}$")))]
    pub attachments: Vec<String>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            transport: Transport::Auto,
            port: 7400,
            storage: Vec::new(),
            dscp: None,
            relaxed_ordering: None,
            tls: false,
            devices: BTreeMap::new(),
            attachments: Vec::new(),
        }
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transport {
    Auto,
    #[serde(rename = "RDMA")]
    Rdma,
    #[serde(rename = "TCP")]
    Tcp,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    /// How many etcd members run, each on its own storage node. Three survive the loss of one, and five
    /// of two. By default, as many as it takes to match the parity, if there are enough nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = [1, 3, 5]))]
    pub members: Option<i32>,
    /// A host folder for the members' data. Each cluster keeps to a folder of its own name within it.
    #[schemars(pattern("^/."))]
    pub directory: String,
    /// In place of etcd: a PostgreSQL server that you run, for more files than etcd holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub postgres: Option<Postgres>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Postgres {
    /// A Secret in the operator's namespace, with the key uri and, unless a public authority vouches for the server, ca.crt.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archive {
    /// s3://bucket/prefix/. Change it only after copying the objects there.
    #[schemars(length(max = 2048), pattern("^s3://[^/]"))]
    pub url: String,
    /// The server, such as https://minio.storage.svc:9000. AWS by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048), pattern("^https?://[^/]"))]
    pub endpoint: Option<String>,
    /// The bucket's region; us-east-1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub region: Option<String>,
    /// A Secret in the operator's namespace, with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, unless a public authority vouches for the server, ca.crt.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
}

impl Default for Metadata {
    fn default() -> Self {
        Self { members: None, postgres: None, directory: "/var/lib/millrace/metadata".into() }
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Erase,
}

/// The pool as the operator last saw it.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// The image of the operator that wrote this status, which is the one that UpToDate goes by.
    pub image: Option<String>,
    /// Healthy; Degraded, with less to spare than was asked for; or Unavailable.
    pub health: Option<String>,
    /// Storage nodes that are serving, of those selected.
    pub nodes: Option<String>,
    /// Drives that are up, of those in the pool. A dead drive counts until it has been taken out of its node.
    pub drives: Option<String>,
    /// Data and parity cells in a stripe.
    pub layout: Option<String>,
    /// How many more failure domains can go with no loss of data or metadata.
    pub can_lose: Option<String>,
    /// What the drives that are up hold after parity.
    pub usable: Option<String>,
    /// How much of that is taken.
    pub used: Option<String>,
    /// What client nodes reach the drives over: RDMA, TCP or Mixed.
    pub transport: Option<String>,
    /// The UUID in the labels of the pool's drives.
    pub pool_id: Option<String>,
    /// The spec.clients.cache.directory that is in effect.
    pub cache_directory: Option<String>,
    /// Whether the pool is serving and its archive passes its check, which shows that no copy has claimed it. `Erase` deletes
    /// archived objects only if so.
    pub owns_archive: Option<bool>,
    /// When the last lock on a snapshot or a revision ends. Erase waits until then.
    pub locked_until: Option<Time>,
    /// What is being rebuilt, drained or balanced, and how far that is.
    pub progress: Option<String>,
    /// Where etcd runs.
    #[serde(default)]
    pub metadata_members: Vec<MetadataMember>,
    /// When those were chosen, in seconds since the Unix epoch.
    #[serde(default)]
    pub metadata_chosen_at: i64,
    /// Whether the members may start an empty etcd: from when they are first chosen, or reset, until they have.
    #[serde(default)]
    pub metadata_founding: bool,
    /// How often etcd has been reset by the annotation millrace.dev/reset-metadata.
    #[serde(default)]
    pub metadata_resets: i32,
    /// Whether the metadata has moved from etcd to PostgreSQL.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub metadata_moved: bool,
    /// How many drives are in each state.
    #[serde(default)]
    pub drive_states: BTreeMap<String, i32>,
    /// Up to 100 of the pool's drives that are not simply up, the worst first.
    #[serde(default)]
    pub troubled_drives: Vec<DriveStatus>,
    /// Up to 100 drives that the selectors name and the pool does not use, each with the reason.
    #[serde(default)]
    pub unused_drives: Vec<DriveStatus>,
    /// Ready: volumes can be used. Healthy: nothing is down. Writable: a write would succeed. UpToDate: every pod has the current image, spec and
    /// keys. DrainAllowed: any one storage node can be drained. ArchiveReady, Drained, Erasing: present when the spec asks for them.
    /// MetadataMoved: present from when a move to PostgreSQL is asked for.
    /// NodesEmptied: present, and false, while a node that is being removed has something that the pool needs.
    /// PodsPlaced: present, and false, while a pod cannot be made or scheduled.
    /// Reconciling: present while a change of the spec is taking effect. Stalled: present while only another change can help.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MetadataMember {
    /// The node's name.
    pub node: String,
    /// Its internal IP address.
    pub address: String,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DriveStatus {
    /// The node's name.
    pub node: String,
    /// The device or folder.
    pub path: String,
    /// Lost, Away, Slow, Full, Draining, Drained, Retired, Refused or Up.
    pub state: String,
    /// Why it is in that state.
    pub reason: String,
}
