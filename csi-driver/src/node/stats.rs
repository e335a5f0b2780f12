//! A published volume's usage and health, for the kubelet's metrics and events.

use std::path::Path;

use csi_proto::v1::{NodeGetVolumeStatsResponse, VolumeCondition, VolumeUsage, volume_usage::Unit};
use millrace_handover::messages::Description;

use super::{
    Node,
    daemon::DaemonClient,
    probe::{is_dead, mount_at},
};
use crate::{error::Error, handle::Handle};

/// Inode numbers are not a fixed stock. This is the figure that a volume's mount reports too.
const FREE_INODES: i64 = 1 << 40;

impl Node {
    /// A daemon or a pool that does not answer makes the volume's condition abnormal, and is not an error.
    pub(super) fn stats(&self, id: &str, path: &Path) -> Result<NodeGetVolumeStatsResponse, Error> {
        let handle = Handle::parse(id).ok_or_else(|| Error::NoSuchVolume(id.into()))?;
        let mount = mount_at(path)?.ok_or_else(|| Error::NotPublished(path.into()))?;

        let (usage, mut trouble) = match DaemonClient::new(&self.run_dir, &handle.cluster).describe(&handle) {
            Ok(volume) => (usage_of(&volume), volume.trouble),
            Err(error @ Error::NoSuchVolume(_)) => return Err(error),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        if is_dead(&self.connections, path, &mount) {
            trouble = Some("the mount is dead: recreate the pod".into());
        }

        let condition = match trouble {
            Some(message) => VolumeCondition { abnormal: true, message },
            None => VolumeCondition { abnormal: false, message: "healthy".into() },
        };
        Ok(NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
    }
}

fn usage_of(volume: &Description) -> Vec<VolumeUsage> {
    let bytes = VolumeUsage {
        available: volume.free_bytes as i64,
        total: volume.total_bytes as i64,
        used: volume.used_bytes as i64,
        unit: Unit::Bytes.into(),
    };
    let inodes = VolumeUsage {
        available: FREE_INODES,
        total: volume.inodes as i64 + FREE_INODES,
        used: volume.inodes as i64,
        unit: Unit::Inodes.into(),
    };
    vec![bytes, inodes]
}
