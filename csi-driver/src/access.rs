//! How a volume is to be mounted: a CSI volume capability, checked.

use csi_proto::v1::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};
use millrace_handover::bind::Restrictions;

use crate::error::Error;

pub struct Access {
    /// What the volume itself asks for, whatever the pod does.
    pub restrictions: Restrictions,
    /// The pod's `fsGroup`.
    pub group: Option<u32>,
    /// Whether the volume is for one pod only: ReadWriteOncePod.
    pub is_exclusive: bool,
}

impl Access {
    pub fn parse(capability: &VolumeCapability) -> Result<Self, Error> {
        let mount = match &capability.access_type {
            Some(AccessType::Mount(mount)) => mount,
            Some(AccessType::Block(_)) => return Err(Error::BlockVolume),
            None => return Err(Error::Missing("access type")),
        };
        let mode = match capability.access_mode.map(|access| access.mode()) {
            None | Some(Mode::Unknown) => return Err(Error::Missing("access mode")),
            Some(mode) => mode,
        };

        let mut restrictions = parse_mount_options(&mount.mount_flags)?;
        restrictions.is_read_only |= matches!(mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly);
        let group = parse_group(&mount.volume_mount_group)?;
        Ok(Self { restrictions, group, is_exclusive: mode == Mode::SingleNodeSingleWriter })
    }
}

fn parse_mount_options(flags: &[String]) -> Result<Restrictions, Error> {
    let mut restrictions = Restrictions::default();
    for option in flags.iter().flat_map(|flags| flags.split(',')) {
        match option {
            "ro" => restrictions.is_read_only = true,
            "noexec" => restrictions.is_noexec = true,
            // Every mount is like this anyway.
            "" | "rw" | "nosuid" | "nodev" | "noatime" | "nodiratime" => {}
            _ => return Err(Error::UnknownMountOption(option.into())),
        }
    }
    Ok(restrictions)
}

fn parse_group(group: &str) -> Result<Option<u32>, Error> {
    if group.is_empty() {
        return Ok(None);
    }
    group.parse().map(Some).map_err(|_| Error::MalformedMountGroup(group.into()))
}
