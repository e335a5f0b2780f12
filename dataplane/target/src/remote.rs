//! Telling a disk that is attached over a network from one that is in the machine, by what sysfs says of it.
//!
//! A glob such as `/dev/nvme*n1` also matches the volumes that other CSI drivers attach, which are blank until they
//! are first mounted.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::sysfs::read;

/// The models of network disks that clouds present as local PCIe or SCSI devices.
const REMOTE_MODELS: [&str; 5] = [
    "Amazon Elastic Block Store",
    "nvme_card-pd",
    "PersistentDisk",
    "MSFT NVMe Accelerator v1.0",
    "Virtual Disk",
];
/// How a part of a device's path begins, and what that shows.
const REMOTE_PARTS: [(&str, &str); 6] = [
    ("session", "iSCSI"),
    ("rport-", "Fibre Channel"),
    ("nvme-fabrics", "NVMe-oF"),
    ("rbd", "RBD"),
    ("nbd", "NBD"),
    ("xvd", "a Xen virtual disk"),
];
/// The NVMe transports that cross a network.
const FABRICS: [&str; 3] = ["tcp", "rdma", "fc"];

/// The disk's model or its protocol, if that shows it to be remote.
pub(crate) fn attachment(sysfs: &Path) -> Option<String> {
    let mut disk = sysfs.canonicalize().ok()?;
    if disk.join("partition").exists() {
        disk.pop();
    }

    if let Some(model) = read(&disk.join("device/model"))
        && REMOTE_MODELS.contains(&model.as_str())
    {
        return Some(model);
    }
    for part in disk.iter().filter_map(|part| part.to_str()) {
        if let Some((_, protocol)) = REMOTE_PARTS.iter().find(|(start, _)| part.starts_with(start)) {
            return Some((*protocol).into());
        }
    }

    // With NVMe multipath, the device is a subsystem, and its controllers are within it.
    let device = disk.join("device");
    if is_on_fabric(&device) || entries(&device).any(|controller| is_on_fabric(&controller)) {
        return Some("NVMe-oF".into());
    }
    // A device-mapper device is as remote as what it is made of.
    entries(&disk.join("slaves")).find_map(|part| attachment(&part))
}

fn is_on_fabric(controller: &Path) -> bool {
    read(&controller.join("transport")).is_some_and(|transport| FABRICS.contains(&transport.as_str()))
}

/// The paths in a folder, or none if it cannot be read.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remote_disks_are_told_from_local_ones() {
        let cases = [
            ("pci/nvme0n1", "device/model", "Amazon EC2 NVMe Instance Storage  \n", None),
            (
                "pci/nvme1n1",
                "device/model",
                "Amazon Elastic Block Store     \n",
                Some("Amazon Elastic Block Store"),
            ),
            ("pci/nvme1n1/nvme1n1p1", "partition", "1", Some("Amazon Elastic Block Store")),
            ("pci/nvme2n1", "device/model", "nvme_card\n", None),
            ("pci/nvme3n1", "device/model", "nvme_card-pd\n", Some("nvme_card-pd")),
            ("subsystem/nvme4n1", "device/nvme4/transport", "pcie\n", None),
            ("subsystem/nvme5n1", "device/nvme5/transport", "tcp\n", Some("NVMe-oF")),
            ("host2/session1/block/sdb", "size", "1", Some("iSCSI")),
            ("virtual/rbd0", "size", "1", Some("RBD")),
            ("virtual/dm-0", "slaves/nvme9n1/device/transport", "rdma", Some("NVMe-oF")),
            ("virtual/loop0", "size", "1", None),
        ];
        let root = tempfile::tempdir().unwrap();
        for (disk, file, text, expected) in cases {
            let disk = root.path().join(disk);
            fs::create_dir_all(disk.join(file).parent().unwrap()).unwrap();
            fs::write(disk.join(file), text).unwrap();
            assert_eq!(attachment(&disk).as_deref(), expected, "{}", disk.display());
        }
    }
}
