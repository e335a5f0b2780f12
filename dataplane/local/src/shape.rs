//! A pool's drives and protection, as `pool.json` records them.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use millrace_core::layout::Protection;
use millrace_storage_node::config::Sources;
use millrace_target::select::Selector;
use serde::{Deserialize, Serialize};

pub const MAX_DRIVES: u32 = 64;
const DEFAULT_DRIVES: u32 = 6;
const DEFAULT_PROTECTION: &str = "4+2";
pub(crate) const FORMAT: u32 = 1;

/// What a pool uses as drives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DriveChoice {
    /// This many folders, inside the pool's own.
    Folders(u32),
    /// The blank block devices that match these globs.
    Devices { model: Option<String>, paths: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Shape {
    pub format: u32,
    pub drives: DriveChoice,
    pub protection: Protection,
}

impl Shape {
    /// The shape of a new pool, with defaults for what was not asked for.
    pub fn new(drives: Option<&DriveChoice>, protection: Option<Protection>) -> Result<Self> {
        let drives = drives.cloned().unwrap_or(DriveChoice::Folders(DEFAULT_DRIVES));
        let protection = protection.map_or_else(|| DEFAULT_PROTECTION.parse(), Ok)?;
        if let DriveChoice::Folders(count) = drives {
            let width = protection.width();
            ensure!(
                count >= width.into(),
                "protection {protection} needs {width} drives, not {count}: raise --drives or choose \
                 another --protection"
            );
        }
        Ok(Self { format: FORMAT, drives, protection })
    }

    /// An existing pool's shape, with any further folders that were asked for. Any other change is refused.
    pub fn grown(mut self, drives: Option<&DriveChoice>, protection: Option<Protection>) -> Result<Self> {
        if let DriveChoice::Folders(count) = &mut self.drives
            && let Some(DriveChoice::Folders(wanted)) = drives
        {
            *count = (*count).max(*wanted);
        }
        let made_with = match &self.drives {
            DriveChoice::Folders(count) => format!("--drives {count}"),
            DriveChoice::Devices { .. } => "block devices".into(),
        };
        ensure!(
            drives.is_none_or(|drives| *drives == self.drives)
                && protection.is_none_or(|wanted| wanted == self.protection),
            "this pool has {made_with} and --protection {}, and can only gain folders: leave those options \
             out, or use another --state",
            self.protection
        );
        Ok(self)
    }

    /// Where the storage node finds the drives of the pool in `root`.
    pub fn sources(&self, root: &Path) -> Result<Sources> {
        let mut sources =
            Sources { host_root: "/".into(), mount_root: root.join("drives"), ..Sources::default() };
        match &self.drives {
            DriveChoice::Devices { model, paths } => {
                sources.devices = Selector::new(model.as_deref(), paths, 0)?;
                // No other tenant attaches volumes to a machine outside Kubernetes.
                sources.devices.formats_remote = true;
            }
            DriveChoice::Folders(count) => {
                sources.labelled_folders =
                    (0..*count).map(|number| sources.mount_root.join(number.to_string())).collect()
            }
        }
        Ok(sources)
    }

    /// How many of the drives are folders: all of them, or none.
    pub fn folders(&self) -> usize {
        if let DriveChoice::Folders(count) = self.drives { count as usize } else { 0 }
    }
}

/// Detaches the block devices that were mounted for a pool.
pub(crate) fn unmount_devices(mount_root: &Path) {
    for mount in fs::read_dir(mount_root).into_iter().flatten().flatten() {
        let _ = rustix::mount::unmount(mount.path(), rustix::mount::UnmountFlags::DETACH);
    }
}
