//! The Node service, called directly, in states that the kubelet cannot be made to produce on demand.

use csi_proto::v1::{
    NodePublishVolumeRequest, NodeUnpublishVolumeRequest, VolumeCapability,
    node_client::NodeClient,
    volume_capability::{AccessMode, AccessType, access_mode::Mode},
};
use millrace_e2e::{
    cluster::{Namespace, claim, crash, on_node, sh, signal, wait_for_health, wait_for_pods},
    node::call_plugin,
    shell::{eventually, timed},
};
use tonic::Code;

const NODE: u32 = 2;
const TARGET: &str = "/var/lib/kubelet/test-target";

struct Plugin {
    volume_id: String,
    here: Namespace,
}

impl Plugin {
    fn new(namespace: &'static str) -> Self {
        let here = Namespace::new(namespace);
        here.apply(&claim("v", "fast", "1Gi"));
        let plugin = Self { volume_id: format!("fast/{}", here.bound("v")), here };
        plugin.publish(false).unwrap();
        std::fs::write(on_node(NODE, TARGET).join("f"), namespace).unwrap();
        plugin
    }

    fn call<T>(
        &self,
        call: impl AsyncFnOnce(NodeClient<tonic::transport::Channel>) -> Result<T, tonic::Status>,
    ) -> Result<(), Code> {
        call_plugin(&on_node(NODE, "/var/lib/kubelet/plugins/csi.millrace.dev/csi.sock"), call)
    }

    fn publish(&self, readonly: bool) -> Result<(), Code> {
        self.publish_at(TARGET, Mode::MultiNodeMultiWriter, readonly)
    }

    fn publish_at(&self, target: &str, mode: Mode, readonly: bool) -> Result<(), Code> {
        let access_mode = Some(AccessMode { mode: mode.into() });
        let volume_capability =
            Some(VolumeCapability { access_mode, access_type: Some(AccessType::Mount(Default::default())) });
        let request = NodePublishVolumeRequest {
            volume_id: self.volume_id.clone(),
            target_path: target.into(),
            volume_capability,
            readonly,
            volume_context: Default::default(),
        };
        self.call(async |mut node| node.node_publish_volume(request).await)
    }

    fn unpublish(&self) {
        let request =
            NodeUnpublishVolumeRequest { volume_id: self.volume_id.clone(), target_path: TARGET.into() };
        self.call(async |mut node| node.node_unpublish_volume(request).await).unwrap();
        assert!(!on_node(NODE, TARGET).exists());
    }

    fn expect_mounted_again(&self) {
        eventually("it is published", || self.publish(false).is_ok());
        assert_eq!(std::fs::read_to_string(on_node(NODE, TARGET).join("f")).unwrap(), self.here.0);
        assert_eq!(sh(&format!("cluster on node-{NODE} grep -c {TARGET} /proc/mounts")), "1");
    }
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn publishing_over_a_vanished_or_dead_mount_mounts_the_volume() {
    let plugin = Plugin::new("m2");
    plugin.expect_mounted_again();
    assert_eq!(plugin.publish(true), Err(Code::AlreadyExists));
    assert_eq!(
        plugin.publish_at("/var/lib/kubelet/second", Mode::SingleNodeSingleWriter, false),
        Err(Code::FailedPrecondition)
    );
    sh(&format!("cluster on node-{NODE} umount {TARGET}"));
    plugin.expect_mounted_again();

    // With both holders dead at once, the connection is gone for good.
    signal(NODE, "client", "STOP");
    signal(NODE, "csi", "KILL");
    crash(NODE, "client");
    assert!(
        std::fs::metadata(on_node(NODE, TARGET).join("absent"))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotConnected)
    );
    plugin.expect_mounted_again();
    plugin.unpublish();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn unpublishing_needs_nothing_of_the_daemon_or_the_pool() {
    let plugin = Plugin::new("m3");
    let on_node = |command: &str| drop(sh(&format!("cluster on node-{NODE} sh -c '{command}'")));
    type Step<'a> = &'a dyn Fn();
    let cases: [(Step, Step); 5] = [
        (&|| signal(NODE, "client", "KILL"), &wait_for_pods),
        (&|| signal(NODE, "client", "STOP"), &|| {
            assert_eq!(plugin.publish(false), Err(Code::Unavailable));
            signal(NODE, "client", "CONT");
        }),
        (&|| on_node(&format!("umount {TARGET}")), &|| ()),
        (&|| on_node(&format!("umount {TARGET} && rmdir {TARGET}")), &|| ()),
        (&|| drop(sh(&format!("cluster cut-node {NODE}"))), &|| {
            drop(sh(&format!("cluster heal-node {NODE}")))
        }),
    ];
    for (harm, repair) in cases {
        harm();
        timed("unpublishing", || plugin.unpublish());
        repair();
        plugin.expect_mounted_again();
    }
    plugin.unpublish();
    wait_for_health();
}
