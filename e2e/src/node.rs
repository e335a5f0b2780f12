//! A node's two daemons on a local pool, with the test in the kubelet's place.

use std::path::Path;

use csi_proto::{
    registration::{RegistrationStatus, registration_client::RegistrationClient},
    v1::{
        NodePublishVolumeRequest, NodeUnpublishVolumeRequest, VolumeCapability,
        node_client::NodeClient,
        volume_capability::{AccessMode, AccessType, MountVolume, access_mode::Mode},
    },
};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use crate::{
    pool::{METRICS_TOKEN, Mount, Pool, Standby},
    shell::eventually,
};

fn over<T>(socket: &Path, call: impl AsyncFnOnce(Channel) -> Result<T, Status>) -> Result<(), Code> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let outcome = runtime.block_on(async {
        let channel = Endpoint::new(format!("unix://{}", socket.display())).unwrap().connect().await;
        call(channel.map_err(|error| Status::unavailable(error.to_string()))?).await
    });
    outcome.map(drop).map_err(|status| status.code())
}

/// Calls the Node service on a plugin's socket.
pub fn call_plugin<T>(
    socket: &Path,
    call: impl AsyncFnOnce(NodeClient<Channel>) -> Result<T, Status>,
) -> Result<(), Code> {
    over(socket, async |channel| call(NodeClient::new(channel)).await)
}

#[derive(Clone, Copy, Default)]
pub struct Pod<'a> {
    /// Also the folder that it is mounted on.
    pub name: &'a str,
    pub namespace: &'a str,
    pub group: &'a str,
    pub is_read_only: bool,
}

impl<'a> Pod<'a> {
    /// A pod of the namespace `team`, which may write and has no group.
    pub fn named(name: &'a str) -> Self {
        Self { name, namespace: "team", ..Self::default() }
    }
}

pub struct Node<'a> {
    pool: &'a Pool,
    pub plugin: Option<Mount>,
    pub client: Option<Mount>,
    /// For the first start, and for one more.
    clients: Vec<Standby>,
}

impl<'a> Node<'a> {
    pub fn new(pool: &'a Pool) -> Self {
        std::fs::write(pool.path("token"), METRICS_TOKEN).unwrap();
        let seed = std::fs::read_to_string(pool.path("state/endpoint")).unwrap();
        let files =
            ["--keys=state/keys", "--run-dir=run/fast", "--cache-dir=cache", "--metrics-token-file=token"];
        let client = |_| pool.daemon(&[&["client", "--node=n", "--seed", &seed], &files[..]].concat());
        let mut node = Self { pool, plugin: None, client: None, clients: (0..2).map(client).collect() };
        node.start_client();
        node.start_plugin();
        node
    }

    pub fn start_plugin(&mut self) {
        let kubelet = self.pool.path("kubelet").display().to_string();
        let register = || {
            let socket = self.pool.path("kubelet/plugins_registry/csi.millrace.dev-reg.sock");
            let status = RegistrationStatus { plugin_registered: true, error: String::new() };
            let _ = over(&socket, async |channel| {
                RegistrationClient::new(channel).notify_registration_status(status).await
            });
        };
        let plugin = self.pool.daemon(&["csi", "--node=n", "--kubelet-dir", &kubelet, "--run-dir=run"]);
        self.plugin = Some(plugin.start(register));
    }

    pub fn start_client(&mut self) {
        self.client = Some(self.clients.pop().unwrap().start(|| ()));
    }

    fn call<T>(
        &self,
        request: impl AsyncFnOnce(NodeClient<Channel>) -> Result<T, Status>,
    ) -> Result<(), Code> {
        call_plugin(&self.pool.path("kubelet/plugins/csi.millrace.dev/csi.sock"), request)
    }

    pub fn publish(&self, pod: Pod) {
        self.publish_volume("default", pod);
    }

    /// `name` is that of a volume, or of a Dataset's claim.
    pub fn publish_volume(&self, name: &str, pod: Pod) {
        let mount = MountVolume { volume_mount_group: pod.group.into(), ..MountVolume::default() };
        let capability = VolumeCapability {
            access_mode: Some(AccessMode { mode: Mode::MultiNodeMultiWriter.into() }),
            access_type: Some(AccessType::Mount(mount)),
        };
        let about = [("namespace", pod.namespace), ("name", pod.name)];
        let request = NodePublishVolumeRequest {
            volume_id: format!("fast/{name}"),
            target_path: self.pool.path(pod.name).display().to_string(),
            volume_capability: Some(capability),
            readonly: pod.is_read_only,
            volume_context: about
                .map(|(key, value)| (format!("csi.storage.k8s.io/pod.{key}"), value.into()))
                .into(),
        };
        eventually("it is published", || {
            self.call(async |mut node| node.node_publish_volume(request.clone()).await).is_ok()
        });
    }

    pub fn unpublish(&self, name: &str) {
        let target_path = self.pool.path(name).display().to_string();
        let request = NodeUnpublishVolumeRequest { volume_id: "fast/default".into(), target_path };
        self.call(async |mut node| node.node_unpublish_volume(request).await).unwrap();
    }
}
